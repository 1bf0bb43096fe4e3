"""Chapter 5: does noise inside criss-cross attention improve lung segmentation?"""

from typing import Any

import pandas as pd

from healthattn.experiments.experiment import Experiment, is_same_setup
from healthattn.experiments.segmentation import SegmentationConfig, SegmentationTask, case_dice, mean_dice
from healthattn.verdicts import Claim

PROFILES = {
    # The quick network is too small to gain from 16-bit arithmetic.
    "quick": SegmentationConfig(data="chest_phantom", size=64, width=8, epochs=12, precision="float32"),
    # 96 pixels lets two cores train two networks for the dissertation's 60 epochs in about five minutes.
    "course": SegmentationConfig(data="lung_xray", size=96),
    "thesis": SegmentationConfig(data="xlsor_nih", size=512),
}

REPORTED = {"rcca": 0.931, "rcca_noise": 0.955}  # mean Dice of five runs; dissertation, Table 5.1

MAIN_SEEDS, OTHER_SEEDS = range(5), range(3)
PLANNED_SEEDS = range(10)  # of the main arms on real data; see book/analysis_plan.md
NOISE_MEANS = (0.0, 0.5)
NOISE_STDS = (0.1, 0.5, 2.0)  # from well under to well over the spread of batch-normalised features
FEWER_IMAGES = {15: 4, 30: 2}  # images: passes in an epoch, so that each takes as many steps as 60 images do
VARIED = ("seed", "model", "train_images", "repeats", "noise_mean", "noise_std", "noise_distribution", "noise_after")

CLAIMS = (
    Claim(
        "Noise raises Dice from 0.931 to 0.955",
        contrast={"rcca_noise": 1, "rcca": -1},
        metric=mean_dice,
        reported=REPORTED["rcca_noise"] - REPORTED["rcca"],
    ),
    Claim(
        "Noise helps most of all with little data",
        contrast={"rcca_noise_15": 1, "rcca_15": -1, "rcca_noise": -1, "rcca": 1},  # gain at 15 images less gain at 60
        metric=mean_dice,
    ),
    Claim(
        "Noise raises Dice as much on a second source",
        contrast={"nlm_rcca_noise": 1, "nlm_rcca": -1},
        metric=mean_dice,
        reported=REPORTED["rcca_noise"] - REPORTED["rcca"],
    ),
)
FURTHER_CLAIMS = (
    Claim("Noise helps on a source that training never saw", CLAIMS[2].contrast, mean_dice, split="external"),
)


def get_search_scores(rows: pd.DataFrame) -> pd.Series:
    """Mean validation Dice of the grid search, indexed by (noise_mean, noise_std)."""
    searched = rows[(rows["arm"] == "search") & (rows["split"] == "validation")]
    return case_dice(searched).groupby([searched["noise_mean"], searched["noise_std"]]).mean()


def choose_noise(rows: pd.DataFrame) -> dict[str, float]:
    """The `noise_mean` and `noise_std` that did best on validation data. Test scores play no part."""
    mean, std = get_search_scores(rows).idxmax()  # type: ignore[misc]
    return {"noise_mean": float(mean), "noise_std": float(std)}


def build_grid(base: SegmentationConfig, rows: pd.DataFrame | None) -> dict[str, list[SegmentationConfig]]:
    """The sweep's configs by arm.

    The arms with noise use the winner of the search, so they join the grid once `rows` holds that search.
    """

    base.check_unset(SegmentationConfig(), *VARIED)

    def vary_seed(seeds: range, **changes: Any) -> list[SegmentationConfig]:
        return [base.but(seed=seed, **changes) for seed in seeds]

    is_planned = is_same_setup(base, PROFILES["course"])
    main_seeds = PLANNED_SEEDS if is_planned else MAIN_SEEDS
    cells = [{"noise_mean": mean, "noise_std": std} for mean in NOISE_MEANS for std in NOISE_STDS]
    arms = {
        "mean_mask": vary_seed(range(1), model="mean_mask"),
        "rcca": vary_seed(main_seeds),
        "search": [config for cell in cells for config in vary_seed(OTHER_SEEDS, **cell)],
        "unet": vary_seed(OTHER_SEEDS, model="unet"),
        "head": vary_seed(OTHER_SEEDS, model="head"),
        # The dissertation mentions no augmentation, and one regulariser may hide the effect of another.
        "rcca_unaugmented": vary_seed(OTHER_SEEDS, augment=0),
    }
    for images, repeats in FEWER_IMAGES.items():
        arms[f"rcca_{images}"] = vary_seed(OTHER_SEEDS, train_images=images, repeats=repeats)
    if rows is None or not (rows["arm"] == "search").any():
        return arms

    noise = choose_noise(rows)
    arms["rcca_noise"] = vary_seed(main_seeds, **noise)
    arms["rcca_noise_unaugmented"] = vary_seed(OTHER_SEEDS, augment=0, **noise)
    arms["head_noise"] = vary_seed(OTHER_SEEDS, model="head", **noise)
    arms["rcca_noise_last"] = vary_seed(OTHER_SEEDS, noise_after="last", **noise)
    arms["rcca_noise_uniform"] = vary_seed(OTHER_SEEDS, noise_distribution="uniform", **noise)
    for images, repeats in FEWER_IMAGES.items():
        arms[f"rcca_noise_{images}"] = vary_seed(OTHER_SEEDS, train_images=images, repeats=repeats, **noise)
    if is_planned:
        second_source = {"data": "nlm_xray", "train_images": 60, "redraw": True, "external_data": "lung_xray"}
        arms["nlm_rcca"] = vary_seed(PLANNED_SEEDS, **second_source)
        arms["nlm_rcca_noise"] = vary_seed(PLANNED_SEEDS, **second_source, **noise)
    return arms


EXPERIMENT = Experiment(
    PROFILES,
    ("lung_xray",),
    SegmentationTask,
    mean_dice,
    build_grid=build_grid,
    claims=CLAIMS,
    further_claims=FURTHER_CLAIMS,
)
configure, run = EXPERIMENT.configure, EXPERIMENT.run
