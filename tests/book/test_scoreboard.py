"""The scoreboard holds every verdict of the book, and chapter 11's prose matches the recorded rows."""

import math
import re
from dataclasses import replace
from html import escape

import numpy as np
import pytest

from healthattn.corner_cases import find_corner_cases
from healthattn.experiments import (
    attention_regularisation,
    deformable_attention,
    scoreboard,
    segmentation,
    series,
    sparse_series,
)
from healthattn.experiments.corner_case_claims import pivot_by_case
from healthattn.experiments.image_quality_claims import count_monotonic_images
from healthattn.experiments.registry import EXPERIMENTS
from healthattn.figures import evidence
from healthattn.layers.deformable import PARTS
from healthattn.metrics.accuracy import unweighted_accuracy
from healthattn.models import SAVGG
from healthattn.publishing.chapters import find_chapter
from healthattn.runtime.paths import get_book_root
from healthattn.verdicts import Claim, judge

STUDIES = [int(name[:2]) for name, experiment in EXPERIMENTS.items() if experiment.claims]


@pytest.fixture(scope="module")
def entries():
    return scoreboard.judge_all_claims()


def select_verdicts(entries, chapter, further=False):
    return [entry.verdict for entry in entries if (entry.chapter, entry.further) == (chapter, further)]


def list_words(verdicts):
    return [verdict.word for verdict in verdicts]


def score_by_seed(rows, metric):
    """Each arm's and seed's test score, in points."""
    runs = rows.query("split == 'test'").groupby(["arm", "seed"])
    return 100 * runs.apply(lambda run: metric(run, np.ones((1, len(run))))[0], include_groups=False)


@pytest.mark.parametrize("chapter", STUDIES)
def test_scoreboard_has_each_verdict_once(entries, chapter, get_verdicts):
    claim_count = len(find_chapter(chapter).experiment.claims)
    assert select_verdicts(entries, chapter) == get_verdicts(chapter)[:claim_count]
    assert select_verdicts(entries, chapter, further=True) == get_verdicts(chapter)[claim_count:]


@pytest.mark.parametrize("chapter", STUDIES)
def test_each_verdict_has_the_same_figures_on_its_chapters_page(entries, chapter, quick_build):
    page = (quick_build / "html/notebooks" / f"{find_chapter(chapter).notebook.stem}.html").read_text(encoding="utf-8")
    for verdict in select_verdicts(entries, chapter):
        assert verdict.word == "not tested" or evidence.format_interval(verdict) in page


def test_overview_describes_the_recorded_schedules(get_rows):
    for chapter, arm in [(4, "unet_180"), (5, "rcca"), (6, "danet"), (8, "activity_all"), (8, "stays_all")]:
        (epochs,) = set(get_rows(chapter).groupby("arm").get_group(arm)["epochs"])
        assert re.search(rf"\b{epochs} (of|epochs)", scoreboard.STUDIES[chapter].setup)


def test_overview_follows_the_primary_verdicts(entries):
    first, second = (entry for entry in entries if entry.primary and entry.chapter == 6)
    larger = replace(second, verdict=replace(second.verdict, estimate=0.5, low=0.4, high=0.6))
    assert scoreboard.describe_finding([first, larger], 6) == (
        "Attention's gain is undecided; deformation's gain is there, and larger than reported."
    )
    assert scoreboard.describe_finding([first, first], 6).endswith("undecided, and likewise deformation's gain.")


def test_substitute_data_is_marked(entries):
    assert {entry.chapter for entry in entries} == set(STUDIES) == set(range(4, 11))
    assert {entry.chapter for entry in entries if entry.basis.relation == scoreboard.SUBSTITUTE} == {5, 7, 9, 10}
    assert {entry.chapter for entry in entries if entry.basis.relation == scoreboard.PART} == {6}


def test_table_shows_each_entry_under_its_data(entries):
    rows = iter(re.findall("<tr>(.*?)</tr>", scoreboard.render_scoreboard(entries, "").html)[1:])
    for entry in entries:
        if "rowgroup" in (row := next(rows)):
            heading, row = row, next(rows)
        verdict = entry.verdict
        assert escape(f"Chapter {entry.chapter}. {entry.basis.data} ({entry.basis.relation})") in heading
        assert f'href="{find_chapter(entry.chapter).notebook.stem}.html">{escape(verdict.claim.text)}<' in row
        assert f"<b>{verdict.word}</b>" in row and (verdict.replication or "") in row
        assert (evidence.format_interval(verdict) in row) == (verdict.word != "not tested")
        assert ("needs" in row) == (verdict.replication == "underpowered") and ("Primary" in row) == entry.primary
    assert next(rows, None) is None


def test_conclusion_on_chapter_4_matches_results(entries, get_rows, assert_states):
    assert set(list_words(select_verdicts(entries, 4))) == {"not tested"}
    assert list_words(select_verdicts(entries, 4, further=True)) == ["inconclusive"] * 2
    assert_states(11, "It brought new patients no gain that we can detect")
    runs, found_count = get_rows(4).query("split == 'validation'").groupby(["arm", "seed"]), 0
    for _, run in runs:
        epochs, scores = run.groupby("checkpoint")["epoch"].first(), pivot_by_case(run)
        flagged, cases = list(find_corner_cases(scores.fillna(1), "ecod")), scores.mean(axis=1)
        assert epochs["balanced"] == epochs["least_loss"]
        assert len(flagged) > 1 and cases.min() < cases.mean() - 0.1
        found_count += cases.idxmin() in flagged
    assert_states(
        11,
        f"never came into play, even in {select_verdicts(entries, 4)[0].seeds} runs of the published "
        f"{get_rows(4)['epochs'].max()} epochs",
        "Some patients do fare much worse than the mean suggests",
        f"found the worst case of {found_count} of our {len(runs)} networks, but flagged other cases too",
    )


def test_conclusion_on_chapter_5_matches_results(entries, get_rows, assert_states):
    noise, _, second_source = verdicts = select_verdicts(entries, 5)
    assert list_words(verdicts) == ["inconclusive"] * 3 and second_source.high < noise.high
    means = score_by_seed(get_rows(5), segmentation.mean_dice).groupby("arm").mean()
    assert means["rcca"] - means["rcca_unaugmented"] > 100 * noise.estimate
    assert_states(
        11,
        f"gave a Dice above {math.floor(means['rcca']) / 100}",
        f"Noise inside attention added {100 * noise.estimate:.1f} points on one source and "
        f"{100 * second_source.estimate:.1f} on another, which we cannot tell from zero, and we saw "
        "no sign that it helps more with fewer images. Ordinary augmentation did more",
        f"end below {math.ceil(100 * noise.high)} point, so they rule out the reported gain of "
        f"{100 * noise.claim.reported:.1f}",
    )
    uniform = replace(noise.claim, contrast={"rcca_noise_uniform": 1, "rcca": -1})
    assert judge(uniform, get_rows(5)).word == "inconclusive"
    assert_states(11, "Uniform noise, like Gaussian, cannot be told from no noise at all")


def test_conclusion_on_chapter_6_matches_results(entries, get_rows, assert_states):
    outcomes = [(v.word, v.estimate > 0, v.holds_reported) for v in select_verdicts(entries, 6)]
    assert outcomes == [("inconclusive", True, True)] * 2
    assert_states(
        11,
        "Both estimates lean the dissertation's way, and both are inconclusive",
        "Those of chapters 6 and 10 hold both zero and the reported gain",
    )
    scores = score_by_seed(get_rows(6), deformable_attention.mean_pooled_dice)
    main = scores[["unet", "head", "rcca", "danet"]]
    assert main.groupby("arm").mean().idxmax() == "head"
    assert_states(11, "A control with its attention switched off scored as well as either")
    ablations = scores[[f"danet_{part}" for part in PARTS]]
    assert ablations.between(main.min(), main.max()).all()
    assert_states(11, f"with one seed each. All {len(ablations)} lie within the range of the main networks' seeds")


def test_conclusion_on_chapter_7_matches_results(entries, get_rows, assert_states):
    assert list_words(select_verdicts(entries, 7))[:2] == ["supported"] * 2
    assert select_verdicts(entries, 7, further=True)[0].word == "contradicted"
    assert_states(11, "it follows noise. Its blur score falls as blur rises", "the score cannot warn of blur")
    for axis in ("noise", "blur", "contrast"):
        assert len(set(count_monotonic_images(get_rows(7), f"adaptive_{axis}", axis))) == 1
    assert_states(11, "With restorers that adapt to the image, all three follow their distortions")


def test_conclusion_on_chapter_8_matches_results(entries, get_rows, assert_states):
    longer, by_recording, measured = further = select_verdicts(entries, 8, further=True)
    assert list_words(select_verdicts(entries, 8)) == ["contradicted", "supported"]
    assert list_words(further) == ["inconclusive"] * 3 and round(by_recording.estimate, 2) == 0.02
    epochs = get_rows(8).groupby("arm")["epochs"].max()
    assert_states(
        11,
        "Training on 30 % fewer time points loses nothing on PhysioNet",
        "we found a loss after short training, and no clear difference after "
        f"{epochs[list(longer.claim.contrast)].max() / epochs['activity_all']:g} times as long",
        f"On {by_recording.groups} unseen recordings our estimate is the reported gain, but so few cannot tell it",
        "after a fiftieth of the published epochs" if epochs["activity_all"] * 50 == 1000 else "another fraction",
        f"on PhysioNet the claim of no loss is then {measured.word}",
    )
    means, losses = score_by_seed(get_rows(8), series.compute_metric).groupby("arm").mean(), []
    for study in ("activity", "stays"):
        losses.append(means[f"{study}_all"] - means[f"{study}_everywhere_20"])
        assert_states(11, f"Leaving out 30 % cost about {means[f'{study}_all'] - means[f'{study}_everywhere_70']:.0f}")
        for rate in sparse_series.COMPARED_RATES:
            assert means[f"{study}_wavelet_{rate}"] > means[f"{study}_everywhere_{rate}"]
    assert_states(
        11,
        f"Leaving out 80 % cost {min(losses):.0f} or {max(losses):.0f} points on both sets",
        "its mean scores beat random subsampling on both data sets",
    )
    assert means["stays_boosting"] > means["stays_all"]
    assert_states(11, "gradient boosting on simple summaries ranked the patients better")
    reported, leak = sparse_series.REPORTED["activity"], means["activity_all"] - means["recordings_all"]
    assert leak > 100 * (reported.max() - reported[100])
    assert_states(11, f"accuracy fell by {leak:.0f} points", "That is more than any gain claimed on it")


def test_conclusion_on_chapter_9_matches_models(assert_states):
    proposed, baseline = (sum(p.numel() for p in net.parameters()) for net in (SAVGG(), SAVGG(attention_layers=())))
    assert proposed < baseline / 2
    assert_states(11, "attention does make the tagger less than half the size")


def test_conclusion_on_chapter_10_matches_results(entries, get_rows, assert_states):
    (verdict,) = select_verdicts(entries, 10)
    assert (verdict.word, verdict.holds_reported) == ("inconclusive", True) and verdict.estimate <= 0
    assert_states(11, "We found no gain from the learnt activation, and cannot rule out the reported one")
    scores = score_by_seed(get_rows(10), unweighted_accuracy)
    means = scores.groupby("arm").mean()
    assert (means[["bilstm", "leaky_relu", "mish"]] - means["tanh"]).abs().max() < 3
    assert_states(
        11,
        f"an unweighted accuracy above {10 * math.floor(means.drop('logistic').min() / 10)} %",
        "An LSTM, and GRUs with Leaky ReLU or Mish, all come within three points of the plain GRU",
        f"whose own seeds span more than {math.floor(np.ptp(scores['tanh']))}",
    )


@pytest.mark.parametrize("chapter", [5, 10])
def test_single_seeds_disagree_in_sign_and_average_to_the_verdict(entries, chapter, get_rows, assert_states):
    rows = get_rows(chapter).query("seed < 5")
    expected = judge(select_verdicts(entries, chapter)[0].claim, rows)
    single, combined = (scoreboard.judge_seed_subsets(expected.claim, rows, count) for count in (1, 5))
    estimates = [verdict.estimate for verdict in single.values()]
    assert list(single) == [(seed,) for seed in range(5)] and min(estimates) < 0 < max(estimates)
    assert combined == {tuple(range(5)): expected}
    assert np.mean(estimates) == pytest.approx(expected.estimate)
    assert_states(
        11,
        "Take the first five seeds of chapters 5 and 10",
        "With one seed, the estimates in each panel disagree even in sign",
    )


def test_some_three_seed_subsets_support_chapter_5(get_rows, assert_states):
    subsets = scoreboard.judge_seed_subsets(attention_regularisation.CLAIMS[0], get_rows(5).query("seed < 5"), 3)
    assert len(subsets) == math.comb(5, 3) and 1 < list_words(subsets.values()).count("supported") < len(subsets)
    assert_states(11, 'In chapter 5 some choices of three seeds would have earned "supported", where all five do not')


def test_seed_subsets_use_seeds_common_to_all_arms(get_rows):
    claim = Claim("", {"rcca": 1, "unet": -1}, segmentation.mean_dice)  # ten seeds and three
    assert list(scoreboard.judge_seed_subsets(claim, get_rows(5), 2)) == [(0, 1), (0, 2), (1, 2)]


def test_readme_verdict_counts_match_scoreboard(entries):
    words = [entry.verdict.word for entry in entries if not entry.further]
    expected = (
        f"of {len(words)} tests of the dissertation's claims, {words.count('supported')} are supported, "
        f"{words.count('contradicted')} contradicted, {words.count('inconclusive')} inconclusive and "
        f"{words.count('not tested')} not tested"
    )
    assert expected in " ".join((get_book_root() / "README.md").read_text(encoding="utf-8").split())
