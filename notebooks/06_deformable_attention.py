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
# # 6. Deformable attention
#
# [Open in Colab](https://colab.research.google.com/github/YOUR_ORG/healthattn/blob/main/notebooks/06_deformable_attention.ipynb)
#
# On a CT scan, COVID-19 leaves two kinds of mark in the lung: a thin haze, and patches as dense as muscle. How much of
# the lung each covers says something about how ill the patient is, but annotating them by hand is slow. They are hard
# for a network too. An organ has a usual position and shape, and a lesion has neither. Criss-cross attention, from the
# last chapter, gathers context along straight rows and columns, while a lesion often curves along the chest wall.
# **Does a network segment lesions better if it can learn to bend the cross?**
#
# Chapter 6 of the [dissertation](../book/references.md#rajamani2023thesis), first published as
# [Rajamani et al. (2022)](../book/references.md#rajamani2022danet), answers yes. Its deformable attention network,
# DANet, reaches a mean Dice of 0.60, against 0.59 with a straight cross and 0.58 with no attention. We will build it,
# watch what it learns, and test both steps on part of the same CT data.
#
# After about 90 minutes with this chapter you will be able to
#
# - explain how bilinear sampling lets gradient descent learn *where* to read;
# - write deformable attention as a PyTorch module, and test it against criss-cross attention;
# - train under class imbalance, and cross-validate by patient;
# - say which of several "Dice scores" a paper means, and why it matters;
# - check whether a trained network uses a mechanism at all.
#
# You need the first half of [chapter 5](05_attention_regularisation.ipynb).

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
# on Colab and `quick` elsewhere. The manual says how to use
# [the original release](../book/manual/data.md#covid-19-ct) of the data.

# %% tags=["parameters"]
profile = None  # "quick" (synthetic data), "course" (real CT) or "thesis"
seed = 0
data = None  # or the directory of the original NIfTI release
fold = None  # which third of the patients to test on: 0, 1 or 2
size = None  # side of the images in pixels
width = None  # channels of the first block
epochs = None
deform = None  # "all", or only "query", "key" or "value"
predicted_offsets = None  # True predicts the offsets from each image
device = None  # "cpu", "cuda" or "mps"

# %% tags=["hide-input"]
import copy
from functools import partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from healthattn import compare_models, results, verdicts
from healthattn.data.transforms.augmentation import random_affine
from healthattn.deck import Slide, define_deck
from healthattn.exercises import check, compare_gradients, compare_values, require
from healthattn.experiments import deformable_attention as chapter
from healthattn.experiments import segmentation
from healthattn.experiments.profiles import choose_profile
from healthattn.explorer import Slider, explore
from healthattn.figures import (
    GREY,
    attention_unet,
    captioned,
    captioned_table,
    diagrams,
    evidence,
    panels,
)
from healthattn.figures.segmentation import (
    LABEL_COLOURS,
    add_label_legend,
    draw_labels,
    select_cases_by_quantile,
    show_image,
)
from healthattn.hardware import choose_device, choose_precision
from healthattn.layers import CrissCrossAttention, DeformableAttention
from healthattn.models import UNet
from healthattn.quiz import Question, show_quiz
from healthattn.textbook.criss_cross import aggregate_values, compute_weights
from healthattn.training import Stage, cyclic, fit
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

# %% [markdown]
# ## The data set: two lesions on chest CT
#
# A CT slice maps density: air is black and soft tissue is light grey. A healthy lung is nearly black, crossed by bright
# vessels. In **ground-glass opacity** the air spaces are partly filled, so the lung turns hazy and the vessels still
# show through. In **consolidation** they are filled completely. The lung is then as bright as the vessels, which vanish
# into it, and as bright as the chest wall beside it.
#
# The dissertation uses 471 slices from two collections on [MedicalSegmentation.com](../book/references.md#medseg). We
# have the first: 98 of its 100 slices, from 42 patients, in the copy made by
# [Fan et al. (2020)](../book/references.md#fan2020). Under the `quick` profile the live figures show synthetic data
# (*phantoms*) instead, and say so. As in every chapter, a caption starts with **Reported** for the dissertation's
# figure, **Recorded** for our full experiment, or **Live** for what this notebook has just computed.
#
# With so few patients, a single test set would be tiny. In *cross-validation* we divide the patients into three
# *folds*, and train three networks, each tested on the fold that it has not seen. Every slice is then tested once. One
# patient supplies a dozen of the slices, so dividing slices instead of patients would put that person on both sides. A
# few training patients are set aside to draw the validation curve, and choose nothing. This notebook runs one fold.

# %%
profile = choose_profile(profile)
config = chapter.configure(
    profile,
    seed=seed,
    data=data,
    fold=fold,
    size=size,
    width=width,
    epochs=epochs,
    deform=deform,
    predicted_offsets=predicted_offsets,
    device=device,
)
scans, split = segmentation.load_data(config)
train, validation, test = split["train"], split["validation"], split["test"]
class_names = ["background", *scans.labels]
classes = len(class_names)

# %% tags=["hide-input"] name="data"
areas = np.stack(
    [(scans.masks[train] == label).mean(axis=(1, 2)) for label in range(1, classes)]
)
criteria = {
    f"Much {name}": area**2 / areas.sum(axis=0).clip(1e-9)
    for name, area in zip(scans.labels[:2], areas, strict=False)
} | {"Much of every label": areas.min(axis=0)}
examples = []
for criterion in criteria.values():
    examples += [i for i in train[np.argsort(-criterion)] if i not in examples][:1]
figure, axes = panels(2, len(examples), height=5.1, squeeze=False)
for column, i, title in zip(axes.T, examples, criteria, strict=False):
    show_image(column[0], scans.images[i], title, interpolation="bilinear")
    draw_labels(column[1], scans.images[i], scans.masks[i])
add_label_legend(figure, scans.labels)
coverage = ", ".join(map("{} {:.1%}".format, scans.labels, areas.mean(axis=1)))
captioned(
    figure,
    f"Training slices at {config.size} pixels a side, with their ground truth below. Shares of the training set's "
    f"pixels: {coverage}.",
    alt="A row of slices, each above a copy with its ground truth painted in colour.",
    kind="Live",
    data=scans.title,
    credit=scans.format_credit(examples),
)

# %% [markdown]
# If the two lesions differ in brightness, why not use two thresholds? The next figure shows the grey levels of each
# class. Ground glass overlaps healthy lung on one side and consolidation on the other, and consolidation overlaps
# everything solid. To label a bright pixel, a model has to know whether it lies *inside the lung*, and the evidence for
# that may be centimetres away. That is the case for giving the network context.

# %% tags=["hide-input"] name="histogram"
figure, ax = panels(height=2.5)
bins = np.linspace(0, 1, 33)
histograms = np.stack(
    [
        np.histogram(scans.images[train][scans.masks[train] == label], bins)[0]
        for label in range(classes)
    ]
)
for row, name, colour in zip(
    histograms, class_names, [GREY, *LABEL_COLOURS], strict=False
):
    ax.stairs(row / max(row.sum(), 1), bins, color=colour, label=name, lw=2)
ax.set(xlabel="grey level", ylabel="share of the class", xlim=(0, 1))
ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
captioned(
    figure,
    "Each class's grey levels in the training set. "
    f"The share of {class_names[-1]} among one bin's pixels is at most "
    f"{(histograms[-1] / histograms.sum(axis=0).clip(1)).max():.0%}.",
    alt=f"Overlapping histograms of grey level: {', '.join(class_names)}.",
    kind="Live",
    data=scans.title,
)

# %% [markdown]
# ### Preprocessing
#
# `load_data` has resized each slice and its ground truth, and scaled the grey levels to lie between 0 and 1. As in
# chapter 5, we standardise each image by its own mean and standard deviation, which is what `layer_norm` does when it
# has no weights. Here is one slice as the network will get it, with the mask that it should produce.

# %%
grey = torch.from_numpy(scans.images)[:, None]  # (N, 1, H, W)
images = F.layer_norm(grey, grey.shape[1:])  # (N, 1, H, W)
masks = torch.from_numpy(scans.masks)  # (N, H, W), integer labels

image, mask = images[examples[-1]], masks[examples[-1]]
print(f"image: {tuple(image.shape)}, {image.min():.2f} to {image.max():.2f}")
print(f"mask: {tuple(mask.shape)}, labels {mask.unique().tolist()}")

# %% [markdown]
# ## Deformable attention
#
# ### Step 1: bilinear sampling
#
# A layer usually reads its input at integer positions. To *learn* a position we need the loss to change smoothly as the
# position moves, and rounding to the nearest pixel does not allow that: a small move changes nothing, so the gradient
# is zero. The remedy is to *interpolate*, to read between the pixels. In one dimension, for a position $p = i + t$ with
# $0 \le t < 1$,
#
# $$
# \begin{aligned}
# f(p) &= (1 - t)\, f_i + t\, f_{i+1} , \\
# \partial f / \partial p &= f_{i+1} - f_i .
# \end{aligned}
# $$
#
# Autograd finds the second line from the first. Try it on a signal with a flat stretch and a steep one.


# %%
def sample_linear(signal, p):
    i = p.floor().long()  # has no gradient
    t = p - i  # carries the gradient
    return (1 - t) * signal[i] + t * signal[i + 1]


signal = torch.tensor([0.0, 0.0, 1.0, 4.0, 4.0])
p = torch.tensor([0.5, 2.25], requires_grad=True)
values = sample_linear(signal, p)
values.sum().backward()
print("values:", values.tolist(), "gradients:", p.grad.tolist())

# %% [markdown]
# The gradient with respect to the position is the local slope, so gradient descent slides each *sampling position*
# towards values that lower the loss. It feels only its nearest neighbours, though. The position 0.5 lies on the flat,
# and cannot discover the rise just beyond. Interpolating along both axes of an image is **bilinear sampling**, which
# you will write in Exercise 1.
#
# ### Step 2: warping a feature map
#
# A *displacement field* $\Delta$ gives each position $u$ a vector. *Warping* a map $f$ reads it at the displaced
# positions:
#
# $$
# \tilde f_u = f\big(u + \Delta(u)\big) .
# $$
#
# PyTorch's `grid_sample` does the bilinear sampling. Its coordinates run from $-1$ to $1$ between the map's outer
# edges, whatever its size, and we keep the field in those units, so a length of 2 spans the map. Channel 0 is $x$ and
# channel 1 is $y$. A position that leaves the map is held at its border.


# %% textbook="deformable.warp_maps" name="warp"
def warp_maps(maps: Tensor, field: Tensor) -> Tensor:
    """Sample maps (B, C, H, W) bilinearly at u + field (B or 1, 2, H, W)."""
    batch, _, height, width = maps.shape
    columns = torch.arange(width, device=maps.device)  # (W,)
    rows = torch.arange(height, device=maps.device)[:, None]  # (H, 1)
    x = (columns + field[:, 0] * width / 2).clamp(0, width - 1)  # in pixels
    y = (rows + field[:, 1] * height / 2).clamp(0, height - 1)
    grid = torch.stack([(2 * x + 1) / width, (2 * y + 1) / height], dim=-1) - 1
    return F.grid_sample(maps, grid.expand(batch, -1, -1, -1), align_corners=False)


# %% [markdown]
# Test it on a map whose values are their own column numbers. One pixel of a map 4 wide is $2/4$, so half a pixel to the
# right is 0.25. Note that the field says where to read *from*: the content moves the other way.

# %%
ramp = torch.arange(4.0).expand(1, 1, 3, 4)  # each row is 0, 1, 2, 3
half_pixel = torch.zeros(1, 2, 3, 4)
half_pixel[:, 0] = 0.25
print("first row:", warp_maps(ramp, half_pixel)[0, 0, 0].numpy().round(3))

# %% [markdown]
# ### Step 3: learnt offsets
#
# Where does the field come from? [Dai et al. (2017)](../book/references.md#dai2017) moved the taps of a convolution by
# *offsets* predicted from each image. [Heinrich et al. (2019)](../book/references.md#heinrich2019), whom the
# dissertation builds on, learnt one set of offsets for all images. DANet takes the second idea: its offsets are a plain
# parameter, a grid of $35 \times 35$ vectors. We average them over $3 \times 3$ neighbours, so that neighbouring
# positions move together, and resize the result to the feature map.


# %%
def make_field(offsets, size):
    smooth = F.avg_pool2d(offsets, kernel_size=3, stride=1)
    return F.interpolate(smooth, size, mode="bilinear")  # (B or 1, 2, H, W)


# %% [markdown]
# ### Step 4: the module
#
# Deformable attention warps the query, key and value maps by that field, and then attends as before:
#
# $$
# \begin{aligned}
# a_{u,i} &= \operatorname{softmax}_{i \in \Omega(u)}(\tilde q_u \cdot \tilde k_i) , \\
# y_u &= x_u + \gamma \sum_{i \in \Omega(u)} a_{u,i}\, \tilde v_i .
# \end{aligned}
# $$
#
# Apart from the tildes this is chapter 5's layer, with $\Omega(u)$ the row and column of $u$ and $\gamma$ the gate. The
# cross is straight in the warped maps, and so it is bent in the image.

# %% tags=["hide-input"] name="diagram"
captioned(
    diagrams.draw_deformable_attention(),
    "One pass. The orange parts are new. One field of offsets serves query, key and value, both passes and every "
    "image. The input that is added back at the end is not warped.",
    alt="The input goes through query, key and value convolutions, each followed by a warp that learnt offsets drive; "
    "then come the weights over the cross, a weighted sum, and an addition to the input.",
    kind="Diagram",
)

# %% [markdown]
# We reuse `compute_weights` and `aggregate_values`, which you wrote in chapter 5. The argument `parts` will let us warp
# only one of the three maps.


# %%
class Deformable(nn.Module):
    def __init__(self, channels, parts=("query", "key", "value")):
        super().__init__()
        self.query = nn.Conv2d(channels, max(channels // 8, 1), kernel_size=1)
        self.key = nn.Conv2d(channels, max(channels // 8, 1), kernel_size=1)
        self.value = nn.Conv2d(channels, channels, kernel_size=1)
        self.gamma = nn.Parameter(torch.zeros(()))
        self.offsets = nn.Parameter(torch.zeros(1, 2, 35, 35))  # a straight cross
        self.parts = parts

    def compute_field(self, x):
        return make_field(self.offsets, x.shape[2:])  # (1, 2, H, W)

    def project(self, x):
        maps = {"query": self.query(x), "key": self.key(x), "value": self.value(x)}
        field = self.compute_field(x)
        for part in self.parts:
            maps[part] = warp_maps(maps[part], field)
        return maps.values()

    def forward(self, x):  # (B, C, H, W) to (B, C, H, W)
        q, k, v = self.project(x)
        return x + self.gamma * aggregate_values(compute_weights(q, k), v)


# %% [markdown]
# Two tests are worth making. With zero offsets the layer should be criss-cross attention. With any others it should
# agree with the package's `DeformableAttention`, in its output and in every gradient, above all that of the offsets. As
# in chapter 5 we first open the gate, since a shut gate makes every layer the identity.

# %%
torch.manual_seed(0)
layer, x = Deformable(channels=16), torch.randn(2, 16, 9, 13, requires_grad=True)
nn.init.ones_(layer.gamma)

straight_layer = CrissCrossAttention(channels=16)
straight_layer.load_state_dict(layer.state_dict(), strict=False)  # has no offsets
print("Zero offsets give criss-cross:", compare_values(layer(x), straight_layer(x)))

nn.init.normal_(layer.offsets, std=0.3)
tuned_layer = DeformableAttention(channels=16)
tuned_layer.load_state_dict(dict(layer.named_parameters()), assign=True)  # shares them
inputs = [("x", x), *layer.named_parameters()]
is_equal = compare_gradients(layer(x), tuned_layer(x), inputs, tolerance=1e-3)
print("Outputs and gradients agree:", is_equal)

# %% [markdown]
# ### A variant: offsets predicted from the image
#
# The dissertation calls its context dynamic, which can mislead: `compute_field` takes only the size of `x`, so the
# cross bends in the same way for every patient. To make the field depend on the image, as Dai et al. did, we replace
# that one method. The parameter becomes the kernel of a $3 \times 3$ convolution. Set `predicted_offsets = True` to
# train this variant.


# %%
class PredictedDeformable(Deformable):
    def __init__(self, channels, **options):
        super().__init__(channels, **options)
        self.offsets = nn.Parameter(torch.zeros(2, channels, 3, 3))

    def compute_field(self, x):
        kernel = self.offsets / x.shape[1]  # a sum over channels grows too fast
        offsets = F.conv2d(F.pad(x, [2] * 4, mode="replicate"), kernel)
        return make_field(offsets.float(), x.shape[2:])  # (B, 2, H, W)


# %% [markdown]
# ## The network: DANet
#
# DANet is chapter 5's U-Net with this layer in its head. You built that network there, so here we hand our class to the
# package's `UNet`. For a fair comparison DANet starts from the very weights of the criss-cross network. Its offsets are
# zero, so at first the two compute the same function.

# %%
layer_class = PredictedDeformable if config.predicted_offsets else Deformable
parts = ("query", "key", "value") if config.deform == "all" else (config.deform,)

torch.manual_seed(config.seed)
criss_cross = UNet(classes, attention="criss_cross", width=config.width)
danet = UNet(classes, attention=partial(layer_class, parts=parts), width=config.width)
danet.load_state_dict(criss_cross.state_dict(), strict=False)  # all but the offsets
print("logits:", tuple(danet.eval()(image[None]).shape))

# %% [markdown]
# The output has a *logit*, a score before the softmax, for each class at each pixel. Is this the dissertation's
# network? Its Table 6.1 prints parameter counts, so we can check, with three classes at the full width.

# %%
attention_by_name = {"U-Net": None, "Criss-cross": "criss_cross", "DANet": Deformable}
for name, attention in attention_by_name.items():
    parameters = UNet(classes=3, attention=attention, width=16).parameters()
    print(f"{name:>11}: {sum(map(torch.numel, parameters)):,}")

# %% [markdown]
# The three counts match the table. Deformation adds $2 \times 35 \times 35 = 2{,}450$ parameters. The step before it
# adds a hundred times as many, and hardly any of those are attention: they are the convolutions of the head around it.
# We will therefore need chapter 5's control again, the same head with its gate shut.
#
# ### Where we depart from the released code
#
# The first author [published code](https://github.com/kumartr/Deformable_Attention) for this network, which is how we
# know it down to its last parameter. Few papers allow that. The code dates from 2020, before the paper, so it may not
# be quite what produced the table. It differs from the chapter's description in ways that a reader should know about.
#
# | | The released code | This book |
# |---|---|---|
# | Images deformed | the first of each batch | all |
# | Offsets that can learn | at most 390, in the grid's middle row and column | a dense field |
# | At the start | random, about five positions long on a map of 32 | zero |
# | With zero offsets | not quite criss-cross attention | exactly that |
# | Image size | 256 pixels only | any |
#
# The first line matters most. A prediction then depends on the image's index in its batch, and in a batch of eight,
# seven images are not deformed. It is an easy slip with batched tensors, and no error message reveals it. We follow the
# text, so our results test the *idea* and not that program.
#
# ## Training under class imbalance
#
# The recipe is the dissertation's, on smaller images and for fewer epochs.
#
# ### The loss: weighted cross-entropy
#
# Most pixels are background, so a network that finds no lesion is already right most of the time. This is *class
# imbalance*. The cross-entropy therefore gives a pixel of class $c$ the weight
#
# $$
# w_c \propto 1 / \sqrt{n_c} ,
# $$
#
# where $n_c$ counts the class's pixels in the training set. Weights of $1 / n_c$ would make the classes count equally,
# at the price of many *false positives*, lesions predicted where there are none. The square root is a compromise. As in
# chapter 5, each image is also shifted, rotated and stretched at random whenever it is used.

# %%
pixel_counts = masks[train].flatten().bincount(minlength=classes)  # (classes,)
class_weights = pixel_counts.clamp(min=1).rsqrt()
class_weights /= class_weights.mean()
for name, count, weight in zip(class_names, pixel_counts, class_weights, strict=True):
    print(f"{name}: {count / pixel_counts.sum():.1%} of pixels, weight {weight:.2f}")


def compute_loss(model, images, masks):  # (B, 1, H, W) and (B, H, W)
    images, masks = random_affine(images, masks, strength=config.augment)
    weights = class_weights.to(images.device)
    return F.cross_entropy(model(images), masks.long(), weights)


# %% [markdown]
# ### The metric: pooled Dice
#
# Many slices have no consolidation, or only a few pixels of it. Scored by itself, such a slice gets a Dice of 0 for one
# stray pixel, and no score at all if both masks are empty. So we *pool*: add up the overlaps and the areas of
# prediction $P_s$ and ground truth $T_s$ over all slices $s$, and divide once.
#
# $$
# D_{\text{pooled}} = \frac{2 \sum_s |P_s \cap T_s|}{\sum_s \big(|P_s| + |T_s|\big)}
# $$
#
# This is also called a *micro-average*. It is steady, but it weighs each slice by the size of its lesion. It asks
# whether we found most of the diseased tissue, and forgives missing a small early lesion entirely. The released code
# pools within each batch and averages the batches, which is nearest to this. We give the mean over the lesions as well.


# %%
@torch.no_grad()
def predict_probabilities(model, indices):
    device = model.classify.weight.device
    logits = [model(batch.to(device)).cpu() for batch in images[indices].split(4)]
    return torch.cat(logits).softmax(dim=1)  # (N, classes, H, W)


def compute_pooled_dice(predicted, truth):
    """Dice (labels,) of masks (N, H, W). NaN for a label that is in neither."""
    labels = torch.arange(1, classes)[:, None]
    p, t = predicted.flatten() == labels, truth.flatten() == labels  # (labels, pixels)
    return 2 * (p & t).sum(dim=1) / (p.sum(dim=1) + t.sum(dim=1))


# %% [markdown]
# ### Two runs: a straight cross and a deformable one
#
# After each epoch we record the validation score, and also what the mechanism is doing: how far the gate has opened,
# and how far the sampling positions have moved. `capture_attention_inputs` returns what the layer receives in each
# pass.


# %%
def validate_model(model):
    predicted = predict_probabilities(model, validation).argmax(dim=1)
    dice = compute_pooled_dice(predicted, masks[validation]).nanmean()
    attention = model.head.attention
    row = {"dice": dice.item(), "gate": attention.gamma.item()}
    if isinstance(attention, Deformable):
        h = chapter.capture_attention_inputs(model, scans.images[validation[:1]])[0]
        length = attention.compute_field(h).norm(dim=1).mean()  # 2 spans the map
        row["displacement"] = length.item() * h.shape[-1] / 2
    return [row]


# %% [markdown]
# Adam's learning rate climbs from 0.002 to 0.005 and then falls to zero, in a *one-cycle schedule*. We keep the last
# epoch, since so few validation patients would choose one largely by chance. `fit` reseeds every epoch, so the two
# networks see the same batches. To train again, first rerun the cell that builds them.

# %%
models, histories = {"Criss-cross": criss_cross, "DANet": danet}, {}
training_set = TensorDataset(images[train], masks[train])
adam = partial(torch.optim.Adam, lr=config.learning_rate, fused=True)
training_device = choose_device(config.device)

for name, model in models.items():
    histories[name] = fit(
        model,
        DataLoader(training_set, config.batch_size, shuffle=True),
        compute_loss,
        validate_model,
        stages=[Stage(config.epochs, adam, cyclic)],
        seed=config.seed,
        device=training_device,
        precision=choose_precision(training_device, config.precision),
        label=name,
    )
    model.cpu()

# %% tags=["hide-input"] name="curves"
recorded = results.recorded(6)
last_epoch = histories["DANet"].iloc[-1]
titles = {
    "dice": "validation Dice",
    "gate": r"gate $\gamma$",
    "displacement": "displacement (positions)",
}
captioned(
    attention_unet.draw_histories(histories, titles),
    f"DANet ends with a gate of {last_epoch['gate']:+.3f} and a mean displacement of {last_epoch['displacement']:.2f} "
    f"positions of its bottleneck, each of which is 8 pixels. These runs last {config.epochs} epochs; the recorded "
    f"ones last {chapter.SWEEP_PROFILES['course'].epochs}.",
    alt="Three line charts over the epochs: validation Dice, the attention gate, and DANet's mean displacement.",
    kind="Live",
    data=scans.title,
)

# %% [markdown]
# ### Error analysis on the validation set
#
# Lungs scored above 0.9 in chapter 5, and on real CT ground glass scores far less. Before we change a network for that,
# we should ask why, and ask it of validation data. Each suspect leaves its own trace.
#
# - **Overfitting.** Then the training slices would score much higher than the validation slices.
# - **Confusion with consolidation.** Then Dice would rise once the two lesions count as one.
# - **Thin shapes.** Then many of the wrong pixels would touch the annotated boundary, and even the ground truth itself,
#   moved by one pixel, would score well under 1.


# %%
def analyse_errors(model, indices):
    predicted, truth = (
        predict_probabilities(model, indices).argmax(dim=1),
        masks[indices],
    )
    is_first = (truth == 1).float()  # the first label, (N, H, W)
    dilated = F.max_pool2d(is_first, 3, stride=1, padding=1)
    eroded = -F.max_pool2d(-is_first, 3, stride=1, padding=1)
    is_wrong = (predicted == 1) != (truth == 1)
    return {
        "Dice": compute_pooled_dice(predicted, truth)[0],
        "Dice, lesions merged": compute_pooled_dice(predicted > 0, truth > 0)[0],
        "Errors at the boundary": (dilated > eroded)[is_wrong].float().mean(),
        "Dice, ground truth moved": compute_pooled_dice(truth.roll(1, 2), truth)[0],
    }


errors = pd.DataFrame(
    {part: analyse_errors(danet, split[part]) for part in ("train", "validation")}
).astype(float)

# %% tags=["hide-input"]
train_errors, validation_errors = errors["train"], errors["validation"]
captioned_table(
    errors.rename(columns=str.capitalize).rename_axis("Measure").reset_index(),
    f"DANet on {scans.labels[0]}. It scores {validation_errors['Dice']:.2f} on the {len(validation)} validation "
    f"slices, and {train_errors['Dice']:.2f} on those that it was trained on. Of its wrong validation pixels, "
    f"{validation_errors['Errors at the boundary']:.0%} touch the boundary. So few slices give only a rough figure.",
    kind="Live",
    data=scans.title,
    digits=2,
)

# %% [markdown]
# The remedies differ. Overfitting calls for more data or a regulariser. A low score on the training slices calls for
# longer training, and errors at the boundary for more pixels; the recorded runs below try both at once.
#
# ## Evaluation
#
# Now, and only now, we use the test fold.

# %%
predictions, test_dice = {}, {}
for name, model in models.items():
    predictions[name] = predict_probabilities(model, test).argmax(dim=1)  # (N, H, W)
    test_dice[name] = compute_pooled_dice(predictions[name], masks[test])  # (labels,)

# %% tags=["hide-input"]
live = pd.DataFrame(
    torch.stack([*test_dice.values()]).numpy(),
    index=pd.Index(test_dice, name="Model"),
    columns=[label.capitalize() for label in scans.labels],
)
live = live.assign(Mean=live.mean(axis=1)).round(4)
captioned_table(
    live.reset_index(),
    f"Pooled Dice on the {len(test)} test slices of fold {config.fold}. With seed {config.seed}, DANet's mean differs "
    f"from criss-cross's by {live.at['DANet', 'Mean'] - live.at['Criss-cross', 'Mean']:+.4f}. One seed on one fold is "
    "an anecdote; the verdict comes from the recorded runs below.",
    kind="Live",
    data=scans.title,
    digits=4,
)

# %% [markdown]
# ### The predicted masks
#
# Like the dissertation's Figure 6.3, we look at some predictions. A rule picks the slices: rank them by the two
# networks' average score, and take four at even steps from the worst to the best. Look for two kinds of error. One is
# missing or inventing a lesion. The other is finding it and giving it the wrong label, which is easy to do, since
# ground glass shades into consolidation with no line between them.

# %% tags=["hide-input"] name="masks"
test_masks = masks[test]
by_slice = pd.DataFrame(
    {
        name: [
            compute_pooled_dice(*pair).nanmean().item()
            for pair in zip(predicted, test_masks, strict=True)
        ]
        for name, predicted in predictions.items()
    }
).fillna(1.0)  # both masks are empty
example_indices = select_cases_by_quantile(by_slice.mean(axis=1).to_dict(), 4)

figure, axes = panels(4, len(example_indices), height=7.6, squeeze=False)
for column, i in zip(axes.T, example_indices, strict=True):
    test_image = scans.images[test[i]]
    show_image(column[0], test_image, "Image", interpolation="bilinear")
    draw_labels(column[1], test_image, test_masks[i].numpy(), "Ground truth")
    for ax, (name, predicted) in zip(column[2:], predictions.items(), strict=True):
        title = f"{name} {by_slice.at[i, name]:.2f}"
        draw_labels(ax, test_image, predicted[i].numpy(), title)
add_label_legend(figure, scans.labels)
is_error = test_masks != predictions["DANet"]
is_confusion = is_error & (test_masks > 0) & (predictions["DANet"] > 0)
captioned(
    figure,
    "The numbers are each slice's Dice, averaged over the labels. Of the pixels that DANet gets wrong in the whole "
    f"fold, {is_confusion.sum() / is_error.sum().clamp(min=1):.0%} are found but given the wrong label.",
    alt="A grid with a test slice in each column: the image, its ground truth, and two networks' predictions.",
    kind="Live",
    data=scans.title,
    credit=scans.format_credit(test[example_indices]),
)

# %% [markdown]
# ### Does the network use its deformation?
#
# The test of a mechanism is what happens when you take it away. The field is linear in the offsets, so we can turn it
# up or down by scaling them in a copy of the trained network. At a strength of 1 it is as trained, at 0 its cross is
# straight again, and beyond 1 we exaggerate.


# %%
@torch.no_grad()
def scale_offsets(model, strength):
    scaled = copy.deepcopy(model)
    scaled.head.attention.offsets.mul_(strength)
    return scaled


# %% [markdown]
# The left panel draws the field as a grid: each crossing is where one position of the bottleneck really samples. The
# right panel shows how much each pixel's predicted probabilities differ from those at strength 0. Read its colour bar,
# which is logarithmic and ends at the largest change at any strength: a bright pixel may still be far from changing its
# label. The caption counts the pixels that do.
#
# Before you move the slider, guess: if the network relied on its deformation, what would its Dice be at 0?

# %% tags=["hide-input"] name="strength"
case_index = example_indices[len(example_indices) * 2 // 3]
case = test[case_index]
features = {
    name: chapter.capture_attention_inputs(model, scans.images[[case]])[0]
    for name, model in models.items()
}
side = features["DANet"].shape[-1]
regular_grid = torch.from_numpy(np.indices((side, side))[::-1].astype(np.float32))

positions, probabilities, labels = {}, {}, {}  # by strength
for strength in (0.0, 0.5, 1.0, 2.0, 4.0, 8.0):
    scaled = scale_offsets(danet, strength)
    field = scaled.head.attention.compute_field(features["DANet"]).detach()
    positions[strength] = warp_maps(regular_grid[None], field)[0].numpy()
    fold_probabilities = predict_probabilities(scaled, test)
    probabilities[strength] = fold_probabilities[case_index].clone()
    labels[strength] = fold_probabilities.argmax(dim=1)
dice_by_strength = {
    strength: compute_pooled_dice(predicted, test_masks).nanmean().item()
    for strength, predicted in labels.items()
}
changes = {
    strength: (values - probabilities[0.0]).abs().amax(dim=0).numpy()
    for strength, values in probabilities.items()
}
largest_change = np.max([*changes.values()])


def draw_strength(strength):
    change, is_changed = changes[strength], labels[strength] != labels[0.0]
    return captioned(
        attention_unet.draw_deformation(
            scans.images[case], positions[strength], change, largest_change
        ),
        f"At strength {strength:g} the fold's mean pooled Dice is {dice_by_strength[strength]:.4f}, against "
        f"{dice_by_strength[0.0]:.4f} with a straight cross. The largest change of a probability in this slice is "
        f"{change.max():.2g}. Over all test slices, {is_changed.sum():,} of {is_changed.numel():,} pixels change their "
        f"label. Whatever the attention gathers is multiplied by its gate, which is {last_epoch['gate']:+.3f}.",
        alt=f"A grid over a slice, bent by {strength:g} times the learnt field, beside a map of the change it causes.",
        kind="Live",
        data=scans.title,
        credit=scans.format_credit([case]),
    )


explore(draw_strength, strength=Slider("Deformation strength", list(labels), 1.0))

# %% [markdown]
# A field that looks purposeful need not be. Adam scales each parameter's steps by the size of its own gradients, so an
# offset moves at much the same pace whether it matters greatly or hardly at all. If the score hardly moves at 0, then
# the deformation is not what separates DANet from the straight cross in the live table above. Two runs that differ by a
# trifle at the start can end points apart, a *point* being 0.01 of Dice.
#
# ### Attention maps: the bent cross
#
# Now choose a position, and compare where the two networks look in their first pass. Each dot is a sampling position,
# and its colour is the attention weight that it gets. DANet's dots sit where its offsets put them.

# %% tags=["hide-input"] name="cross"
with torch.no_grad():
    straight, h = criss_cross.head.attention, features["Criss-cross"]
    q, k, _ = danet.head.attention.project(features["DANet"])
    cross_weights = {
        "Criss-cross": compute_weights(straight.query(h), straight.key(h))[0].numpy(),
        "DANet": compute_weights(q, k)[0].numpy(),
    }
slider_values = sorted({int(side * fraction) for fraction in (0.2, 0.5, 0.8)})


def draw_attention(row, column):
    largest = [weights[row, column].max() for weights in cross_weights.values()]
    return captioned(
        attention_unet.draw_cross_weights(
            scans.images[case], cross_weights, row, column, {"DANet": positions[1.0]}
        ),
        f"The circled position's largest weight is {largest[0]:.2f} on the straight cross and {largest[1]:.2f} on the "
        f"bent one, where uniform attention would give {1 / (2 * side - 1):.2f}.",
        alt=f"A slice, twice, with dots along row {row} and column {column} coloured by attention weight.",
        kind="Live",
        data=scans.title,
        credit=scans.format_credit([case]),
    )


explore(
    draw_attention,
    row=Slider("Row", slider_values, slider_values[-1]),
    column=Slider("Column", slider_values),
)

# %% [markdown]
# ## The evidence
#
# These are the figures that we set out to test.

# %% tags=["hide-input"] name="reported"
ARMS = {
    "unet": "U-Net",
    "head": "Head, attention off",
    "rcca": "Criss-cross",
    "danet": "DANet",
    "danet_query": "Query deformed",
    "danet_key": "Key deformed",
    "danet_value": "Value deformed",
    "danet_predicted": "Offsets predicted",
}
captioned_table(
    chapter.REPORTED.rename(index=ARMS, columns=str.capitalize)
    .rename_axis("Model")
    .reset_index(),
    "The dissertation's Table 6.1: Dice, averaged over folds and runs, with no spread. It also prints relative gains "
    "over the U-Net of 2.5% and 4.4%, presumably from figures before rounding. Our verdicts use the means shown here.",
    kind="Reported",
    data="471 CT slices at 256 pixels",
    digits=2,
)

# %% [markdown]
# We trained each network on all three folds with three seeds, using the package's layer. A seed's score pools its three
# test folds, and so covers every slice once. The networks, the seeds, the score and the two comparisons were fixed
# before we read a test score.

# %% tags=["hide-input"]
RECORDED_DATA = "real chest CT (covid_ct)"
LESIONS = {1: "Ground glass", 2: "Consolidation"}
MAIN_ARMS = ["unet", "head", "rcca", "danet"]
rows = recorded.rows
test_rows = rows[rows["split"] == "test"]
by_run = pd.DataFrame(
    {key: chapter.pooled_dice(part) for key, part in test_rows.groupby(["arm", "seed"])}
).T
by_run = by_run.rename(columns=LESIONS).rename_axis(columns=None)
by_run["Mean"] = by_run.mean(axis=1)
by_arm = by_run.groupby(level=0).mean()
seed_counts = " or ".join(map(str, np.unique([len(by_run.loc[a]) for a in MAIN_ARMS])))
captioned_table(
    by_arm.loc[MAIN_ARMS].rename(index=ARMS).rename_axis("Model").reset_index(),
    f"Our Table 6.1, with the control that it lacks: pooled Dice, averaged over {seed_counts} seeds. The four "
    f"means lie within {np.ptp(by_arm.loc[MAIN_ARMS, 'Mean']):.3f} of one another.",
    kind="Recorded",
    data=RECORDED_DATA,
    digits=4,
)

# %% [markdown]
# ### Ablations
#
# The dissertation closes by proposing an *ablation*: to deform the query, the key and the value one at a time. They do
# different things. A displaced query changes *who asks*, a displaced key *who is chosen*, and a displaced value *what
# is fetched*. Alone, each also breaks a correspondence: a position may be chosen for the key at one location and hand
# over the value from another. We add the variant with predicted offsets. These have one seed each, so they get no
# verdict. Read them against the spread between the seeds above them.

# %% tags=["hide-input"] name="ablations"
ablated = by_arm.loc[list(ARMS), "Mean"].drop(MAIN_ARMS)
main_scores = by_run.loc[MAIN_ARMS, "Mean"]
captioned(
    attention_unet.draw_seed_scores(by_run, ARMS, list(ablated.index)),
    "Pooled Dice. Each mark is one seed over three folds, orange for an ablation, and bars are means. In the last "
    f"panel the ablations run from {ablated.min():.3f} to {ablated.max():.3f}, and the seeds of the four main networks "
    f"from {main_scores.min():.3f} to {main_scores.max():.3f}.",
    alt="Three dot plots of pooled Dice, for ground glass, consolidation and their mean, with a row for each network.",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% tags=["hide-input"]
final_values = recorded.curves.query("epoch == epochs").assign(
    gate=lambda table: table["gate"].abs()
)
final_values = final_values.groupby("arm")[["gate", "displacement"]].mean()
captioned_table(
    final_values.loc[list(ARMS)[2:]]
    .rename(index=ARMS)
    .rename_axis("Model")
    .set_axis(["Size of the gate", "Displacement"], axis=1)
    .reset_index(),
    "What the attention layers had learnt by the last epoch, averaged over their runs. Displacement is in positions of "
    "the bottleneck, which has 12 a side.",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# The seed matters more than the network. Seeds of one network differ by up to five points, while the four main
# networks' means lie within about one. Every ablation falls inside the seeds' range, so we cannot say which of the
# three maps matters. The layers did learn something: DANet's gate opens to about 0.1, and its sampling positions move
# by about one position. The predicted offsets are less well behaved. Nothing bounds them, and in one fold they grew
# nearly as long as the map is wide, so that many positions read its edge. This is our second version of them: in the
# first they left the map altogether, so we scaled them down and ran that variant again, after its test score was known.
#
# Our scores are also a good ten points below the reported ones. We have a fifth of the slices, but how much of the gap
# comes from our small images and short training? To find out we added one more U-Net, after the table above was known.

# %% tags=["hide-input"]
settings = {"unet": "96 pixels, 100 epochs", "unet_larger": "128 pixels, 150 epochs"}
larger = by_run.loc[list(settings), ["Ground glass", "Mean"]].rename(index=settings)
gain = by_run.at[("unet_larger", 0), "Mean"] - by_run.at[("unet", 0), "Mean"]
captioned_table(
    larger.rename_axis(["U-Net", "Seed"]).reset_index(),
    f"Pooled Dice over the three folds. With the same seed, the larger setting adds {gain:.3f} to the mean of the two "
    "lesions.",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# It segments ground glass better than any of the three small runs, but it is one seed, and its mean is only just above
# the best of theirs. So our reduced setting may cost a few points, which is more than either mechanism gains. The
# comparisons between the networks might come out differently at the larger one.
#
# ### Averaging Dice: one prediction, three scores
#
# Before comparing our table with any other, see how much the way of averaging matters. The next table scores the very
# same predictions in three ways. The last two are *macro-averages*, in which each patient or each slice counts equally.

# %% tags=["hide-input"] name="averaging"
unet_rows = test_rows[test_rows["arm"] == "unet"]
AGGREGATIONS = {
    "Pooled": [],
    "Mean over patients": ["group"],
    "Mean over slices": ["case"],
}
by_aggregation = {}
for aggregation, keys in AGGREGATIONS.items():
    groups = unet_rows.groupby(["label", "seed", *keys])
    dice = segmentation.case_dice(groups[["overlap", "predicted", "actual"]].sum())
    by_aggregation[aggregation] = dice.groupby("label").mean()
by_aggregation = pd.DataFrame(by_aggregation).rename(LESIONS).rename_axis(None).T
lowest_dice, highest_dice = by_aggregation["Consolidation"].agg(["min", "max"])
captioned_table(
    by_aggregation.rename_axis("Way of averaging").reset_index(),
    f"The U-Net's Dice for consolidation is {lowest_dice:.2f} or {highest_dice:.2f}, as one chooses. A lesion that is "
    "in neither mask is left out of a mean.",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# ### The verdict
#
# As in chapter 5, each difference is paired, and its 95 % *confidence interval* (CI) allows for other seeds and for
# other patients; [chapter 11](11_conclusion.ipynb) teaches the rule in full. The bootstrap pools the pixels afresh for
# each draw of patients. A claim is *supported* if its whole interval lies above zero, *contradicted* if it lies below,
# and *inconclusive* otherwise. *Replication* says how the interval stands to the reported gain. The first two lines are
# the dissertation's claims. The other two split the first into its parts.

# %% tags=["hide-input"] name="verdict"
claim_verdicts = [
    verdicts.judge(claim, rows) for claim in chapter.CLAIMS + chapter.FURTHER_CLAIMS
]
captioned_table(
    evidence.tabulate_verdicts(claim_verdicts),
    f"Differences in mean pooled Dice, over {claim_verdicts[0].groups} patients. This is a fifth of the "
    f"dissertation's data, so it tests the idea and not the number. {evidence.format_provenance(recorded.runs)}",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# **Both steps lean the dissertation's way, and we cannot tell either from zero.** Criss-cross attention gains half a
# point over the U-Net, and deformation a third of a point more. Both confidence intervals include zero, and both also
# include the reported gain of one point, so the table says "underpowered". This is another kind of "inconclusive" from
# chapter 5's: there the interval ruled the reported gain out, and here the experiment is simply too small to say
# whether the idea carries over. The control is worth remembering, too. The head with its attention switched off has the
# highest mean of the four, so nothing here gives attention the credit.
#
# How close is our set-up? The slices are the dissertation's own, but each network trains on about 55 of them, at 96
# pixels for 100 epochs. The dissertation has some 300, at 256 pixels for 500.
#
# ## Try your own idea
#
# Adam moves a parameter by about one learning rate a step, so the offsets bend the cross only slowly. Would it help if
# they moved ten times as fast? Multiplying the field does just that. `compare_models` trains each network with the same
# three seeds, here on one fold, and judges the second against the first by the rule above.


# %%
class MyDeformable(layer_class):
    def compute_field(self, x):
        return 10 * super().compute_field(x)  # the changed line


trial_epochs = 3 if profile == "quick" else 12
compare_models(
    {
        "DANet": lambda: UNet(classes, partial(layer_class, parts=parts), width=8),
        "mine": lambda: UNet(classes, partial(MyDeformable, parts=parts), width=8),
    },
    chapter=6,
    profile=profile,
    seeds=3,
    size=32,
    epochs=min(trial_epochs, config.epochs),
    learning_rate=0.004,  # high, because the runs are short
    **config.model_dump(include={"seed", "data", "fold", "device"}),
)

# %% [markdown]
# These are tiny networks, stopped long before they are any good. Such a run shows that your layer trains and gives you
# the machinery, but says next to nothing about a gain of one point, which even our recorded runs could not settle. For
# a real test use the `course` profile with `width=16`, and remove `size`, `epochs`, `learning_rate` and `fold`, so that
# all three folds run; that takes about 40 minutes on one core. Decide on your idea first. If you try ten and report the
# best, the test set has become a validation set.
#
# ## Limits
#
# - **Less data, and smaller.** Our bottleneck is $12 \times 12$, and convolutions alone already see most of the slice.
#   With the original release and a GPU, the `thesis` profile runs the larger setting; we have not run it.
# - **Our layer, not the released one.** In particular, random offsets at the start could act as a regulariser, as the
#   noise of chapter 5 was meant to. Ours start at zero.
# - **One field for all patients.** A fixed field can only learn what is true of the average chest, and random
#   augmentation blurs even that.
# - **The folds share training patients.** So their scores are not independent, and the confidence intervals leave out
#   the luck of the training set.
# - **No clinical claim.** Every slice here was chosen because it shows disease. The networks have never seen a healthy
#   lung, or any other illness.
#
# ## Summary
#
# - Bilinear sampling makes a position differentiable, so a network can learn where to read.
# - Deformable attention is criss-cross attention on warped maps. It costs 2,450 parameters, and at zero offsets it
#   changes nothing.
# - Test a layer with its gate open, and test that an image's result does not depend on its index in the batch.
# - Pooled, per-patient and per-slice Dice differ by more than these methods do. Say which you mean.
# - On 98 real slices attention adds 0.005 of Dice and deformation 0.003, each with a confidence interval that holds
#   both zero and the reported 0.01.
#
# ## Check your understanding
#
# Choose an option to see whether it is right, and why.

# %% tags=["hide-input"]
# @title Questions { display-mode: "form" }
show_quiz(
    Question(
        "Why does the layer sample bilinearly, and not from the nearest pixel?",
        "Rounding gives the offsets a gradient of zero",
        "A small move leaves the nearest pixel as it was. Interpolation makes the value change with the position.",
        {
            "Rounding gives the feature map a gradient of zero": "The chosen pixel still gets a gradient. It is the "
            "position that gets none.",
            "Interpolation lets a position find distant features": "It feels only the four pixels around it.",
        },
    ),
    Question(
        "A trained DANet sees two patients, with lesions in opposite lungs. What differs in its attention layer?",
        "The weights, not the positions",
        "The weights come from each image's queries and keys. The offsets are a parameter, the same for everyone.",
        {
            "The positions, not the weights": "Those come from a parameter that does not depend on the image.",
            "Both the weights and the sampling positions": "That is the variant with predicted offsets, not DANet.",
        },
    ),
    Question(
        "A field is +0.25 in x everywhere, on a map 8 pixels wide. What happens to the map's content?",
        "It moves 1 pixel left",
        "A length of 2 spans 8 pixels, so 0.25 is one. Each position reads from its right, so the content moves left.",
        {
            "It moves 1 pixel right": "The field says where to read from, not where to move to.",
            "It moves 2 pixels left": "The coordinates run from -1 to 1, so the width is 2 and not 1.",
            "It moves a quarter of a pixel left": "The field is in coordinates that span the map, not in pixels.",
        },
    ),
    Question(
        "A model finds a lesion of 990 pixels exactly, and misses one of 10 in another slice. What is its Dice?",
        "Pooled 0.99, mean over slices 0.50",
        "Pooled, 2 x 990 / (990 + 1000) is just over 0.99. The two slices score 1 and 0, and each counts half.",
        {
            "Pooled 0.50, mean over slices 0.99": "It is pooling that weighs a slice by the size of its lesion.",
            "Pooled 0.99, mean over slices 1.00": "A slice is left out only if both masks are empty. A miss scores 0.",
        },
    ),
    Question(
        "The learnt field is clearly bent, yet setting it to zero leaves the test Dice as it was. What follows?",
        "This network hardly relies on the field",
        "Adam moves a parameter even when its gradient is tiny, so a large field need not be a useful one.",
        {
            "The offsets received no gradient in training": "Then they would still be zero, as they began.",
            "Deformable attention cannot help in lesion segmentation": "That goes far beyond one network on one set.",
        },
    ),
    Question(
        "A gain has the 95 % confidence interval -0.02 to +0.03, and +0.01 was reported. What should you write?",
        "The experiment was underpowered",
        "The interval holds both zero and the reported gain, so it cannot decide between them.",
        {
            "The result was replicated, since +0.01 lies inside": "So do zero and a loss of two points.",
            "The result was not replicated, since zero lies inside": "That needs an interval that excludes +0.01.",
        },
    ),
)

# %% [markdown]
# ## Exercises
#
# Each exercise has a stub to fill in, a check, and a folded solution. The check says "Not yet" until you are right.
# Running a solution replaces your code, so run your own cell again before you check.
#
# ### Exercise 1: bilinear sampling
#
# Extend `sample_linear` to two dimensions. Return the bilinear value of a 2-D tensor at a fractional `row` and
# `column`, which are scalar tensors and lie strictly inside it. Use plain indexing and arithmetic, so that gradients
# reach the position. The check compares both value and gradients with PyTorch's.


# %% tags=["exercise"]
def sample_bilinear(feature_map, row, column):
    raise NotImplementedError


# %% tags=["check", "hide-input"]
def check_bilinear_sampling():
    torch.manual_seed(0)
    feature_map = torch.randn(9, 13, requires_grad=True)
    for point in [(2.25, 7.6), (0.9, 0.1), (7.7, 11.4)]:
        position = torch.tensor(point, requires_grad=True)
        grid = (2 * position / torch.tensor([8, 12]) - 1).flip(0).view(1, 1, 1, 2)
        expected = F.grid_sample(
            feature_map[None, None], grid, align_corners=True
        ).sum()
        inputs = [("the position", position), ("feature_map", feature_map)]
        compare_gradients(sample_bilinear(feature_map, *position), expected, inputs)
    return True


check(
    check_bilinear_sampling,
    "Blend the two rows around the position, then the two columns.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def sample_bilinear(feature_map, row, column):
    # Indexing a map gives a whole row, so the same function serves both axes.
    blended_row = sample_linear(feature_map, row)
    return sample_linear(blended_row, column)


# %% [markdown]
# ### Exercise 2: build a learnable shift
#
# The simplest deformation moves everything alike. Write a module with one parameter, `shift`, of shape $(2,)$ and zero
# at first. It moves the *content* of its input `shift[0]` pixels to the right and `shift[1]` pixels down, for a map of
# any size. Use `warp_maps`. Then train it by gradient descent to align a slice with a shifted copy. From how far away
# does that succeed, and does blurring both images help?


# %% tags=["exercise"]
class LearnableShift(nn.Module):
    def __init__(self):
        super().__init__()
        raise NotImplementedError

    def forward(self, maps):  # (B, C, H, W) to (B, C, H, W)
        raise NotImplementedError


# %% tags=["check", "hide-input"]
def check_learnable_shift():
    """The oracle blends rolled copies of the maps, so the border is not compared."""
    torch.manual_seed(0)
    module = LearnableShift()
    shift = dict(module.named_parameters()).get("shift")
    require(shift is not None, "The module has no nn.Parameter named shift.")
    compare_values(shift, [0, 0], "the initial shift")
    for shape, right, down in [((2, 3, 8, 12), 0.25, 0.5), ((1, 1, 9, 7), 1.5, -0.75)]:
        shift.data = torch.tensor([right, down])
        expected = maps = torch.randn(shape, requires_grad=True)
        for distance, axis in zip(shift, (3, 2), strict=True):
            steps = int(distance.detach().floor())
            near, far = expected.roll(steps, axis), expected.roll(steps + 1, axis)
            expected = near.lerp(far, distance - steps)
        actual, inputs = module(maps), [("shift", shift), ("maps", maps)]
        require(actual.shape == shape, f"The output must keep the shape {shape}.")
        compare_gradients(actual[..., 2:-2, 2:-2], expected[..., 2:-2, 2:-2], inputs)
    return True


check(
    check_learnable_shift,
    "A field says where to read from, and a length of 2 spans the map along each axis.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
class LearnableShift(nn.Module):
    # The gradient is a local slope, so alignment needs structures that already
    # overlap. Blurring widens them, which is why registration goes coarse to fine.
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(2))

    def forward(self, maps):
        height, width = maps.shape[2:]
        vector = -2 * self.shift / self.shift.new_tensor([width, height])
        return warp_maps(maps, vector.view(1, 2, 1, 1).expand(1, 2, height, width))


# %% [markdown]
# ### Exercise 3: build the weighted cross-entropy
#
# Write the chapter's loss yourself, without `F.cross_entropy` or `F.nll_loss`. It is a weighted *mean* over the pixels
# of $-\log \pi$, where $\pi$ is the probability of the pixel's true class, and the weight is that class's. It must stay
# finite for very large logits. Can the outputs of a network trained on it be read as the chance of a lesion?


# %% tags=["exercise"]
def compute_weighted_loss(logits, masks, weights):
    # logits (B, classes, H, W), integer masks (B, H, W), weights (classes,)
    raise NotImplementedError


# %% tags=["check", "hide-input"]
def check_weighted_loss():
    torch.manual_seed(0)
    for class_count, scale in [(3, 1), (2, 3), (4, 200)]:
        logits = (scale * torch.randn(2, class_count, 4, 5)).requires_grad_()
        truth = torch.randint(class_count, (2, 4, 5))
        weights = 0.1 + 2 * torch.rand(class_count)
        actual = compute_weighted_loss(logits, truth, weights)
        expected = F.cross_entropy(logits, truth, weights)
        compare_gradients(actual, expected, [("logits", logits)])
    return True


check(
    check_weighted_loss,
    "A weighted mean divides by the sum of the weights that were used. See log_softmax and gather.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def compute_weighted_loss(logits, masks, weights):
    # No: the optimum is proportional to weight x true probability, so the outputs
    # overstate the rare classes. Divide by the weights and renormalise to undo that.
    log_probabilities = logits.log_softmax(dim=1).gather(1, masks[:, None])[:, 0]
    pixel_weights = weights[masks]  # (B, H, W)
    return -(pixel_weights * log_probabilities).sum() / pixel_weights.sum()


# %% [markdown]
# ### Exercise 4: find the bug
#
# This function warps one image at a time, to save memory. It should take the same arguments as `warp_maps`, and it
# passed its author's tests, which used predicted offsets and also a single image. In DANet it is wrong, though it
# raises no error and the network trains. Find the bug and fix it. What general test would have caught it?


# %% tags=["exercise"]
def warp_each_image(maps, field):  # (B, C, H, W) and (B or 1, 2, H, W)
    warped = maps.clone()
    for index in range(len(field)):
        warped[index] = warp_maps(maps[index, None], field[index, None])[0]
    return warped


# %% tags=["check", "hide-input"]
def check_warp_each_image():
    torch.manual_seed(0)
    for batch_size, field_count in [(1, 1), (3, 3), (3, 1)]:
        maps = torch.randn(batch_size, 2, 5, 7, requires_grad=True)
        field = (0.3 * torch.randn(field_count, 2, 5, 7)).requires_grad_()
        inputs = [("maps", maps), ("field", field)]
        compare_gradients(warp_each_image(maps, field), warp_maps(maps, field), inputs)
    return True


check(
    check_warp_each_image, "The first index is the image. How often does the loop run?"
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def warp_each_image(maps, field):
    # A shared field has length 1, so only the first image was warped. The general
    # test: in evaluation mode, each image gives the same result alone as in a batch.
    field = field.expand(len(maps), -1, -1, -1)
    warped = maps.clone()
    for index in range(len(maps)):
        warped[index] = warp_maps(maps[index, None], field[index, None])[0]
    return warped


# %% [markdown]
# ### Exercise 5: pooling is a weighted mean
#
# `counts` holds the recorded U-Net's pixel counts for consolidation, a row for each slice, in the columns `overlap`,
# `predicted` and `actual`. For any such table, return weights that sum to 1 and make the weighted mean of the slices'
# Dice scores equal to the pooled Dice. What share of the weight do the ten heaviest slices hold?

# %% tags=["exercise"]
counts = unet_rows.query("seed == 0 and label == 2 and predicted + actual > 0")


def compute_slice_weights(counts):
    raise NotImplementedError


# %% tags=["check", "hide-input"]
def check_slice_weights():
    for table in (counts, counts.head(7), unet_rows.query("label == 1 and actual > 0")):
        weights = np.asarray(compute_slice_weights(table), dtype=float)
        require(
            weights.shape == (len(table),), "There must be one weight for each row."
        )
        compare_values(weights.sum(), 1, "the sum of the weights")
        weighted_mean = weights @ segmentation.case_dice(table).to_numpy()
        expected = chapter.pooled_dice(table).item()
        compare_values(weighted_mean, expected, "the weighted mean")
    return True


check(check_slice_weights, "Which weight cancels each slice's denominator?")


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def compute_slice_weights(counts):
    # compute_slice_weights(counts).nlargest(10).sum() shows how few slices
    # decide the pooled score.
    area = counts["predicted"] + counts["actual"]
    return area / area.sum()


# %% [markdown]
# ### Open assignment: a task that needs a bent cross
#
# This one has no published answer. Invent images whose labels can be found only by looking along a curve, far beyond
# the receptive field of the convolutions. Show first that the head without attention fails on them. Then compare a
# straight cross, learnt offsets and predicted offsets, with your seeds and your score written down beforehand. If
# deformation wins there, what would have to be true of a medical image for it to win on that too?

# %% tags=["deck", "remove-cell"]
# @title Slides for lecturers { display-mode: "form" }
attention_gain, deformation_gain = (
    evidence.format_difference(verdict.estimate) for verdict in claim_verdicts[:2]
)
define_deck(
    Slide(
        "Lesions have no usual position or shape",
        "Start with the CT: air is black. In ground glass the vessels still show; in consolidation they vanish. Ask "
        "the class to find the boundary between the two.",
        "On CT, COVID-19 shows as hazy **ground-glass opacity** and dense **consolidation**. We want to label each "
        "pixel.",
        figure="data",
    ),
    Slide(
        "Grey level alone cannot separate the classes",
        "Consolidation is as bright as the chest wall. The evidence that a pixel is inside the lung may be centimetres "
        "away.",
        "A model needs context: is this bright pixel inside the lung?",
        figure="histogram",
    ),
    Slide(
        "The claim: bending the cross improves segmentation",
        "Recall chapter 5. Each step is reported to gain about one point, with no spread. We will build the layer and "
        "test both steps.",
        "**Criss-cross attention** gathers along a row and a column; **DANet** learns to bend them. Scores are Dice "
        "overlap; a **point** is 0.01.",
        figure="reported",
    ),
    Slide(
        "Interpolation makes a position differentiable",
        "Ask what the gradient would be if we rounded: zero. Here it is the local slope, so a position on a flat "
        "stretch does not move either.",
        "Read at $p = i + t$, between two pixels. Along both axes this is **bilinear sampling**.",
        equation=r"\begin{aligned} f(p) &= (1 - t)\, f_i + t\, f_{i+1} \\ "
        r"\partial f / \partial p &= f_{i+1} - f_i \end{aligned}",
    ),
    Slide(
        "A displacement field says where to read from",
        "Convert the field to pixels, add it to each position, hold it at the border, and sample. Ask which way the "
        "content moves for a positive field: to the left.",
        r"**Warping** samples a map at $u + \Delta(u)$. A length of 2 spans the map.",
        code="warp",
    ),
    Slide(
        "Deformable attention is criss-cross attention on warped maps",
        "Only the tildes are new. The cross is straight in the warped maps, and so bent in the image. At zero offsets "
        "it is chapter 5's layer, which makes a good test.",
        r"Tildes mark the warped query, key and value. $\Omega(u)$ is the cross; the **gate** $\gamma$ starts at 0.",
        equation=r"y_u = x_u + \gamma \sum_{i \in \Omega(u)} "
        r"\operatorname{softmax}_i(\tilde q_u \cdot \tilde k_i)\, \tilde v_i",
    ),
    Slide(
        "One learnt field serves every patient",
        "The attention weights depend on the image; the sampling positions do not. The released code, which predates "
        "the paper, deforms only the first image of a batch. We follow the text and deform all.",
        f"The **offsets** are {layer.offsets.numel():,} plain parameters, which start at zero.",
        figure="diagram",
    ),
    Slide(
        "Class weights keep rare lesions from being ignored",
        "Inverse counts would make the classes equal, with many false positives. The square root is a compromise. The "
        "outputs are then no longer calibrated probabilities.",
        f"**Class imbalance**: {pixel_counts[0] / pixel_counts.sum():.0%} of our pixels are background. The loss "
        "weighs class $c$ by its pixel count $n_c$.",
        equation=r"w_c \propto 1 / \sqrt{n_c}",
    ),
    Slide(
        "Pooled Dice counts pixels, not slices",
        "A slice with a tiny lesion gets an erratic score by itself. Pooling is steady, but forgives missing a small "
        "early lesion.",
        "Sum the overlap of prediction $P_s$ and ground truth $T_s$ over all slices, and divide once.",
        equation=r"D_{\text{pooled}} = \frac{2 \sum_s |P_s \cap T_s|}{\sum_s (|P_s| + |T_s|)}",
    ),
    Slide(
        "Log the mechanism as well as the score",
        "Both networks start from the same weights and see the same batches. Ask whether a growing displacement shows "
        "that the field is useful.",
        f"DANet's gate ends at {last_epoch['gate']:+.3f}, and its sampling positions have moved by "
        f"{last_epoch['displacement']:.2f}.",
        figure="curves",
    ),
    Slide(
        "A lesion can be missed, invented or mislabelled",
        "The slices run from the worst to the best, by a rule. Find an example of each kind of error.",
        figure="masks",
    ),
    Slide(
        "The learnt field bends the cross",
        "Move the position. Each dot is a sampling position, coloured by its attention weight. It is tempting to tell "
        "a story about the shape; the next slide tests it.",
        figure="cross",
    ),
    Slide(
        "To test a mechanism, switch it off",
        "Let the class guess first. The colour scale is logarithmic. Adam moves a parameter even when it hardly "
        "matters, so a large field need not be a useful one.",
        f"Dice is {dice_by_strength[1.0]:.4f} as trained, and {dice_by_strength[0.0]:.4f} with the field set to zero.",
        figure="strength",
    ),
    Slide(
        "The seed matters more than the network",
        "These are the recorded runs, cross-validated by patient. The ablations have one seed each, and all fall "
        "inside the range of the main networks' seeds.",
        "An **ablation** changes one part. *Attention off* keeps the head, with its gate at 0.",
        figure="ablations",
    ),
    Slide(
        "The way of averaging matters more than the method",
        "These are the very same predictions. Never compare two papers' Dice scores without knowing how each averaged.",
        f"One model scores {lowest_dice:.2f} or {highest_dice:.2f} for consolidation. Say which Dice you mean.",
        figure="averaging",
    ),
    Slide(
        "Our experiment is too small to decide",
        "Underpowered is not refuted: we have a fifth of the slices and of the epochs. Close with the method: test "
        "against the zero-offset case, switch the mechanism off, split by patient, and say which Dice you report.",
        f"Attention adds {attention_gain} and deformation {deformation_gain}. Each 95 % confidence interval holds "
        "both zero and the reported gain: **underpowered**.",
        figure="verdict",
    ),
)
