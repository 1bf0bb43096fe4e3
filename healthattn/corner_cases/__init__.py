"""Finding the cases that a mean score hides, and choosing a checkpoint with them in mind. Dissertation, chapter 4."""

from healthattn.corner_cases.checkpoints import (
    balanced_checkpoint,
    best_iou_checkpoint,
    least_loss_records,
    outlier_epochs,
    worst_case_checkpoint,
)
from healthattn.corner_cases.flags import Scale, explain_corner_cases, find_corner_cases, scale_of

__all__ = [
    "Scale",
    "balanced_checkpoint",
    "best_iou_checkpoint",
    "explain_corner_cases",
    "find_corner_cases",
    "least_loss_records",
    "outlier_epochs",
    "scale_of",
    "worst_case_checkpoint",
]
