"""Every verdict of the book in three levels of detail, computed from the recorded sweeps."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

import pandas as pd

from healthattn import power, results
from healthattn.experiments.registry import EXPERIMENTS
from healthattn.figures.captions import Captioned, add_caption
from healthattn.figures.evidence import format_difference, format_interval
from healthattn.verdicts import Claim, Verdict, judge


class Basis(NamedTuple):
    """What a verdict rests on: the data, how it stands to the dissertation's, and the score that is compared."""

    data: str
    relation: str
    score: str


SAME, PART, SUBSTITUTE = "the dissertation's data", "part of the dissertation's data", "a substitute"
# By the names of the data sets that a claim's runs were recorded on.
BASES = {
    ("acdc",): Basis("ACDC cardiac MR", SAME, "Dice"),
    ("lung_xray",): Basis("Chest X-rays", SUBSTITUTE, "Dice"),
    ("nlm_xray",): Basis("NLM chest X-rays", SUBSTITUTE, "Dice"),
    ("covid_ct",): Basis("COVID-19 CT", PART, "pooled Dice"),
    ("brain_mr", "photographs"): Basis("Photographs and brain MR", SUBSTITUTE, "rank correlation"),
    ("human_activity",): Basis("Human Activity", SAME, "accuracy"),
    ("physionet2012",): Basis("PhysioNet 2012", SAME, "ROC-AUC"),
    ("emotify",): Basis("Emotify music", SUBSTITUTE, "macro ROC-AUC"),
    ("emodb",): Basis("EmoDB speech", SUBSTITUTE, "unweighted accuracy"),
}


class Study(NamedTuple):
    """A chapter's line of the overview.

    Attributes:
        question, claim: the dissertation's research question, and its answer.
        subjects: a noun phrase for each primary claim, by its index in the chapter's `claims`.
        setup: how close our recorded experiment is to the dissertation's.
    """

    question: str
    claim: str
    subjects: dict[int, str]
    setup: str


STUDIES = {
    4: Study(
        "Whom does a good model fail?",
        "A balanced checkpoint repairs the corner case, and raises the mean.",
        {0: "the corner case's gain", 1: "the mean's gain"},
        "Same data; a smaller network, a quarter of the resolution, all 180 epochs",
    ),
    5: Study(
        "Can we learn from few labels?",
        "Noise inside attention improves lung segmentation.",
        {2: "the gain from noise"},
        "Other X-rays, from two sources; a fifth of the resolution, all 60 epochs",
    ),
    6: Study(
        "Does a network use the context?",
        "Attention improves lesion segmentation, and deformation adds to that.",
        {0: "attention's gain", 1: "deformation's gain"},
        "A fifth of the slices; 96 pixels, 100 of 500 epochs",
    ),
    7: Study(
        "Did the image get better?",
        "The distance to a restored copy follows each distortion.",
        {0: "the noise score's rise with noise", 1: "the blur score's fall with blur"},
        "Other images; the published restorers as we read them",
    ),
    8: Study(
        "How little can we measure?",
        "Training on fewer time points gains on Activity, and loses nothing on PhysioNet.",
        {0: "Activity's gain", 1: "PhysioNet's tie"},
        "Same data; narrower networks, 20 of 1,000 and 12 of 200 epochs",
    ),
    9: Study(
        "Can a network hear the whole phrase? In music",
        "Attention can replace the middle convolutions at no loss, but not all of them.",
        {0: "SA-VGG's tie with the baseline", 1: "the loss from attention everywhere"},
        "Other music, 400 clips; a narrower network on short excerpts",
    ),
    10: Study(
        "Can a network hear the whole phrase? In speech",
        "A GRU recognises emotion better with AReLU than with tanh.",
        {0: "AReLU's gain"},
        "Other speech, without dialogue; a narrower network",
    ),
}
FINDINGS = {
    "replicated": "held",
    "smaller": "is there, but smaller than reported",
    "larger": "is there, and larger than reported",
    "opposite": "went the other way in our set-up",
    "underpowered": "is undecided",
    "not replicated": "did not carry over at the reported size",
    "not tested": "was not tested, since the method never acted",
}


@dataclass(frozen=True)
class Entry:
    """One line of the scoreboard. `further` marks a question that the book added, and `primary` a headline claim."""

    chapter: int
    verdict: Verdict
    basis: Basis
    further: bool
    primary: bool = False


def judge_all_claims() -> list[Entry]:
    """Judge each chapter's `claims`, and then its `further_claims`, on its recorded rows. It takes some seconds."""
    entries = []
    for name, experiment in EXPERIMENTS.items():
        number = int(name[:2])
        rows = results.recorded(number).rows if experiment.claims else pd.DataFrame()
        for index, claim in enumerate((*experiment.claims, *experiment.further_claims)):
            claim_rows = rows[rows["arm"].isin(list(claim.contrast))]
            basis = BASES[tuple(sorted(claim_rows["data"].unique()))]
            is_further, is_primary = index >= len(experiment.claims), index in STUDIES[number].subjects
            entries.append(Entry(number, judge(claim, claim_rows), basis, is_further, is_primary))
    return entries


def judge_seed_subsets(claim: Claim, rows: pd.DataFrame, count: int) -> dict[tuple[int, ...], Verdict]:
    """The verdict with only `count` of the recorded seeds, for every choice of them."""
    rows = rows[rows["arm"].isin(list(claim.contrast))]
    seeds = sorted(set.intersection(*(set(arm["seed"]) for _, arm in rows.groupby("arm"))))
    return {chosen: judge(claim, rows[rows["seed"].isin(chosen)]) for chosen in itertools.combinations(seeds, count)}


def _link_chapter(chapter: int, text: str) -> str:
    (name,) = (name for name in EXPERIMENTS if int(name[:2]) == chapter)
    return f'<a href="{name}.html">{escape(text)}</a>'


def _render_table(columns: Iterable[str], body: str, caption: str) -> Captioned:
    head = "".join(f'<th scope="col" style="text-align: left">{name}</th>' for name in columns)
    table = f'<div style="overflow-x: auto"><table><thead><tr>{head}</tr></thead>{body}</table></div>'
    return add_caption(table, caption, "Recorded", "real data", credit="")


def _render_row(cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f'<td style="text-align: left">{cell}</td>' for cell in cells) + "</tr>"


def describe_finding(board: Iterable[Entry], chapter: int) -> str:
    """One sentence on the primary claims of `chapter`."""
    verdicts = [entry.verdict for entry in board if entry.primary and entry.chapter == chapter]
    subjects_by_finding: dict[str, list[str]] = {}
    for subject, verdict in zip(STUDIES[chapter].subjects.values(), verdicts, strict=True):
        # An untrained method's reported figure is of one image, so only its direction is a finding.
        is_direction = not verdict.claim.trained and verdict.word == "supported"
        finding = "recurs on other images" if is_direction else FINDINGS[str(verdict.replication)]
        subjects_by_finding.setdefault(finding, []).append(subject)
    clauses = (
        f"{first} {finding}" + "".join(f", and likewise {subject}" for subject in others)
        for finding, (first, *others) in subjects_by_finding.items()
    )
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def render_overview(board: Sequence[Entry], caption: str) -> Captioned:
    """A line for each study: its question and claim, our finding, and how close our set-up was."""
    lines = "".join(
        _render_row(
            [
                f"<b>{_link_chapter(chapter, f'{chapter}. {study.question}')}</b><br>{escape(study.claim)}",
                escape(describe_finding(board, chapter)),
                escape(study.setup),
            ]
        )
        for chapter, study in STUDIES.items()
    )
    return _render_table(("Question and claim", "Finding", "Our set-up"), f"<tbody>{lines}</tbody>", caption)


def describe_required_size(verdict: Verdict) -> str:
    """What 80 % power would take for an underpowered claim; empty for any other."""
    if verdict.replication != "underpowered" or not (size := power.find_required_size(verdict)):
        return ""
    return f"needs {size[0]} seeds" + f" and {size[1]} groups" * (size[1] > verdict.groups)


def _format_entry(entry: Entry) -> str:
    """One row of the detailed table. The figures never break inside a number or a confidence interval."""
    verdict = entry.verdict
    claim = _link_chapter(entry.chapter, verdict.claim.text)
    sizes = f"{verdict.seeds} seeds, " * verdict.claim.trained + f"{verdict.groups} groups"
    replication = verdict.replication if verdict.replication != verdict.word else None
    notes = ": ".join(filter(None, [replication, describe_required_size(verdict)]))
    reported = "no figure" if verdict.claim.reported is None else format_difference(verdict.claim.reported)
    interval = f'<small style="white-space: nowrap">{format_interval(verdict)}</small>'
    ours = "" if verdict.word == "not tested" else f"{format_difference(verdict.estimate)}<br>{interval}"
    claim_cell = f"{claim}<br><small>{'Primary; ' * entry.primary}{sizes}</small>"
    return _render_row([claim_cell, f"<b>{verdict.word}</b><br><small>{notes}</small>", reported, ours])


def render_scoreboard(board: Iterable[Entry], caption: str) -> Captioned:
    """The entries as a table, with a heading wherever the chapter or the data changes."""
    body = ""
    for (chapter, basis), group in itertools.groupby(board, lambda entry: (entry.chapter, entry.basis)):
        heading = escape(f"Chapter {chapter}. {basis.data} ({basis.relation}); {basis.score}")
        style = "text-align: left; background: rgba(128, 128, 128, 0.18)"
        lines = "".join(map(_format_entry, group))
        body += f'<tbody><tr><th colspan="4" scope="rowgroup" style="{style}">{heading}</th></tr>{lines}</tbody>'
    return _render_table(("Claim", "Verdict", "Reported", "Ours, 95 % CI"), body, caption)
