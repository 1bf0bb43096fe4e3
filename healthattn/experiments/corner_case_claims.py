"""Chapter 4's claims, and counts where no interval applies. The rows are those of `corner_cases.CornerCaseTask`."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from healthattn.corner_cases import find_corner_cases
from healthattn.experiments.segmentation import case_dice, mean_dice
from healthattn.verdicts import Claim, Metric

WORST_FRACTION = 0.1
JUDGED_ARM = "unet_180"  # the one with the published schedule

# Dissertation, Tables 4.1 to 4.5: (score, checkpoint) -> the validation set's mean, and patient 57 at end-systole.
REPORTED = pd.DataFrame(
    [
        ("dice", "least_loss", "mean", 0.833, 0.848, 0.912),
        ("dice", "least_loss", "corner", 0.201, 0.441, 0.351),
        ("dice", "balanced", "mean", 0.856, 0.863, 0.925),
        ("dice", "balanced", "corner", 0.662, 0.822, 0.798),
        ("dice", "best_iou", "mean", 0.848, 0.844, 0.899),
        ("jaccard", "least_loss", "mean", 0.731, 0.745, 0.849),
        ("jaccard", "least_loss", "corner", 0.112, 0.283, 0.213),
        ("bahd", "least_loss", "mean", 0.851, 0.218, 0.152),
        ("bahd", "least_loss", "corner", 24.177, 1.689, 1.938),
    ],
    columns=["score", "checkpoint", "of", "RV", "MYO", "LV"],
).set_index(["score", "checkpoint", "of"])


def pivot_by_case(rows: pd.DataFrame, checkpoint: str = "least_loss", score: str = "dice") -> pd.DataFrame:
    """One run's and one split's `score` ("dice", "jaccard" or "bahd"): a row for each case, a column for each label."""
    rows = rows[rows["checkpoint"] == checkpoint].assign(dice=case_dice, jaccard=lambda r: r["dice"] / (2 - r["dice"]))
    return rows.pivot(index="case", columns="label", values=score)


def _group_validation_runs(rows: pd.DataFrame, arm: str) -> Iterable[tuple[Hashable, pd.DataFrame]]:
    return rows[(rows["arm"] == arm) & (rows["split"] == "validation")].groupby("seed")


def count_outlier_flags(rows: pd.DataFrame, arm: str = JUDGED_ARM) -> pd.DataFrame:
    """What ECOD flags among the validation cases of each of a sweep's runs, at the least-loss checkpoint.

    This is no `Claim`: the number of flags follows from the contamination, so it has no sampling variance.

    Returns:
        By seed, the numbers of `cases` and of `flags`, and whether the `worst` and the `best` case are flagged.
    """
    counts = {}
    for seed, run in _group_validation_runs(rows, arm):
        scores = pivot_by_case(run)
        flagged, means = find_corner_cases(scores.fillna(1), "ecod"), scores.mean(axis=1)
        counts[seed] = len(scores), len(flagged), means.idxmin() in flagged, means.idxmax() in flagged
    return pd.DataFrame(counts.values(), pd.Index(counts, name="seed"), ["cases", "flags", "worst", "best"])


def _format_range(values: pd.Series) -> str:
    return " to ".join(map(str, sorted({values.min(), values.max()})))


def describe_outlier_flags(rows: pd.DataFrame, arm: str = JUDGED_ARM) -> str:
    """`count_outlier_flags` in one sentence. The dissertation reports one flag, on the worst case."""
    counts = count_outlier_flags(rows, arm)
    return (
        f"ECOD flagged the worst volume in {counts['worst'].sum()} of {len(counts)} runs and the best in "
        f"{counts['best'].sum()}, with {_format_range(counts['flags'])} of {_format_range(counts['cases'])} volumes "
        "flagged in each, where the dissertation reports one."
    )


def count_changed_checkpoints(
    rows: pd.DataFrame, checkpoint: str = "balanced", arm: str = JUDGED_ARM
) -> tuple[int, int]:
    """In how many of a sweep's runs the rule `checkpoint` left the least-loss epoch, and how many runs there are."""
    epochs = [run.groupby("checkpoint")["epoch"].first() for _, run in _group_validation_runs(rows, arm)]
    return sum(int(chosen[checkpoint] != chosen["least_loss"]) for chosen in epochs), len(epochs)


def describe_balanced_checkpoint(rows: pd.DataFrame, arm: str = JUDGED_ARM) -> str:
    """In one sentence, how often the balanced checkpoint acted, and on what schedule."""
    changed_count, run_count = count_changed_checkpoints(rows, "balanced", arm)
    epochs = _format_range(rows.loc[rows["arm"] == arm, "epochs"])
    return (
        f"The balanced checkpoint left the least-loss epoch in {changed_count} of {run_count} runs of {epochs} epochs."
    )


def compute_corner_case_gain(rows: pd.DataFrame, weights: NDArray) -> NDArray:
    """What the least-loss checkpoint's worst case gains at the balanced one. It is one case, so only seeds vary."""
    before, after = pivot_by_case(rows).mean(axis=1), pivot_by_case(rows, "balanced").mean(axis=1)
    return np.full(len(weights), (after - before)[before.idxmin()])


def worst_dice(rows: pd.DataFrame, weights: NDArray) -> NDArray:
    """Mean Dice of the worst tenth of the cases, selected again in each resample. The arguments are `mean_dice`'s."""
    cases = rows.assign(dice=case_dice, index=range(len(rows))).groupby("case").agg({"dice": "mean", "index": "first"})
    cases = cases.sort_values("dice")
    draw_counts = weights[:, cases["index"]]
    tenth = WORST_FRACTION * draw_counts.sum(axis=1, keepdims=True)
    counted = np.diff(np.minimum(draw_counts.cumsum(axis=1), tenth), axis=1, prepend=0)
    return counted @ cases["dice"].to_numpy() / tenth[:, 0]


def make_checkpoint_metric(metric: Metric, checkpoint: str) -> Metric:
    """A new metric: `metric` on the rows of one `checkpoint` rule."""

    def compute_metric(rows: pd.DataFrame, weights: NDArray) -> NDArray:
        selected = (rows["checkpoint"] == checkpoint).to_numpy()
        return metric(rows[selected], weights[:, selected])

    return compute_metric


def make_gain_metric(metric: Metric, checkpoint: str = "balanced") -> Metric:
    """A new metric: `metric` at `checkpoint`, less its value at the least-loss checkpoint of the same run."""
    new, old = (make_checkpoint_metric(metric, rule) for rule in (checkpoint, "least_loss"))
    return lambda rows, weights: new(rows, weights) - old(rows, weights)


def _get_reported_gain(of: str) -> float:
    return float((REPORTED.loc["dice", "balanced", of] - REPORTED.loc["dice", "least_loss", of]).mean())


_make_claim: Callable[..., Claim] = partial(Claim, contrast={JUDGED_ARM: 1})
_make_validation_claim = partial(_make_claim, split="validation")
CLAIMS = (
    _make_validation_claim(
        "Balancing helps the corner case that chose it",
        metric=compute_corner_case_gain,
        reported=_get_reported_gain("corner"),
    ),
    _make_validation_claim(
        "Balancing helps the mean of the cases that chose it",
        metric=make_gain_metric(mean_dice),
        reported=_get_reported_gain("mean"),
    ),
    _make_claim("Balancing helps the worst tenth of new patients", metric=make_gain_metric(worst_dice)),
    _make_claim(
        "Balancing helps the mean of new patients",
        metric=make_gain_metric(mean_dice),
        reported=_get_reported_gain("mean"),
    ),
)
FURTHER_CLAIMS = tuple(
    _make_claim(f"Our worst-case rule helps the {part} of new patients", metric=make_gain_metric(metric, "worst_case"))
    for part, metric in {"worst tenth": worst_dice, "mean": mean_dice}.items()
)
