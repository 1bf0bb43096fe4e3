"""ACDC, the cardiac phantom, and chapter 4's experiment and claims."""

import shutil

import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest

from healthattn.data.datasets import acdc
from healthattn.data.datasets.sources import find_source
from healthattn.data.splits import split_by_group
from healthattn.data.synthetic import cardiac_phantom
from healthattn.errors import HealthattnError
from healthattn.experiments import corner_case_claims as claims
from healthattn.experiments import corner_cases as chapter
from healthattn.experiments import segmentation
from healthattn.verdicts import judge

TINY = chapter.configure("quick", model="unet", size=24, width=4, epochs=4, train_images=20, device="cpu")


def save_volume(directory, name, seed, shape=(2, 40, 60), corner=(15, 25)):
    labels = np.zeros(shape, np.uint8)
    labels[:, corner[0] : corner[0] + 9, corner[1] : corner[1] + 9] = np.repeat([1, 2, 3], 3)
    with h5py.File(directory / f"{name}.h5", "w") as file:
        file["image"], file["label"] = np.random.default_rng(seed).random(shape), labels


def test_nifti_and_hdf5_readers_return_equal_slices(samples):
    copy, official = (find_source(str(samples / name)).read(64) for name in ("acdc_h5", "acdc_official"))
    assert [case.name for case in copy] == ["patient001_ED"] * 10 + ["patient001_ES"] * 10
    assert {case.patient for case in official} == {"patient001", "patient077"}
    for actual, expected in zip(copy, official[:20], strict=True):
        assert actual.name == expected.name and np.array_equal(actual.mask, expected.mask)
        np.testing.assert_allclose(actual.image, expected.image, atol=1e-6)
    cavity = [sum((case.mask == 3).sum() for case in phase) for phase in (copy[:10], copy[10:])]
    assert cavity[0] > cavity[1] > 0


def test_real_acdc_is_split_by_patient_with_the_corner_case_in_validation(real_data):
    real_data("acdc")
    data, split = segmentation.load_data(TINY.but(data="acdc", train_images=None))
    patients = {part: {name[7:10] for name in data.group_slices(images)} for part, images in split.items()}
    assert [len(names) for names in patients.values()] == [60, 20, 20] and len(set.union(*patients.values())) == 100
    assert "057" in patients["validation"] and any({"074", "076"} <= names for names in patients.values())


def test_frames_are_ordered_by_number_and_copies_share_a_patient(tmp_path):
    for name, seed in {"1_frame9": 0, "1_frame10": 1, "2_frame01": 0, "2_frame02": 2}.items():
        save_volume(tmp_path, f"patient00{name}", seed)
    cases = find_source(str(tmp_path)).read(34)
    assert [case.name[-6:] for case in cases[::2]] == ["001_ED", "001_ES", "002_ED", "002_ES"]
    assert np.array_equal(cases[0].image, cases[4].image) and len({case.patient for case in cases}) == 1
    assert np.bincount(cases[0].mask.ravel())[1:].tolist() == [27, 27, 27]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: (directory / "patient001_frame12.h5").unlink(), "should have two frames"),
        (
            lambda directory: (directory / "patient001_frame12.h5").write_bytes(b"cut"),
            "frame12.h5 or its mask cannot be",
        ),
        (
            lambda directory: save_volume(directory, "patient001_frame12", 1, corner=(0, 0)),
            "outside the central square",
        ),
        (
            lambda directory: nibabel.save(
                nibabel.Nifti1Image(np.ones((4, 4, 2)), np.eye(4)), directory / "patient002_frame01.nii"
            ),
            "has no mask",
        ),
    ],
)
def test_corrupt_acdc_directory_is_reported(tmp_path, corrupt, message):
    for seed, frame in enumerate(("01", "12")):
        save_volume(tmp_path, f"patient001_frame{frame}", seed)
    corrupt(tmp_path)
    with pytest.raises(HealthattnError, match=message):
        acdc.load_directory(tmp_path).read(16)


@pytest.mark.parametrize("patient", list("abcdefghij"))
def test_validate_on_assigns_patient_to_validation(patient):
    groups = np.repeat(list("abcdefghij"), 2)
    split = split_by_group(groups.tolist(), validate_on=patient)
    assert patient in groups[split["validation"]] and [len(cases) for cases in split.values()] == [12, 4, 4]
    assert sorted(np.concatenate(list(split.values()))) == list(range(20))


def test_rare_phantom_has_dark_cavity_and_ventricle_intensities_overlap():
    def measure_brightness(patient, label):
        return np.concatenate(
            [c.image[c.mask == label] for c in cardiac_phantom.generate_sample(patient, 64)[3:]]
        ).mean()

    rare, usual = ([measure_brightness(p, 3) for p in patients] for patients in (cardiac_phantom.RARE, range(1, 13)))
    assert (
        max(rare) < min(usual)
        and min(usual) < np.mean([measure_brightness(p, 1) for p in range(1, 13)]) < max(usual) + 0.05
    )


def test_checkpoint_rules_use_validation_only_and_score_their_epoch(empty_cache):
    finished = chapter.run(TINY, None)
    data, split = segmentation.load_data(TINY)
    assert set(finished.history["case"]) == set(data.group_slices(split["validation"]))
    curves = chapter.get_dice_curves(finished.history)
    assert not curves.loc[1].equals(curves.loc[4])
    for rule, epoch in chapter.choose_checkpoints(finished.history).items():
        rows = finished.rows[finished.rows["checkpoint"] == rule]
        assert set(rows["epoch"]) == {epoch} and len(rows) == 2 * 40 * 3
        scored = claims.pivot_by_case(rows[rows["split"] == "validation"], rule)
        np.testing.assert_allclose(scored, curves.loc[epoch].loc[scored.index], atol=2e-3)

    model = segmentation.trained_model(finished)
    shutil.rmtree(finished.directory / "epochs")
    with pytest.raises(HealthattnError, match="Repeat the run"):
        chapter.load_snapshot(model, finished.directory, 1)
    assert chapter.run(TINY, None).rows.equals(finished.rows)
    assert not chapter.load_snapshot(model, finished.directory, 1).classify.bias.equal(
        finished.weights["classify.bias"]
    )


def test_long_run_keeps_only_the_snapshots_that_the_chapter_shows():
    finished = chapter.run(TINY.but(size=16, width=1, train_images=2, epochs=17), None)
    kept = sorted(int(path.stem) for path in (finished.directory / "epochs").iterdir())
    assert kept == chapter.list_kept_epochs(finished.history) and 12 <= len(kept) < 17


def test_balanced_rule_selects_last_record_before_corner_case_degrades():
    steady = np.random.default_rng(0).uniform(0.7, 0.8, (2, 12))
    steady[:, 8:11] = 0.75, 0.75, 0.2
    losses = [*np.linspace(1, 0.5, 9), 0.9, 0.1, 0.2]  # epochs 10 and 12 set no record
    history = pd.concat(
        pd.DataFrame({"epoch": range(1, 13), "case": case, "validation_loss": losses, "dice_a": a, "dice_b": b})
        for case, (a, b) in {"hard": steady, "easy": np.full((2, 12), 0.9)}.items()
    )
    chosen = chapter.choose_checkpoints(history)
    assert (chosen["least_loss"], chosen["balanced"]) == (11, 9)


def make_rows(before, after):
    """Rows of three identical runs in which case i has these Dice scores, in per cent, at the two checkpoints."""
    return pd.DataFrame(
        {"arm": claims.JUDGED_ARM, "seed": seed, "split": split, "checkpoint": rule, "case": f"c{i:02d}"}
        | {"group": f"g{i // 2}", "label": 1, "overlap": score, "predicted": 100, "actual": 100}
        for seed in range(3)
        for split in ("validation", "test")
        for rule, scores in {"least_loss": before, "balanced": after}.items()
        for i, score in enumerate(scores)
    )


def test_claim_verdicts_on_synthetic_improvement():
    before = np.array([20, *range(60, 99)])
    verdicts = [judge(claim, make_rows(before, [64, *before[1:]])) for claim in chapter.CLAIMS]
    assert [v.estimate for v in verdicts] == pytest.approx([0.44, 0.011, (63 - 20) / 400, 0.011])
    # One repaired patient of twenty is often not drawn, so alone they cannot carry a claim about a cohort.
    assert [v.word for v in verdicts] == ["supported"] + ["inconclusive"] * 3


def test_outlier_flag_counts_include_both_tails():
    rows = make_rows([20, *range(60, 99)], [])
    tied_worst = (rows["seed"] == 2) & (rows["case"] < "c10")  # ten equal failures are not rare
    rows.loc[tied_worst, "overlap"] = 20
    counts = claims.count_outlier_flags(rows)
    assert counts.to_numpy().tolist() == [[40, 4, True, True]] * 2 + [[40, 4, False, True]]
    assert "the worst volume in 2 of 3 runs and the best in 3, with 4 of 40" in claims.describe_outlier_flags(rows)


def test_changed_checkpoints_are_counted_by_run():
    rows = make_rows([50], [50]).assign(epoch=15, epochs=15)
    rows.loc[(rows["seed"] == 1) & (rows["checkpoint"] == "balanced"), "epoch"] = 12
    assert claims.count_changed_checkpoints(rows) == (1, 3)
    assert "in 1 of 3 runs of 15 epochs" in claims.describe_balanced_checkpoint(rows)


def test_weighted_worst_dice_matches_explicit_resampling():
    rng = np.random.default_rng(0)
    scores, draws = rng.integers(100, size=40), rng.multinomial(40, np.full(40, 1 / 40), 20)
    rows = make_rows(scores, []).query("seed == 0 and split == 'test'")
    assert claims.worst_dice(rows, draws) == pytest.approx([np.sort(scores.repeat(n))[:4].mean() / 100 for n in draws])
