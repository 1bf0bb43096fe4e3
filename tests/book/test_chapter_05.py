"""The prose of chapter 5 matches the recorded results."""

import math

from healthattn.experiments import attention_regularisation, segmentation
from healthattn.verdicts import Claim, judge


def judge_difference(rows, new_arm, old_arm):
    return judge(Claim("", {new_arm: 1, old_arm: -1}, segmentation.mean_dice), rows)


def test_chapter_5_search_statements_match_results(get_rows, assert_states):
    search = attention_regularisation.get_search_scores(get_rows(5))
    (best_mean, best_std), (_, largest_std) = search.idxmax(), search.index.max()
    assert search.idxmax() == search.index.min() and (search[0] - search[0.5]).idxmax() == 0.1
    assert_states(
        5,
        f"The gentlest noise wins: mean {best_mean:g} and standard deviation {best_std:g}",
        f"Even a standard deviation of {largest_std:g} costs only "
        f"{100 * (search.max() - search[0, largest_std]):.1f} point",
        "A non-zero mean does most harm when the standard deviation is small",
    )


def test_chapter_5_control_statements_match_results(get_rows, get_verdicts, assert_states):
    rows = get_rows(5)
    augmentation, head = judge_difference(rows, "rcca", "rcca_unaugmented"), judge_difference(rows, "head", "unet")
    assert (augmentation.word, head.word) == ("supported", "inconclusive")
    assert_states(5, f"Augmentation is worth about {100 * augmentation.estimate:.0f} point")
    assert judge_difference(rows, "rcca", "head").word == "inconclusive"
    assert_states(5, "Neither the head nor its attention makes a difference that we can detect")
    test_rows = rows.query("split == 'test' and data == 'lung_xray'")
    assert segmentation.case_dice(test_rows).groupby(test_rows["arm"]).mean().idxmax() == "unet"
    assert_states(5, "the plain U-Net has the highest mean of all")

    pairs = [("head_noise", "head"), ("rcca_noise_last", "rcca"), ("rcca_noise_uniform", "rcca")]
    noisy = [judge_difference(rows, *pair) for pair in [*pairs, ("rcca_noise_unaugmented", "rcca_unaugmented")]]
    assert all(0 < verdict.estimate < 0.005 and verdict.word == "inconclusive" for verdict in noisy)
    assert_states(
        5,
        f"All {len(noisy)} noisy controls lean the dissertation's way, by less than half a point, and every one of "
        "their confidence intervals includes zero",
    )
    assert noisy[-1].estimate <= get_verdicts(5)[0].estimate <= noisy[0].estimate
    assert_states(5, "Noise gains as much with attention off as with it on", "without it, noise does no more")


def test_chapter_5_claim_statements_match_results(get_rows, get_verdicts, assert_states):
    rows, (main, little_data, second_source, _) = get_rows(5), get_verdicts(5)
    assert main.word == little_data.word == "inconclusive" and main.replication == "not replicated"
    assert [round(main.low, 3), round(main.high, 3)] == [0, 0.005]
    test_rows = rows.query("split == 'test'").assign(dice=segmentation.case_dice)
    by_seed = test_rows.pivot_table("dice", index="seed", columns="arm")
    plain, noisy = by_seed["rcca"], by_seed["rcca_noise"]
    assert_states(
        5,
        f"the mean Dice goes from {plain.mean():.3f} to {noisy.mean():.3f}, and {(noisy > plain).sum()} seeds of "
        f"{main.seeds} improve, but the confidence interval still just includes zero",
        f"the interval ends below {math.ceil(100 * main.high)} point, so it rules out a gain of "
        f'{100 * main.claim.reported:.1f} points in this setting, and the table says "{main.replication}"',
        f"noise changes Dice by {main.estimate:+.3f} and {second_source.estimate:+.3f}, which we cannot tell from "
        "zero, where "
        f"{main.claim.reported:+.3f} was reported",
        f"`lung_xray` has {main.groups} test patients",
    )
    assert judge_difference(rows, "rcca", "rcca_15").low > main.high
    assert_states(5, "Augmentation and more labelled images both do more")
    ((epochs, size),) = rows[["epochs", "size"]].drop_duplicates().to_numpy()
    assert_states(5, f"We train for the same {epochs} epochs", f"other images, at {size} pixels a side")


def test_chapter_5_second_source_statements_match_results(get_rows, get_verdicts, assert_states):
    *_, within, across = get_verdicts(5)
    assert (within.word, within.replication, across.word) == ("inconclusive", "not replicated", "inconclusive")
    assert (within.data, across.data) == ("nlm_xray", "lung_xray")
    rows = get_rows(5).query("data == 'nlm_xray'").eval("dice = 2 * overlap / (predicted + actual)")
    by_seed = rows.pivot_table("dice", index="seed", columns=["arm", "split"])
    plain, noisy = by_seed["nlm_rcca"], by_seed["nlm_rcca_noise"]
    assert plain["external"].std() > 3 * plain["test"].std()
    assert_states(
        5,
        f"The change of source costs {100 * (plain['test'] - plain['external']).mean():.0f} points",
        f"noise helps in {(noisy > plain)['external'].sum()} seeds of {across.seeds}, but the seeds also differ",
        f"its interval ends below {math.ceil(1000 * within.high) / 10} points, though from a baseline of "
        f"{plain['test'].mean():.3f}",
        f"noise gains {100 * across.estimate:.1f} points, with an interval from {100 * across.low:+.1f} to "
        f"{100 * across.high:+.1f}",
    )


def test_chapter_5_second_claim_follows_from_the_stated_gains(get_rows, get_verdicts, assert_states):
    """The gains are recomputed from the pixel counts, without `judge`, over the seeds that all four arms have."""
    rows = get_rows(5).query("split == 'test'").eval("dice = 2 * overlap / (predicted + actual)")
    by_seed = rows.pivot_table("dice", index="seed", columns="arm")
    means = by_seed[["rcca_15", "rcca_noise_15", "rcca", "rcca_noise"]].dropna().mean()
    small_gain, large_gain = means["rcca_noise_15"] - means["rcca_15"], means["rcca_noise"] - means["rcca"]
    verdict = get_verdicts(5)[1]
    assert verdict.seeds == len(attention_regularisation.OTHER_SEEDS), "the chapter's table uses OTHER_SEEDS"
    assert math.isclose(verdict.estimate, small_gain - large_gain)
    assert_states(5, f"The second claim's {verdict.estimate:+.4f} is {small_gain:.5f} less {large_gain:.5f}")


def test_chapter_5_training_size_statements_match_results(get_rows, assert_states):
    small, medium, large = (
        judge_difference(get_rows(5), f"rcca_noise{end}", f"rcca{end}") for end in ("_15", "_30", "")
    )
    assert min(small.estimate, large.estimate) > 0 and -0.001 < medium.high < 0
    assert_states(
        5,
        f"We find no trend. At 30 images noise even costs {-100 * medium.estimate:.1f} points, with a confidence "
        "interval that just excludes zero",
        "neither 15 nor 60 shows a loss",
    )
