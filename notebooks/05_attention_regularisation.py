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
# # 5. Attention regularisation
#
# [Open in Colab](https://colab.research.google.com/github/YOUR_ORG/healthattn/blob/main/notebooks/05_attention_regularisation.ipynb)
#
# On a chest X-ray a healthy lung is dark, because it is full of air. A lung with pneumonia can be as bright as the
# heart beside it, and its edge may all but vanish. Those are the patients whose lungs we most want to measure. A
# radiologist copes by looking elsewhere: at the other lung, along the ribs, down to the diaphragm. **Can a network
# learn to do the same from only sixty annotated images, and does it learn better if we disturb it with noise?**
#
# Chapter 5 of the [dissertation](../book/references.md#rajamani2023thesis), first published as
# [Rajamani, Rajamani and Schuller (2023)](../book/references.md#rajamani2023noise), answers yes. It gives a U-Net a
# cheap form of attention, adds Gaussian noise to that attention during training, and reports that the Dice score rises
# from 0.931 to 0.955. We will build the method piece by piece, train it, and test the claim on other real X-rays.
#
# After about 90 minutes with this chapter you will be able to
#
# - write criss-cross attention as a PyTorch module, and say why two passes reach the whole image;
# - put it in a U-Net, and train and score that network;
# - explain why noise in training acts as a penalty, and what it does not constrain;
# - design the controls that tell a mechanism's effect from that of the layers around it;
# - read a paired confidence interval, and say what a null result does and does not show.
#
# You need to know convolutions, the softmax and the training loop of [chapter 2](02_background.ipynb).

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
# on Colab and `quick` elsewhere. The manual says how to lay out
# [your own directory](../book/manual/data.md#your-own-images).

# %% tags=["parameters"]
profile = None  # "quick" (synthetic data), "course" (real X-rays) or "thesis"
seed = 0
data = None  # or the path of your own directory of images and masks
independent = None  # True if no two of your own cases share a patient
train_images = None  # to use fewer than there are
size = None  # side of the images in pixels
width = None  # channels of the first block; 64 gives the printed 64 to 512
epochs = None
augment = None  # strength of the random affine transforms; 0 for none
noise_mean = None  # these two default to the best of the recorded search
noise_std = None
noise_distribution = None  # "gaussian" or "uniform"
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
from healthattn.exercises import check, compare_gradients, compare_values
from healthattn.experiments import attention_regularisation as chapter
from healthattn.experiments import segmentation
from healthattn.experiments.profiles import choose_profile
from healthattn.explorer import Slider, explore
from healthattn.figures import (
    attention_unet,
    captioned,
    captioned_table,
    diagrams,
    evidence,
    panels,
)
from healthattn.figures.segmentation import (
    add_overlay_legend,
    draw_overlay,
    select_cases_by_quantile,
)
from healthattn.hardware import choose_device, choose_precision
from healthattn.layers import CrissCrossAttention
from healthattn.layers.recurrent_head import conv_norm_relu
from healthattn.live.segmentation import make_live_segmentation
from healthattn.models import UNet
from healthattn.quiz import Question, show_quiz
from healthattn.training import Stage, cosine, fit
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

# %% [markdown]
# ## The data set: 100 chest X-rays
#
# The task is *segmentation*: to label each pixel as lung or not. An image of labels is a *mask*, and the mask that an
# expert has annotated is the *ground truth*.
#
# The dissertation uses 100 abnormal X-rays whose lungs were annotated for
# [Tang et al. (2019)](../book/references.md#tang2019), and trains on 60 of them. Our real data is another set of the
# same size and spirit: 100 X-rays of 73 patients, most with pneumonia, collected by
# [Cohen et al. (2020)](../book/references.md#cohen2020) and annotated by radiologists for
# [General Blockchain](../book/references.md#generalblockchain). Sixty go to the *training set*, twenty to the
# *validation set*, on which we make our choices, and twenty to the *test set*, which chooses nothing. Some patients
# were imaged on several days, and those images look much alike, so all of a patient's images stay in one part.
# Otherwise the test would reward a network for remembering a person, which is a form of *data leakage*.
#
# The caption of each result starts with one of three words. **Reported** is the dissertation's figure. **Recorded** is
# our own full experiment on the real X-rays, which takes hours and is stored with the book. **Live** is what this
# notebook has just computed. Under the `quick` profile the live figures show synthetic data, which imaging calls a
# *phantom*, and say so.

# %%
profile = choose_profile(profile)
config = chapter.configure(
    profile,
    seed=seed,
    data=data,
    independent=independent,
    train_images=train_images,
    size=size,
    width=width,
    epochs=epochs,
    augment=augment,
    device=device,
)
if profile == "course" and epochs is None:
    config = config.but(epochs=40)  # keeps the chapter to about five minutes

xrays, split = segmentation.load_data(config)
train, validation, test = split["train"], split["validation"], split["test"]
classes = 1 + len(xrays.labels)  # label 0 is the background

# %% tags=["hide-input"] name="data"
examples = xrays.select_displayable([*train, *validation])[:4]
figure, axes = panels(1, len(examples), height=1.85, squeeze=False)
for ax, i in zip(axes.flat, examples, strict=True):
    draw_overlay(ax, xrays.images[i], truth=xrays.masks[i])
patient_counts = [len({xrays.patients[i] for i in part}) for part in split.values()]
captioned(
    figure,
    f"What the network sees, at {config.size} pixels a side. The ground truth ({', '.join(xrays.labels)}) covers "
    f"{(xrays.masks > 0).mean():.0%} of an average image. Training, validation and test have {len(train)}, "
    f"{len(validation)} and {len(test)} images, of {patient_counts[0]}, {patient_counts[1]} and {patient_counts[2]} "
    "patients.",
    alt="A row of images, each with its ground truth outlined in yellow.",
    kind="Live",
    data=xrays.title,
    credit=xrays.format_credit(examples),
)

# %% [markdown]
# ### Preprocessing
#
# The files come in many sizes and formats. `load_data` has turned each into a square grey image with values from 0 to
# 1, and resized its mask to match. One step remains. An X-ray's grey levels depend on the exposure and the scanner as
# much as on the patient, so we *standardise* each image to a mean of 0 and a standard deviation of 1. Each uses only
# its own statistics, so nothing passes from the test set to the training set. Let us follow one image through.

# %%
grey = torch.from_numpy(xrays.images)[:, None]  # (N, 1, H, W): one channel
variance, mean = torch.var_mean(grey, dim=(2, 3), correction=0, keepdim=True)
images = (grey - mean) / (variance + 1e-5).sqrt()  # (N, 1, H, W)
masks = torch.from_numpy(xrays.masks)  # (N, H, W), integer labels

first = train[0]
for name, tensor in {"loaded": grey[first], "standardised": images[first]}.items():
    print(f"{name}: {tuple(tensor.shape)}, {tensor.min():.2f} to {tensor.max():.2f}")
print(f"mask: {tuple(masks[first].shape)}, labels {masks[first].unique().tolist()}")

# %% [markdown]
# ## Criss-cross attention
#
# A $3 \times 3$ convolution sees only its neighbours. Stacking and pooling widen its *receptive field*, the part of the
# image that can affect an output, but slowly, and always by the same fixed pattern. *Attention* lets a position choose
# what to look at from what is there. Each position $u$ of a feature map $x$ makes three vectors by $1 \times 1$
# convolutions: a **query** $q_u$ (what am I looking for?), a **key** $k_u$ (what do I offer?) and a **value** $v_u$
# (what do I pass on if chosen?). It compares its query with other positions' keys, and collects their values.
#
# If every position looks at every other, a map of $H \times W$ positions needs $(HW)^2$ weights: 17 million for a
# $64 \times 64$ map. In **criss-cross attention** ([Huang et al., 2019](../book/references.md#huang2019)) a position
# looks only at the set $\Omega(u)$ of the $H + W - 1$ positions in its own row and column, which needs half a million.
# We will build it in three steps.
#
# ### Step 1: the attention weights
#
# Position $u$ scores each position $i$ of its cross by a dot product, and a softmax turns the scores into weights:
#
# $$
# a_{u,i} = \frac{\exp(q_u \cdot k_i)}{\sum_{j \in \Omega(u)} \exp(q_u \cdot k_j)} .
# $$
#
# `einsum` says this almost literally. It multiplies its two inputs, and sums over each letter that is missing after the
# arrow, here the channel `c`. In the first line the key shares the query's column `w`, and runs over all rows `i`.


# %% textbook="criss_cross.compute_weights" name="weights"
def compute_weights(q: Tensor, k: Tensor) -> Tensor:
    """Weights (B, H, W, H + W) from q and k (B, D, H, W): the column, then the row."""
    column = torch.einsum("bchw,bciw->bhwi", q, k)  # (h, w) scores (i, w)
    row = torch.einsum("bchw,bchj->bhwj", q, k)  # (h, w) scores (h, j)
    is_self = torch.eye(q.shape[2], dtype=torch.bool, device=q.device)[:, None, :]
    column = column.masked_fill(is_self, -torch.inf)  # count (h, w) only once
    return torch.cat([column, row], dim=-1).softmax(dim=-1)


# %% [markdown]
# Two details are easy to get wrong. The row and the column share *one* softmax, so they compete for the same total
# weight of 1. And a position lies in both its row and its column, so one of the two copies is scored $-\infty$, which
# the softmax turns into a weight of 0. Try it on a map of 9 by 13. A map that is not square is the better test, because
# mixing up height and width then raises an error.

# %%
torch.manual_seed(0)
weights = compute_weights(q=torch.randn(1, 2, 9, 13), k=torch.randn(1, 2, 9, 13))
cross = weights[0, 3, 8]  # the position in row 3, column 8
print("weights:", tuple(weights.shape))
print(f"one position: {cross.count_nonzero()} are not 0, sum {cross.sum():.3f}")

# %% [markdown]
# ### Step 2: the context
#
# The weights now average the values. The result is the *context* of $u$, a summary of its row and column:
#
# $$
# c_u = \sum_{i \in \Omega(u)} a_{u,i}\, v_i .
# $$


# %% textbook="criss_cross.aggregate_values"
def aggregate_values(weights: Tensor, v: Tensor) -> Tensor:
    """The weighted sum (B, C, H, W) of v (B, C, H, W) over each position's cross."""
    a_column, a_row = weights.split([v.shape[2], v.shape[3]], dim=-1)
    context = torch.einsum("bhwi,bciw->bchw", a_column, v)
    return context + torch.einsum("bhwj,bchj->bchw", a_row, v)


# %% [markdown]
# ### Step 3: the module
#
# Last, the context is added to the input, in a *residual connection*:
#
# $$
# y_u = x_u + \gamma\, c_u .
# $$
#
# This is equation 5.1 of the dissertation. We have added the *gate* $\gamma$, which the equation leaves out and the
# original code has. It is one learnt number, and it starts at 0. A new layer therefore passes its input through
# untouched, and the network opens the gate only as far as attention lowers the loss. Queries and keys serve only to
# rank positions, so they get an eighth of the channels.


# %% name="layer"
class CrissCross(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.query = nn.Conv2d(channels, max(channels // 8, 1), kernel_size=1)
        self.key = nn.Conv2d(channels, max(channels // 8, 1), kernel_size=1)
        self.value = nn.Conv2d(channels, channels, kernel_size=1)
        self.gamma = nn.Parameter(torch.zeros(()))

    def forward(self, x):  # (B, C, H, W)
        weights = compute_weights(self.query(x), self.key(x))  # (B, H, W, H + W)
        context = aggregate_values(weights, self.value(x))  # (B, C, H, W)
        return x + self.gamma * context


# %% [markdown]
# The package's `CrissCrossAttention` arranges the same arithmetic for speed. Given the same parameters, the two should
# have the same outputs and the same gradients. To test that we must open the gate: with $\gamma = 0$ any two
# implementations agree, right or wrong.

# %%
layer, tuned_layer = CrissCross(channels=16), CrissCrossAttention(channels=16)
nn.init.ones_(layer.gamma)
tuned_layer.load_state_dict(dict(layer.named_parameters()), assign=True)  # shares them

x = torch.randn(1, 16, 9, 13, requires_grad=True)
inputs = [("x", x), *layer.named_parameters()]
is_equal = compare_gradients(layer(x), tuned_layer(x), inputs, tolerance=1e-3)
print("Outputs and gradients agree:", is_equal)

# %% [markdown]
# ### Two passes reach every position
#
# A cross seems a poor substitute for the whole image. The remedy is to apply the layer twice, with the same weights.
# Take any two positions. They are opposite corners of a rectangle, and a third corner shares a row with one and a
# column with the other. The first pass carries information to that corner, and the second carries it on. This is
# *recurrent criss-cross attention*, or RCCA.
#
# We can measure the receptive field instead of trusting the argument. An input affects an output if the gradient from
# one to the other is not zero.


# %%
def compute_gradient_norms(passes, row=3, column=8):
    """How strongly each input position affects the output at (row, column)."""
    h = x
    for _ in range(passes):
        h = layer(h)
    (gradient,) = torch.autograd.grad(h[0, :, row, column].sum(), x)
    return gradient[0].norm(dim=0).numpy()  # (H, W)


# %% tags=["hide-input"] name="reach"
norms = {"One pass": compute_gradient_norms(1), "Two passes": compute_gradient_norms(2)}
one_pass_count, two_pass_count = map(np.count_nonzero, norms.values())
captioned(
    attention_unet.draw_gradient_norms(norms),
    f"One pass connects the bright position to {one_pass_count} of the {x[0, 0].numel()} positions, and two passes to "
    f"{two_pass_count}. Grey means a gradient of exactly zero. The colour scale is logarithmic: what takes two steps "
    "arrives faintly.",
    alt="Two grids. In the left one a single row and column are coloured; in the right one every cell is.",
    kind="Live",
    data="an untrained layer on random features",
)

# %% [markdown]
# ## Noise as a regulariser
#
# The dissertation's contribution is one line. After each pass $r = 1, 2$, add independent noise of mean $\mu$ and
# standard deviation $\sigma$ to every element:
#
# $$
# \begin{aligned}
# h_r &= \operatorname{attention}(h_{r-1}) + \mu + \sigma\varepsilon_r , \\
# \varepsilon_r &\sim \mathcal{N}(0, I) .
# \end{aligned}
# $$
#
# We had to settle two things that it leaves open. We add the noise to the layer's output and not to the softmax
# weights, and, as with dropout, we add it in training only. Every module knows which mode it is in from
# `self.training`. The uniform option is for a variant that we will test later.


# %%
class Noise(nn.Module):
    def __init__(self, mean=0.0, std=0.0, distribution="gaussian"):
        super().__init__()
        self.mean, self.std, self.distribution = mean, std, distribution

    def forward(self, h):
        if not self.training:
            return h
        return h + self.mean + self.std * self.draw_epsilon(h)

    def draw_epsilon(self, h):  # mean 0 and variance 1, for every element
        if self.distribution == "uniform":
            return (torch.rand_like(h) - 0.5) * 12**0.5
        return torch.randn_like(h)


# %% [markdown]
# Why should that help? Sixty images are few for some 850,000 parameters, and a network can *overfit* them, by leaning
# on accidents of those images. Noise makes delicate solutions costly. Let $f$ be the rest of the network, $t$ its
# target, and the loss a squared error. For $\mu = 0$ and small $\sigma$, treating $f$ as linear near $h$ gives
#
# $$
# \begin{aligned}
# &\mathbb{E}\big[(f(h + \sigma\varepsilon) - t)^2\big] \\
# &\quad \approx (f(h) - t)^2 + \sigma^2\,\lVert \nabla_h f \rVert^2 .
# \end{aligned}
# $$
#
# On average, then, training with noise is training without it plus a penalty on how sharply the output responds to
# the features ([Bishop, 1995](../book/references.md#bishop1995)). Anything that favours steadier solutions in this way
# is called a *regulariser*. The formula also shows a way out. The penalty covers only the noisy features, and the
# network can make it zero by ignoring them. See in the next diagram how easily it could.
#
# ## The network: a U-Net with an attention head
#
# The attention sits in a U-Net ([Ronneberger et al., 2015](../book/references.md#ronneberger2015)). Its encoder halves
# the image three times while it widens the features, and its decoder enlarges them again. *Skip connections* hand each
# decoder stage the encoder's features of the same size, so that edges stay sharp. At the bottom, the *bottleneck*, the
# map is small enough for attention to be cheap, and each position already describes a sizeable patch of the chest. The
# block that holds the attention is called the *head*.

# %% tags=["hide-input"] name="network"
captioned(
    diagrams.draw_unet_with_head(),
    "The numbers count channels, for the real X-rays. The head adds just two channels to the bottleneck's 128. Those "
    "128 and all three skip connections bypass the noise.",
    alt="A U-Net with three encoder and three decoder blocks and a head on its bottleneck. Inside the head: reduce, "
    "attention, noise, attention, noise, refine, merge.",
    kind="Diagram",
)

# %% [markdown]
# The head follows the lower half of the diagram. `conv_norm_relu` is a $3 \times 3$ convolution, batch normalisation
# and a ReLU. Note that there is only one `attention`, called twice: that is what shares the weights between the passes.


# %%
class Head(nn.Module):
    def __init__(self, channels, classes, attention, noise):
        super().__init__()
        inner = channels // 4
        self.reduce = conv_norm_relu(channels, inner, bias=False)
        self.attention, self.noise = attention(inner), noise
        self.refine = conv_norm_relu(inner, inner, bias=False)
        self.merge = nn.Sequential(
            conv_norm_relu(channels + inner, channels, bias=False),
            nn.Dropout2d(0.1),
            nn.Conv2d(channels, classes, kernel_size=1),
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)  # as in the rest of the U-Net

    def forward(self, x):  # (B, C, H, W)
        h = self.reduce(x)  # (B, C / 4, H, W)
        for _ in range(2):
            h = self.noise(self.attention(h))
        return self.merge(torch.cat([x, self.refine(h)], dim=1))  # (B, classes, H, W)


# %% [markdown]
# The upper half is an ordinary U-Net, so we borrow its convolutional blocks from the package and write only the wiring.
# The output is one number for each class at each pixel. These are the *logits*, the scores that a softmax would turn
# into probabilities.


# %%
class AttentionUNet(nn.Module):
    def __init__(self, noise, attention=CrissCross, width=config.width):
        super().__init__()
        blocks = UNet(classes, attention="off", width=width)
        self.encoder, self.centre = blocks.encoder, blocks.centre
        self.head = Head(8 * width, classes, attention, noise)
        self.decoder, self.classify = blocks.decoder, blocks.classify
        self.to(memory_format=torch.channels_last)  # faster convolutions

    def forward(self, images):  # (B, 1, H, W)
        height, width = images.shape[2:]
        x, skips = F.pad(images, (0, -width % 8, 0, -height % 8)), []
        for block in self.encoder:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.centre(x)  # the bottleneck, H / 8 by W / 8
        x = torch.cat([self.head(x), x], dim=1)
        for block in self.decoder:
            x = block(x, skips.pop())
        return self.classify(x)[..., :height, :width]  # (B, classes, H, W)


# %% [markdown]
# Before training anything, send our one image through. A *forward hook* is a function that PyTorch calls with a
# module's output, which makes it a handy way to see the shapes inside.


# %%
def print_shape(name, module, inputs, output):
    print(f"{name:>14}: {tuple(output.shape)}")


untrained = AttentionUNet(Noise()).eval()
for name in ("encoder.0", "centre", "head.attention", "head", "classify"):
    untrained.get_submodule(name).register_forward_hook(partial(print_shape, name))
logits = untrained(images[first][None])

# %% [markdown]
# The dissertation's text gives widths of 64 to 512 channels. Its next chapter prints the same widths beside parameter
# counts that match 16 to 128 exactly, and 16 to 128 is what the code released for that chapter builds. We infer that
# this chapter's network was the narrow one too; set `width = 64` to run the other reading. Where are the parameters?


# %%
def count_parameters(module):
    return sum(p.numel() for p in module.parameters())


full_model = AttentionUNet(Noise(), width=16)
print(f"plain U-Net:        {count_parameters(UNet(classes, width=16)):>8,}")
print(f"with the head:      {count_parameters(full_model):>8,}")
print(f"of which attention: {count_parameters(full_model.head.attention):>8,}")

# %% [markdown]
# The head makes the network more than a third larger, and attention is well under one per cent of that addition. The
# rest is ordinary convolution. So if the head helps, we cannot yet say that *attention* helps. The fair control is the
# same head with $\gamma$ held at 0, and we will run it.
#
# ## Training
#
# ### The loss
#
# The dissertation names no optimiser or loss for this chapter. We use the *cross-entropy*: minus the log of the
# probability given to the true class, averaged over the pixels. We also use *data augmentation*, as the code for its
# chapter 6 does. Each time that an image is used it is shifted, rotated and stretched a little at random, and its mask
# must move with it.


# %%
def compute_loss(model, images, masks):  # (B, 1, H, W) and (B, H, W)
    images, masks = random_affine(images, masks, strength=config.augment)
    return F.cross_entropy(model(images), masks.long())


# %% [markdown]
# ### The metric: the Dice score
#
# A prediction gives each pixel the class with the largest logit. We score the predicted set of pixels $P$ against the
# ground truth $T$ by the *Dice score*,
#
# $$
# D = \frac{2\,|P \cap T|}{|P| + |T|},
# $$
#
# which is 1 for a perfect match and 0 when the two share nothing. Each image is scored by itself, and the scores are
# averaged. A *point* is 0.01 of Dice.


# %%
@torch.no_grad()
def predict_masks(model, indices):
    device = model.classify.weight.device
    batches = images[indices].split(4)
    return torch.cat([model(batch.to(device)).argmax(dim=1).cpu() for batch in batches])


def compute_dice(predicted, truth):
    """Dice (N, labels) of masks (N, H, W). NaN for a label that is in neither."""
    labels = torch.arange(1, classes)[:, None, None]
    p, t = predicted[:, None] == labels, truth[:, None] == labels  # (N, labels, H, W)
    return 2 * (p & t).sum(dim=(2, 3)) / (p.sum(dim=(2, 3)) + t.sum(dim=(2, 3)))


def compute_mean_dice(model, indices):
    return compute_dice(predict_masks(model, indices), masks[indices]).nanmean().item()


# %% [markdown]
# ### Two runs: without noise and with it
#
# `fit` is chapter 2's training loop, and we hand it our pieces. The optimiser is Adam, with a learning rate that falls
# to zero along a cosine. After each epoch `fit` scores the validation set, and at the end it restores the weights of
# the best epoch.


# %%
def train_model(noise, label):
    torch.manual_seed(config.seed)
    model, device = AttentionUNet(noise), choose_device(config.device)
    training_set = TensorDataset(images[train], masks[train])
    adam = partial(torch.optim.Adam, lr=config.learning_rate, fused=True)
    history = fit(
        model,
        DataLoader(training_set, config.batch_size, shuffle=True),
        compute_loss,
        evaluate=lambda model: [{"dice": compute_mean_dice(model, validation)}],
        stages=[Stage(config.epochs, adam, cosine)],
        keep_best="dice",
        seed=config.seed,
        device=device,
        precision=choose_precision(device, config.precision),
        label=label,
    )
    return model.cpu(), history


# %% [markdown]
# The dissertation does not give the $\mu$ and $\sigma$ that its grid search found, so we take the best of our own
# search, which is described below. The two networks start from the same weights and see the same batches.

# %%
recorded = results.recorded(5)
best_noise = chapter.choose_noise(recorded.rows)
noisy_config = config.but(**best_noise).override(
    noise_mean=noise_mean, noise_std=noise_std, noise_distribution=noise_distribution
)
mu, sigma = noisy_config.noise_mean, noisy_config.noise_std
distribution = noisy_config.noise_distribution
noises = {
    "RCCA": Noise(0.0, 0.0, distribution),
    "RCCA + noise": Noise(mu, sigma, distribution),
}

models, histories = {}, {}
for name, noise in noises.items():
    models[name], histories[name] = train_model(noise, label=name)

# %% tags=["hide-input"]
plain_peak, noisy_peak = (
    f"{history['dice'].max():.3f} in epoch {history.set_index('epoch')['dice'].idxmax()}"
    for history in histories.values()
)
captioned(
    attention_unet.draw_histories(
        histories, {"loss": "training loss", "dice": "validation Dice"}
    ),
    f"Validation Dice peaks at {plain_peak} without noise, and at {noisy_peak} with noise of mean {mu:g} and "
    f"standard deviation {sigma:g}. These runs last {config.epochs} epochs; the recorded ones last "
    f"{recorded.rows['epochs'].max()}.",
    alt="Two line charts over the epochs: training loss and validation Dice, for the networks with and without noise.",
    kind="Live",
    data=xrays.title,
)

# %% [markdown]
# We kept the package's attribute names, so the trained weights load into its `UNet`. That is a last test of everything
# that we wrote: from the same image, the two implementations must compute the same logits.

# %%
packaged_models = {}
for name, model in models.items():
    packaged = UNet(classes, attention="criss_cross", width=config.width).eval()
    packaged.load_state_dict(model.state_dict())
    packaged_models[name], batch = packaged, images[validation[:2]]
    is_equal = compare_values(model(batch), packaged(batch), "the logit", 1e-3)
    print(f"{name} agrees with the package: {is_equal}")

# %% [markdown]
# ## Evaluation
#
# Is a Dice of 0.9 good? A *baseline* tells us. The *mean mask* never looks at the image: it gives each pixel the label
# that was most common there in training. Chests are alike, so it scores well above zero, and the useful range of Dice
# starts there.

# %%
mean_mask = masks[train].mode(dim=0).values[None]  # (1, H, W)
test_dice = {"Mean mask": compute_dice(mean_mask, masks[test]).nanmean().item()}
for name, model in models.items():
    test_dice[name] = compute_mean_dice(model, test)

# %% tags=["hide-input"]
live = pd.Series(test_dice, name="Test Dice").round(4)
captioned_table(
    live.rename_axis("Model").reset_index(),
    f"With seed {config.seed}, noise changes the test Dice by {live['RCCA + noise'] - live['RCCA']:+.4f}. "
    "One seed is an anecdote; the verdict comes from the recorded runs below.",
    kind="Live",
    data=xrays.title,
    digits=4,
)

# %% [markdown]
# ### The predicted masks
#
# A mean says little about *how* a model fails, so, like the dissertation's Figure 5.2, we look at some predictions. A
# figure of this kind is only as fair as its choice of images, so a rule chooses ours: rank the test images by the two
# networks' average Dice, and take four at even steps from the worst to the best. Look at the lung bases and the region
# behind the heart, where there is often no visible edge and the outline has to be inferred.

# %% tags=["hide-input"] name="masks"
displayable = xrays.select_displayable(test)
predictions = {name: predict_masks(m, displayable) for name, m in models.items()}
scores = pd.DataFrame(
    {
        name: compute_dice(predicted, masks[displayable]).nanmean(dim=1).numpy()
        for name, predicted in predictions.items()
    },
    index=displayable,
).fillna(1.0)  # both masks are empty
example_indices = select_cases_by_quantile(scores.mean(axis=1).to_dict(), 4)

figure, axes = panels(3, len(example_indices), height=5.9, squeeze=False)
for (top, *others), i in zip(axes.T, example_indices, strict=True):
    draw_overlay(top, xrays.images[i], "Image")
    for ax, name in zip(others, models, strict=True):
        mask = predictions[name][displayable.index(i)].numpy()
        title = f"{name} {scores.at[i, name]:.3f}"
        draw_overlay(ax, xrays.images[i], title, truth=xrays.masks[i], prediction=mask)
add_overlay_legend(figure)
withheld_count = len(test) - len(displayable)
captioned(
    figure,
    f"From the worst column to the best, Dice without noise runs from {scores.at[example_indices[0], 'RCCA']:.3f} to "
    f"{scores.at[example_indices[-1], 'RCCA']:.3f}. On any one of the {len(displayable)} ranked images the two "
    f"networks differ by {scores.diff(axis=1).abs().max().max():.3f} at most."
    + f" {withheld_count} test images state no licence, so they are scored but not drawn."
    * bool(withheld_count),
    alt="A grid with a test image in each column, and below it the two networks' predictions with the ground truth.",
    kind="Live",
    data=xrays.title,
    credit=xrays.format_credit(example_indices),
)

# %% [markdown]
# ### Attention maps: where does it look?
#
# Choose a position in the bottleneck, and see the weights $a_{u,i}$ that the trained network gives its row and column
# in each pass. Read such maps with care. They show where a position *gathers* from. What it gathers is then multiplied
# by $\gamma$, so a striking map can have almost no effect on the mask. The caption gives the size of that effect.

# %% tags=["hide-input"] name="attention"
case = example_indices[len(example_indices) // 2]
trained_layer = models["RCCA"].head.attention
passes = []  # (input, output) of each pass
with trained_layer.register_forward_hook(
    lambda _, inputs, output: passes.append((inputs[0], output))
):
    predict_masks(models["RCCA"], [case])
with torch.no_grad():
    pass_weights = {
        f"Pass {number}": compute_weights(trained_layer.query(h), trained_layer.key(h))
        .squeeze(0)
        .numpy()
        for number, (h, _) in enumerate(passes, start=1)
    }
head_input, head_output = passes[0][0], passes[-1][1]
feature_change = (head_output - head_input).norm() / head_input.norm()
side = head_input.shape[-1]
slider_values = sorted({int(side * fraction) for fraction in (0.25, 0.5, 0.75)})


def draw_attention(row, column):
    largest = max(weights[row, column].max() for weights in pass_weights.values())
    return captioned(
        attention_unet.draw_cross_weights(
            xrays.images[case], pass_weights, row, column
        ),
        f"The circled position's largest weight is {largest:.2f}, where uniform attention would give "
        f"{1 / (2 * side - 1):.2f}. The network, trained without noise, has learnt a gate of "
        f"{trained_layer.gamma.item():+.3f}, and the two passes together change the features by {feature_change:.1%}.",
        alt=f"One test image, twice, with the attention weights along row {row} and column {column} drawn over it.",
        kind="Live",
        data=xrays.title,
        credit=xrays.format_credit([case]),
    )


explore(
    draw_attention,
    row=Slider("Row", slider_values, slider_values[1 % len(slider_values)]),
    column=Slider("Column", slider_values),
)

# %% [markdown]
# ### Sensitivity to noise: turn up the noise
#
# A finished network predicts without noise. To see what training felt like, we **force the noise on** here, with the
# same random draw at every level. The top left panel shows a channel of the features after the second pass, and the
# lower two show what each network then predicts. The chart answers a different question: how well do networks do on the
# real X-rays when they are *trained* at that level and tested without noise?
#
# Before you move the slider, guess: once the features look like static, what will be left of the lungs?

# %% tags=["hide-input"] name="noise"
RECORDED_DATA = "real chest X-rays (lung_xray)"
all_rows = recorded.rows.assign(dice=segmentation.case_dice)
rows = all_rows[all_rows["data"] == "lung_xray"]
searched = rows["arm"].isin(["rcca", "search"]) & rows["seed"].isin(chapter.OTHER_SEEDS)
by_level = rows[searched & (rows["split"] == "validation") & (rows["noise_mean"] == 0)]
by_level = by_level.pivot_table("dice", index="noise_std", columns="seed")
levels = [*by_level.index, 8.0, 32.0]
channel = head_output[0].flatten(1).std(dim=1).argmax()
model_copies = dict(
    zip(["without", "with"], copy.deepcopy([*models.values()]), strict=True)
)


def draw_noise(std):
    features, noisy_masks, noisy_dice = [], {}, {}
    for training, model in model_copies.items():
        model.head.noise = Noise(std=std).train()  # the only module in training mode
        torch.manual_seed(0)
        with model.head.refine.register_forward_pre_hook(
            lambda _, inputs: features.append(inputs[0][0, channel])
        ):
            mask = predict_masks(model, [case])
        score = compute_dice(mask, masks[[case]]).nanmean().nan_to_num(1.0)
        title = f"Live, noise forced on: Dice {score:.3f}\n(trained {training} noise)"
        noisy_masks[title], noisy_dice[training] = mask[0].numpy(), score
    note = (
        f"networks trained at this level reach a validation Dice of {by_level.loc[std].mean():.3f} (dots are seeds)"
        if std in by_level.index
        else "no network was trained at so high a level"
    )
    image, truth, chart = (
        xrays.images[case],
        xrays.masks[case],
        by_level.reindex(levels),
    )
    return captioned(
        attention_unet.draw_noise_level(
            features[0].numpy(), image, truth, noisy_masks, chart, std
        ),
        f"With noise of standard deviation {std:g} forced on, against {head_output.std():.2f} for the clean features, "
        f"this image scores {noisy_dice['without']:.3f} and {noisy_dice['with']:.3f}. Recorded on {RECORDED_DATA}: "
        f"{note}.",
        alt=f"Four panels at noise level {std:g}: a feature map, recorded Dice against level, and two predicted masks.",
        kind="Live",
        data=xrays.title,
        credit=xrays.format_credit([case]),
    )


explore(draw_noise, std=Slider("Noise level", levels))

# %% [markdown]
# ### Run the networks in your browser
#
# The slider above flips through figures that were drawn beforehand. On the book's website, a button below also runs
# both trained networks in the page itself, as a [live model](../book/manual/live.md). There the noise level is
# continuous, and you can see the attention of any position. Then try what the chapter began with: paint an *opacity*, a
# bright patch such as pneumonia makes, over one lung. Does the mask survive a small one in the middle? One that hides
# the lung's edge? A painted patch is not a disease, so this shows only what the networks rely on.

# %% tags=["remove-input"]
make_live_segmentation(packaged_models, xrays, example_indices[::-1]).show()

# %% [markdown]
# ## The evidence
#
# This is what we set out to test. The dissertation gives a mean over five runs for each network, and no spread.

# %% tags=["hide-input"] name="reported"
reported_gain = chapter.REPORTED["rcca_noise"] - chapter.REPORTED["rcca"]
captioned_table(
    pd.DataFrame(
        {"Model": ["RCCA", "RCCA + noise"], "Mean Dice": chapter.REPORTED.values()}
    ),
    f"The dissertation's Table 5.1. The gain is {100 * reported_gain:.1f} points of Dice, or "
    f"{reported_gain / chapter.REPORTED['rcca']:.1%} of the baseline; the table's 2.5% is within the rounding of its "
    "two means.",
    kind="Reported",
    data="100 NIH X-rays at 512 pixels",
)

# %% [markdown]
# Our recorded runs use the package's copy of the network that you have just built. We fixed the networks, the seeds and
# the two comparisons before looking at any test score.
#
# ### Hyperparameter search: choosing the noise
#
# $\mu$ and $\sigma$ are *hyperparameters*: we set them, and training does not. The search for them sees the validation
# set only. Had we picked the best of six settings by their test scores, the winner would owe part of its lead to luck
# on those very images, and we would have no clean images left on which to find that out.

# %% tags=["hide-input"] name="search"
search = chapter.get_search_scores(rows)
table = search.unstack().rename(columns="SD {:g}".format, index="{:g}".format)
captioned_table(
    table.rename_axis(index="Mean", columns=None).reset_index(),
    f"Validation Dice by the noise's mean and standard deviation (SD), averaged over {len(chapter.OTHER_SEEDS)} seeds. "
    f"The search chooses mean {best_noise['noise_mean']:g} and SD {best_noise['noise_std']:g}, at "
    f"{search.max():.4f}. The same seeds without noise give {by_level.loc[0].mean():.4f}.",
    kind="Recorded",
    data=RECORDED_DATA,
    digits=4,
)

# %% [markdown]
# The gentlest noise wins: mean 0 and standard deviation 0.1. Even a standard deviation of 2 costs only half a point
# against it, which fits our suspicion that the network can route around the noise. A non-zero mean does most harm when
# the standard deviation is small, perhaps because the network then relies on a shift that is gone at test time
# (Exercise 3).
#
# ### Ablations and controls
#
# Every noisy network from here on uses the chosen setting. An *ablation* removes or changes one part, to see what that
# part contributes. No head at all, and a head with its gate shut, tell us what attention does. Noise in a head without
# attention tells us whether noise and attention work *together*, as the chapter's title suggests. Noise after the last
# pass only tests the placement, and uniform noise tests the distribution. Last, the dissertation mentions no
# augmentation, and ours might already do the noise's job, so we repeat the main comparison without it.

# %% tags=["hide-input"] name="arms"
ARMS = {
    "unet": "U-Net",
    "head": "Head, attention off",
    "head_noise": "Head, attention off + noise",
    "rcca": "RCCA",
    "rcca_noise": "RCCA + noise",
    "rcca_noise_last": "RCCA + noise, last pass only",
    "rcca_noise_uniform": "RCCA + uniform noise",
    "rcca_unaugmented": "RCCA, no augmentation",
    "rcca_noise_unaugmented": "RCCA + noise, no augmentation",
}
per_run = rows[rows["split"] == "test"].groupby(["arm", "seed"])["dice"].mean()
per_arm = per_run.groupby("arm").mean()
augmented = per_arm[[arm for arm in ARMS if "unaugmented" not in arm]]
captioned(
    attention_unet.draw_seed_scores(
        per_run.to_frame("test Dice"), ARMS, [arm for arm in ARMS if "noise" in arm]
    ),
    f"Each mark is one seed, orange if it has noise, and bars are means. The means of the {len(augmented)} networks "
    f"with augmentation lie within {np.ptp(augmented):.3f} of one another, and the seeds of RCCA alone span "
    f"{np.ptp(per_run['rcca']):.3f}. The mean mask, far off to the left, scores {per_arm['mean_mask']:.3f}.",
    alt="A dot plot of test Dice with one row for each of nine networks and one mark for each seed.",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# To judge a difference we need to know how much it would move by chance, and there are two kinds of chance here:
# another seed would give another network, and other patients would give another test. Our 95 % *confidence interval*
# (CI) adds the two variances. The first comes from the spread of the difference between seeds. The second comes from a
# *bootstrap*, which draws the test patients again at random, with replacement. Student's $t$ then widens the interval
# to allow for how few of each there are. [Chapter 11](11_conclusion.ipynb) teaches the rule in full.
#
# The comparison is *paired*: we subtract the two networks' scores for the same seed and the same patients. A patient
# who is hard for both lowers both scores and leaves the difference alone. Pairing can use only the seeds that both
# networks have.

# %% tags=["hide-input"] name="controls"
CONTROLS = {
    "Adding the head to the U-Net, attention off": ("head", "unet"),
    "Switching attention on": ("rcca", "head"),
    "Adding noise, attention off": ("head_noise", "head"),
    "Adding noise after the last pass only": ("rcca_noise_last", "rcca"),
    "Adding uniform noise": ("rcca_noise_uniform", "rcca"),
    "Adding noise, no augmentation": ("rcca_noise_unaugmented", "rcca_unaugmented"),
    "Adding augmentation": ("rcca", "rcca_unaugmented"),
}
shared_rows = rows[rows["seed"].isin(chapter.OTHER_SEEDS)]
shared_scores = per_run.unstack()[list(chapter.OTHER_SEEDS)]
shared_seed_count = len(chapter.OTHER_SEEDS)


def judge_difference(new_arm, old_arm):
    claim = verdicts.Claim(new_arm, {new_arm: 1, old_arm: -1}, segmentation.mean_dice)
    return verdicts.judge(claim, shared_rows)


controls = {change: judge_difference(*arms) for change, arms in CONTROLS.items()}
conclusive = [
    change.lower()
    for change, verdict in controls.items()
    if verdict.word in ("supported", "contradicted")
]
captioned_table(
    pd.DataFrame(
        {
            "Change": change,
            "Test Dice": evidence.format_difference(verdict.estimate),
            "95 % CI": evidence.format_interval(verdict),
        }
        for change, verdict in controls.items()
    ),
    f"Paired differences over the {shared_seed_count} seeds that all these networks have. On those RCCA scores "
    f"{shared_scores.loc['rcca'].mean():.4f}; its bar above, at {per_arm['rcca']:.4f}, averages "
    f"{len(per_run['rcca'])}. Confidence intervals that exclude zero: {'; '.join(conclusive) or 'none'}.",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# The one clear effect in the table is not the chapter's subject. Augmentation is worth about one point, which is also
# why we use it: we chose it beforehand, on the validation set. Neither the head nor its attention makes a difference
# that we can detect, and the plain U-Net has the highest mean of all.
#
# All four noisy controls lean the dissertation's way, by less than half a point, and every one of their confidence
# intervals includes zero. Noise gains as much with attention off as with it on, so we see no sign that the two work
# together. Nor was augmentation hiding a larger gain: without it, noise does no more.
#
# ### Training-set size
#
# The dissertation adds that noise helps most when data is scarce. It tries only one training-set size, so this part of
# the claim is a reasonable expectation and not yet a measurement. We measure it with 15, 30 and 60 images. The smaller
# sets are repeated within each epoch so that all three take the same number of steps; otherwise "less data" would also
# mean "less training".

# %% tags=["hide-input"] name="sizes"
SUFFIXES = {15: "_15", 30: "_30", 60: ""}
by_size = {
    ARMS[arm]: pd.DataFrame(
        {count: shared_scores.loc[arm + suffix] for count, suffix in SUFFIXES.items()}
    ).T
    for arm in ("rcca", "rcca_noise")
}
gains = [
    judge_difference(f"rcca_noise{end}", f"rcca{end}") for end in SUFFIXES.values()
]
size_means = pd.DataFrame({name: table.mean(axis=1) for name, table in by_size.items()})
size_means["Gain"] = size_means["RCCA + noise"] - size_means["RCCA"]
captioned(
    attention_unet.draw_gain_by_size(by_size, gains, reported_gain),
    f"Going from 15 to 60 images moves RCCA from {size_means.at[15, 'RCCA']:.3f} to {size_means.at[60, 'RCCA']:.3f}. "
    f"Dots on the left are the {shared_seed_count} seeds that every size has. Lines on the right are 95 % confidence "
    "intervals.",
    alt="Left: test Dice against training-set size, with and without noise. Right: the gain from noise at each size, "
    "with its confidence interval, beside the reported gain.",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# "Helps most with little data" is a claim about a *difference of differences*: the gain at 15 images, less the gain at
# 60. It involves four networks, and is paired over the seeds that all four have. These are the numbers that enter it.

# %% tags=["hide-input"]
small_gain, large_gain = size_means["Gain"][[15, 60]]
captioned_table(
    size_means.rename_axis("Images").reset_index(),
    f"Test Dice over the {shared_seed_count} shared seeds. The gain at 15 images less the gain at 60 is "
    f"{small_gain:.5f} - {large_gain:.5f} = {small_gain - large_gain:+.5f}. With all {len(per_run['rcca'])} of its "
    f"seeds the gain at 60 is {per_arm['rcca_noise'] - per_arm['rcca']:.5f}, which the first claim below uses.",
    kind="Recorded",
    data=RECORDED_DATA,
    digits=5,
)

# %% [markdown]
# We find no trend. At 30 images noise even costs 0.3 points, with a confidence interval that just excludes zero. Hold
# that loosely: among the many comparisons on this page, one can clear zero by luck, and neither 15 nor 60 shows a loss.
#
# ### A second source: external validation
#
# So far every network has drawn on the same 60 training images, and had the same small test set. A gain could be a
# quirk of either. The [`nlm_xray`](../book/data_cards.md#nlm_xray) collection, from Shenzhen and Montgomery County,
# lets us vary the first and enlarge the second. Each seed draws its own 60 training images from a pool, and is tested
# on several hundred others. The noise is the one chosen above, with no new search.
#
# Then we give the same networks the X-rays of `lung_xray`, without the validation images that chose the noise. Testing
# on a source that training never saw is *external validation*. The change of scanners, diseases and annotators is a
# *domain shift*, and it is where a regulariser should help most.

# %% tags=["hide-input"]
BOTH_SOURCES = "real chest X-rays (lung_xray and nlm_xray)"
SOURCES = {"test": "Dice on nlm_xray", "external": "Dice on lung_xray"}
nlm_rows = all_rows[(all_rows["data"] == "nlm_xray") & all_rows["split"].isin(SOURCES)]
by_source = nlm_rows.pivot_table("dice", ["arm", "seed"], "split")[list(SOURCES)]
image_counts = nlm_rows.groupby("split")["case"].nunique()
plain_means = by_source.loc["nlm_rcca"].mean()
captioned(
    attention_unet.draw_seed_scores(
        by_source.rename(columns=SOURCES),
        {"nlm_rcca": "RCCA", "nlm_rcca_noise": "RCCA + noise"},
        ["nlm_rcca_noise"],
    ),
    "Networks trained on nlm_xray. Each mark is one seed with its own training images, and bars are means. RCCA scores "
    f"{plain_means['test']:.3f} on {image_counts['test']} images of that source, and {plain_means['external']:.3f} on "
    f"{image_counts['external']} of the other. The two axes have different scales.",
    alt="Two dot plots of Dice, within the training source and across sources, each with and without noise.",
    kind="Recorded",
    data=BOTH_SOURCES,
)

# %% [markdown]
# The change of source costs 16 points, far more than any choice of network on this page. Not all of that is a failure
# to see the lung: other people drew the two sets' masks, to other conventions. Across sources, noise helps in eight
# seeds of ten, but the seeds also differ much more there.
#
# ### The verdict
#
# A claim is *supported* if its whole confidence interval lies above zero, *contradicted* if it lies below, and
# *inconclusive* otherwise. *Replication* answers a second question: does the interval hold the reported gain? If it
# holds both that and zero the experiment was *underpowered*, too small to decide. If it holds zero but not the reported
# gain, that gain is *not replicated*.

# %% tags=["hide-input"] name="verdict"
claim_verdicts = [
    verdicts.judge(claim, all_rows) for claim in chapter.CLAIMS + chapter.FURTHER_CLAIMS
]
first_verdict, _, main_verdict, _ = claim_verdicts
captioned_table(
    evidence.tabulate_verdicts(claim_verdicts),
    f"Differences in Dice. The first two lines rest on {first_verdict.groups} patients of lung_xray. The third, which "
    f"the analysis plan names as primary, has {main_verdict.groups} images of nlm_xray. The last is our own question. "
    "These X-rays are not the dissertation's, so this tests its idea and not its number. "
    f"{evidence.format_provenance(recorded.runs)}",
    kind="Recorded",
    data=BOTH_SOURCES,
)

# %% [markdown]
# **On these X-rays noise may help a little, but the idea's large gain did not carry over.** On `lung_xray` the mean
# Dice goes from 0.936 to 0.938, and eight seeds of ten improve, but the confidence interval still just includes zero.
# "Inconclusive" does not mean that we learnt nothing: the interval ends below one point, so it rules out a gain of 2.4
# points in this setting, and the table says "not replicated". The larger test on `nlm_xray` agrees, and its interval
# ends below 0.2 points, though from a baseline of 0.952 there is less to gain. The second claim's +0.0021 is 0.00446
# less 0.00235, from the table by training-set size, and is well within chance.
#
# The most promising line is the last. Under domain shift noise gains 0.9 points, with an interval from -0.3 to +2.2.
# That is no evidence yet, but it is where we would look next.
#
# How close is our set-up? We train for the same 60 epochs on the same number of images, but they are other images, at
# 96 pixels a side where the dissertation has 512. So none of this says that its measurement was wrong. The method costs
# one line, and is reasonable to try. Try augmentation first.
#
# ## Try your own idea
#
# Every line of the mechanism is now yours to change. Here is one idea. A Transformer divides its scores by a constant
# before the softmax, to keep the weights from collapsing onto one position. Criss-cross attention has no such
# *temperature*. Would softer attention be a better regulariser than noise? `compare_models` trains each network with
# the same three seeds, and judges the second against the first by the rule above.


# %%
class MyAttention(CrissCross):
    def forward(self, x):
        weights = compute_weights(self.query(x) / 4, self.key(x))  # the changed line
        return x + self.gamma * aggregate_values(weights, self.value(x))


trial_size, trial_epochs = (32, 2) if profile == "quick" else (96, 8)
compare_models(
    {
        "criss-cross": lambda: AttentionUNet(Noise(), CrissCross, width=4),
        "my attention": lambda: AttentionUNet(Noise(), MyAttention, width=4),
    },
    chapter=5,
    profile=profile,
    seeds=3,
    size=min(trial_size, config.size),
    epochs=min(trial_epochs, config.epochs),
    learning_rate=0.01,  # high, because the runs are short
    **config.model_dump(
        include={"seed", "data", "independent", "train_images", "augment", "device"}
    ),
)

# %% [markdown]
# These are tiny networks, trained for a few epochs, and they may not even beat the mean mask. Such a run can show that
# your layer trains, and can expose an idea that breaks it. Its verdict, even "supported", is about the first steps of
# training and not about the finished networks. For a real test use the `course` profile with `width=16` and `seeds=5`,
# and remove `size`, `epochs` and `learning_rate`; that takes about half an hour on one core. Decide on your idea first.
# If you try ten and report the best, the test set has become a validation set.
#
# ## Limits
#
# - **Other images, other annotations.** The masks of `lung_xray` mostly include the lung behind the heart, and
#   conventions differ between data sets. Dice values from two sets cannot be compared; differences within one can.
# - **A lower resolution.** At 96 pixels the bottleneck is $12 \times 12$, and each position's receptive field is 68
#   pixels across, which is most of the chest. At the dissertation's 512 pixels the same 68 are a small part, and
#   attention has far more to add. This may be the most important difference. With the NIH images and a GPU, the
#   `thesis` profile runs that setting; we have not run it.
# - **Our reading of the method.** The width, the noise levels, the optimiser and "in training only" are our
#   choices, and a search over six settings can miss a narrow optimum.
# - **A small test, with flawed labels.** `lung_xray` has 14 test patients, and one draw of each smaller training set.
#   One test image and one validation image have only one lung annotated. We kept both, since real data has such faults.
#   They lower every network's mean about equally.
# - **No clinical claim.** The images were gathered from publications and teaching sites, which favour clear and
#   striking cases. Nothing here shows how a model would behave in a hospital.
#
# ## Summary
#
# - Criss-cross attention looks along one row and one column. Two passes connect every pair of positions, with far
#   fewer weights than full attention.
# - Noise in training acts like a penalty on sensitivity, but only for the features that receive it.
# - A new module brings more than its mechanism. Compare it with the same module, mechanism off.
# - Choose on validation data, split by patient, and give differences with paired confidence intervals.
# - On our two sets of X-rays noise changes Dice by +0.002 and +0.001, which we cannot tell from zero, where +0.024 was
#   reported. Augmentation
#   and more labelled images both do more.
#
# ## Check your understanding
#
# Choose an option to see whether it is right, and why.

# %% tags=["hide-input"]
# @title Questions { display-mode: "form" }
show_quiz(
    Question(
        "After one pass of criss-cross attention on a 12 x 12 map, how many input positions can affect one output?",
        "23",
        "Its row and its column have 12 each, and the position itself is counted once.",
        {
            "24": "That counts the position twice. One of its two copies is masked before the softmax.",
            "144": "That takes two passes, or full attention.",
            "9": "That is a 3 x 3 convolution. Attention reaches along the whole row and column.",
        },
    ),
    Question(
        "A new criss-cross layer that you wrote gives the same output as the package's new layer. What does that show?",
        "Almost nothing, because both are the identity",
        "The gate starts at 0, so the context is discarded. Set it to 1 and copy the parameters before you compare.",
        {
            "That the softmax runs over the right axis": "The weights were multiplied by a gate of 0. Any would pass.",
            "That the forward pass is right, though the gradients may not be": "Only the residual connection of the "
            "forward pass was tested.",
        },
    ),
    Question(
        "Why might even strong noise inside the head change the Dice score so little?",
        "The decoder gets other features that bypass it",
        "The bottleneck and the skip connections carry no noise, so the network can learn to ignore the noisy path.",
        {
            "Noise of mean zero cancels out, so it has no effect on training": "It cancels in the features but not in "
            "the loss, where it leaves a penalty on the gradient.",
            "The gate multiplies the noise by nearly zero": "The gate multiplies the context. Noise is added after it.",
        },
    ),
    Question(
        "A U-Net with the head beats the plain U-Net. Which control shows best whether attention is the cause?",
        "The same head with its gate held at 0",
        "That keeps the head's convolutions, which are nearly all its parameters, and removes only the attention.",
        {
            "The plain U-Net, trained with more seeds": "That measures the difference better, but not its cause.",
            "The trained network with its head removed afterwards": "The decoder has adapted to the head, so removing "
            "it can hurt even if a network trained without it would do as well. It also removes the convolutions.",
            "The trained network's attention maps": "A map shows where a position gathers from, not that it helps.",
        },
    ),
    Question(
        "A gain has the 95 % confidence interval -0.001 to +0.006, against +0.024 on other data. What follows?",
        "Any gain in this setting is small",
        "The interval allows no gain and a small one, and excludes one of the reported size.",
        {
            "The method has no effect": "The interval holds zero, but it holds +0.005 too.",
            "The reported measurement was a mistake": "It was made on other data, where the effect may be larger.",
            "Nothing, since the interval includes zero": "An interval also informs by what it excludes.",
        },
    ),
    Question(
        "Why is the noise level chosen on the validation set and not on the test set?",
        "The best of several scores is partly luck",
        "Choosing by a score makes that score optimistic. The test set stays unbiased only if it chooses nothing.",
        {
            "The test set is too small to rank six settings": "Here the two sets have the same size.",
            "Noise is switched off on the test set, but not on the validation set": "It is off on both, since both are "
            "scored in evaluation mode.",
        },
    ),
)

# %% [markdown]
# ## Exercises
#
# Each exercise has a stub to fill in, a check, and a folded solution. The check says "Not yet" until you are right.
# Running a solution replaces your code, so run your own cell again before you check.
#
# ### Exercise 1: the cost of attention
#
# Return how many times more attention weights full attention needs than *two* passes of criss-cross attention, on a
# map of `height` by `width`. What is the saving at a $12 \times 12$ bottleneck, and at $64 \times 64$?


# %% tags=["exercise"]
def compute_weight_ratio(height, width):
    raise NotImplementedError


# %% tags=["check", "hide-input"]
def check_weight_ratio():
    for shape, expected in {(12, 12): 3.130, (64, 64): 16.126, (3, 8): 1.2}.items():
        name = f"the ratio for a map of {shape}"
        compare_values(compute_weight_ratio(*shape), expected, name, tolerance=1e-3)
    return True


check(
    check_weight_ratio,
    "Count the weights of one position, and count that position itself only once in each pass.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def compute_weight_ratio(height, width):
    # About 3 at 12 x 12, and 16 at 64 x 64: the saving grows with the map.
    return height * width / (2 * (height + width - 1))


# %% [markdown]
# ### Exercise 2: build it as masked attention
#
# Criss-cross attention is full attention with most pairs forbidden. Write it that way, without `compute_weights`:
# flatten the map to $HW$ positions, score all pairs, set the scores off the cross to $-\infty$, and go on as before.
# The check compares outputs and gradients with our layer. Why would nobody train this version on a large map?


# %% tags=["exercise"]
class MaskedAttention(CrissCross):  # inherits query, key, value and gamma
    def forward(self, x):  # (B, C, H, W) to (B, C, H, W)
        raise NotImplementedError


# %% tags=["check", "hide-input"]
def check_masked_attention():
    torch.manual_seed(0)
    for shape in [(2, 16, 5, 7), (1, 32, 6, 6), (3, 8, 4, 1)]:
        module, h = MaskedAttention(shape[1]), torch.randn(shape, requires_grad=True)
        nn.init.constant_(module.gamma, 0.7)
        inputs = [("x", h), *module.named_parameters()]
        compare_gradients(module(h), CrissCross.forward(module, h), inputs)
    return True


check(
    check_masked_attention,
    "Position p lies in row p // width and column p % width. The scores are not scaled.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
class MaskedAttention(CrissCross):
    def forward(self, x):
        # All (HW)^2 scores are computed and stored, so the saving is lost.
        height, width = x.shape[2:]
        position = torch.arange(height * width, device=x.device)
        row, column = position // width, position % width
        on_cross = (row[:, None] == row) | (column[:, None] == column)  # (HW, HW)
        q, k, v = (part(x).flatten(2) for part in (self.query, self.key, self.value))
        weights = (q.mT @ k).masked_fill(~on_cross, -torch.inf).softmax(dim=-1)
        return x + self.gamma * (v @ weights.mT).reshape(x.shape)


# %% [markdown]
# ### Exercise 3: build the loss that noise stands for
#
# Replace the noise by its penalty. `f` maps features `h` of shape $(B, D)$ to predictions $(B,)$, each sample by
# itself. Without drawing a random number, return the approximate expected squared error from the text, averaged over
# the batch, and extend it to noise with a mean. The loss must be trainable, so the penalty needs a gradient of its own;
# `h` already requires one. What happens to a network that adapted to a non-zero mean, when the noise is switched off?


# %% tags=["exercise"]
def compute_penalised_loss(f, h, target, mean, std):
    raise NotImplementedError


# %% tags=["check", "hide-input"]
def check_penalised_loss():
    """The oracle is the loss's closed form for f(h) = tanh(h . w)."""
    torch.manual_seed(0)
    for batch_size, mean, std in [(1, 0.0, 0.5), (4, 0.0, 2.0), (5, 0.3, 0.7)]:
        w, h = (torch.randn(s, requires_grad=True) for s in [(3,), (batch_size, 3)])
        target, y = torch.randn(batch_size), (h @ w + mean * w.sum()).tanh()
        expected = ((y - target) ** 2 + (std * (1 - y**2) * w.norm()) ** 2).mean()
        actual = compute_penalised_loss(
            lambda h, w=w: (h @ w).tanh(), h, target, mean, std
        )
        compare_gradients(actual, expected, [("the weights of f", w), ("h", h)])
    return True


check(
    check_penalised_loss,
    "The mean shifts the point at which f and its gradient are taken. See create_graph in torch.autograd.grad.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def compute_penalised_loss(f, h, target, mean, std):
    # The mean is no regulariser, only a shift. The network learns to cancel it,
    # and goes on cancelling it at test time, when it is no longer there.
    prediction = f(h + mean)  # (B,)
    (gradient,) = torch.autograd.grad(prediction.sum(), h, create_graph=True)  # (B, D)
    return ((prediction - target) ** 2 + std**2 * gradient.square().sum(dim=1)).mean()


# %% [markdown]
# ### Exercise 4: paired and unpaired standard errors
#
# The table `by_patient` holds each test patient's recorded Dice, averaged over seeds, for the two main networks. For
# two such columns, return two standard errors of the difference of their means: first as if the columns came from
# different patients, then using the fact that they are the same. Which is smaller, and why by so much?

# %% tags=["exercise"]
by_patient = rows[rows["split"] == "test"].pivot_table(
    "dice", index="group", columns="arm"
)[["rcca_noise", "rcca"]]


def compute_standard_errors(a, b):  # two NumPy arrays of one length
    raise NotImplementedError


# %% tags=["check", "hide-input"]
from scipy.stats import ttest_ind, ttest_rel


def check_standard_errors():
    for a, b in [np.random.default_rng(0).normal(size=(2, 5)), by_patient.to_numpy().T]:
        expected = [(a - b).mean() / t(a, b).statistic for t in (ttest_ind, ttest_rel)]
        name = "the pair of standard errors"
        compare_values(compute_standard_errors(a, b), expected, name, tolerance=1e-5)
    return True


check(
    check_standard_errors,
    "The variance of a mean is the sample variance (ddof=1) over n. Variances of independent means add.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def compute_standard_errors(a, b):
    # Patients differ far more than the networks do. Subtracting first removes
    # what the two scores have in common.
    unpaired = np.sqrt((a.var(ddof=1) + b.var(ddof=1)) / len(a))
    paired = np.sqrt((a - b).var(ddof=1) / len(a))
    return unpaired, paired


# %% [markdown]
# ### Exercise 5: find the bug
#
# Matrix products are often faster than `einsum`, so here is `compute_weights` rewritten with them. The shape is right,
# every position's weights sum to 1, and a network that uses it will train. It is still not the equation of step 1. Find
# the bug and fix it. Which test input would have hidden it?


# %% tags=["exercise"]
def compute_weights_by_matmul(q, k):  # both (B, D, H, W)
    row = q.permute(0, 2, 3, 1) @ k.permute(0, 2, 1, 3)  # (B, H, W, W)
    column = k.permute(0, 3, 2, 1) @ q.permute(0, 3, 1, 2)  # (B, W, H, H)
    column = column + torch.diag(q.new_full(q.shape[2:3], -torch.inf))
    return torch.cat([column.transpose(1, 2), row], dim=-1).softmax(dim=-1)


# %% tags=["check", "hide-input"]
def check_matmul_weights():
    torch.manual_seed(0)
    for shape in [(1, 2, 3, 4), (2, 4, 5, 5), (2, 1, 1, 6)]:
        q, k = (torch.randn(shape, requires_grad=True) for _ in range(2))
        actual, expected = compute_weights_by_matmul(q, k), compute_weights(q, k)
        compare_gradients(actual, expected, [("q", q), ("k", k)])
    return True


check(check_matmul_weights, "In each product, which position supplies the query?")


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def compute_weights_by_matmul(q, k):
    # The column had query and key swapped, which transposes its scores. A test with
    # q equal to k would have passed, because the scores are then symmetric.
    row = q.permute(0, 2, 3, 1) @ k.permute(0, 2, 1, 3)
    column = q.permute(0, 3, 2, 1) @ k.permute(0, 3, 1, 2)
    column = column + torch.diag(q.new_full(q.shape[2:3], -torch.inf))
    return torch.cat([column.transpose(1, 2), row], dim=-1).softmax(dim=-1)


# %% [markdown]
# ### Open assignment: noise that cannot be ignored
#
# This one has no published answer. Change `AttentionUNet` so that the noise goes where the network cannot route around
# it, such as the whole bottleneck or the skip connections. Before you train anything, write down your grid of noise
# levels, your seeds, your controls and the gain that would convince you. Choose on the validation set, and judge once
# on the test set with `compare_models`. Report the result in a page, whichever way it falls.

# %% tags=["deck", "remove-cell"]
# @title Slides for lecturers { display-mode: "form" }
main_gain = evidence.format_difference(main_verdict.estimate)
define_deck(
    Slide(
        "A diseased lung can lose its visible edge",
        "Pneumonia makes a lung as bright as the heart. A radiologist infers the edge from the other lung and the "
        "ribs. Can a network learn that from so few images? Point out that all of a patient's images stay in one part.",
        f"**Segmentation** labels every pixel. The expert's mask is the **ground truth**. We train on {len(train)} "
        "images, split by patient.",
        figure="data",
    ),
    Slide(
        "The Dice score measures overlap",
        "Ask what a model would score that never looks at the image. Chests are alike, so the useful range is narrow.",
        "$P$: predicted pixels. $T$: ground truth. A **point** is 0.01. On real X-rays, ignoring the image already "
        f"scores {per_arm['mean_mask']:.2f}.",
        equation=r"D = \frac{2\,|P \cap T|}{|P| + |T|}",
    ),
    Slide(
        "The claim: noise inside attention improves segmentation",
        "These are means of five runs, with no spread. We will build the method, and then test it on other X-rays.",
        f"The dissertation reports {100 * reported_gain:.1f} points for adding noise to **recurrent criss-cross "
        "attention** (RCCA).",
        figure="reported",
    ),
    Slide(
        "Criss-cross attention looks along one row and one column",
        "The query asks, the key offers, and the value is passed on. Full attention on a 64 by 64 map needs 17 million "
        "weights; the cross needs half a million.",
        r"Position $u$ compares its **query** $q_u$ with the **keys** $k_i$ on its cross $\Omega(u)$, and averages "
        "their **values** $v_i$.",
        equation=r"y_u = x_u + \gamma \sum_{i \in \Omega(u)} \operatorname{softmax}_i(q_u \cdot k_i)\, v_i",
    ),
    Slide(
        "Row and column share one softmax",
        "Read each einsum aloud: the channel is summed, and the key shares the query's column or its row. Ask how many "
        "weights of one position are not zero: H + W - 1.",
        r"A position lies in both, so one copy is masked with $-\infty$.",
        code="weights",
    ),
    Slide(
        "A gate at zero makes the new layer the identity",
        "The network opens the gate only as far as attention lowers the loss. The price: with the gate shut, a wrong "
        "implementation passes every test of its output.",
        r"The **gate** $\gamma$ is one learnt number. Open it before you test the layer.",
        code="layer",
    ),
    Slide(
        "Two passes reach every position",
        "Any two positions are opposite corners of a rectangle. The first pass reaches a third corner, and the second "
        "goes on from there. The gradient confirms it.",
        f"RCCA applies the same layer twice. The receptive field grows from {one_pass_count} positions to "
        f"{two_pass_count}.",
        figure="reach",
    ),
    Slide(
        "Noise in training is a penalty on sensitivity",
        "Expand f to first order: the cross term has mean zero. Ask how a network could make the penalty vanish. It "
        "can ignore those features.",
        r"Noise of standard deviation $\sigma$ on features $h$ is a **regulariser**: it favours a steady output $f$.",
        equation=r"\begin{aligned} &\mathbb{E}\big[(f(h + \sigma\varepsilon) - t)^2\big] \\ "
        r"&\quad \approx (f(h) - t)^2 + \sigma^2 \lVert \nabla_h f \rVert^2 \end{aligned}",
    ),
    Slide(
        "Most features bypass the noise",
        "Trace the skip connections and the path around the head. Then note how little of the head is attention: that "
        "is why we need a control with the gate shut.",
        f"The **head** sits on a U-Net's bottleneck. Attention is {count_parameters(full_model.head.attention):,} of "
        f"its {count_parameters(full_model.head):,} parameters.",
        figure="network",
    ),
    Slide(
        "Choose example masks by a rule, from worst to best",
        "Hand-picked examples can show anything. Look at the lung bases and behind the heart. One seed is an anecdote.",
        f"Live test Dice: {test_dice['RCCA']:.3f} without noise, {test_dice['RCCA + noise']:.3f} with it.",
        figure="masks",
    ),
    Slide(
        "An attention map is not an explanation",
        "Move the position. The map says where it gathers from; the gate says how much of that is used.",
        f"What is gathered is multiplied by the gate, here {trained_layer.gamma.item():+.3f}.",
        figure="attention",
    ),
    Slide(
        "Forcing the noise on tests how much the head matters",
        "Let the class guess what is left of the lungs when the features look like static, and then move the slider. "
        "The chart is another experiment: trained with noise, tested without.",
        figure="noise",
    ),
    Slide(
        "Hyperparameters are chosen on the validation set",
        "The best of six scores is partly luck, so the test set must not choose. The dissertation does not give its "
        "values, so we repeated the search.",
        f"The search picks mean {best_noise['noise_mean']:g} and standard deviation {best_noise['noise_std']:g}.",
        figure="search",
    ),
    Slide(
        "Seeds differ almost as much as networks do",
        "Each row changes one thing. Ask which differences the class would believe, before the next slide gives "
        "confidence intervals.",
        "An **ablation** removes or changes one part. *Attention off* keeps the head, with its gate at 0.",
        figure="arms",
    ),
    Slide(
        "Only augmentation has a clear effect",
        "Pairing subtracts scores for the same seed and patients, so a hard patient cancels. Noise gains as much with "
        "attention off, so there is no sign that the two work together.",
        "A paired **95 % confidence interval** (CI) allows for other seeds and other patients.",
        figure="controls",
    ),
    Slide(
        "Noise does not clearly help more with less data",
        "All sizes take the same number of steps. The claim is a difference of differences, over the seeds that all "
        "four networks share. More images help more than noise does.",
        f"Its gain is {small_gain:+.5f} with 15 images, and {large_gain:+.5f} with 60.",
        figure="sizes",
    ),
    Slide(
        "The large gain did not carry over to these X-rays",
        "Inconclusive is not uninformative: the interval excludes the reported gain. But these are other images at a "
        "fifth of the resolution, so the dissertation's number is not refuted. Close with the method: split by "
        "patient, control for the head, choose on validation data, and report paired intervals.",
        f"Ours is {main_gain}, against {reported_gain:+.3f} reported on other, larger images. Noise is cheap to try; "
        "try augmentation first.",
        figure="verdict",
    ),
)
