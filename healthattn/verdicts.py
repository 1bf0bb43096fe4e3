"""From recorded rows to a verdict on a claim: a paired confidence interval over seeds and groups."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import special

RESAMPLES = 2_000
MIN_SEEDS = 3
MIN_GROUPS = 10
NO_LOSS_MARGIN = 0.01

Metric = Callable[[pd.DataFrame, NDArray], NDArray]


@dataclass(frozen=True)
class Claim:
    """A statement about a difference between arms of a sweep.

    Attributes:
        text: the claim in words.
        contrast: the weight of each arm's score in the difference, such as {"new": 1, "old": -1}.
        metric: maps one run's N rows, and (R, N) counts of how often each was drawn, to R scores; higher is better.
        reported: the difference that the dissertation gives, if it gives one.
        no_loss: whether the claim is "no worse than" instead of "better than".
        split: the part of the data that it is judged on. "external" is a second data set. "validation" repeats a
            published procedure that we would not choose ourselves, and the claim's text should say so.
        trained: whether it is about trained models, which differ from seed to seed. If not, one seed gives a verdict.
        subset: a pandas query that selects the rows which it is about, so that no other group counts as evidence.
    """

    text: str
    contrast: Mapping[str, float]
    metric: Metric
    reported: float | None = None
    no_loss: bool = False
    split: str = "test"
    trained: bool = True
    subset: str = ""


@dataclass(frozen=True)
class Verdict:
    """Our estimate of a claim's difference, its 95 % confidence interval, and the seeds, groups and data behind them.

    `seed_variance` and `group_variance` are the two parts of the estimate's variance; see `judge`.
    """

    claim: Claim
    estimate: float
    low: float
    high: float
    seeds: int
    groups: int
    data: str = ""
    seed_variance: float = 0.0
    group_variance: float = 0.0

    @property
    def word(self) -> str:
        """Supported, contradicted or inconclusive, as the interval lies above, below or across the threshold.

        It is "not tested" if the arms never differed, and "no verdict" for a trained model with under three seeds.
        """
        if self.claim.trained and self.seeds < MIN_SEEDS:
            return "no verdict"
        if self.low == self.high == 0:
            return "not tested"
        threshold = -NO_LOSS_MARGIN if self.claim.no_loss else 0.0
        return "supported" if self.low > threshold else "contradicted" if self.high < threshold else "inconclusive"

    @property
    def replication(self) -> str | None:
        """Whether the reported difference held; None if there is none, or no verdict.

        An interval that excludes 0 is "replicated" if it holds the reported difference, and otherwise "smaller",
        "larger" or "opposite". One that holds 0 is "underpowered" if it holds the reported difference too, and
        otherwise "not replicated". A "no loss" claim follows `word`. The two questions, signal and consistency, are
        those of LeBel et al., Meta-Psychology 3, 2019; the labels are ours.
        """
        if self.word == "not tested":
            return self.word
        if (reported := self.claim.reported) is None or self.word == "no verdict":
            return None
        if self.claim.no_loss:
            return {"supported": "replicated", "contradicted": "opposite", "inconclusive": "underpowered"}[self.word]
        if self.word == "inconclusive":
            return "underpowered" if self.holds_reported else "not replicated"
        if self.holds_reported:
            return "replicated"
        if self.estimate * reported < 0:
            return "opposite"
        return "smaller" if abs(self.estimate) < abs(reported) else "larger"

    @property
    def holds_reported(self) -> bool | None:
        """Whether the interval holds the reported difference; None where there is none."""
        return None if self.claim.reported is None else bool(self.low <= self.claim.reported <= self.high)

    @property
    def rough(self) -> bool:
        """Whether there are too few groups to trust the interval's ends."""
        return self.groups < MIN_GROUPS

    def __str__(self) -> str:
        interval = f"{'rough ' * self.rough}95 % confidence interval {self.low:+.4f} to {self.high:+.4f}"
        basis = f"{self.seeds} seeds, {self.groups} groups{f' of {self.data}' * bool(self.data)}"
        replication = f"; replication: {self.replication}" if self.replication not in (None, self.word) else ""
        return f"{self.claim.text}: {self.word} ({self.estimate:+.4f}, {interval}; {basis}){replication}"


def compute_degrees_of_freedom(seed_variance: ArrayLike, group_variance: ArrayLike, seeds: int, groups: int) -> NDArray:
    """Satterthwaite's degrees of freedom for the sum of the two variances, element by element."""
    variances = np.stack(np.broadcast_arrays(seed_variance, group_variance), axis=-1)
    with np.errstate(invalid="ignore"):
        fractions = np.nan_to_num(variances / variances.sum(axis=-1, keepdims=True), nan=0.5)
    return 1 / (fractions**2 / np.maximum([seeds - 1, groups - 1], 1)).sum(axis=-1)


def compute_half_width(seed_variance: ArrayLike, group_variance: ArrayLike, seeds: int, groups: int) -> NDArray:
    """Half the width of the 95 % confidence interval: t x sqrt(seed_variance + group_variance)."""
    degrees = compute_degrees_of_freedom(seed_variance, group_variance, seeds, groups)
    return special.stdtrit(degrees, 0.975) * np.sqrt(np.add(seed_variance, group_variance))


@functools.lru_cache(maxsize=2)
def _draw_resamples(size: int) -> NDArray:
    """(size, 1 + RESAMPLES) counts. The first column takes every group once, and so gives the estimate."""
    counts = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), RESAMPLES)
    return np.vstack([np.ones(size), counts]).T.copy()


def judge(claim: Claim, rows: pd.DataFrame) -> Verdict:
    """Test `claim` on the rows of a sweep, which need the columns `arm`, `seed`, `split` and `group`.

    The estimate is the mean of the paired difference over the S seeds that every arm has. Its variance has two parts:

    - from the seeds: the sample variance of the S differences, over S, with S - 1 degrees of freedom;
    - from the G groups (patients, say): the variance of the estimate over bootstrap resamples of the groups, the same
      for every arm and seed, times G / (G - 1), with G - 1 degrees of freedom. A resample on which the metric is
      undefined, as an AUC is without a positive case, is left out.

    The confidence interval is the estimate plus or minus `compute_half_width`.
    """
    rows = rows[(rows["split"] == claim.split) & rows["arm"].isin(list(claim.contrast))]
    rows = rows.query(claim.subset) if claim.subset else rows
    seeds = sorted(set.intersection(*(set(rows.loc[rows["arm"] == arm, "seed"]) for arm in claim.contrast)))
    if not seeds:
        raise ValueError(f"the arms {list(claim.contrast)} have no {claim.split} rows with a seed in common")
    if "data_checksum" in rows and rows.groupby("arm")["data_checksum"].agg(frozenset).nunique() > 1:
        raise ValueError(f"the arms {list(claim.contrast)} were run on different data, so they cannot be paired")
    groups = pd.Index(sorted(set(rows["group"])))
    group_counts, differences = _draw_resamples(len(groups)), np.zeros((len(seeds), 1 + RESAMPLES))
    for arm, weight in claim.contrast.items():
        for index, seed in enumerate(seeds):
            one_run = rows[(rows["arm"] == arm) & (rows["seed"] == seed)]
            if one_run["group"].nunique() != len(groups):
                raise ValueError(f"arm {arm!r}, seed {seed} was not tested on every group, so it cannot be paired")
            scores = claim.metric(one_run, group_counts[groups.get_indexer(one_run["group"])].T)
            differences[index] += weight * scores
    if np.isnan(estimate := float(differences[:, 0].mean())):
        raise ValueError(f"the metric of {claim.text!r} is undefined on these rows")
    sizes = len(seeds), len(groups)
    seed_variance = float(differences[:, 0].var(ddof=1) / len(seeds)) if len(seeds) > 1 else 0.0
    group_variance = float(np.nanvar(differences[:, 1:].mean(axis=0)) * len(groups) / max(len(groups) - 1, 1))
    half_width = float(compute_half_width(seed_variance, group_variance, *sizes))
    sources = set(rows.get("external_data" if claim.split == "external" else "data", ()))
    data = " and ".join(sorted({PurePath(name).name for name in sources}))
    bounds = estimate - half_width, estimate + half_width
    return Verdict(claim, estimate, *bounds, *sizes, data, seed_variance, group_variance)
