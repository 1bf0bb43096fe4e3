"""Chapter 7's prose matches its recorded sweep, and the current code reproduces that sweep's numbers."""

import io

import numpy as np
import pytest
from PIL import Image

from healthattn.data.transforms.distortions import distort_image
from healthattn.experiments import image_quality
from healthattn.experiments.image_quality_claims import (
    OUR_READING,
    REPORTED,
    compute_rank_correlation,
    count_monotonic_images,
    spearman,
)
from healthattn.metrics import lpips, nr_psim, piqe
from healthattn.metrics.restoration import AXES


@pytest.fixture(scope="module")
def rows(get_rows):
    rows = get_rows(7)
    return rows.assign(**{form: rows.filter(regex=f"^{form}_").sum(axis=1) for form in image_quality.FORMS})


def test_code_reproduces_one_recorded_row(rows, vgg):
    row = rows.query("arm == 'ladders' and group == 'rocket' and distortion == 'mixed'").iloc[0]
    config = image_quality.QualityConfig.model_validate_json(row["config"])
    original = image_quality.get_reference_image(config).read(config.size)
    actual = image_quality.score_image(distort_image(original, *row[list(AXES)]), original, "lpips")
    assert actual == pytest.approx(row[list(actual)].to_dict(), rel=0.02, abs=1e-3)


def test_chapter_7_claim_statements_match_results(rows, get_verdicts, assert_states):
    *reported, blur_warning, contrast_warning = get_verdicts(7)
    assert [verdict.word for verdict in reported[:2]] == ["supported"] * 2
    assert [verdict.replication for verdict in reported] == ["smaller", "smaller", "not replicated", "opposite"]
    assert [verdict.claim.text.endswith(OUR_READING) for verdict in reported] == [False, False, True, True]
    levels = rows.query("arm == 'ladders'")
    assert reported[-1].groups == levels.query("data == 'brain_mr'")["group"].nunique() < reported[0].groups
    noise, blur = (compute_rank_correlation(levels, f"published_{axis}", axis) for axis in ("noise", "blur"))
    assert (noise > 0).all()
    assert_states(
        7,
        f"We distorted {len(noise)}:",
        f"The noise score rises in all {len(noise)}, and the blur score tends to fall in {(blur < 0).sum()} of them",
        'Their replication reads "smaller"',
        'their replication is "not replicated" and "opposite"',
    )
    assert blur_warning.word == contrast_warning.word == "contradicted"
    assert_states(7, "the score is useful for noise. With our settings it is not for blur or contrast")


@pytest.mark.parametrize("axis", AXES)
def test_monotonic_counts_match_differences_between_levels(rows, axis, assert_states):
    ladders = rows[(rows["arm"] == "ladders") & (rows["distortion"] == axis)]
    for score in ("piqe", f"published_{axis}", f"change_{axis}", f"adaptive_{axis}"):
        rises = (np.diff(ladders.pivot(index="group", columns=axis, values=score)) > 0).all(axis=1)
        assert count_monotonic_images(rows, score, axis) == (rises.sum(), len(rises))
    assert_states(7, f"in the right order in {rises.sum()} of {len(rises)} images, on every axis")


def test_heavy_jpeg_compression_of_brain_mr_scores_zero(real_data, vgg, assert_states):
    real_data("brain_mr")
    original = image_quality.get_reference_image(config := image_quality.PROFILES["course"]).read(config.size)
    Image.fromarray(original).save(file := io.BytesIO(), "jpeg", quality=1)
    compressed = np.asarray(Image.open(file))
    assert lpips(compressed, original) > 0.3 and piqe(compressed) > piqe(original) + 20
    assert_states(7, f"A ruined brain image can thus get a total of {nr_psim(compressed).total:.4f}")


def test_chapter_7_table_statements_match_results(rows, assert_states):
    noise, blur, contrast = (rows[(rows["group"] == "i21") & (rows["distortion"] == axis)] for axis in AXES)
    np.testing.assert_allclose(blur["piqe"].round(2), REPORTED["7.2"]["piqe"])
    np.testing.assert_allclose(blur["restored_piqe_blur"], REPORTED["7.2"]["restored"], atol=1)
    assert_states(7, "PIQE of the blurred images agrees to both decimals, the restored ones agree within one point")
    assert spearman(blur["blur"], blur["published_blur"]) < -0.8 and contrast["change_contrast"].max() < 0.02
    assert_states(7, "the blur score falls for us too", "Flat-field correction hardly changes our images")
    differences = np.abs(noise["published_noise"].to_numpy() - REPORTED["7.1"]["score"].to_numpy())
    assert differences[:2].max() < 0.005 and differences[3:].min() > 0.05
    assert_states(7, "The noise scores agree at the mild levels and part at the heavy ones")


def test_chapter_7_distortion_level_statements_match_results(rows, assert_states):
    levels = rows.query("arm == 'ladders'")
    is_zero = levels.query("distortion == 'noise' and noise == 1")["published_noise"] == 0
    assert_states(7, f"sets it to zero at level 1 in {is_zero.sum()} of the {len(is_zero)} images")
    assert all(compute_rank_correlation(levels, f"change_{axis}", axis).median() < 0 for axis in ("blur", "contrast"))
    assert_states(7, "Its blur and contrast scores run backwards, with the check or without it")
    noise, blur, contrast = (np.divide(*count_monotonic_images(rows, "piqe", axis)) for axis in AXES)
    assert min(noise, blur) > 0.9 and contrast < 0.2
    checked, unchecked = (count_monotonic_images(rows, f"{form}_noise", "noise")[0] for form in ("published", "change"))
    assert unchecked - checked > len(is_zero) - unchecked
    assert_states(7, "loses its few images mostly to PIQE's check")
    assert_states(7, "PIQE alone does nearly as well for noise and blur", "is no guide to contrast")

    medians = levels.query("distortion == 'blur'").groupby("blur")[["adaptive_blur", "reference"]].median()
    score, distance = medians.loc[5]
    assert_states(7, f"at level 5 it is {score:.2f}, where the true distance is {distance:.2f}")
    assert medians.loc[:3, "adaptive_blur"].max() < 0.001
    assert_states(7, "up to level 3 it is typically under 0.001")


def test_chapter_7_undistorted_image_statements_match_results(rows, assert_states):
    undistorted, threshold = rows.query("arm == 'sound'"), 0.03
    flagged = undistorted[undistorted["adaptive"] >= threshold]
    assert set(flagged["data"]) == {"brain_mr"} and (flagged["adaptive_blur"] > 0.95 * flagged["adaptive"]).all()
    assert_states(
        7,
        f"The total is under {threshold} for {len(undistorted) - len(flagged)} of the {len(undistorted)} "
        f"undistorted images. The other {len(flagged)} are MR images that score for blur",
    )


def test_chapter_7_total_score_statements_match_results(rows, assert_states):
    rated, levels = rows.dropna(subset="opinion"), rows.query("arm == 'ladders'")
    baseline, adaptive = (-spearman(rated[name], rated["opinion"]) for name in ("piqe", "adaptive"))
    assert_states(
        7,
        f"these {len(rated)} ratings",
        f"PIQE alone agrees with people far better than either total, "
        f"at {baseline:.2f} against {adaptive:.2f} for ours",
    )

    def find_best_score(part):
        def compute_agreement(name):
            return np.median([spearman(copies[name], copies["reference"]) for _, copies in part.groupby("group")])

        return max(("piqe", "published", "adaptive"), key=compute_agreement)

    assert {find_best_score(part) for _, part in levels.query("distortion != 'mixed'").groupby("data")} == {"adaptive"}
    assert_states(7, "Among an image's single distortions our total is the best of the three")
    assert find_best_score(levels.query("distortion == 'mixed'")) == "published"
    assert_states(7, "on mixtures the published one is slightly ahead")
