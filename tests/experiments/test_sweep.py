"""The segmentation experiment, the run cache, the sweep and its files, on a very small network."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from healthattn import cli
from healthattn.data.transforms.augmentation import random_affine
from healthattn.errors import HealthattnError
from healthattn.experiments import attention_regularisation as chapter
from healthattn.experiments import recording, resuming, segmentation, sparse_series, sweep
from healthattn.experiments.sweep import run_sweep
from healthattn.results import Results
from healthattn.runtime import runs
from healthattn.verdicts import judge

SMALL = {"size": 16, "width": 1, "epochs": 1, "batch_size": 60, "device": "cpu"}
TINY = chapter.configure("quick", **SMALL)


@pytest.fixture
def trainings(empty_cache):
    """The optimisers that have taken a step, one for each training run."""
    optimisers = set()
    with register_optimizer_step_post_hook(lambda optimiser, *_: optimisers.add(optimiser)):
        yield optimisers


def test_repeated_run_trains_once_and_leaves_no_checkpoint(trainings, empty_cache):
    first, second = segmentation.run(TINY, None), segmentation.run(TINY, None)
    assert len(trainings) == 1 and first.rows.equals(second.rows) and not list(empty_cache.rglob("checkpoint*"))
    shutil.rmtree(empty_cache)
    torch.testing.assert_close(segmentation.run(TINY, None).weights, first.weights, rtol=0, atol=0)
    assert len(trainings) == 2


def test_loss_gets_the_masks_that_were_augmented_with_its_images():
    (task := segmentation.SegmentationTask(TINY)).load_data()
    model, (batch,) = task.build_model().eval(), task.make_batches()
    torch.manual_seed(0)
    images, masks = random_affine(*batch, TINY.augment)
    torch.manual_seed(0)
    assert task.compute_loss(model, *batch) == torch.nn.functional.cross_entropy(model(images), masks.long())


def test_training_uses_selected_images_and_checkpoint_uses_validation():
    config = TINY.but(train_images=15, repeats=4, epochs=2)
    finished = segmentation.run(config, None)
    data, split = segmentation.load_data(TINY)
    (task := segmentation.SegmentationTask(config)).load_data()
    ((images, _),) = task.make_batches()
    allowed = segmentation.standardise_images(data.images[split["train"][:15]])
    assert (torch.cdist(images.flatten(1), allowed.flatten(1)) < 0.1).sum(dim=0).tolist() == [4] * 15
    by_part = segmentation.case_dice(finished.rows).groupby(finished.rows["split"]).mean()
    assert by_part["validation"] == finished.history["dice"].max() != by_part["test"]
    rescored = segmentation.score_model(segmentation.trained_model(finished), data, split["test"])
    assert rescored["overlap"].tolist() == finished.rows.query("split == 'test'")["overlap"].tolist()


def test_same_seed_gives_equal_weights_and_noise_options_are_applied():
    noisy = TINY.but(noise_mean=0.5, noise_std=2, noise_distribution="uniform", noise_after="last")
    models = []
    for config in (TINY, noisy, noisy.but(model="head")):
        torch.manual_seed(0)
        models.append(segmentation.build_model(config, 2))
    for model in models[1:]:
        torch.testing.assert_close(model.state_dict(), models[0].state_dict(), rtol=0, atol=0)
        noise = model.head.noise
        assert (noise.mean, noise.std, noise.distribution, model.head.noise_after) == (0.5, 2, "uniform", "last")
    assert [model.head.attention.gamma.requires_grad for model in models] == [True, True, False]


def test_cli_sweeps_full_grid_on_process_pool(tmp_path, command):
    settings = [token for name, value in SMALL.items() for token in ("-p", name, value)]
    result = command("sweep", "05", "--profile", "quick", "--workers", 2, "--out", "out", *settings, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(claim.text in result.stdout for claim in chapter.CLAIMS[:2])  # the third needs nlm_xray
    results = Results.read(tmp_path / "out")
    expected = {(arm, c.as_json()) for arm, configs in chapter.build_grid(TINY, results.rows).items() for c in configs}
    assert set(zip(results.runs["arm"], results.runs["config"], strict=True)) == expected
    assert (results.rows.groupby(["arm", "run"]).size() == 40).all()


def test_failed_run_is_reported_and_other_runs_are_cached(trainings):
    configs = [TINY.but(learning_rate=1e30, epochs=3), TINY, TINY.but(seed=1)]
    experiment = replace(chapter.EXPERIMENT, build_grid=lambda base, rows: {"arm": configs})
    with pytest.raises(HealthattnError, match=r"(?s)1 of 3 runs failed.*learning_rate=1e\+30.*the loss is"):
        run_sweep(experiment, TINY, workers=1)
    del configs[0]
    assert len(run_sweep(experiment, TINY, workers=1).runs) == 2
    assert len(trainings) == 3


def test_stopped_sweep_resumes_from_its_directory_with_an_empty_cache(trainings, empty_cache, tmp_path, monkeypatch):
    configs = [TINY, TINY.but(learning_rate=1e30, epochs=3)]
    experiment = replace(chapter.EXPERIMENT, build_grid=lambda base, rows: {"arm": configs})

    def sweep_uncached(**options):
        shutil.rmtree(empty_cache, ignore_errors=True)
        return run_sweep(experiment, TINY, workers=1, directory=tmp_path / "out", **options)

    with pytest.raises(HealthattnError, match="1 of 2 runs failed"):
        sweep_uncached()
    configs[1] = TINY.but(seed=1)
    (resumed := sweep_uncached()).write(tmp_path / "out")
    resuming.delete_pending_runs(tmp_path / "out", resumed, type(TINY))
    assert len(trainings) == 3 and not (tmp_path / "out" / "pending").exists()
    assert sweep_uncached().format_files() == resumed.format_files() and len(trainings) == 3
    monkeypatch.setattr(sweep, "hash_computing_code", lambda: "edited")
    assert sweep_uncached(any_code=True).format_files() == resumed.format_files() and len(trainings) == 3
    with pytest.warns(UserWarning, match="cache is not used"):
        assert sweep_uncached().scores.equals(resumed.scores) and len(trainings) == 5


def test_each_seed_redraws_its_training_images_from_one_pool():
    pool = segmentation.load_data(TINY)[1]
    first, second = (segmentation.load_data(TINY.but(train_images=10, redraw=True, seed=s))[1] for s in (0, 1))
    assert set(first["train"]) != set(second["train"]) and {*first["train"], *second["train"]} < set(pool["train"])
    assert first["test"].tolist() == second["test"].tolist() == pool["test"].tolist()


def test_external_data_is_scored_without_its_validation_part_and_changes_no_other_row(real_xrays):
    rows = segmentation.run(TINY.but(external_data="lung_xray"), None).rows
    data, split = segmentation.load_data(TINY.but(data="lung_xray"))
    assert set(rows.query("split == 'external'")["case"]) == set(np.delete(data.names, split["validation"]))
    assert rows.query("split != 'external'").equals(segmentation.run(TINY, None).rows)


def test_case_names_are_escaped_and_round_trip(tmp_path):
    names = ["=1+1", "007", "NA", "'@x", "-1", "'plain", 'a,"b"']
    rows = pd.DataFrame({"case": names, "group": names, "overlap": np.arange(len(names))})
    finished = runs.Run(TINY, rows, pd.DataFrame({"epoch": [1]}), {}, {"data_checksum": "0123e456"})
    Results.collect({"one": [finished], "two": [finished]}, "1234567").write(tmp_path)
    assert not pd.read_csv(tmp_path / "scores.csv", dtype=str)["case"].str.match("[=+@-]").any()
    loaded = Results.read(tmp_path)
    assert loaded.scores["case"].tolist() == loaded.scores["group"].tolist() == names
    assert loaded.rows[["data_checksum", "commit", "size"]].drop_duplicates().to_numpy().tolist() == [
        ["0123e456", "1234567", 16]
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--record"], "cannot be recorded"),
        (["--record", "-p", "epochs", "1"], "takes no -p"),
        (["-p", "noise_std", "1"], "varies noise_std"),
        (["--out", "."], "Refusing to overwrite scores.csv"),
    ],
)
def test_invalid_sweep_is_refused_before_training(tmp_path, monkeypatch, capsys, trainings, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scores.csv").write_text("my own scores")
    assert cli.main(["sweep", "5", "--profile", "quick", "--workers", "1", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not trainings


def test_recording_needs_committed_code(tmp_path, command, copy_checkout):
    root = copy_checkout(tmp_path / "copy")
    (root / ".gitignore").write_text("__pycache__/\n")
    for command_line in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.org commit -qm all"):
        subprocess.run(["git", *command_line.split()], cwd=root, check=True)
    record = ("sweep", "5", "--profile", "thesis", "--record")
    assert "xlsor_nih" in command(*record, cwd=root).stderr  # allowed, and stopped only by the missing data
    (root / "healthattn" / "layers" / "new.py").write_text("")
    assert "uncommitted" in command(*record, cwd=root).stderr


def test_adding_or_rerunning_an_arm_preserves_other_arms(tmp_path, capsys, trainings):
    def sweep_arms(*arguments, **changes):
        settings = [str(token) for name, value in (SMALL | changes).items() for token in ("-p", name, value)]
        command_line = ["sweep", "5", "--profile", "quick", "--workers", "1", "--out", str(tmp_path / "out"), *settings]
        return cli.main([*command_line, *(token for name in arguments for token in ("--arm", name))])

    assert sweep_arms("unet") == 0 and len(trainings) == 3
    first = Results.read(tmp_path / "out")
    assert sweep_arms("head", "mean_mask") == sweep_arms("head") == 0 and len(trainings) == 6
    both = Results.read(tmp_path / "out")
    assert both.rows.groupby("arm").size().to_dict() == {"unet": 120, "head": 120, "mean_mask": 40}
    pd.testing.assert_frame_equal(both.rows.query("arm == 'unet'"), first.rows)
    assert sweep_arms("unte") == 1 and "Did you mean 'unet'?" in capsys.readouterr().err
    assert sweep_arms("head", epochs=2) == 1 and "other settings" in capsys.readouterr().err
    assert len(trainings) == 6 and Results.read(tmp_path / "out").runs.equals(both.runs)


def test_run_shared_by_two_arms_is_stored_once():
    def make_results(arm, score, commit):
        finished = runs.Run(TINY, pd.DataFrame({"score": [score]}), pd.DataFrame({"epoch": [1]}), {}, {})
        return Results.collect({arm: [finished]}, commit)

    rows = make_results("old", 1, "a").updated(make_results("new", 2, "b")).rows
    assert rows[["arm", "score", "commit"]].to_numpy().tolist() == [["old", 2, "b"], ["new", 2, "b"]]


def test_integer_durations_are_read_as_floats(tmp_path):
    finished = runs.Run(TINY, pd.DataFrame({"score": [1]}), pd.DataFrame({"epoch": [1]}), {}, {"seconds": 2.0})
    Results.collect({"only": [finished]}, "a").write(tmp_path)
    assert Results.read(tmp_path).runs["seconds"].dtype == float


def test_unreadable_checkout_counts_as_uncommitted(tmp_path, monkeypatch):
    (tmp_path / ".git").write_text("not a repository")
    monkeypatch.setattr(recording, "PACKAGE", tmp_path / "healthattn")
    assert recording.get_clean_commit() is None


def test_arms_from_two_versions_of_a_table_are_refused(tmp_path, capsys):
    def sweep_arms(offset, *arms):
        rows = [f"s{i},{t},x,{offset + i % 2 + t},{i % 2}" for i in range(40) for t in range(4)]
        (table := tmp_path / "mine.csv").write_text("\n".join(["series,time,variable,value,label", *rows]))
        command_line = "sweep 8 --profile quick --workers 1 -p independent true -p epochs 1 -p hidden 2 -p queries 2"
        selection = [token for arm in arms for token in ("--arm", arm)]
        return cli.main([*command_line.split(), "-p", "data", str(table), "--out", str(tmp_path / "out"), *selection])

    assert sweep_arms(0, "stays_all") == 0 and sweep_arms(5, "stays_redrawn_70") == 1
    assert "another version of" in capsys.readouterr().err
    assert sweep_arms(5, "stays_all", "stays_redrawn_70") == 0
    verdict = capsys.readouterr().out.splitlines()[0]
    assert "mine.csv" in verdict and "PhysioNet" not in verdict
    rows = Results.read(tmp_path / "out").rows
    with pytest.raises(ValueError, match="different data"):
        judge(sparse_series.CLAIMS[1], rows.assign(data_checksum=rows["arm"]))
