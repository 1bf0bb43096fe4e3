"""Chapter 4: does ECOD find a model's corner case, and does a balanced checkpoint repair it?"""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import nn

from healthattn.corner_cases import balanced_checkpoint, best_iou_checkpoint, least_loss_records, worst_case_checkpoint
from healthattn.errors import HealthattnError
from healthattn.experiments import attention_regularisation
from healthattn.experiments.corner_case_claims import CLAIMS, FURTHER_CLAIMS, JUDGED_ARM, make_checkpoint_metric
from healthattn.experiments.experiment import Experiment, is_same_setup
from healthattn.experiments.segmentation import (
    SegmentationConfig,
    SegmentationTask,
    group_by_volume,
    mean_dice,
    standardise_images,
)
from healthattn.metrics import dice, overlap_counts, score_segmentation
from healthattn.models.saunet import FULL_WIDTH
from healthattn.runtime.runs import RunContext
from healthattn.runtime.storage import load_state


class CornerCaseConfig(SegmentationConfig):
    """A segmentation run that keeps every epoch. `contamination` is ECOD's, for the balanced checkpoint."""

    contamination: float = Field(default=0.1, gt=0, le=0.5)


_BASE = CornerCaseConfig(data="acdc", loss="weighted_dice", epochs=10, batch_size=10)
_NARROW = _BASE.but(model="narrow_saunet", width=8, size=64, learning_rate=5e-3)
_FULL = _BASE.but(model="saunet", width=FULL_WIDTH, optimiser="radam")
PROFILES = {
    "quick": _NARROW.but(data="cardiac_phantom", train_images=60, epochs=8, batch_size=5, precision="float32"),
    "course": _NARROW,
    "thesis": _FULL.but(size=256, epochs=180, learning_rate=1e-4),
}
# A reader waits for a narrow network, and a sweep has the full one. Ten epochs need a higher rate than 180 do.
SWEEP_PROFILES = {"course": _FULL.but(size=128, learning_rate=1e-3)}
# A short run of chapter 5's network, for the images of lungs.
LUNGS = dict.fromkeys(PROFILES, SegmentationConfig(data="lung_xray", size=64, width=8, epochs=25, precision="float32"))
LUNGS["quick"] = attention_regularisation.PROFILES["quick"]
SEEDS = range(3)
PLANNED_SEEDS = range(5)  # of the arm with the published schedule; see book/analysis_plan.md
CHECKPOINTS = {"least_loss": "Least loss", "best_iou": "Best IoU", "balanced": "Balanced", "worst_case": "Worst-case"}


def build_grid(base: CornerCaseConfig, rows: pd.DataFrame | None) -> dict[str, list[CornerCaseConfig]]:
    """The SAUNet `base` once, and U-Nets with three seeds. Those cost far less, and train half as long again.

    A real profile's own config adds the claims' arm: U-Nets with the published schedule, smaller still under `course`.
    """
    if base.seed != 0 or "saunet" not in base.model:
        raise HealthattnError("The sweep varies seed and model itself, so they cannot be set.")
    unet = base.but(model="unet", width=min(base.width, 16), optimiser="adam", learning_rate=2e-3)
    arms = {"unet": [unet.but(seed=seed, epochs=base.epochs * 3 // 2) for seed in SEEDS], "saunet": [base]}
    for profile, sizes in [(SWEEP_PROFILES["course"], {"width": 8, "size": 64}), (PROFILES["thesis"], {})]:
        if is_same_setup(base, profile):
            arms[JUDGED_ARM] = [
                unet.but(seed=seed, epochs=PROFILES["thesis"].epochs, **sizes) for seed in PLANNED_SEEDS
            ]
    return arms


def get_dice_curves(history: pd.DataFrame) -> pd.DataFrame:
    """One run's validation Dice, indexed by epoch and case, with a column for each label."""
    curves = history.set_index(["epoch", "case"]).filter(like="dice_")
    return curves.rename(columns=lambda name: name.removeprefix("dice_"))


def choose_checkpoints(history: pd.DataFrame, contamination: float = 0.1) -> dict[str, int]:
    """The epoch that each rule of `CHECKPOINTS` picks from one run's history, which holds validation cases only.

    The balanced rule protects one corner case, as in the dissertation: the worst at the least-loss checkpoint.
    """
    curves = get_dice_curves(history)
    records = least_loss_records(history.groupby("epoch")["validation_loss"].mean())
    corner_case = curves.loc[records[-1]].mean(axis=1).idxmin()
    # A structure that is in neither mask is rightly predicted, and ECOD needs a number in every cell.
    balanced = balanced_checkpoint(curves.loc[records].fillna(1), [corner_case], contamination)
    epochs = records[-1], best_iou_checkpoint(curves), balanced, worst_case_checkpoint(curves)
    return {rule: int(epoch) for rule, epoch in zip(CHECKPOINTS, epochs, strict=True)}  # type: ignore[call-overload]


def list_kept_epochs(history: pd.DataFrame, contamination: float = 0.1) -> list[int]:
    """The epochs whose weights a finished run keeps: each rule's choice, and up to 12 evenly spaced ones."""
    spaced = np.linspace(1, history["epoch"].max(), 12).round().astype(int).tolist()
    return sorted({*spaced, *choose_checkpoints(history, contamination).values()})


def load_snapshot(model: nn.Module, directory: Path | None, epoch: int) -> nn.Module:
    """Give `model` the weights that it had after `epoch`. `directory` is that of the `Run`."""
    assert directory is not None
    if (weights := load_state(directory / "epochs" / f"{epoch}.pt")) is None:
        shutil.rmtree(directory, ignore_errors=True)
        raise HealthattnError(f"The weights of epoch {epoch} are not in the cache. Repeat the run to train again.")
    model.load_state_dict(weights)
    return model


class CornerCaseTask(SegmentationTask[CornerCaseConfig]):
    """Segmentation that scores the held-out cases at each rule's checkpoint, and keeps the least-loss one.

    The history has a row for each epoch and validation case, with its loss and each label's Dice. The rows add
    `checkpoint` (the rule), `epoch`, and `bahd`, the balanced average distance in voxels of the resized volume.
    """

    def build_model(self) -> nn.Module:
        if self.config.model == "mean_mask":
            raise HealthattnError("The mean mask is not trained, so it has no checkpoints.")
        return super().build_model()

    def get_fit_options(self, context: RunContext) -> dict[str, Any]:
        return super().get_fit_options(context) | {"keep_best": None, "snapshots": context.directory / "epochs"}

    def validate_model(self, model: nn.Module) -> list[dict[str, Any]]:
        rows = []
        for name, slices in self.data.group_slices(self.split["validation"]).items():
            images, target = standardise_images(self.data.images[slices]), self.data.masks[slices]
            loss, logits = self.compute_loss_and_logits(
                model, images.to(self.device), torch.from_numpy(target).to(self.device)
            )
            mask, labels = logits.max(dim=1).indices.cpu().numpy(), enumerate(self.data.labels, start=1)
            scores = {f"dice_{label}": float(dice(*overlap_counts(mask, target, i))) for i, label in labels}
            rows.append({"case": name, "validation_loss": loss.item(), **scores})
        return rows

    def score_predictions(self, predictions: NDArray[np.uint8], part: str) -> pd.DataFrame:
        volumes = group_by_volume(predictions, self.data, self.split[part])
        distances = [
            score_segmentation(mask, target, labels=range(1, self.classes))["bahd"] for _, mask, target in volumes
        ]
        return super().score_predictions(predictions, part).assign(bahd=np.concatenate(distances))

    def score_run(self, model: nn.Module | None, history: pd.DataFrame, context: RunContext) -> pd.DataFrame:
        assert model is not None
        chosen, rows = choose_checkpoints(history, self.config.contamination), []
        for epoch in sorted(set(chosen.values())):
            scores = super().score_run(load_snapshot(model, context.directory, epoch), history, context)
            rows += [scores.assign(checkpoint=rule, epoch=epoch) for rule in chosen if chosen[rule] == epoch]
        for epoch in set(history["epoch"]) - set(list_kept_epochs(history, self.config.contamination)):
            (context.directory / "epochs" / f"{epoch}.pt").unlink(missing_ok=True)
        load_snapshot(model, context.directory, chosen["least_loss"])
        return pd.concat(rows, ignore_index=True)


EXPERIMENT = Experiment(
    PROFILES,
    ("acdc", "lung_xray", "covid_ct", "covid_ct_predictions"),
    CornerCaseTask,
    make_checkpoint_metric(mean_dice, "least_loss"),
    build_grid=build_grid,
    sweep_profiles=SWEEP_PROFILES,
    claims=CLAIMS,
    further_claims=FURTHER_CLAIMS,
    adapt_profile=lambda config, _, data: config if data == config.data else config.but(train_images=None),
)
configure, run = EXPERIMENT.configure, EXPERIMENT.run
