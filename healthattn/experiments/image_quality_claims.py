"""Chapter 7's claims: whether the pattern of each reported table recurs, and whether the scores are useful.

The two differ. In Table 7.2 the blur score falls as blur rises, so a falling score reproduces the table and is no use.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from healthattn.metrics.restoration import AXES
from healthattn.verdicts import Claim

# Ends the text of a claim that depends on a restorer's settings which we could not check against a reported table.
OUR_READING = " (our reading)"


def _make_table(piqe: list[float], restored: list[float], score: list[float]) -> pd.DataFrame:
    return pd.DataFrame({"piqe": piqe, "restored": restored, "score": score}, index=range(1, 6))


# By level: PIQE before and after restoring (rounded to two decimals), and NR-PSIM. Dissertation, Tables 7.1 to 7.4.
REPORTED = {
    "7.1": _make_table(
        [33.57, 40.74, 48.35, 55.64, 61.12], [25.27, 21.89, 16.30, 12.99, 10.09], [0.238, 0.259, 0.299, 0.346, 0.432]
    ),
    "7.2": _make_table(
        [24.50, 35.10, 55.19, 83.63, 92.25], [21.41, 26.93, 51.57, 83.17, 83.90], [0.040, 0.028, 0.009, 0.002, 0.002]
    ),
    "7.3": _make_table(
        [19.88, 21.07, 20.49, 27.19, 19.40], [19.19, 20.95, 20.32, 25.89, 19.37], [0.644, 0.683, 0.626, 0.714, 0.605]
    ),
    "7.4": _make_table(
        [78.73, 80.94, 84.65, 90.08, 91.40], [33.17, 39.53, 42.04, 54.15, 67.88], [0.079, 0.129, 0.166, 0.226, 0.248]
    ),
}


def spearman(first: pd.Series, second: pd.Series) -> float:
    """The correlation of two series' ranks. One that never changes follows nothing, and gives 0."""
    return float(first.rank().corr(second.rank())) if first.nunique() > 1 and second.nunique() > 1 else 0.0


def compute_rank_correlation(rows: pd.DataFrame, score: str, axis: str, against: str | None = None) -> pd.Series:
    """For each image, `spearman` over one distortion's five copies between `score` and the level, or `against`."""
    ladders = rows[rows["distortion"] == axis].groupby("group")
    return pd.Series({image: spearman(ladder[score], ladder[against or axis]) for image, ladder in ladders})


def count_monotonic_images(rows: pd.DataFrame, score: str, axis: str) -> tuple[int, int]:
    """In how many images of a sweep `score` rises at every level of one distortion, and how many images there are."""
    correlations = compute_rank_correlation(rows[rows["arm"] == "ladders"], score, axis)
    return int(np.isclose(correlations, 1).sum()), len(correlations)


def describe_adaptive_scores(rows: pd.DataFrame) -> str:
    """One sentence of counts. These scores are no `Claim`: if every image agrees, a bootstrap has no variance."""
    counts = ("{} of {} images for {}".format(*count_monotonic_images(rows, f"adaptive_{a}", a), a) for a in AXES)
    return "With our adaptive restorers, the score rises at every level in {}, {} and {}.".format(*counts)


def _make_claim(
    text: str, correlate: Callable[[pd.DataFrame], pd.Series], reported: float | None = None, subset: str = ""
) -> Claim:
    """The claim that the mean of `correlate`, which gives a rank correlation for each image, is above 0."""

    def compute_mean_correlation(rows: pd.DataFrame, weights: NDArray) -> NDArray[np.float64]:
        first = ~rows["group"].duplicated().to_numpy()  # all of an image's rows are drawn together
        return weights[:, first] @ correlate(rows)[rows["group"][first]].to_numpy() / weights[:, first].sum(axis=1)

    return Claim(text, {"ladders": 1}, compute_mean_correlation, reported, trained=False, subset=subset)


def _correlate_published(rows: pd.DataFrame, axis: str, against: str | None = None) -> pd.Series:
    return compute_rank_correlation(rows, f"published_{axis}", axis, against)


def _correlate_reported(table: str) -> float:
    return spearman(REPORTED[table]["score"], REPORTED[table].index.to_series())


# Each table is of one image, so `reported` is one image's rank correlation and ours is a mean over images.
CLAIMS = (
    _make_claim(
        "The noise score rises with noise, as in Table 7.1",
        lambda rows: _correlate_published(rows, "noise"),
        _correlate_reported("7.1"),
    ),
    _make_claim(
        "The blur score falls as blur rises, as in Table 7.2",
        lambda rows: -_correlate_published(rows, "blur"),
        -_correlate_reported("7.2"),
    ),
    # Section 7.3.2 says that TID2013's contrast levels are not in order, and compares the score with PIQE instead.
    _make_claim(
        f"The contrast score follows PIQE, as in Table 7.3{OUR_READING}",
        lambda rows: _correlate_published(rows, "contrast", against="piqe"),
        spearman(REPORTED["7.3"]["score"], REPORTED["7.3"]["piqe"]),
    ),
    _make_claim(
        f"On brain MR the blur score rises with blur, as in Table 7.4{OUR_READING}",
        lambda rows: _correlate_published(rows, "blur"),
        _correlate_reported("7.4"),
        subset="data == 'brain_mr'",
    ),
)
FURTHER_CLAIMS = (
    _make_claim("The published blur score can warn of blur", lambda rows: _correlate_published(rows, "blur")),
    _make_claim(
        f"The published contrast score can warn of low contrast{OUR_READING}",
        lambda rows: _correlate_published(rows, "contrast"),
    ),
)
