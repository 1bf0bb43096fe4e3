"""The prose of chapter 4 matches the recorded results."""

import pandas as pd
import pytest
from scipy import stats

from healthattn import results
from healthattn.corner_cases import find_corner_cases, least_loss_records, outlier_epochs
from healthattn.experiments import corner_case_claims, corner_cases, segmentation
from healthattn.experiments.corner_case_claims import JUDGED_ARM, pivot_by_case


def test_chapter_4_lung_statements_match_results(get_rows, assert_states):
    rows = get_rows(5).query("arm == 'rcca' and seed == 0").set_index("case")
    lungs = segmentation.case_dice(rows).sort_values().to_frame()
    assert_states(4, f"the {len(lungs)} held-out X-rays")

    one_lung_cases = {"acute-respiratory-distress-syndrome-ards-1.jpg", "covid-19-pneumonia-12.jpg"}
    assert set(lungs.index[:2]) == one_lung_cases and find_corner_cases(lungs) == list(lungs.index[:3])
    assert set(find_corner_cases(lungs, "ecod")) == one_lung_cases | set(lungs.index[-2:])
    assert_states(
        4,
        "both rules find the two worst images. The default rule adds the third worst, and ECOD adds the two best",
        "The two worst have a lesson of their own. Each has only one lung annotated",
    )


@pytest.mark.parametrize("seed", corner_cases.SEEDS)
def test_chapter_4_detection_statements_match_results(seed, get_rows, assert_states):
    runs = get_rows(4).query("arm == 'unet' and split == 'validation'").groupby("seed")
    minima = [pivot_by_case(run).mean(axis=1).min() for _, run in runs]
    scores = pivot_by_case(rows := runs.get_group(seed))
    means = scores.mean(axis=1)
    assert_states(
        4,
        f"Each of the first {len(runs)} U-Nets has a mean Dice of {means.mean():.2f}, and behind it a volume that "
        f"scores {min(minima):.2f} to {max(minima):.2f}",
    )

    by_ecod, by_default = find_corner_cases(scores, "ecod"), find_corner_cases(scores)
    ranks = set(means.rank()[by_ecod])
    assert {1, 40} <= ranks and 3 not in ranks
    assert_states(
        4,
        "ECOD finds that volume every time. But it also flags the best volume every time, and it never flags the "
        "third worst",
    )
    assert set(find_corner_cases(pivot_by_case(rows, score="jaccard"), "ecod")) == set(by_ecod)
    assert_states(4, "Jaccard needs no column")
    assert {1, 2, 3, 4} <= set(means.rank()[by_default]) <= set(range(21))
    assert_states(4, "The default rule flags the four worst in every run, and nothing from the better half")
    assert sum(case.endswith("_ED") for case in by_default) <= 1
    assert_states(4, "Nearly all the volumes that it flags are at end-systole")
    assert "patient057_ES" not in by_default and 10 < means.rank()["patient057_ES"] < 30
    assert_states(4, "Patient 57 is an ordinary case for our networks")


def test_chapter_4_saunet_statements_match_results(get_rows, assert_states):
    rows = get_rows(4).query("arm == 'saunet' and split == 'validation'")
    scores = pivot_by_case(rows)
    means, (epoch,), (epoch_count,) = scores.mean(axis=1), set(rows["epoch"]), set(rows["epochs"])
    assert epoch == epoch_count
    assert_states(
        4,
        f"a mean of {means.mean():.2f}, and a worst volume of {means.min():.2f}",
        f"Our whole SAUNet ran once, for {epoch_count} epochs",
    )
    by_ecod, by_default = (sorted(means.rank()[find_corner_cases(scores, rule)]) for rule in ("ecod", "robust"))
    assert by_ecod[0] > 1 and by_ecod[2] >= 20 and by_default[:5] == [1, 2, 3, 4, 5]
    assert_states(
        4,
        f"ECOD misses its worst volume, and spends {sum(rank >= 20 for rank in by_ecod)} of its {len(by_ecod)} flags "
        "on volumes from the middle and the better half",
        "The default rule finds the five worst",
    )


def test_chapter_4_long_run_detection_statements_match_results(get_rows, assert_states):
    runs = get_rows(4).query("arm == @JUDGED_ARM and split == 'validation'").groupby("seed")
    tables = [pivot_by_case(run) for _, run in runs]
    means, minima = (sorted(table.mean(axis=1).agg(name) for table in tables) for name in ("mean", "min"))
    assert all(table.mean(axis=1).idxmin() in find_corner_cases(table) for table in tables)
    counts = pd.concat(
        {arm: corner_case_claims.count_outlier_flags(get_rows(4), arm) for arm in set(get_rows(4)["arm"])}
    )
    unets, (flag_count,), (case_count,) = counts.drop("saunet"), set(counts["flags"]), set(counts["cases"])
    assert_states(
        4,
        f"behind means of {means[0]:.2f} to {means[-1]:.2f}, the worst volume scores {minima[0]:.2f} to "
        f"{minima[-1]:.2f}",
        f"ECOD misses it in {(~counts['worst'][JUDGED_ARM]).sum()} run, and the default rule in none",
        f"It flagged that volume in {unets['worst'].sum()} of {len(unets)} runs, each time as 1 of {flag_count} "
        f"flags among {case_count} volumes",
        f"ECOD flagged the worst volume for {counts['worst'].sum()} of our {len(counts)} networks, and the best for "
        f"{counts['best'].sum()}",
    )


def test_chapter_4_checkpoint_statements_match_results(get_rows, get_verdicts, assert_states):
    rows, choices, candidate_counts, flagged_epochs = get_rows(4).query("arm == @JUDGED_ARM"), [], [], []
    for seed, history in results.recorded(4).curves.query("arm == @JUDGED_ARM").groupby("seed"):
        choices.append(chosen := corner_cases.choose_checkpoints(history))
        assert rows[rows["seed"] == seed].groupby("checkpoint")["epoch"].first().to_dict() == chosen
        records = least_loss_records(history.groupby("epoch")["validation_loss"].mean())
        curves = corner_cases.get_dice_curves(history).loc[records]
        corner_case = curves.loc[records[-1]].mean(axis=1).idxmin()
        flagged_epochs += (epochs := outlier_epochs(curves, corner_case))
        assert all(epoch <= 3 or epoch == curves.mean(axis=1)[:, corner_case].idxmax() for epoch in epochs)
        candidate_counts.append(len(records))
    early_count = sum(epoch <= 3 for epoch in flagged_epochs)
    acted_counts = {rule: sum(chosen[rule] != chosen["least_loss"] for chosen in choices) for rule in choices[0]}
    short_runs = [corner_case_claims.count_changed_checkpoints(get_rows(4), arm=arm) for arm in ("unet", "saunet")]
    assert not any(changed_count for changed_count, _ in short_runs)
    *balanced, worst_tenth, mean = get_verdicts(4)
    assert {(verdict.word, verdict.replication) for verdict in balanced} == {("not tested", "not tested")}
    assert worst_tenth.word == mean.word == "inconclusive"
    reported_collapse = corner_case_claims.REPORTED.sort_index().loc["dice", "least_loss", "corner"].mean()
    required_runs = next(count for count in range(100) if stats.binom.sf(2, count, 0.1) >= 0.8)
    assert_states(
        4,
        "The balanced checkpoint is not tested",
        f"It acted in {acted_counts['balanced']} of {len(choices)} runs of {rows['epochs'].max()} epochs, and in none "
        f"of the {sum(run_count for _, run_count in short_runs)} shorter ones",
        f"the {len(balanced)} differences are exactly zero",
        f"{min(candidate_counts)} to {max(candidate_counts)} candidate checkpoints",
        f"one volume's mean Dice fell to {reported_collapse:.2f}",
        f"of the {len(flagged_epochs)} epochs that ECOD flagged, {early_count} were among the first three",
        f"The other {len(flagged_epochs) - early_count} were the candidates at which the corner case did best",
        f"a rate of {100 * (1 - 0.05 ** (1 / len(choices))):.0f} % would still give {len(choices)} misses",
        f"it takes {required_runs} runs",
        f"choosing another epoch in {acted_counts['worst_case']} of the {len(choices)} runs",
        "It brought new patients no gain that we can detect",
        f"U-Nets of width {rows['width'].max()} at {rows['size'].max()} pixels",
    )
