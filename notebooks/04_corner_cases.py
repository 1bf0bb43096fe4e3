# ---
# jupyter:
#   jupytext:
#     notebook_metadata_filter: -jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 4. Corner cases
#
# [Open in Colab](https://colab.research.google.com/github/YOUR_ORG/healthattn/blob/main/notebooks/04_corner_cases.ipynb)
#
# A paper says that its network segments the heart with a mean Dice score of 0.91. But no clinic treats the
# mean. Patients come one at a time, and what matters is whether the segmentation of *this* heart can be trusted.
# **How do we find the patients on whom a good model fails, and can we choose a model that fails them less?**
#
# Chapter 4 of the [dissertation](../book/references.md#rajamani2023thesis), first published as
# [Rajamani et al. (2023)](../book/references.md#rajamani2023corner), shows such a patient: behind a mean of 0.91 for
# the left ventricle was a scan that scored 0.35. It proposes to find these cases with an outlier detector, to follow
# them through training, and to keep a version of the network that serves them too. We will build each step, and test it
# on the same scans.
#
# After about 90 minutes with this chapter you will be able to
#
# - build SAUNet's attention, shape stream and loss, and train it on cardiac MR;
# - report a segmentation model case by case, by overlap and by distance;
# - write the ECOD outlier detector in four lines, and say what it can and cannot see;
# - write a rule for checkpoint selection, and design a test of it that is free of selection bias.
#
# You need convolutions and the training loop of [chapter 2](02_background.ipynb). Medians and logarithms are all the
# statistics we assume.

# %% tags=["setup", "hide-cell"]
# @title Set-up (needed on Colab only)
# For a GPU, first choose Runtime > Change runtime type.
# Tick USE_DRIVE to keep data and cached runs when the runtime ends.
USE_DRIVE = False  # @param {type:"boolean"}
REPOSITORY = "https://github.com/YOUR_ORG/healthattn"
REF = "main"

import importlib.util
import os
import subprocess
import sys

if not getattr(importlib.util.find_spec("healthattn"), "origin", None):
    address = os.environ.get("HEALTHATTN_REPOSITORY", REPOSITORY)
    if "YOUR_ORG" in address:
        raise RuntimeError(
            "Set REPOSITORY above to this book's address. "
            "Its owner can do that for everyone with `healthattn stamp`."
        )
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        f"git+{address}@{REF}",
    ]
    if (pip := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise RuntimeError(f"Installing from {address} failed:\n{pip.stderr}")
    importlib.invalidate_caches()

if USE_DRIVE:
    from google.colab import drive

    drive.mount("/content/drive")
    os.environ["HEALTHATTN_DATA"] = "/content/drive/MyDrive/healthattn/data"
    os.environ["HEALTHATTN_CACHE"] = "/content/drive/MyDrive/healthattn/cache"

# %% [markdown]
# These are the chapter's parameters. `None` means the value that the profile gives, and the profile itself is `course`
# on Colab and `quick` elsewhere. The manual says how to use [the official ACDC files](../book/manual/data.md#acdc).

# %% tags=["parameters"]
profile = None  # "quick" (generated data), "course" (real scans) or "thesis"
seed = 0
data = None  # or the path of your own copy of ACDC
size = None  # side of the slices in pixels
width = None  # growth rate of the encoder
epochs = None
contamination = None  # ECOD's outlier fraction, for the balanced checkpoint
device = None  # "cpu", "cuda" or "mps"

# %% tags=["hide-input"]
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from healthattn import results, verdicts
from healthattn.corner_cases import least_loss_records, outlier_epochs
from healthattn.data.datasets import acdc
from healthattn.deck import Slide, define_deck
from healthattn.exercises import check, compare_gradients, compare_values, require
from healthattn.experiments import corner_case_claims as claims
from healthattn.experiments import corner_cases as chapter
from healthattn.experiments import segmentation
from healthattn.experiments.profiles import choose_profile
from healthattn.explorer import Slider, explore
from healthattn.figures import (
    BLUE,
    GREY,
    ORANGE,
    captioned,
    captioned_table,
    diagrams,
    evidence,
    panels,
)
from healthattn.figures import corner_cases as plots
from healthattn.figures.segmentation import (
    add_label_legend,
    add_overlay_legend,
    draw_labels,
    draw_overlay,
    show_image,
)
from healthattn.hardware import choose_device, choose_precision
from healthattn.quiz import Question, show_quiz
from torch import nn

# %% [markdown]
# ## The data set: cardiac MR of 100 patients
#
# The Automated Cardiac Diagnosis Challenge, ACDC ([Bernard et al., 2018](../book/references.md#bernard2018)), has MR
# scans of 100 patients: twenty healthy, and twenty with each of four diseases. A scan is a *volume*, a stack of about
# ten slices across the heart. Each patient has two, one at *end-diastole* (ED), when the heart is fullest, and one at
# *end-systole* (ES), when it has squeezed hardest. An expert annotated three structures in each: the cavity of the
# right ventricle (RV), the muscle of the left ventricle (MYO, for myocardium), and the cavity inside that muscle (LV).
# This annotation is our *ground truth*. The share of the LV's blood that leaves between ED and ES is the *ejection
# fraction*, on which treatment can turn.
#
# This is the dissertation's own data. We split it by patient: sixty for training, twenty for *validation*, on which
# choices are made, and twenty for a *test* that chooses nothing. The dissertation's corner case, patient 57, goes to
# validation. The dissertation follows SAUNet's published split, which shuffles volumes and not patients: 30 of its 35
# validation patients, number 57 among them, have their other volume in training. Ours is therefore a harder test.
#
# Each caption starts with one of three words. **Reported** is the dissertation's figure. **Recorded** is our own full
# experiment on ACDC, stored with the book. **Live** is what this notebook has just computed, with a much smaller
# network. Under the `quick` profile the live figures show synthetic data, which imaging calls a *phantom*, and say so.

# %%
config = chapter.configure(
    profile,
    seed=seed,
    data=data,
    size=size,
    width=width,
    epochs=epochs,
    contamination=contamination,
    device=device,
)
torch_device = choose_device(config.device)
cardiac_data, split = segmentation.load_data(config)  # split: part -> slice indices
class_count = 1 + len(cardiac_data.labels)  # the background is class 0

# %% tags=["hide-input"]
# Load the X-rays of a later section now, so that missing data fails before training.
lung_config = chapter.LUNGS[choose_profile(profile)].override(device=device)
xrays, lung_split = segmentation.load_data(lung_config)

# %% [markdown]
# The loader has cropped each slice to its centre and resized it. One step of preprocessing is left. An MR intensity has
# no physical unit, and varies from scan to scan, so we *standardise* each slice to a mean of 0 and a variance of 1.
# Each slice uses only its own statistics, so nothing leaks from the test set. The network will see single slices, but
# we will score whole volumes, so we also note which slices belong together.

# %%
raw = torch.from_numpy(cardiac_data.images)[:, None]  # (slices, 1, H, W), 0 to 1
variance, mean = torch.var_mean(raw, dim=(2, 3), keepdim=True, correction=0)
images = (raw - mean) / (variance + 1e-5).sqrt()
masks = torch.from_numpy(cardiac_data.masks)  # (slices, H, W), a class for each pixel

volumes = {part: cardiac_data.group_slices(split[part]) for part in split}
name, slices = next(iter(volumes["train"].items()))
print(
    f"{name}: images {tuple(images[slices].shape)}, masks {tuple(masks[slices].shape)}"
)
pixel_counts = masks[slices].flatten().bincount(minlength=class_count).tolist()
print(dict(zip(("background", *cardiac_data.labels), pixel_counts, strict=True)))

# %% name="data" tags=["hide-input"]
examples = dict(list(volumes["train"].items())[:4])
middle_slices = [slices[len(slices) // 2] for slices in examples.values()]
figure, axes = panels(2, len(middle_slices), height=4.1, squeeze=False)
for (top, bottom), name, i in zip(axes.T, examples, middle_slices, strict=True):
    show_image(top, cardiac_data.images[i], name, interpolation="bilinear")
    draw_labels(bottom, cardiac_data.images[i], cardiac_data.masks[i])
add_label_legend(figure, cardiac_data.labels)
captioned(
    figure,
    f"The middle slice of {len(middle_slices)} training volumes at {config.size} pixels a side, and its ground truth. "
    f"The labels cover {(cardiac_data.masks > 0).mean():.0%} of an average slice. This run has {len(volumes['train'])} "
    f"volumes to train on, {len(volumes['validation'])} for validation and {len(volumes['test'])} for the test.",
    alt="Two rows of slices. In the lower row the annotated structures are coloured.",
    kind="Live",
    data=cardiac_data.title,
    credit=cardiac_data.format_credit(middle_slices),
)

# %% [markdown]
# ## Building the shape attentive U-Net
#
# To study a good model's failures we first need a good model. The dissertation's is the shape attentive U-Net, SAUNet
# ([Sun et al., 2020](../book/references.md#sun2020)). Like any U-Net it shrinks the image to learn *what* is there and
# enlarges it again to say *where*. It adds three things.
#
# 1. **A pretrained encoder.** DenseNet-121 ([Huang et al., 2017](../book/references.md#huang2017)) arrives knowing
#    edges and textures from ImageNet's photographs, which helps when labelled scans are few.
# 2. **Dual attention** in each decoder block, over channels and over positions.
# 3. **A shape stream.** A thin second network stays at full size and learns only where the boundaries are.

# %% name="saunet" tags=["hide-input"]
captioned(
    diagrams.draw_saunet(),
    "The encoder (middle row) feeds both the shape stream above it and the decoder below. Fractions are sizes "
    "relative to the slice, and dotted arrows guide or skip.",
    alt="Three rows of boxes. Four dense blocks in the middle, three gates and an edge map above, and four dual "
    "attention blocks below. Canny edges join the edge map, and the upper and lower rows meet in a classifier.",
    kind="Diagram",
)

# %% [markdown]
# ### Channel and spatial attention
#
# Which features matter in this image? *Channel attention* answers with a weight $c$ for each channel. It averages each
# feature map over the whole image, and passes those means through two small layers; this is known as *squeeze and
# excitation*. And where do they matter? *Spatial attention* answers with a weight $s$ for each position, computed from
# the channels at that position alone. Both end in a sigmoid, so each weight lies between 0 and 1. Unlike the weights of
# a softmax they do not compete, and all may be high at once.


# %%
def build_channel_attention(channels):
    hidden = max(channels // 16, 1)
    return nn.Sequential(
        nn.AdaptiveAvgPool2d(1),  # (B, C, H, W) -> (B, C, 1, 1)
        nn.Conv2d(channels, hidden, 1),
        nn.ReLU(),
        nn.Conv2d(hidden, channels, 1),
        nn.Sigmoid(),  # (B, C, 1, 1)
    )


def build_spatial_attention(channels):
    hidden = max(channels // 4, 1)
    return nn.Sequential(
        nn.Conv2d(channels, hidden, 1, bias=False),
        nn.BatchNorm2d(hidden),
        nn.ReLU(),
        nn.Conv2d(hidden, 1, 1),
        nn.Sigmoid(),  # (B, 1, H, W)
    )


# %% [markdown]
# Dual attention applies both to the features $x$:
#
# $$
# y = x \cdot c \cdot (1 + s) .
# $$
#
# Broadcasting does the work. Note the $1 + s$: spatial attention can double a position's features but never erase them,
# so a wrong map cannot hide the heart. We return $s$ as well, to look at it later.


# %% name="attention"
class DualAttention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.by_channel = build_channel_attention(channels)
        self.by_position = build_spatial_attention(channels)

    def forward(self, x):  # (B, C, H, W)
        c = self.by_channel(x)  # (B, C, 1, 1)
        s = self.by_position(x)  # (B, 1, H, W)
        return x * c * (1 + s), s


# %% [markdown]
# ### The shape stream's gate
#
# A slice is full of edges, and few of them belong to the heart. The shape stream has the resolution to place an edge,
# and the encoder's deep levels have the context to know which one matters. A *gate* $g$ joins the two. It is spatial
# attention once more, but computed from the shape features together with a one-channel *guide* from the encoder. A
# $1 \times 1$ convolution $W$ then mixes the channels:
#
# $$
# y = W \big(x \cdot (1 + g)\big) .
# $$


# %%
class ShapeGate(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gate = nn.Sequential(
            nn.BatchNorm2d(channels + 1),
            nn.Conv2d(channels + 1, channels + 1, 1),
            nn.ReLU(),
            nn.Conv2d(channels + 1, 1, 1),
            nn.BatchNorm2d(1),
            nn.Sigmoid(),
        )
        self.mix = nn.Conv2d(channels, channels, 1, bias=False)

    def forward(self, x, guide):  # (B, C, H, W) and (B, 1, H, W)
        g = self.gate(torch.cat([x, guide], dim=1))  # (B, 1, H, W)
        return self.mix(x * (1 + g)), g


# %% [markdown]
# ### The whole network
#
# The rest of SAUNet is ordinary convolutions, so we take those blocks from the package and wire them ourselves. Each of
# the three functions below is one row of the diagram.


# %%
def resize_like(x, other):
    return F.interpolate(x, other.shape[2:], mode="bilinear", align_corners=True)


def run_encoder(net, x):
    x, levels = x.expand(-1, 3, -1, -1), []  # DenseNet expects three colours
    for name, layer in net.encoder.named_children():
        x = layer(x)
        if name.startswith(("transition", "norm5")):
            levels.append(x)
    return levels  # at 1/4, 1/8, 1/16 and 1/16 of the size


def run_shape_stream(net, levels, x):
    shape, gates = resize_like(net.shape_start(levels[0]), x), []
    for stage, level in zip(net.shape_stages, levels[1:], strict=True):
        shape, gate = stage(shape, level)  # a residual block, then ShapeGate
        gates.append(gate)
    return net.shape_end(shape), gates  # edge logits (B, 1, H, W)


def run_decoder(net, levels):
    x, maps = net.centre(levels[-1]), []
    for block, skip in zip(net.decoder, reversed(levels), strict=True):
        x, s = block(x, skip)  # upsample, join the skip, convolve, DualAttention
        maps.append(s)
    return net.to_full_size(x), maps  # features (B, width, H, W)


# %% [markdown]
# The network puts our two modules into those blocks. Its learnt edge map is joined with that of Canny's classical edge
# detector, and both go to the classifier beside the decoder's features. Out come the *logits*: for each pixel and
# class, the score before the softmax.

# %%
from healthattn.models.canny import detect_edges
from healthattn.models.saunet import FULL_BLOCKS, Outputs, SAUNet


class OurSAUNet(SAUNet):
    def __init__(self, classes, **sizes):
        super().__init__(classes, **sizes)
        for block in self.decoder:
            block.attend = DualAttention(block.convolve[0].out_channels)
        for stage in self.shape_stages:
            stage.gate = ShapeGate(stage.halve.out_channels)

    def outputs(self, images):  # (B, 1, H, W); `forward` returns only the logits
        h, w = images.shape[2:]
        x = F.pad(images, (0, -w % 32, 0, -h % 32), mode="replicate")  # 5 halvings
        levels = run_encoder(self, x)
        edges, gates = run_shape_stream(self, levels, x)
        features, maps = run_decoder(self, levels)
        canny = detect_edges(x)
        shape = self.join_edges(torch.cat([edges.sigmoid(), canny], dim=1))
        logits = self.classify(torch.cat([features, shape], dim=1))
        return Outputs(*(y[..., :h, :w] for y in (logits, edges, canny)), gates, maps)


# %% [markdown]
# The full network has 31.9 million parameters and takes hours on a CPU. Unless the profile is `thesis`, we train a
# narrow, shallow one from scratch. Have we built the right thing? Given the same weights, the package's SAUNet must
# have the same outputs and the same gradients. `compare_gradients` raises an error if it does not.

# %%
is_full = config.model == "saunet"
torch.manual_seed(config.seed)
blocks = FULL_BLOCKS if is_full else segmentation.NARROW_BLOCKS  # layers in each
model = OurSAUNet(class_count, width=config.width, blocks=blocks).eval()
if is_full:
    model.load_imagenet()

packaged = segmentation.build_model(config, class_count).eval()
packaged.load_state_dict(model.state_dict())
x = images[:2].clone().requires_grad_()
print("Logits:", tuple(model(x).shape))
print("The two agree:", compare_gradients(model(x), packaged(x), [("x", x)]))

# %% [markdown]
# ### The loss
#
# Most pixels are background, so a network can be right about most pixels and find no heart. The *Dice score* ignores
# that easy majority. For the predicted pixels $P$ and the true pixels $T$ of one class,
#
# $$
# D = \frac{2\,|P \cap T|}{|P| + |T|} .
# $$
#
# Counting pixels has no gradient. The *soft* Dice loss therefore counts each pixel by its predicted probability.


# %% name="dice_loss"
def compute_dice_loss(logits, target):  # (B, C, H, W) and (B, H, W)
    p = logits.float().softmax(dim=1)
    t = F.one_hot(target, logits.shape[1]).permute(0, 3, 1, 2)  # (B, C, H, W)
    overlap = (p * t).sum(dim=(0, 2, 3))  # (C,): the batch is pooled
    sizes = (p + t).sum(dim=(0, 2, 3))
    return 1 - (2 * overlap / (sizes + 1e-7)).mean()


# %% [markdown]
# SAUNet's loss has three parts of equal weight, for the classes, the overlap and the boundaries:
#
# $$
# \mathcal{L} = \mathcal{L}_{\text{CE}} + \mathcal{L}_{\text{Dice}} + \mathcal{L}_{\text{edge}} .
# $$
#
# The cross-entropy (CE) counts an RV pixel four times and a MYO pixel five times, since those are the hard classes. The
# edge term asks the shape stream to mark each pixel within two pixels of a boundary.

# %%
from healthattn.losses.segmentation import compute_boundary_mask

weights = [{"RV": 4.0, "MYO": 5.0}.get(label, 1.0) for label in cardiac_data.labels]
class_weights = torch.tensor([1.0, *weights], device=torch_device)


def compute_loss(outputs, target):
    boundary = compute_boundary_mask(target).float()  # (B, H, W), 0 or 1
    return (
        F.cross_entropy(outputs.scores, target, class_weights)
        + compute_dice_loss(outputs.scores, target)
        + F.binary_cross_entropy_with_logits(outputs.edges[:, 0].float(), boundary)
    )


# %% [markdown]
# ## Training with per-case validation
#
# Here comes the one unusual step, on which the whole chapter rests. A validation function normally returns a mean. Ours
# returns a row for each volume, with its loss and a Dice score for each structure. It costs no more, and a mean can be
# taken later, while an average cannot be undone.


# %% name="evaluate"
@torch.no_grad()
def evaluate_volumes(model, part="validation"):
    rows = []
    for case, slices in volumes[part].items():
        target = masks[slices].to(torch_device).long()  # (Z, H, W)
        outputs = model.outputs(images[slices].to(torch_device))
        prediction = outputs.scores.max(dim=1).indices  # (Z, H, W)
        row = {"case": case, f"{part}_loss": compute_loss(outputs, target).item()}
        for index, label in enumerate(cardiac_data.labels, start=1):
            p, t = prediction == index, target == index
            row[f"dice_{label}"] = (2 * (p & t).sum() / (p.sum() + t.sum())).item()
        rows.append(row)
    return rows


# %% [markdown]
# Training needs three more pieces: shuffled batches, a loss for each batch, and an optimiser. For *data augmentation*
# each slice and its mask are shifted, turned and stretched a little, anew in every epoch.

# %%
from functools import partial

from healthattn.data.transforms.augmentation import random_affine
from torch.utils.data import DataLoader, TensorDataset

training_set = TensorDataset(images[split["train"]], masks[split["train"]])
batches = DataLoader(training_set, config.batch_size, shuffle=True)


def compute_batch_loss(model, x, target):
    x, target = random_affine(x, target, config.augment)
    return compute_loss(model.outputs(x), target.long())


optimisers = {"adam": partial(torch.optim.Adam, fused=True), "radam": torch.optim.RAdam}
build_optimiser = partial(optimisers[config.optimiser], lr=config.learning_rate)

# %% [markdown]
# `fit` is chapter 2's loop. We ask it to save the weights after every epoch; each such copy is a *checkpoint*. This is
# the cell to wait for. Afterwards we hold on to a dozen evenly spaced checkpoints, and to any that a rule of this
# chapter will choose.

# %%
from pathlib import Path
from tempfile import TemporaryDirectory

from healthattn.runtime.storage import load_state
from healthattn.training import Stage, cosine, fit

with TemporaryDirectory() as directory:
    history = fit(
        model,
        batches,
        compute_batch_loss,
        evaluate_volumes,
        [Stage(config.epochs, build_optimiser, cosine)],
        seed=config.seed,
        device=torch_device,
        precision=choose_precision(torch_device, config.precision),
        snapshots=Path(directory),
    )
    checkpoints = {
        epoch: load_state(Path(directory, f"{epoch}.pt"))
        for epoch in chapter.list_kept_epochs(history, config.contamination)
    }

# %% [markdown]
# The history has a row for each epoch and validation volume. Following the dissertation, we start from the checkpoint
# with the least validation loss, and ask which volume it serves worst.

# %%
losses = history.groupby("epoch")["validation_loss"].mean()
curves = chapter.get_dice_curves(history)  # (epoch, case) x structure
least_loss_epoch = losses.idxmin()
model.load_state_dict(checkpoints[least_loss_epoch])

scores = curves.loc[least_loss_epoch]  # case x structure
case_means = scores.mean(axis=1)
worst_case = case_means.idxmin()
print(f"Epoch {least_loss_epoch} has the least loss. Its three worst volumes:")
print(scores.loc[case_means.nsmallest(3).index].round(3))

# %% name="maps" tags=["hide-input"]
median_case = case_means.sort_values().index[case_means.count() // 2]
slices = volumes["validation"][median_case]
i = slices[len(slices) // 2]
with torch.no_grad():
    outputs = model.outputs(images[[i]].to(torch_device))
maps = {"Canny edges": outputs.canny, "Learnt edge map": outputs.edges.sigmoid()}
maps |= {f"Shape gate {n}": g for n, g in enumerate(outputs.gates, start=1)}
maps |= {f"Spatial attention {n}": s for n, s in enumerate(outputs.spatial, start=1)}

figure, axes = panels(3, 4, height=5.7)
image, prediction = cardiac_data.images[i], outputs.scores[0].argmax(dim=0).cpu()
show_image(axes.flat[0], image, "Slice", interpolation="bilinear")
draw_labels(axes.flat[1], image, cardiac_data.masks[i], "Ground truth")
draw_labels(axes.flat[2], image, prediction.numpy(), "Prediction")
for ax, (title, values) in zip(axes.flat[3:], maps.items(), strict=True):
    show_image(ax, values[0, 0].cpu(), title, cmap="viridis", vmin=0, vmax=1)
figure.colorbar(axes.flat[-1].images[0], ax=axes, shrink=0.5, aspect=30)
add_label_legend(figure, cardiac_data.labels)
captioned(
    figure,
    f"Inside the network that we built, on the volume of middle rank, {median_case}. The decoder's maps run from "
    f"coarse to fine. It has {sum(p.numel() for p in model.parameters()):,} parameters, "
    f"{'ImageNet weights' if is_full else 'no ImageNet weights'} and {config.epochs} epochs of "
    f"training; its mean validation Dice is {case_means.mean():.3f}.",
    alt="Twelve panels: a slice, its true and predicted labels, Canny's edges, the learnt edge map, three gates and "
    "four attention maps.",
    kind="Live",
    data=cardiac_data.title,
    credit=cardiac_data.format_credit([i]),
)

# %% [markdown]
# Compare the two edge maps. Canny marks every sharp change of brightness, while the learnt map has been taught to mark
# the heart's boundaries alone. Be slower to read meaning into the gates and the decoder's maps. No loss tells them what
# to look like, and the layers after them can undo any pattern, so a map that is *dark* on the heart serves the network
# as well as one that is bright there.

# %% [markdown]
# ## Per-case scores: how a mean hides a failure
#
# If one volume in forty falls from 0.90 to 0.30, the mean falls by $0.60 / 40 = 0.015$. Nobody reading the mean would
# suspect that a patient had been given a useless result. The dissertation calls such a volume a *corner case*, and its
# first recommendation is the simplest: look at the scores one by one.

# %% name="cases" tags=["hide-input"]
captioned(
    plots.plot_case_scores(scores, worst_case),
    f"Each dot is a volume. The mean Dice is {case_means.mean():.3f}, and the worst volume scores "
    f"{case_means[worst_case]:.3f}. Leaving it out would move the mean only to "
    f"{case_means.drop(worst_case).mean():.3f}.",
    alt="A strip of dots for each structure, with the mean marked and the worst volume circled.",
    kind="Live",
    data=cardiac_data.title,
)

# %% [markdown]
# A number still does not say *what* went wrong, so the next step is to look, as the dissertation does in its Figure
# 4.2. There, the first four slices of patient 57 have the cavity labelled as muscle and the muscle as right ventricle,
# which no heart could be. What went wrong in ours?

# %% name="worst" tags=["hide-input"]
worst_slices = volumes["validation"][worst_case]
worst_images = cardiac_data.images[worst_slices]
truth, predictions = cardiac_data.masks[worst_slices], {}
for epoch, state in checkpoints.items():
    model.load_state_dict(state)
    predictions[epoch] = segmentation.predict(model, worst_images)
model.load_state_dict(checkpoints[least_loss_epoch])

overlays = {"Image": 0 * truth, "Ground truth": truth}
overlays["Prediction"] = predictions[least_loss_epoch]
captioned(
    plots.draw_volume(worst_images, overlays, cardiac_data.labels)[0],
    f"The worst validation volume, {worst_case}, at the least-loss checkpoint and cropped to its labels. Its Dice is "
    + ", ".join(
        f"{d:.2f} for {label}" for label, d in scores.loc[worst_case].dropna().items()
    )
    + ".",
    alt="A grid with a slice in each column: the image, its ground truth, and the prediction.",
    kind="Live",
    data=cardiac_data.title,
    credit=cardiac_data.format_credit(worst_slices),
)

# %% [markdown]
# ### Other metrics: Jaccard and the average Hausdorff distance
#
# Is Dice to blame? Perhaps another metric would show the failure in its mean. The dissertation tries two. The *Jaccard
# index* is $J = |P \cap T| / |P \cup T|$, also called intersection over union, or IoU. It equals $D / (2 - D)$, so it
# is Dice on another scale and, for each structure, ranks the volumes in the same order.
#
# A distance is a real second opinion, because it knows how *far* a wrong voxel lies from the ground truth. Let $a$ be
# the sum, over the true voxels, of the distance to the nearest predicted one, and $b$ the same sum the other way. The
# *average Hausdorff distance* is
#
# $$
# \mathrm{AVD} = \frac{1}{2} \left( \frac{a}{|T|} + \frac{b}{|P|} \right) .
# $$
#
# It has a flaw. Wrong voxels close to the structure add little to $b$ and much to $|P|$, so a prediction can lower its
# error by growing. The *balanced* form ([Aydin et al., 2021](../book/references.md#aydin2021)) divides both sums by the
# size of the ground truth:
#
# $$
# \mathrm{bAHD} = \frac{a + b}{2\,|T|} .
# $$
#
# Lower is better for both. Here are the dissertation's figures, and then those of a U-Net that we recorded on ACDC.

# %% name="reported" tags=["hide-input"]
SCORES = {"dice": "Dice", "jaccard": "Jaccard", "bahd": "bAHD"}
reported = claims.REPORTED.xs("least_loss", level="checkpoint")
captioned_table(
    reported.rename(index=SCORES | {"corner": acdc.CORNER_CASE})
    .rename_axis(["Metric", "Of"])
    .reset_index(),
    "The dissertation's Tables 4.1, 4.3 and 4.4. On every metric the corner case is far from the mean, and the mean "
    "gives no sign of it.",
    kind="Reported",
    data="40 ACDC volumes, SAUNet at 256 pixels",
)

# %% tags=["hide-input"]
RECORDED_DATA = "real cardiac MR (ACDC)"
recorded = results.recorded(4)
rows = recorded.rows
NETWORKS = {"unet": "U-Net", "saunet": "SAUNet", "unet_180": "180-epoch U-Net"}
validation = {
    f"{NETWORKS[arm]}, seed {run_seed}": run_rows
    for (arm, run_seed), run_rows in rows[rows["split"] == "validation"].groupby(
        ["arm", "seed"], sort=False
    )
}
FIRST_RUN = "U-Net, seed 0"


def pivot_scores(run_rows, checkpoint="least_loss", score="dice"):
    """A row for each volume and a column for each structure."""
    return claims.pivot_by_case(run_rows, checkpoint, score).set_axis(
        acdc.LABELS, axis=1
    )


cohort = pivot_scores(validation[FIRST_RUN])
lowest_case = cohort.mean(axis=1).idxmin()
table_rows = []
for score, title in SCORES.items():
    table = pivot_scores(validation[FIRST_RUN], score=score)
    table_rows.append({"Metric": title, "Of": "mean", **table.mean()})
    table_rows += [
        {"Metric": title, "Of": case, **table.loc[case]}
        for case in dict.fromkeys([lowest_case, acdc.CORNER_CASE])
    ]
captioned_table(
    pd.DataFrame(table_rows),
    f"The same tables for our first U-Net, with its worst volume, {lowest_case}, and the dissertation's. Distances "
    "count voxels of the resized volume, so they are not on the dissertation's scale.",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# ## Outlier detection with ECOD
#
# Forty volumes can be read by eye, but four thousand cannot, so the dissertation hands the three Dice scores of each
# volume to an outlier detector. ECOD ([Li et al., 2022](../book/references.md#li2022)) asks, for each score $z$, what
# fraction of the cohort lies at or below it, and what fraction at or above it. The first is the *empirical cumulative
# distribution function*, and the second its mirror image (the dissertation's equations 4.1 and 4.2):
#
# $$
# \begin{aligned}
# \hat F_{\text{left}}(z) &= \frac{1}{n} \sum_{i=1}^{n} \mathbb{1}\{x_i \le z\} \\
# \hat F_{\text{right}}(z) &= \frac{1}{n} \sum_{i=1}^{n} \mathbb{1}\{x_i \ge z\} .
# \end{aligned}
# $$
#
# A small fraction means a rare value, and $-\ln$ of the smaller one is the value's *surprise*. Try it on five volumes
# with one score each. Before you read the output: which volume should be the most surprising?

# %%
z = np.array([0.20, 0.88, 0.90, 0.91, 0.92])
left = (z[None] <= z[:, None]).mean(axis=1)  # (5, 5) comparisons -> (5,)
right = (z[None] >= z[:, None]).mean(axis=1)
print("left    ", left)
print("right   ", right)
print("surprise", -np.log(np.minimum(left, right)).round(2))

# %% [markdown]
# The failure and the best volume tie. Keep that in mind. A volume's *outlier score* adds up the surprise over its
# structures. The highest are flagged, and a hyperparameter called the *contamination* says what fraction of the cohort
# that is. This is all of ECOD, in the form that the PyOD library ([Zhao et al., 2019](../book/references.md#zhao2019))
# gives it.

# %% name="ecod" textbook="ecod.ecod"
from numpy.typing import NDArray


def ecod(x: NDArray, contamination: float = 0.1) -> tuple[NDArray, ...]:
    """Each row's outlier score and flag, for x (cases, scores)."""
    left = (x[None] <= x[:, None]).mean(axis=1)  # fraction at or below it
    right = (x[None] >= x[:, None]).mean(axis=1)  # fraction at or above it
    scores = -np.log(np.minimum(left, right)).sum(axis=1)
    return scores, scores > np.quantile(scores, 1 - contamination)


# %% [markdown]
# We check it against PyOD, which sorts each column and so copes with a large cohort, on our own network's scores. (A
# structure that is in neither mask has no Dice score. It was rightly predicted, so we fill in 1.)

# %%
from healthattn.corner_cases import find_corner_cases

outlier_scores, is_flagged = ecod(scores.fillna(1).to_numpy())
by_pyod = find_corner_cases(scores.fillna(1), method="ecod")
print("PyOD flags the same volumes:", set(by_pyod) == set(scores.index[is_flagged]))
print(f"Their mean Dice, where the cohort's median is {case_means.median():.3f}:")
print(case_means[is_flagged].sort_values().round(3).to_string(header=False))

# %% [markdown]
# Three things follow from those four lines, whatever the data.
#
# - **Only ranks count.** The lowest of forty scores has a surprise of $\ln 40$, whether it is 0.20 or 0.89.
# - **Both tails count.** The best volume is exactly as rare as the worst.
# - **The number of flags is fixed beforehand.** A contamination of 0.1 flags four of forty volumes, barring ties,
#   whether the model failed on none of them or on ten.
#
# ### A one-sided rule
#
# The dissertation reports one outlier among forty at that setting. ECOD alone does not give that, so we infer a lower
# setting or one more step, such as keeping the oddest volume on the low side. That would be a sensible step, and we can
# build it into a rule. Let $m$ be the cohort's median for one structure. The *median absolute deviation* (MAD) measures
# the spread in a way that a few failures cannot widen, and for normal data 1.4826 times it is the standard deviation:
#
# $$
# \hat\sigma = 1.4826 \cdot \operatorname{median}_i \lvert x_i - m \rvert .
# $$
#
# We flag a volume if, for some structure,
#
# $$
# m - x > \max(3.5\,\hat\sigma,\ 0.1) .
# $$
#
# The first limit asks whether the gap is unusual. The second asks whether it is large enough to matter.


# %%
def flag_low_scores(scores):  # case x structure
    gaps = scores.median() - scores  # positive below the median
    deviation = 1.4826 * gaps.abs().median()
    return (gaps > np.maximum(3.5 * deviation, 0.1)).any(axis=1)


print("Flagged:", list(scores.index[flag_low_scores(scores)]))

# %% [markdown]
# This is the core of the package's *default rule*, which also flags any overlap below 0.25, and takes the median of the
# better cluster where the scores form two. The slider shows both detectors on the recorded U-Net. Look for a
# contamination at which ECOD flags the poor volumes and no others.

# %% name="flags" tags=["hide-input"]
means = cohort.mean(axis=1)
by_default = cohort.index.isin(find_corner_cases(cohort))


def draw_flags(outlier_fraction):
    outlier_scores, flagged = ecod(cohort.to_numpy(), outlier_fraction)
    figure, ax = plots.plot_flags(means, outlier_scores, flagged, by_default)
    ax.axhline(
        np.quantile(outlier_scores, 1 - outlier_fraction), color=ORANGE, lw=1, ls="--"
    )
    ax.set(xlabel="mean Dice of the volume", ylabel="ECOD's outlier score")
    return captioned(
        figure,
        f"The first U-Net. At contamination {outlier_fraction:g} ECOD flags {flagged.sum()} of {len(cohort)} volumes, "
        f"{(means[flagged] > means.median()).sum()} of them from the better half. The default rule has no such "
        f"setting, and flags {by_default.sum()}.",
        alt=f"Outlier score against mean Dice for each volume, with those above the threshold for {outlier_fraction:g} "
        "marked.",
        kind="Recorded",
        data=RECORDED_DATA,
    )


explore(
    draw_flags,
    outlier_fraction=Slider(
        "Contamination", [0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4], 0.1
    ),
)

# %% [markdown]
# One run is an anecdote. The next table has every recorded run, with ECOD applied to the Dice scores and to the
# distances, as in the dissertation's section 4.5. It names each flagged volume by its *rank* in mean Dice, from 1 for
# the worst to 40 for the best. Jaccard needs no column: it ranks each structure as Dice does, and ECOD sees only ranks.


# %% name="ranks" tags=["hide-input"]
def format_ranks(table, cases):
    rank = table.mean(axis=1).rank(method="first")
    return ", ".join(f"{r:.0f}" for r in sorted(rank[cases])) or "none"


table_rows = []
for name, run_rows in validation.items():
    table, distances = pivot_scores(run_rows), pivot_scores(run_rows, score="bahd")
    table_rows.append(
        {
            "Run": name,
            "ECOD on Dice": format_ranks(table, find_corner_cases(table, "ecod")),
            "ECOD on bAHD": format_ranks(table, find_corner_cases(distances, "ecod")),
            "Default rule": format_ranks(table, find_corner_cases(table)),
        }
    )
captioned_table(
    pd.DataFrame(table_rows),
    "Ranks of the flagged validation volumes, at the least-loss checkpoint and a contamination of 0.1. On the Dice "
    f"scores of the 180-epoch U-Nets, {claims.describe_outlier_flags(rows)}",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# The dissertation's main point stands. Each of the first three U-Nets has a mean Dice of 0.88, and behind it a volume
# that scores 0.70 to 0.74. On those three networks' Dice scores, ECOD finds that volume every time. But it also flags
# the *best* volume every time, and it never flags the third worst. The default rule flags the four worst in every run,
# and nothing from the better half.
#
# Nearly all the volumes that it flags are at end-systole, when the cavities are small and a wrong pixel costs more.
# That is a pattern worth knowing about a model, and the mean did not show it either. Patient 57 is an ordinary case for
# our networks: another network, trained on other patients, has other corner cases.
#
# The whole SAUNet, with its ImageNet weights, does a little better: a mean of 0.90, and a worst volume of 0.79. It is
# one run, so it enters no verdict, but it shows the other side of ECOD's weakness. ECOD *misses* its worst volume, and
# spends two of its four flags on volumes from the middle and the better half. The default rule finds the five worst.
#
# The last five U-Nets are narrower and see coarser slices, but train for 180 epochs. Long training does not remove the
# corner cases: behind means of 0.86 to 0.87, the worst volume scores 0.63 to 0.74. ECOD misses it in one run, and the
# default rule in none.
#
# ## Checkpoint selection
#
# A mean over forty volumes moves smoothly from epoch to epoch, but one volume need not. Training never sees it, and
# each update may tip a doubtful region one way or the other. In the dissertation the corner case was segmented well at
# one checkpoint and badly at the next, which happened to be the one with the least loss. Watch our worst volume as
# training goes on.

# %% name="checkpoints" tags=["hide-input"]
chosen_epochs = chapter.choose_checkpoints(history, config.contamination)
case_curve = curves.xs(worst_case, level="case").mean(axis=1)
mean_curve = curves.mean(axis=1).groupby("epoch").mean()


def draw_checkpoint(epoch):
    overlays = {"Ground truth": truth, f"After epoch {epoch}": predictions[epoch]}
    figure, chart = plots.draw_volume(worst_images, overlays, cardiac_data.labels, 1.6)
    chart.plot(mean_curve, "o-", ms=3, color=GREY, label="mean of all volumes")
    chart.plot(case_curve, "s-", ms=3, color="black", label=worst_case)
    chart.axvspan(epoch - 0.3, epoch + 0.3, color=ORANGE, alpha=0.2, lw=0)
    chart.set(xlabel="epoch", ylabel="validation Dice", ylim=(0, 1))
    chart.set_xlim(0.5, config.epochs + 0.5)
    chart.locator_params(axis="x", integer=True)
    chart.legend(loc="lower right", ncols=2)
    rules = [chapter.CHECKPOINTS[r] for r, e in chosen_epochs.items() if e == epoch]
    return captioned(
        figure,
        f"After epoch {epoch} this volume scores {case_curve[epoch]:.3f}, and the mean is {mean_curve[epoch]:.3f}. "
        f"Rules that choose this epoch: {', '.join(rules) or 'none'}.",
        alt=f"The worst volume's ground truth and its prediction after epoch {epoch}, above its Dice curve and the "
        "mean's.",
        kind="Live",
        data=cardiac_data.title,
        credit=cardiac_data.format_credit(worst_slices),
    )


explore(draw_checkpoint, epoch=Slider("Checkpoint", [*checkpoints], least_loss_epoch))

# %% [markdown]
# The usual rules keep the epoch with the **least loss** or the **best IoU**, both of them means. The dissertation's
# **balanced checkpoint** also consults the corner case. Its candidates are the epochs that set a new least loss. Run
# ECOD again, this time across those epochs, on the corner case's scores. Drop the flagged epochs, and take the last
# that is left. We take the corner case to be the worst volume at the least-loss checkpoint.


# %% name="balanced"
def choose_balanced_epoch(losses, curves, contamination):
    candidates = losses.index[losses == losses.cummin()]  # each a new least loss
    corner_case = curves.loc[candidates[-1]].mean(axis=1).idxmin()
    by_epoch = curves.xs(corner_case, level="case").loc[candidates]
    _, is_outlier = ecod(by_epoch.fillna(1).to_numpy(), contamination)
    return candidates[~is_outlier][-1]


# %% [markdown]
# The rule *acts* only if it flags the last candidate; otherwise it returns the least-loss checkpoint. Did it act for
# us? With the choice made, we may open the test set, once.

# %%
balanced_epoch = choose_balanced_epoch(losses, curves, config.contamination)
print(f"Least loss: epoch {least_loss_epoch}. Balanced: epoch {balanced_epoch}.")
print("The package agrees:", balanced_epoch == chosen_epochs["balanced"])

for epoch in dict.fromkeys([balanced_epoch, least_loss_epoch]):  # distinct epochs
    model.load_state_dict(checkpoints[epoch])
    test_rows = pd.DataFrame(evaluate_volumes(model, "test"))
    dice = test_rows.filter(like="dice_").mean(axis=1)
    print(f"Test Dice at epoch {epoch}: mean {dice.mean():.3f}, worst {dice.min():.3f}")

# %% [markdown]
# We compare a fourth rule as well. **Worst-case** is our version of what the dissertation proposes as future work, a
# search over all epochs. Among those whose mean Dice is within 0.01 of the best, it takes the one that is best for its
# own worst tenth of the volumes, counting each volume by its worst structure. All four rules see validation data only.
#
# ECOD keeps its habits here. It flags a tenth of the epochs for any patient at all, and the epoch at which the corner
# case does *best* is as exposed as the one at which it does worst. The next figure follows the dissertation's
# Figure 4.3.

# %% tags=["hide-input"]
first_history = recorded.curves.query("arm == @claims.JUDGED_ARM and seed == 0")
by_epoch = chapter.get_dice_curves(first_history)
recorded_epochs = chapter.choose_checkpoints(first_history)
records = least_loss_records(first_history.groupby("epoch")["validation_loss"].mean())
corner_case = by_epoch.loc[records[-1]].mean(axis=1).idxmin()
marked_epochs = {
    "candidate": records,
    "outlier epoch": outlier_epochs(by_epoch.loc[records], corner_case),
    "least loss": [recorded_epochs["least_loss"]],
    "balanced": [recorded_epochs["balanced"]],
}
late = by_epoch.mean(axis=1).unstack("case")
late = late.iloc[len(late) // 2 :]
captioned(
    plots.plot_dice_curves(by_epoch, corner_case, marked_epochs),
    "The first 180-epoch U-Net: each volume in grey under the mean, and below them the worst volume, with dots at "
    f"the {len(records)} epochs that set a new least loss. In the second half of training the mean moves by "
    f"{late.mean(axis=1).diff().abs().mean():.3f} an epoch on average, and the worst volume by "
    f"{late[corner_case].diff().abs().mean():.3f}.",
    alt="Six charts of Dice over the epochs: all volumes above and the worst volume below, for each structure.",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# ## The evidence
#
# This is what we set out to test. The dissertation writes the gains as percentages; they are differences of Dice, so we
# call them points.

# %% name="repair" tags=["hide-input"]
reported = (
    claims.REPORTED.loc["dice"]
    .swaplevel()
    .sort_index(level="of", ascending=False, sort_remaining=False)
)
gains = reported.xs("balanced", level=1) - reported.xs("least_loss", level=1)
captioned_table(
    reported.rename(index=chapter.CHECKPOINTS | {"corner": acdc.CORNER_CASE})
    .rename_axis(["Dice of", "Checkpoint"])
    .reset_index(),
    f"The dissertation's Tables 4.2 and 4.5. Over the three structures the corner case gains "
    f"{100 * gains.loc['corner'].mean():.1f} points and the mean {100 * gains.loc['mean'].mean():.1f}. As one volume "
    f"of 40, the corner case itself supplies {100 * gains.loc['corner'].mean() / 40:.1f} of the latter. "
    "Table 4.2 prints its 0.351 as 0.352.",
    kind="Reported",
    data="40 ACDC volumes, SAUNet at 256 pixels",
)

# %% [markdown]
# That repair is real: at the other checkpoint, that patient's scan was segmented far better. But a checkpoint is chosen
# for the patients who come *next*, and the table cannot speak for them, because the volume that chose the checkpoint is
# also the one that judges it. This is *selection bias*. There is a second trap. A volume picked for being worst at one
# checkpoint was probably unlucky there, so almost any other checkpoint will seem to help it. This is *regression to the
# mean*, and Exercise 5 measures it.
#
# So we judge the rule twice. First as published, on the validation volumes. Then on the test patients, where each
# checkpoint answers for its *own* worst tenth. The runs are the five U-Nets with the published 180 epochs, which the
# [analysis plan](../book/analysis_plan.md) fixed beforehand.

# %% name="rules" tags=["hide-input"]
unet_rows = rows[rows["arm"] == claims.JUDGED_ARM].assign(dice=segmentation.case_dice)
corner_rows = pd.concat(
    run[run["case"] == claims.pivot_by_case(run).mean(axis=1).idxmin()]
    for _, run in unet_rows[unet_rows["split"] == "validation"].groupby("seed")
)
mean_dice = unet_rows.groupby(["split", "checkpoint"])["dice"].mean()
captioned_table(
    pd.DataFrame(
        {
            "Rule": title,
            "Acted in": "{} of {}".format(
                *claims.count_changed_checkpoints(rows, rule)
            ),
            "Corner case": corner_rows.groupby("checkpoint")["dice"].mean()[rule],
            "Validation": mean_dice["validation", rule],
            "Test": mean_dice["test", rule],
        }
        for rule, title in chapter.CHECKPOINTS.items()
    ),
    "Our Tables 4.2 and 4.5: Dice, averaged over the runs. A rule acted in a run if it left the least-loss epoch. "
    "The corner case is each run's worst validation volume at that epoch. "
    + claims.describe_balanced_checkpoint(rows),
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# ### The verdict
#
# Each line below is a difference in Dice from the least-loss checkpoint of the same run. Its 95 % *confidence interval*
# (CI) allows for the luck of the seeds and of the patients; [chapter 11](11_conclusion.ipynb) gives the rule. A claim
# is *supported* if the whole interval lies above zero, *contradicted* if it lies below, and *inconclusive* otherwise.
# It is *not tested* if the two checkpoints never differed. *Replication* says whether the reported gain held.

# %% tags=["hide-input"]
claim_verdicts = [verdicts.judge(claim, rows) for claim in chapter.CLAIMS]
further_verdicts = [verdicts.judge(claim, rows) for claim in chapter.FURTHER_CLAIMS]
captioned_table(
    evidence.tabulate_verdicts([*claim_verdicts, *further_verdicts]),
    f"The 180-epoch U-Nets, with {claim_verdicts[-1].groups} patients in each part. The last two lines hold our own "
    "rule to the same standard. "
    + evidence.format_provenance(recorded.runs.query("arm == @claims.JUDGED_ARM")),
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# **ECOD mostly finds the U-Nets' worst case, but does not single it out.** It flagged that volume in 7 of 8 runs, each
# time as one of 4 flags among 40 volumes. This needs counts and no confidence interval, since the contamination fixes
# the number of flags. As a way to draw attention to a few volumes it works, and a one-sided rule works better.
#
# **The balanced checkpoint is not tested, and so neither replicated nor refuted.** It acted in 0 of 5 runs of 180
# epochs, and in none of the four shorter ones. So the four differences are exactly zero because nothing was compared,
# and not because we know the effect.
#
# Why did it never act? We have the dissertation's data and SAUNet's published schedule, and 20 to 28 candidate
# checkpoints where the dissertation had 33. But no run ended on a collapse like its own, in which one volume's mean
# Dice fell to 0.33. And the rule's flags went elsewhere: of the 12 epochs that ECOD flagged, 10 were among the first
# three, when the network had barely begun to learn. The other two were the candidates at which the corner case did
# *best*.
#
# So the rule is insurance against an event that was rare for our networks. Five runs say little about how rare: a rate
# of 45 % would still give five misses one time in twenty. If it acts in one run in ten, it takes 42 runs to have an
# 80 % chance of seeing it act three times.
#
# Our own worst-case rule did act, choosing another epoch in four of the five runs. It brought new patients no gain that
# we can detect. Four volumes are very few to choose a checkpoint by. On this evidence we would keep the least-loss
# checkpoint, and follow the dissertation's advice to watch the hard cases' curves.
#
# ## Try your own idea
#
# Was the $1 + s$ worth having? Below we change that one line, so that spatial attention *can* erase a position, and let
# `compare_models` train both versions with three seeds each. To keep the wait short, the module sits on top of just
# three convolutions, which see slices of 32 pixels for one epoch. Replace the line with an idea of your own.

# %%
from healthattn import compare_models
from healthattn.layers.recurrent_head import conv_norm_relu


class MyAttention(DualAttention):
    def forward(self, x):
        c, s = self.by_channel(x), self.by_position(x)
        return x * c * s, s  # was x * c * (1 + s)


class TinyNet(nn.Module):
    def __init__(self, attention):
        super().__init__()
        layers = (conv_norm_relu(c, 16, bias=False) for c in (1, 16, 16))
        self.features = nn.Sequential(*layers)
        self.attend, self.classify = attention(16), nn.Conv2d(16, class_count, 1)

    def forward(self, images):
        return self.classify(self.attend(self.features(images))[0])


models = {"1 + s": lambda: TinyNet(DualAttention), "mine": lambda: TinyNet(MyAttention)}
settings = {"seed": seed, "data": data, "device": device, "precision": "float32"}
settings |= {"size": 32, "epochs": 1, "learning_rate": 0.03}  # small and fast
compare_models(models, chapter=4, profile=profile, seeds=3, **settings)

# %% [markdown]
# So small a run shows that an idea trains at all, and at most which version learns faster at first. Expect a wide
# confidence interval. For an answer worth reporting, give `OurSAUNet` your module, delete the line of small settings,
# and use five seeds or more. The verdict is on the test set, so settle your design on validation data first. And in
# the spirit of this chapter, look beyond the mean: the result's `rows` hold every volume's counts.
#
# ## Corner cases in chest X-rays
#
# Nothing in the method is about hearts, and the dissertation repeats it on lungs in chest X-rays. We do the same with
# the 40 held-out X-rays of [chapter 5](05_attention_regularisation.ipynb) and its first recorded network. There is one
# score for each image now, so ECOD's two tails are plain to see. This is our Figure 4.4.

# %% name="lungs" tags=["hide-input"]
lungs = results.recorded(5).rows.query("arm == 'rcca' and seed == 0").set_index("case")
lungs = segmentation.case_dice(lungs).to_frame()
by_ecod, by_rule = (
    lungs.index.isin(find_corner_cases(lungs, method)) for method in ("ecod", "robust")
)

image_numbers, value = np.arange(1, len(lungs) + 1), lungs["dice"].to_numpy()
figure, ax = plots.plot_flags(image_numbers, value, by_ecod, by_rule)
ax.set(xlabel="held-out image", ylabel="Dice")
captioned(
    figure,
    f"The mean is {value.mean():.3f}. Counting from the worst, ECOD flags the ranks "
    f"{format_ranks(lungs, lungs.index[by_ecod])} and the default rule {format_ranks(lungs, lungs.index[by_rule])}. "
    f"The two lowest are {' and '.join(lungs['dice'].nsmallest(2).index)}.",
    alt="The Dice score of each held-out X-ray as a dot, with the flagged ones marked.",
    kind="Recorded",
    data="real chest X-rays (lung_xray)",
)

# %% tags=["hide-input"]
lung_model = segmentation.trained_model(segmentation.run(lung_config, label="lungs"))
held_out = np.array(
    xrays.select_displayable([*lung_split["validation"], *lung_split["test"]])
)
held_out_dice = (
    segmentation.case_dice(segmentation.score_model(lung_model, xrays, held_out))
    .set_axis(held_out)
    .sort_values()
)
example_indices = {
    "Middle": held_out_dice.index[len(held_out_dice) // 2],
    "Second worst": held_out_dice.index[1],
    "Worst": held_out_dice.index[0],
}

figure, axes = panels(1, 3, height=2.9)
for ax, (title, i) in zip(axes, example_indices.items(), strict=True):
    mask = segmentation.predict(lung_model, xrays.images[[i]])[0]
    draw_overlay(
        ax,
        xrays.images[i],
        f"{title}: Dice {held_out_dice[i]:.3f}",
        truth=xrays.masks[i],
        prediction=mask,
    )
add_overlay_legend(figure)
captioned(
    figure,
    f"Our Figure 4.5, from a network trained for {lung_config.epochs} epochs, among the {len(held_out_dice)} held-out "
    f"images that may be drawn. The worst is {xrays.names[example_indices['Worst']]}.",
    alt="Three chest images with true and predicted lungs: a typical one and the two worst.",
    kind="Live",
    data=xrays.title,
    credit=xrays.format_credit(example_indices.values()),
)

# %% [markdown]
# On the real X-rays both rules find the two worst images. The default rule adds the third worst, and ECOD adds the two
# *best*. The two worst have a lesson of their own. Each has only one lung annotated, so the network is marked down for
# finding the other. A corner case is a disagreement between a model and a label, and either of them can be wrong.

# %% [markdown]
# ## Comparing two models on the same cases
#
# A paper rarely asks whether one model is good. It asks whether a new model is better than a *baseline*. Cases often
# differ more than models do, so we take the *paired difference*: the new model's score minus the baseline's, case by
# case. Its confidence interval resamples patients and not slices, because two slices of one patient are not independent
# evidence.
#
# We also ask more than Dice can answer. Metrics Reloaded
# ([Maier-Hein et al., 2022](../book/references.md#maierhein2022)) advises pairing an overlap score with one for the
# boundary, and counting objects where each one matters. The *normalised surface distance* (NSD) is the fraction of the
# two boundaries that lies within a tolerance of the other, here 2 pixels. *Lesion-wise precision* is the fraction of
# predicted lesions that match an annotated one, and *lesion-wise recall* the fraction of annotated lesions that are
# matched. A lesion is a connected component, and matches at most one other, if their IoU exceeds 0.1.
#
# [Fan et al. (2020)](../book/references.md#fan2020) published their models' masks of COVID-19 lesions in chest CT, so
# we can compare their Semi-Inf-Net with one of their baselines, FCN8s, and train nothing. The `quick` profile downloads
# nothing. It shows the same analysis on synthetic slices instead, for two intensity thresholds, one of them applied
# after smoothing. That says nothing about the published models.

# %% tags=["hide-input"]
import tempfile
from pathlib import Path

from healthattn.audit import audit
from healthattn.data.catalogue import get_manifest
from healthattn.data.datasets import covid_ct
from healthattn.data.download import fetch_dataset
from healthattn.data.synthetic import lesion_phantom
from PIL import Image
from scipy import ndimage


def locate_published_masks():
    """The ground-truth directory, each label's two directories, and the patients."""
    scans = fetch_dataset(get_manifest("covid_ct"))
    masks = fetch_dataset(get_manifest("covid_ct_predictions"))
    models = [
        (masks / lesion / "Semi-Inf-Net_UNet", masks / lesion / "FCN8s_1100")
        for lesion in ("ggo", "consolidation")
    ]
    return scans / "MultiClassInfection-Test/GT", models, covid_ct.read_patients(scans)


def write_synthetic_masks(directory):
    """The same for synthetic slices, with ground glass found by a threshold."""
    cases = lesion_phantom.load_dataset().read(96)[:48]
    for case in cases:
        lungs = ndimage.binary_erosion(ndimage.median_filter(case.image, 5) < 0.7)
        low = np.percentile(case.image[lungs], 25) + 0.17
        smoothed = ndimage.median_filter(case.image, 3)
        for name, mask in {
            "truth": case.mask == 1,
            "model": lungs & (smoothed > low),
            "baseline": lungs & (case.image > low),
        }.items():
            (directory / name).mkdir(exist_ok=True)
            Image.fromarray(mask).save(directory / name / f"{case.name}.png")
    models = [(directory / "model", directory / "baseline")]
    return directory / "truth", models, {case.name: case.patient for case in cases}


workspace = tempfile.TemporaryDirectory()
audit_directory = Path(workspace.name)
if choose_profile(profile) == "quick":
    truth_directory, model_directories, patients = write_synthetic_masks(
        audit_directory
    )
    model_name, baseline_name = "the smoothed threshold", "the plain threshold"
    audited_data = "generated lesion phantoms (not real data)"
else:
    truth_directory, model_directories, patients = locate_published_masks()
    model_name, baseline_name = "Semi-Inf-Net", "FCN8s"
    audited_data = "published predictions on real chest CT (covid_ct_predictions)"
patient_table = audit_directory / "patients.csv"
pd.Series(patients, name="patient").to_csv(patient_table, index_label="case")

# %% [markdown]
# Each model has one directory of binary masks for each kind of lesion. The function below is what
# [`healthattn audit --baseline --metadata`](../book/manual/audit.md#comparing-two-models) calls.

# %%
audits = {}
for label, (new_masks, baseline_masks) in enumerate(model_directories, start=1):
    audits[covid_ct.LABELS[label - 1]] = audit(
        new_masks,
        truth_directory,
        audit_directory / "report",
        baseline=baseline_masks,
        metadata=patient_table,
        label=str(label),
    )
workspace.cleanup()

# %% tags=["hide-input"]
COMPARED_SCORES = {
    "dice": "Dice",
    "nsd": "NSD",
    "lesion_precision": "Lesion-wise precision",
    "lesion_recall": "Lesion-wise recall",
}
figure, axes = panels(
    len(audits), 2, height=0.5 + 2.1 * len(audits), squeeze=False, width_ratios=[2, 3]
)
sentences = []
for (left, right), (lesion, result) in zip(axes, audits.items(), strict=True):
    pairs = result.pairs[result.pairs["score"] == "dice"]
    left.plot([0, 1], [0, 1], color=GREY, linewidth=1)
    left.plot(pairs["baseline"], pairs["model"], "o", ms=4, color=BLUE, alpha=0.6)
    left.set(title=lesion, xlabel="baseline's Dice", ylabel="new model's Dice")
    summary = result.summary.set_index("score").loc[list(COMPARED_SCORES)]
    names = list(COMPARED_SCORES.values())
    right.axvline(0, color=GREY, linewidth=1)
    right.hlines(names, summary["difference_low"], summary["difference_high"], BLUE)
    right.plot(summary["difference"], names, "o", color=BLUE)
    right.set(xlabel="paired difference", ylim=(len(names) - 0.5, -0.5))
    dice_row = summary.loc["dice"]
    sentence = (
        f"For {lesion}, over {dice_row['paired_cases']} slices of {dice_row['paired_patients']} patients, Dice "
        f"changes by {dice_row['difference']:+.3f} ({dice_row['difference_low']:+.3f} to "
        f"{dice_row['difference_high']:+.3f}): {dice_row['verdict']}. It rises on "
        f"{(pairs['model'] > pairs['baseline']).sum()} slices and falls on "
        f"{(pairs['model'] < pairs['baseline']).sum()}."
    )
    invented = [
        (side.table["status"] == "invented").sum()
        for side in (result.findings, result.baseline)
    ]
    if any(invented):
        sentence += (
            f" The new model marks it on {invented[0]} slices that have none, and the baseline on {invented[1]}; a "
            "model that alone leaves such a slice empty scores 1 there."
        )
    sentences.append(sentence)
captioned(
    figure,
    f"The new model is {model_name}, and the baseline {baseline_name}. Left, each dot is a slice; above the diagonal "
    f"the new model wins. Right, mean differences with 95 % confidence intervals. {' '.join(sentences)}",
    alt="For each kind of lesion, a scatter plot of the two models' Dice scores, and four differences with their "
    "confidence intervals.",
    kind="Live",
    data=audited_data,
)

# %% [markdown]
# Read the four scores together. A model that marks more specks finds more lesions and invents more, so recall and
# precision can move in opposite directions while Dice, which large lesions dominate, hardly moves. Four intervals also
# give four chances of a lucky result, so name the main score before you look.
#
# These intervals are about two fixed sets of predictions. They do not say what another training run would give. For the
# published masks there is a second caution: [some test patients](../book/data_cards.md#covid_ct_predictions) also have
# slices in the training set. The manual goes [from your own scans to such a comparison](../book/manual/own_scans.md).

# %% [markdown]
# ## What to do with a corner case
#
# A flag starts an inquiry, and someone who knows the anatomy should be part of it. The dissertation's authors showed
# their case to a cardiac imaging specialist, who noticed unusually prominent *papillary muscles*. These project from
# the wall into the left ventricle and look just like the wall, yet by convention they are counted as cavity. The
# network had called them muscle. The authors suggest that the training set held too few such hearts, and are careful to
# say that this needs a larger study. Our phantom's rare anatomy imitates that explanation, so a live failure on the
# phantom illustrates it and is no evidence for it.
#
# Section 4.7 of the dissertation lists remedies. Which one fits depends on the cause. (A *model card* is a short
# statement of where a model may be used; see [Mitchell et al., 2019](../book/references.md#mitchell2019).)
#
# | If the cause is | then | at the price of |
# |---|---|---|
# | a rare anatomy | add real or synthetic cases like it | finding or making them |
# | a group that the model cannot serve | exclude it, and say so in a model card | serving fewer patients |
# | missing context | give the network more, such as the diagnosis | needing that input for every new scan |
# | a confusing convention | give the structure a label of its own | annotating again |
# | cases that need other handling | detect them with a classifier first | training it on very few examples |
#
# One limit applies to everything in this chapter: a score needs ground truth. These methods audit a model before it is
# used. They cannot warn of a failure on a new patient whom nobody has annotated. To audit a model of your own, from two
# directories of masks, run [`healthattn audit predictions/ truth/ --out audit/`](../book/manual/audit.md).
#
# ## Limits
#
# - **Another network.** The verdicts rest on U-Nets of width 8 at 64 pixels, where the dissertation has a SAUNet at
#   256. Our whole SAUNet ran once, for ten epochs, and was still improving. A corner case belongs to a model as much
#   as to a patient, and so may a collapse.
# - **Our reading.** That the least loss is the validation loss, and that the corner case is the worst volume, are our
#   choices.
# - **No millimetres.** The copy of ACDC that we download has no voxel sizes. We crop each slice to its centre, resize
#   it, and score at that size, and a step between slices counts as one voxel.
# - **One hospital.** All 100 patients were scanned in Dijon. Elsewhere there will be other corner cases.
#
# ## Summary
#
# - A mean can hide a complete failure. Give every case's score, and look at the worst cases' masks.
# - Changing the metric does not help; it is the averaging that hides the case.
# - ECOD ranks both tails and flags a fixed fraction. To find failures, look at one side and at the size of the gap.
# - A choice made for one case must be judged on other cases.
# - On ACDC, ECOD flagged the worst volume for seven of our nine networks, and the best for six. The balanced checkpoint
#   never acted, even in 180 epochs, so its benefit is still an open question.
#
# ## Check your understanding

# %% tags=["hide-input"]
# @title Questions { display-mode: "form" }
show_quiz(
    Question(
        "All 40 volumes score between 0.95 and 0.96, with no ties. How many does ECOD flag at contamination 0.1?",
        "Four",
        "ECOD sees only ranks, and the threshold is a quantile of its own scores. It flags a tenth of any cohort.",
        {
            "None, since no volume has failed": "ECOD does not know what a good score is. It never sees the values.",
            "Only the lowest one": "The contamination fixes the number of flags, and both tails count.",
        },
    ),
    Question(
        "The worst volume's Dice scores all fall from 0.70 to 0.10. What happens to its ECOD outlier score?",
        "It stays the same",
        "It was the lowest before and is the lowest now, so each surprise is still ln 40.",
        {
            "It rises sevenfold": "The surprise is the logarithm of a fraction of the cohort, not a ratio of scores.",
            "It rises, but only logarithmically": "The logarithm is taken of the rank, and the rank has not moved.",
        },
    ),
    Question(
        "You pick a checkpoint for helping the worst validation volume, and that volume gains 10 points. What follows?",
        "Little, until other patients have been scored",
        "The volume chose the checkpoint and was picked for being low. Chance alone would give it a gain.",
        {
            "Hard cases in general will gain about as much": "That is selection bias: one volume chose and judged.",
            "The gain is unbiased, since that volume was never trained on": "Choosing a checkpoint fits to data too.",
        },
    ),
    Question(
        "In every run the balanced rule returns the least-loss epoch, so every difference is 0. What have we learnt?",
        "Nothing about its effect when it acts",
        "No two different checkpoints were compared. We learnt only that it seldom acts in such runs.",
        {
            "That it has no effect, with a very tight confidence interval": "A network was compared with itself.",
            "That the dissertation's gain was wrong": "Its run had a collapse that ours lacked. We did not test that.",
        },
    ),
    Question(
        "In y = x · c · (1 + s), the spatial map s is 0 all over the heart. What reaches the next layer from there?",
        "The features, scaled by c",
        "The factor 1 + s is then 1. That is one reason not to read a dark map as 'ignored'.",
        {
            "Nothing: the network ignores the heart": "That would be so for x · c · s. Here the 1 keeps the features.",
            "The mean of the other positions' features": "That is softmax attention. This kind mixes no positions.",
        },
    ),
    Question(
        "A flagged X-ray has a Dice score of 0.6. What should you do first?",
        "Look at its prediction and its annotation",
        "A low score is a disagreement. In our two worst X-rays, the annotation lacks a lung.",
        {
            "Remove it from the evaluation as an outlier": "That raises the mean and hides what we set out to find.",
            "Add images like it to the training set and retrain": "That may help, once you know the model is at fault.",
        },
    ),
)

# %% [markdown]
# ## Exercises
#
# Each exercise has a stub to fill in, a check, and a folded solution. The check says "Not yet" until you are right.
# Running a solution replaces your answer, so run your own cell again before you check.
#
# ### Exercise 1: would you have seen it?
#
# A model fails on a share `rate` of all patients. Return the smallest number of independent test patients for which the
# chance of meeting at least one failure is `confidence` or more. What does a clean test on twenty patients rule out?


# %% tags=["exercise"]
def count_required_patients(rate, confidence):
    raise NotImplementedError


# %% tags=["check", "hide-input"]
check(
    lambda: all(
        compare_values(
            count_required_patients(*case), expected, f"the count for {case}"
        )
        for case, expected in {
            (0.025, 0.95): 119,
            (0.14, 0.95): 20,
            (0.01, 0.5): 69,
        }.items()
    ),
    "The chance that n patients hold no failure is (1 - rate) ** n.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def count_required_patients(rate, confidence):
    # About 3 / rate at 95 %. Twenty clean patients rule out only rates above 14 %.
    return int(np.ceil(np.log(1 - confidence) / np.log(1 - rate)))


# %% [markdown]
# ### Exercise 2: two means that disagree
#
# Dice and Jaccard rank single cases alike. Their means need not rank *models* alike. A steady model scores the same
# Dice, `steady`, on four volumes. Return four Dice scores of another model that has the lower mean Dice and yet the
# higher mean Jaccard index. Which of the two means is kinder to a model with a corner case?


# %% tags=["exercise"]
def make_uneven_scores(steady):
    raise NotImplementedError


# %% tags=["check", "hide-input"]
def verify_means_disagree(steady):
    d = np.array(make_uneven_scores(steady), dtype=float)
    require(
        d.shape == (4,) and 0 <= d.min() <= d.max() <= 1,
        "Give four scores from 0 to 1.",
    )
    require(
        d.mean() < steady - 1e-9,
        f"For {steady}, your mean Dice is {d.mean():.3f}, which is no lower.",
    )
    actual, limit = (d / (2 - d)).mean(), steady / (2 - steady)
    return require(
        actual > limit,
        f"For {steady}, your mean Jaccard is {actual:.3f}, not above {limit:.3f}.",
    )


check(
    lambda: all(map(verify_means_disagree, (0.85, 0.6, 0.3))),
    "D / (2 - D) curves upwards. What does spreading the scores do to its mean?",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def make_uneven_scores(steady):
    # The curve is convex, so spreading the scores raises the mean Jaccard index. Of
    # the two means it is the one that penalises a corner case less.
    gain = min(1 - steady, steady / 4)
    return [steady + gain] * 3 + [steady - 3.02 * gain]


# %% [markdown]
# ### Exercise 3: a loss for the worst cases
#
# Our Dice loss pools the batch, so one bad slice hardly moves it. Write a loss that attends to the worst. For each
# image, compute the soft Dice score $2 \sum pt / (\sum p + \sum t + 10^{-7})$ of each class, and take one minus their
# mean. Return the mean of the `count` largest of those losses. Which images get no gradient? And what would this loss
# do with an image whose annotation is wrong?


# %% tags=["exercise"]
class WorstCaseDiceLoss(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, logits, target):  # (B, C, H, W) and (B, H, W) -> a scalar
        raise NotImplementedError


# %% tags=["check", "hide-input"]
from healthattn.losses.segmentation import soft_dice_loss


def verify_worst_case_loss(batch_size, classes, count):
    torch.manual_seed(batch_size)
    logits = (3 * torch.randn(batch_size, classes, 5, 6)).requires_grad_()
    target = torch.randint(classes, (batch_size, 5, 6))
    by_image = sorted(map(soft_dice_loss, logits.split(1), target.split(1)))
    actual, expected = (
        WorstCaseDiceLoss(count)(logits, target),
        sum(by_image[-count:]) / count,
    )
    return compare_gradients(actual, expected, [("the logits", logits)])


check(
    lambda: all(
        verify_worst_case_loss(*case) for case in [(6, 4, 2), (5, 2, 1), (3, 3, 3)]
    ),
    "Start from compute_dice_loss, but keep the batch axis. Then see torch.topk.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
class WorstCaseDiceLoss(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, logits, target):
        # Only the `count` worst images get a gradient. A wrong annotation stays among
        # them until the network has memorised it, so this loss amplifies label noise.
        p = logits.softmax(dim=1)
        t = F.one_hot(target, logits.shape[1]).permute(0, 3, 1, 2)
        dice = 2 * (p * t).sum(dim=(2, 3)) / ((p + t).sum(dim=(2, 3)) + 1e-7)  # (B, C)
        return (1 - dice.mean(dim=1)).topk(self.count).values.mean()


# %% [markdown]
# ### Exercise 4: an ensemble of checkpoints
#
# Why choose one checkpoint at all? Write a module that holds several networks and averages their class
# *probabilities*. Return the logarithm of that average, which serves as logits. The members must be registered as
# submodules, so that `.to(device)` and `.eval()` reach them. Why is this safer than averaging the logits, when one
# checkpoint is confidently wrong?


# %% tags=["exercise"]
class CheckpointEnsemble(nn.Module):
    def __init__(self, members):  # a list of networks
        super().__init__()

    def forward(self, images):  # (B, 1, H, W) -> (B, C, H, W)
        raise NotImplementedError


# %% tags=["check", "hide-input"]
def verify_ensemble(member_count, classes):
    torch.manual_seed(member_count)
    members = [nn.Conv2d(1, classes, 3, padding=1) for _ in range(member_count)]
    ensemble, x = (
        CheckpointEnsemble(members),
        (4 * torch.randn(2, 1, 5, 6)).requires_grad_(),
    )
    actual, odds = ensemble(x), [member(x).exp() for member in members]
    expected = sum(e / e.sum(dim=1, keepdim=True) / member_count for e in odds).log()
    compare_gradients(actual, expected, [("the images", x)])
    return require(
        set(members) <= set(ensemble.modules()), "The members are not submodules."
    )


check(
    lambda: all(verify_ensemble(*case) for case in [(3, 4), (2, 2), (1, 3)]),
    "Keep the members in an nn.ModuleList, and apply the softmax before the mean.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
class CheckpointEnsemble(nn.Module):
    def __init__(self, members):
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, images):
        # A probability is at most 1, so each member has one vote. A logit has no
        # bound, and one confident member could outweigh all the others.
        logits = torch.stack([member(images) for member in self.members])
        return logits.softmax(dim=2).mean(dim=0).log()  # (M, B, C, H, W) -> no M


# %% [markdown]
# ### Exercise 5: a repair by chance
#
# Suppose that two checkpoints are exactly as good: at each, every one of `cases` volumes scores 0.85 plus independent
# normal noise of deviation `std`. Take the worst volume at the first checkpoint. Return how much it gains at the
# second, on average over many simulated cohorts.


# %% tags=["exercise"]
def simulate_chance_gain(cases, std):
    raise NotImplementedError


# %% tags=["check", "hide-input"]
def verify_chance_gain(cases, std, expected):
    actual = simulate_chance_gain(cases, std)
    message = f"For {cases} cases and std {std} you get {actual}, but about {expected} is expected."
    return require(actual is not None and abs(actual / expected - 1) < 0.1, message)


check(
    lambda: all(
        verify_chance_gain(*case)
        for case in [(40, 0.05, 0.108), (2, 0.1, 0.056), (10, 0.02, 0.031)]
    ),
    "Draw two arrays of shape (cohorts, cases), with 10,000 cohorts, and take the argmin of the first.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def simulate_chance_gain(cases, std):
    # Over two standard deviations for forty cases, though nothing has improved:
    # the second checkpoint has a worst case too, and it is another patient.
    first, second = np.random.default_rng(0).normal(0.85, std, (2, 10_000, cases))
    return (second - first)[np.arange(10_000), first.argmin(axis=1)].mean()


# %% [markdown]
# ### Exercise 6: find the bug
#
# This function splits volumes, named like `patient057_ES`, into a training and a validation list. It runs, the two
# lists share no name, and the validation scores that come of it are pleasingly high. Find the bug and repair it. About
# `fraction` of the volumes should still go to validation, chosen by `seed`. Would the bug make corner cases look more
# common than they are, or less?


# %% tags=["exercise"]
def split_volumes(names, fraction, seed):
    shuffled = np.random.default_rng(seed).permutation(sorted(set(names)))
    held_out = set(shuffled[: round(fraction * len(shuffled))])
    training = [name for name in names if name not in held_out]
    return training, [name for name in names if name in held_out]


# %% tags=["check", "hide-input"]
def verify_split(patient_count, fraction):
    names = [
        f"patient{i}_{phase}" for i in range(patient_count) for phase in ("ED", "ES")
    ]
    names, held_out_sets = names[1:], set()  # one patient has a single volume
    for split_seed in range(3):
        parts = split_volumes(names, fraction, split_seed)
        require(
            sorted([*parts[0], *parts[1]]) == sorted(names),
            "Each volume must be in exactly one list.",
        )
        first, second = ({name[:-3] for name in part} for part in parts)
        require(
            not first & second,
            f"{len(first & second)} of {len(second)} validation patients are not new.",
        )
        actual = len(parts[1]) / len(names)
        require(
            abs(actual - fraction) < 0.05,
            f"Validation has {actual:.0%} of the volumes, not {fraction:.0%}.",
        )
        held_out_sets.add(frozenset(second))
    return require(len(held_out_sets) > 1, "Every seed gives the same split.")


check(
    lambda: verify_split(100, 0.2) and verify_split(30, 0.5),
    "What is shuffled here, and what will be new in the clinic?",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def split_volumes(names, fraction, seed):
    # Data leakage: a heart's other phase was in training. A rare anatomy is then no
    # longer new to the network, so corner cases tend to look less common than they are.
    patients = {name: name.rpartition("_")[0] for name in names}
    shuffled = np.random.default_rng(seed).permutation(sorted(set(patients.values())))
    held_out = set(shuffled[: round(fraction * len(shuffled))])
    training = [name for name in names if patients[name] not in held_out]
    return training, [name for name in names if patients[name] in held_out]


# %% [markdown]
# ### Open assignment: a warning without ground truth
#
# This one has no published answer. Design a signal that ranks volumes by their risk of failure *without* ground truth.
# You might use the disagreement between the networks in `checkpoints`, or a test of anatomy, such as whether the muscle
# encloses the cavity. Fix the signal and its threshold on the validation patients. Then report, once, how many of the
# test patients' corner cases it catches and how many false alarms it raises.

# %% tags=["deck", "remove-cell"]
# @title Slides for lecturers { display-mode: "form" }
reported_lv = claims.REPORTED["LV"].sort_index().loc["dice", "least_loss"]
flag_counts = claims.count_outlier_flags(rows)
changed_count, run_count = claims.count_changed_checkpoints(rows)
define_deck(
    Slide(
        "A good mean can hide a useless result",
        "Dice measures overlap with an expert's annotation, from 0 to 1. Ask who would use this model, and then show "
        "the second row. Today we find such patients, and ask whether we can choose a model that fails them less.",
        f"Left ventricle: mean Dice {reported_lv['mean']:.2f}, one scan {reported_lv['corner']:.2f}. "
        "Such a scan is a *corner case*.",
        figure="reported",
    ),
    Slide(
        "The task is to label three structures of the heart",
        "ACDC has two MR volumes of each of 100 patients, with the heart full and squeezed. We split by patient, so "
        "that no heart is on both sides.",
        "Right ventricle (RV), muscle (MYO), left ventricle (LV).",
        figure="data",
    ),
    Slide(
        "SAUNet adds attention and a shape stream to a U-Net",
        "The shape attentive U-Net is the dissertation's model. The encoder in the middle finds what is there, the "
        "decoder below says where, and the shape stream above learns only boundaries.",
        figure="saunet",
    ),
    Slide(
        "Dual attention weighs channels and positions",
        "Both weights come from sigmoids. Ask what happens where s is 0: the features pass unchanged but for c.",
        "$c$ says which features matter, and $s$ says where.",
        code="attention",
    ),
    Slide(
        "The soft Dice loss makes overlap differentiable",
        "Dice is twice the overlap over the sum of the sizes. Probabilities replace the counts. SAUNet adds a weighted "
        "cross-entropy and a loss on the edge map.",
        code="dice_loss",
    ),
    Slide(
        "Only the supervised map has a meaning we can trust",
        "The edge map has a loss of its own. The gates and attention maps have none, and later layers can undo any "
        "pattern, so dark does not mean ignored.",
        figure="maps",
    ),
    Slide(
        "Validate case by case, and average later",
        "This is the one change to an ordinary training script. It costs nothing, and everything else follows from it.",
        code="evaluate",
    ),
    Slide(
        "One volume barely moves the mean",
        "Each dot is a validation volume of the network trained in this chapter. Have the class find the worst.",
        f"The mean is {case_means.mean():.2f}, and the worst volume scores {case_means.min():.2f}.",
        figure="cases",
    ),
    Slide(
        "A score says that it failed; the masks say how",
        "Compare the lower two rows, slice by slice. Is the error one that a heart could have?",
        figure="worst",
    ),
    Slide(
        "ECOD scores a case by how rare its ranks are",
        "ECOD is the dissertation's outlier detector. Left and right are empirical cumulative distributions. Ask where "
        "the size of a gap enters: it never does.",
        "The *contamination* is the fraction of cases to flag.",
        code="ecod",
    ),
    Slide(
        "ECOD flags good volumes before it finds the poor ones",
        "Move the slider. The squares are a one-sided rule: below the median by 3.5 robust standard deviations, and by "
        "at least 0.1.",
        "The best volume is as rare as the worst.",
        figure="flags",
    ),
    Slide(
        "ECOD mostly finds the worst volume, but never alone",
        f"Rank 1 is the worst volume. {claims.describe_outlier_flags(rows)} The default rule is the one-sided one.",
        f"Long runs: the worst is flagged in {flag_counts['worst'].sum()} of {len(flag_counts)} runs, the best in "
        f"{flag_counts['best'].sum()}.",
        figure="ranks",
    ),
    Slide(
        "One volume can swing while the mean is steady",
        "A checkpoint is the weights after one epoch. Step through them, and compare with the ground truth.",
        figure="checkpoints",
    ),
    Slide(
        "The balanced checkpoint skips the corner case's odd epochs",
        "The dissertation's remedy runs ECOD across epochs, and acts only if the last candidate is flagged.",
        code="balanced",
    ),
    Slide(
        "The reported repair was judged on the case that chose it",
        "The repair is real for that patient. But selection bias and regression to the mean both favour it. Have "
        "everyone roll two dice, and the lowest roll again.",
        f"The corner case gains {100 * gains.loc['corner'].mean():.0f} points. Would a new patient?",
        figure="repair",
    ),
    Slide(
        "A rule that never acts has not been tested",
        f"{claims.describe_balanced_checkpoint(rows)} Where it does not act, a difference of zero says "
        "nothing about its effect. Worst-case is our own rule, which searches all epochs.",
        f"Balancing acted in {changed_count} of our {run_count} runs.",
        figure="rules",
    ),
    Slide(
        "Report every case, and judge a choice on new cases",
        "The method carries over to lungs. The two worst X-rays have only one lung annotated, so here the label is at "
        "fault and not the model. Close with the three habits.",
        "Look at one tail, look at the masks, and suspect the annotation too.",
        figure="lungs",
    ),
)
