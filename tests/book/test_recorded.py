"""The recorded sweeps match their grids and the catalogue's data."""

import json
import re

import pytest

from healthattn import results
from healthattn.data.catalogue import get_manifest
from healthattn.experiments import attention_regularisation, segmentation
from healthattn.experiments.registry import EXPERIMENTS
from healthattn.publishing.chapters import find_chapter
from healthattn.runtime.paths import get_book_root

# Every directory of results, and any that a chapter with a grid lacks under `course`.
SWEEPS = {(path.parent.name, path.name) for path in (get_book_root() / "book" / "results").glob("*/*/")}
SWEEPS |= {("course", name[:2]) for name, experiment in EXPERIMENTS.items() if experiment.build_grid}
segmentation_chapters = pytest.mark.parametrize("chapter", [4, 5, 6])


def get_base_config(chapter, profile="course"):
    return find_chapter(chapter).experiment.configure(profile, for_sweep=True)


@pytest.mark.parametrize(("profile", "chapter"), sorted(SWEEPS))
def test_recorded_runs_match_grid(profile, chapter):
    recorded, base = results.recorded(chapter, profile), get_base_config(chapter, profile)
    grid = find_chapter(chapter).experiment.build_grid(base, recorded.rows)
    actual = {
        arm: set(map(type(base).model_validate_json, runs["config"])) for arm, runs in recorded.runs.groupby("arm")
    }
    assert actual
    for arm, configs in actual.items():  # an arm may still lack its last planned seeds, but no earlier one
        last_seed = max(config.seed for config in configs)
        assert configs == {config for config in grid[arm] if config.seed <= last_seed}
    plan = (get_book_root() / "book" / "analysis_plan.md").read_text(encoding="utf-8")
    assert profile != "course" or all(f"`{arm}`" in plan for arm in grid.keys() - actual.keys())
    assert all(re.fullmatch("[0-9a-f]{40}", commit) for commit in recorded.runs["commit"])
    assert set(recorded.scores["run"]) == set(recorded.runs["run"])


@segmentation_chapters
def test_recorded_runs_are_complete(chapter):
    recorded = results.recorded(chapter)
    test_runs = recorded.rows.query("split == 'test'").groupby(["data", "arm", "seed", "noise_mean", "noise_std"])
    assert (test_runs.size().groupby("data").nunique() == 1).all()
    last_epochs = recorded.curves.groupby("run")[["epoch", "epochs"]].max()
    assert (last_epochs["epoch"] == last_epochs["epochs"]).all()


@pytest.mark.parametrize("chapter", [4, 5, 6, 8, 9, 10])
def test_recorded_runs_use_catalogue_data(chapter):
    for run in results.recorded(chapter).runs.itertuples():
        names = filter(None, map(json.loads(run.config).get, ("data", "external_data")))
        assert run.data_checksum == "+".join(get_manifest(name).checksum for name in names)


@segmentation_chapters
def test_recorded_cases_match_current_split(chapter, real_data, get_rows):
    base = get_base_config(chapter)
    real_data(base.data)
    columns, base_rows = ["case", "group", "label", "actual"], get_rows(chapter).query("data == @base.data")
    for (part, size, fold), rows in base_rows.groupby(["split", "size", "fold" if base.fold == 0 else "data"]):
        data, split = segmentation.load_data(base.but(size=size, fold=None if base.fold is None else fold))
        expected = segmentation.score_masks(data.masks[split[part]], data, split[part])
        assert set(map(tuple, rows[columns].to_numpy())) == set(map(tuple, expected[columns].to_numpy()))


def test_external_images_exclude_those_that_chose_the_noise(get_rows):
    cases = get_rows(5).groupby(["data", "split"])["case"].agg(set)
    assert len(cases["nlm_xray", "external"]) == 80
    assert cases["nlm_xray", "external"].isdisjoint(cases["lung_xray", "validation"])


def test_noise_choice_ignores_test_rows(get_rows):
    rows, choose_noise = get_rows(5), attention_regularisation.choose_noise
    assert choose_noise(rows[rows["split"] != "test"]) == choose_noise(rows)
