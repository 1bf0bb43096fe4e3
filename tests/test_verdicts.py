from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from healthattn import power
from healthattn.experiments import series
from healthattn.experiments.segmentation import mean_dice
from healthattn.verdicts import Claim, Verdict, judge


def compute_mean_score(rows, weights):
    return weights @ rows["score"].to_numpy() / weights.sum(axis=1)


BETTER = Claim("new beats old", {"new": 1, "old": -1}, compute_mean_score)


def make_rows(**arms):
    """Test rows from a (seeds, groups) array of scores for each arm."""
    return pd.DataFrame(
        {"arm": arm, "seed": seed, "group": f"g{group}", "split": "test", "score": score}
        for arm, scores in arms.items()
        for (seed, group), score in np.ndenumerate(scores)
    )


def test_variation_common_to_both_arms_cancels():
    old = np.random.default_rng(0).normal(size=(5, 12))
    verdict = judge(BETTER, make_rows(old=old, new=old + 0.01))
    assert [verdict.low, verdict.estimate, verdict.high] == pytest.approx([0.01] * 3)


@pytest.mark.parametrize("shape", [(1, 15), (15, 1)], ids=["over groups", "over seeds"])
def test_confidence_interval_matches_scipy_over_groups_and_seeds(shape):
    gains = np.random.default_rng(1).normal(size=15)
    verdict = judge(BETTER, make_rows(old=np.zeros((15, 15)), new=np.broadcast_to(gains.reshape(shape), (15, 15))))
    expected = stats.ttest_1samp(gains, 0).confidence_interval()
    assert verdict.estimate == pytest.approx(gains.mean())
    assert [verdict.low, verdict.high] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("groups", [4, 14, 200])
def test_confidence_interval_covers_a_zero_effect(seeds, groups):
    rates = power.simulate_false_verdicts(seeds, groups)
    assert 0.01 < rates["both"] <= 0.08 < max(rates["seeds only"], rates["groups only"])


def test_judge_gives_few_false_verdicts_with_few_seeds_and_groups():
    rng, rows = np.random.default_rng(0), make_rows(new=np.zeros((3, 4)))
    claim = Claim("", {"new": 1}, compute_mean_score)
    studies = rng.normal(size=(200, 3, 1)) + rng.normal(size=(200, 1, 4)) + rng.normal(size=(200, 3, 4))
    words = [judge(claim, rows.assign(score=study.ravel())).word for study in studies]
    assert 0.92 <= words.count("inconclusive") / len(words) < 1


@pytest.mark.parametrize(
    ("low", "high", "reported", "no_loss", "replication"),
    [
        (0.01, 0.03, 0.02, False, "replicated"),
        (0.001, 0.01, 0.02, False, "smaller"),
        (0.03, 0.05, 0.02, False, "larger"),
        (-0.03, -0.01, 0.02, False, "opposite"),
        (-0.05, -0.03, -0.02, False, "larger"),
        (-0.01, 0.03, 0.02, False, "underpowered"),
        (-0.01, 0.01, 0.02, False, "not replicated"),
        (0.01, 0.03, None, False, None),
        (-0.005, -0.001, 0.0, True, "replicated"),
        (-0.03, -0.02, 0.0, True, "opposite"),
        (-0.03, -0.005, 0.0, True, "underpowered"),
    ],
)
def test_replication_follows_interval_and_reported_gain(low, high, reported, no_loss, replication):
    claim = Claim("", {}, compute_mean_score, reported, no_loss)
    assert Verdict(claim, (low + high) / 2, low, high, 3, 10).replication == replication


def test_identical_arms_are_not_tested():
    scores = np.random.default_rng(0).normal(size=(3, 10))
    verdict = judge(BETTER, make_rows(old=scores, new=scores))
    assert verdict.word == verdict.replication == "not tested"


def test_power_matches_the_one_sample_t_test():
    """Cohen's d of 0.5 needs 34 pairs for 80 % power at the two-sided 5 % level."""
    claim = Claim("", {}, compute_mean_score, reported=0.5)
    assert power.find_required_size(Verdict(claim, 0, -1, 1, 5, 10, seed_variance=1 / 5)) == (34, 10)
    assert power.find_required_size(Verdict(claim, 0, -1, 1, 5, 10, group_variance=1 / 10))[1] == 34


def test_required_size_exceeds_the_usual_seed_limit_if_no_number_of_groups_is_enough():
    verdict = Verdict(Claim("", {}, compute_mean_score, reported=0.1), 0, -1, 1, 5, 10, "", 1 / 5, 1 / 10)
    seeds, groups = power.find_required_size(verdict)
    assert seeds > power.MAX_SEEDS
    assert 1 / seeds + 1 / groups == pytest.approx((0.1 / (1.960 + 0.842)) ** 2, rel=0.03)  # the normal approximation


def test_groups_outside_the_subset_are_not_evidence():
    rows = make_rows(old=np.zeros((3, 12)), new=np.random.default_rng(3).normal(size=(3, 12)))
    actual = judge(replace(BETTER, subset="group < 'g5'"), rows)
    assert replace(actual, claim=BETTER) == judge(BETTER, rows[rows["group"] < "g5"]) and actual.groups == 7


def test_verdict_names_the_data_without_its_parent_directories():
    rows = make_rows(old=np.zeros((3, 12)), new=np.ones((3, 12))).assign(data="/home/reader/study/scans")
    assert judge(BETTER, rows).data == "scans"


def test_repeated_patient_rows_do_not_narrow_confidence_interval():
    rows = make_rows(old=np.zeros((3, 12)), new=np.random.default_rng(2).normal(size=(3, 12)))
    once, five_times = judge(BETTER, rows), judge(BETTER, pd.concat([rows] * 5))
    assert (five_times.low, five_times.high) == pytest.approx((once.low, once.high))


def test_validation_rows_and_unpaired_seeds_are_ignored():
    rows = make_rows(old=np.zeros((3, 10)), new=np.vstack([np.ones((3, 10)), np.full((2, 10), 50)]))
    verdict = judge(BETTER, pd.concat([rows, rows.assign(split="validation", score=-9)]))
    assert (verdict.estimate, verdict.seeds, verdict.groups, verdict.rough) == (pytest.approx(1), 3, 10, False)


def test_arms_tested_on_different_groups_are_refused():
    with pytest.raises(ValueError, match="cannot be paired"):
        judge(BETTER, make_rows(old=np.zeros((3, 9)), new=np.zeros((3, 10))))


@pytest.mark.parametrize(
    ("low", "high", "no_loss", "seeds", "word"),
    [
        (0.001, 0.02, False, 3, "supported"),
        (-0.02, -0.001, False, 3, "contradicted"),
        (0.0, 0.02, False, 3, "inconclusive"),
        (0.001, 0.02, False, 2, "no verdict"),
        (-0.009, -0.001, True, 3, "supported"),
        (-0.03, -0.011, True, 3, "contradicted"),
        (-0.03, 0.03, True, 3, "inconclusive"),
    ],
)
def test_verdict_word_follows_confidence_interval(low, high, no_loss, seeds, word):
    verdict = Verdict(Claim("", {}, compute_mean_score, reported=0.024, no_loss=no_loss), 0, low, high, seeds, groups=9)
    assert verdict.word == word
    assert verdict.holds_reported == (high > 0.024)
    assert "rough" in str(verdict)


def test_mean_dice_weighs_each_image_by_its_draws():
    rows = pd.DataFrame({"overlap": [1, 3, 0], "predicted": [2, 3, 0], "actual": [2, 3, 0]})  # 0.5, 1 and absent
    assert mean_dice(rows, np.array([[1, 1, 1], [3, 1, 0]])) == pytest.approx([0.75, 0.625])


def test_rare_outcome_gets_confidence_interval():
    patients = pd.DataFrame({"group": range(20), "label": [1] * 3 + [0] * 17, "split": "test"})
    arms = {"right": patients["label"], "wrong": 1 - patients["label"]}
    rows = pd.concat(patients.assign(arm=a, seed=seed, probability=p) for a, p in arms.items() for seed in range(3))
    verdict = judge(claim := Claim("", {"right": 1, "wrong": -1}, series.compute_metric), rows)
    assert (verdict.word, verdict.low) == ("supported", pytest.approx(1))
    with pytest.raises(ValueError, match="undefined"):
        judge(claim, rows.assign(label=0))
