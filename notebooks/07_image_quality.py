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
# # 7. Image quality without a reference
#
# [Open in Colab](https://colab.research.google.com/github/YOUR_ORG/healthattn/blob/main/notebooks/07_image_quality.ipynb)
#
# An MR scanner has hundreds of settings, and a radiographer adjusts some of them while the patient lies inside.
# Software could help, if it could tell whether the last change made the image better. The best measures of image
# quality compare an image with a perfect original, and at the scanner there is none. **Can we measure how noisy,
# blurred or flat an image is from that image alone?**
#
# Chapter 7 of the [dissertation](../book/references.md#rajamani2023thesis), first published as
# [Rajamani et al. (2022)](../book/references.md#rajamani2022psim), has an elegant answer: make the missing original
# yourself. Repair the image, and measure how far the repair moved it. The method is called NR-PSIM, for no-reference
# perceptual similarity. We will build it, reproduce two of its tables, find that one of them points the wrong way, work
# out why, and mend it.
#
# After about 90 minutes with this chapter you will be able to
#
# - write SSIM, and say what it, LPIPS and PIQE each respond to, and which of them need a reference;
# - build a no-reference score from a restorer and a distance;
# - explain why a weak restorer makes a bad image look good, and write one that adapts;
# - tell a result that reproduces from a score that is useful, and find a score's blind spots.
#
# You need to know what a convolution does, and for two exercises some PyTorch. Nothing is trained in this chapter.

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
# on Colab and `quick` elsewhere. To score many images of your own, use
# [`healthattn quality`](../book/manual/quality.md).

# %% tags=["parameters"]
profile = None  # "quick" (a photograph), "course" (brain MR) or "thesis"
seed = 0
data = None  # "photographs", "brain_mr", "tid2013" or an image's path
picture = None  # index of the image in that set
size = None  # its longer side in pixels, at most
distance = None  # "lpips", or "ssim", which downloads nothing

# %% tags=["hide-input"]
import numpy as np
import pandas as pd
from healthattn import results, verdicts
from healthattn.deck import Slide, define_deck
from healthattn.exercises import check, compare_gradients, compare_values, require
from healthattn.experiments import image_quality as chapter
from healthattn.experiments import image_quality_claims as claims
from healthattn.explorer import Slider, explore
from healthattn.figures import (
    BLUE,
    GREEN,
    ORANGE,
    captioned,
    captioned_table,
    diagrams,
    evidence,
    panels,
)
from healthattn.figures import image_quality as plots
from healthattn.figures.image_quality import select_distortion_rows
from healthattn.figures.segmentation import show_image
from healthattn.metrics.distances import DISTANCE_NAMES
from healthattn.metrics.levels import grey_levels, to_unit_range
from healthattn.quiz import Question, show_quiz
from scipy.ndimage import gaussian_filter

# %% [markdown]
# ## The data: one image and three distortions
#
# To test a quality score we need images whose damage we know. So we take an undistorted one, the *reference*, and
# distort it ourselves. Files hold whole grey levels from 0 to 255. All our arithmetic will be on floats from 0 to 1,
# and that conversion is the only preprocessing: normalising the image would remove the contrast that we mean to judge.
#
# As in every chapter, a caption starts with **Reported** for the dissertation's figure, **Recorded** for our full
# experiment, or **Live** for what this notebook has just computed.

# %%
config = chapter.configure(
    profile, seed=seed, data=data, picture=picture, size=size, distance=distance
)
source = chapter.get_reference_image(config)
original = source.read(config.size)  # (H, W) if grey, or (H, W, 3)
reference = to_unit_range(original)

for array in (original, reference):
    print(array.shape, array.dtype, f"from {array.min():.3g} to {array.max():.3g}")

# %% [markdown]
# **Blur** spreads each pixel over its neighbours, as movement does. **Loss of contrast** draws all the grey levels
# towards their mean. **Noise** adds a random amount to each pixel, as a short exposure does; it comes last, because it
# arises in the sensor. Each *distortion* has five levels. Those of noise and blur are taken from TID2013
# ([Ponomarenko et al., 2015](../book/references.md#ponomarenko2015)), a collection of distorted photographs that many
# people have rated.

# %%
NOISE_STDS = np.sqrt([0, 32, 64, 130, 260, 525])  # grey levels, for levels 0 to 5
BLUR_SIGMAS = [0, 0.5, 0.65, 1, 1.7, 4]  # pixels
CONTRAST_FACTORS = [1, 0.75, 0.6, 0.45, 0.3, 0.2]


def degrade_image(image, std=0, sigma=0, factor=1):  # 0 to 255 in, 0 to 1 out
    x = gaussian_filter(image / 1.0, sigma, mode="constant", radius=5, axes=(0, 1))
    x = x.mean() + factor * (x - x.mean())
    x = x + np.random.default_rng(config.seed).normal(0, std, x.shape)
    return to_unit_range((x.clip(0, 255) + 0.5).astype(np.uint8))  # as if saved


def distort_image(image, noise=0, blur=0, contrast=0):
    strengths = NOISE_STDS[noise], BLUR_SIGMAS[blur], CONTRAST_FACTORS[contrast]
    return degrade_image(image, *strengths)


AXES = ("noise", "blur", "contrast")
distorted = {axis: distort_image(original, **{axis: 4}) for axis in AXES}

# %% name="distortions" tags=["hide-input"]
examples = {"Reference": reference} | {a.capitalize(): distorted[a] for a in AXES}
errors = [f"{255 * np.mean((distorted[a] - reference) ** 2) ** 0.5:.0f}" for a in AXES]
captioned(
    plots.draw_images(examples),
    f"Each distortion at level 4. Their root mean squared errors are {', '.join(errors)} grey levels. Is that the "
    "order in which you would rank them?",
    alt="One image four times: undistorted, noisy, blurred and low in contrast.",
    kind="Live",
    data=source.title,
    credit=source.credit,
)

# %% [markdown]
# ## Full-reference scores: SSIM and LPIPS
#
# A *full-reference* score compares an image with its reference. The mean squared error is the simplest, and it agrees
# poorly with the eye: a shift of one pixel, which nobody would notice, can cost as much as heavy noise. The
# *structural similarity*, **SSIM** ([Wang et al., 2004](../book/references.md#wang2004)), compares small windows $x$
# and $y$ in two ways. Do they have the same mean $\mu$? And do they vary together, as their variances $\sigma^2$ and
# covariance $\sigma_{xy}$ tell?
#
# $$
# \begin{aligned}
# l &= \frac{2\mu_x\mu_y + C_1}{\mu_x^2 + \mu_y^2 + C_1} \\
# s &= \frac{2\sigma_{xy} + C_2}{\sigma_x^2 + \sigma_y^2 + C_2}
# \end{aligned}
# $$
#
# SSIM is the mean of $l \cdot s$ over all windows. Two small constants $C$ keep it steady in flat regions. It is 1 for
# equal images, so 1 - SSIM serves as a distance. We need no loop over the windows: a Gaussian filter gives every
# window's weighted mean at once, and a variance is the mean of the squares less the square of the mean.


# %% name="ssim"
def compute_local_mean(x):
    return gaussian_filter(x, 1.5, radius=5, axes=(0, 1))  # windows of 11 x 11


def compute_ssim_distance(x, y):  # two images of one shape, from 0 to 1
    mean_x, mean_y = compute_local_mean(x), compute_local_mean(y)
    variances = compute_local_mean(x**2 + y**2) - (mean_x**2 + mean_y**2)
    covariance = compute_local_mean(x * y) - mean_x * mean_y
    luminance = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    structure = (2 * covariance + 0.03**2) / (variances + 0.03**2)
    ssim = (luminance * structure)[5:-5, 5:-5].mean()  # whole windows only
    return max(1 - float(ssim), 0.0)


# %% [markdown]
# **LPIPS**, the learned perceptual image patch similarity ([Zhang et al., 2018](../book/references.md#zhang2018)),
# compares what a network sees. Both images go through VGG-16, a classifier trained on photographs. In one layer, the
# feature vector $f$ at each position $u$ is scaled to length 1, and the squared differences of its channels $c$ are
# added with weights $w$ that were fitted to people's judgements:
#
# $$
# \begin{aligned}
# \delta_{u,c} &= f_{u,c}(x) - f_{u,c}(y) \\
# d &= \operatorname{mean}_{u} \sum_c w_c\,\delta_{u,c}^2 .
# \end{aligned}
# $$
#
# LPIPS is the sum of $d$ over five layers; Exercise 5 builds it. It is the dissertation's distance, and that of all our
# recorded results. The `quick` profile downloads no network, so its live figures use our 1 - SSIM, and say so. First we
# check ours against the package's, which calls scikit-image. `compare_values` raises an error if they differ.

# %%
from healthattn.metrics import lpips, one_minus_ssim

ours = [compute_ssim_distance(x, reference) for x in distorted.values()]
expected = [one_minus_ssim(x, reference) for x in distorted.values()]
print("1 - SSIM for noise, blur and contrast:", np.round(ours, 3))
print("The two agree:", compare_values(ours, expected))

compute_distance = {"lpips": lpips, "ssim": compute_ssim_distance}[config.distance]

# %% [markdown]
# ## A no-reference score: PIQE
#
# A *no-reference* score has only the one image, so it must bring its own idea of what a good one looks like. That of
# **PIQE** ([Venkatanath et al., 2015](../book/references.md#venkatanath2015); the dissertation spells it PIQUE) is
# statistical. It subtracts each pixel's local mean $\mu$ and divides by its local deviation $\sigma$,
#
# $$
# N = \frac{I - \mu}{\sigma + 1},
# $$
#
# which removes most of the scene and leaves its texture. Then it inspects blocks of $16 \times 16$ pixels in which
# something is going on. A block counts against the image if its border has a suspiciously flat stretch, as after blur,
# or if it is busy everywhere alike, as with noise. The result runs from 0, excellent, to 100.

# %% name="piqe" tags=["hide-input"]
from healthattn.metrics import piqe

DISTANCE_NAME = DISTANCE_NAMES[config.distance]
LIVE_CAPTION = {
    "kind": "Live",
    "data": f"{source.title}, with {DISTANCE_NAME} as the distance",
}

textures = {}
for title, image in examples.items():
    grey = grey_levels(image).astype(float)
    mean, square = (
        gaussian_filter(values, 7 / 6, mode="nearest", radius=3)
        for values in (grey, grey**2)
    )
    texture = (grey - mean) / (np.sqrt(np.abs(square - mean**2)) + 1)
    textures[f"{title}\nPIQE {piqe(image):.0f}"] = 0.5 + texture / 3
captioned(
    plots.draw_images(textures),
    "What PIQE looks at. Noise fills the image, and blur leaves only outlines. Dividing by the local deviation undoes "
    f"most of a loss of contrast, which here moves PIQE by {piqe(distorted['contrast']) - piqe(reference):+.1f}.",
    alt="The same four images after local normalisation, as grey textures.",
    kind="Live",
    data=source.title,
    credit=source.credit,
)

# %% [markdown]
# PIQE gives one number, and does not say what is wrong. Yet the cure for noise, a longer exposure, is a cause of blur.
# To steer a scanner we need a score for each distortion. Each such score is an *axis*.
#
# ## Building NR-PSIM
#
# Suppose that a *restorer* $R_a$ removes one distortion $a$ from an image $x$, and touches nothing else. Then $R_a(x)$
# is the reference as far as that distortion goes, and any full-reference distance $d$ measures it:
#
# $$
# s_a = d\big(x, R_a(x)\big) .
# $$
#
# Try it for noise. The dissertation's restorer is a *median filter*, which replaces each pixel by the middle value of
# its neighbourhood. The last column below never sees the reference. Does it follow the one that does?

# %%
from scipy.ndimage import median_filter


def apply_median_filter(x):
    return median_filter(x, 3, mode="constant", axes=(0, 1))


print("level  from the reference  from the restoration")
for level in (0, 1, 3, 5):
    x = distort_image(original, noise=level)
    distances = [compute_distance(x, y) for y in (reference, apply_median_filter(x))]
    print(f"{level:5} {distances[0]:19.3f} {distances[1]:21.3f}")

# %% [markdown]
# Look at level 0. A median filter removes fine texture too, so it accuses even the undistorted image of noise. The
# method therefore lets PIQE guard each axis twice. An image that PIQE finds good enough is not restored, and a
# restoration that it finds no better is not trusted.

# %% name="diagram" tags=["hide-input"]
captioned(
    diagrams.draw_nr_psim(),
    "One axis of NR-PSIM as published. The three axes differ only in the restorer.",
    alt="A flow chart: if PIQE is above a threshold, restore; if PIQE is then lower, the score is the distance between "
    "the image and its restoration; otherwise it is 0.",
    kind="Diagram",
)

# %% tags=["hide-input"]
# The type aliases in the next cell's signature.
from healthattn.metrics.distances import Distance
from healthattn.metrics.restoration import Quality, Restorer
from numpy.typing import NDArray


# %% name="score_axis" textbook="nr_psim.score_axis"
def score_axis(
    image: NDArray,
    restore: Restorer,
    quality: Quality,
    distance: Distance,
    threshold: float = 0,
) -> float:
    """How far `image` is from its restored copy, if that is better."""
    before = quality(image)  # lower is better
    if before <= threshold:
        return 0.0
    restored = restore(image)
    if quality(restored) >= before:
        return 0.0
    return distance(restored, image)


# %% [markdown]
# The other two axes need only another restorer. For blur it is *blind deconvolution*, which estimates the blur kernel
# and a sharp image together. For contrast it is *flat-field correction*, which divides out slow changes of brightness.
# Both are standard tools, so we import them.
#
# The dissertation leaves some things open, and we had to choose. We set the threshold to 0, since its tables restore
# even images that PIQE rates well. A failed test scores 0, the *total* is the sum of the axes, and LPIPS uses VGG. For
# the restorers we follow MATLAB's functions of those names; we will see below how near that comes. The package's
# `nr_psim` should agree with our plain form.

# %%
from healthattn.metrics import nr_psim, piqe
from healthattn.metrics.fixed_restorers import correct_flat_field, deconvolve_blindly

PUBLISHED = {
    "noise": apply_median_filter,
    "blur": deconvolve_blindly,
    "contrast": correct_flat_field,
}

for axis, level in {"noise": 5, "blur": 2, "contrast": 4}.items():
    x = distort_image(original, **{axis: level})
    ours = score_axis(x, PUBLISHED[axis], piqe, compute_distance)
    expected = getattr(nr_psim(x, published=True, distance=compute_distance), axis)
    print(f"{axis}: {ours:.3f}. The two agree:", compare_values(ours, expected))

# %% [markdown]
# ## Why a fixed restorer fails on blur
#
# The dissertation's Table 7.2 holds a surprise. As blur rises from level 1 to level 5, the blur score *falls*, from
# 0.040 to 0.002. A controller that believed it would blur the image all it could.
#
# The numbers are right, and the fault lies in our "suppose". The score measures **how much the restorer changed the
# image**. That equals the damage only if the restorer succeeds. Think of the image as a sum of waves. Blur multiplies a
# wave of frequency $\omega$ by some $H(\omega) \le 1$, and a sharpener multiplies it by $G(\omega) \ge 1$. For a wave
# of size $X$, then,
#
# $$
# \begin{aligned}
# \text{damage} &= (1 - H)\,X \\
# \text{change} &= (G - 1)\,H\,X .
# \end{aligned}
# $$
#
# A perfect restorer has $G = 1/H$, and the two are equal. But if $G$ stays the same while the blur grows, $H$ shrinks
# and the change shrinks with it. The sharpener amplifies fine detail, and there is none left to amplify. Blind
# deconvolution ought to adapt, but it cannot find a blur that is wider than the kernel it starts from, which here is
# three pixels.
#
# Flat-field correction is fixed as well. It evens out *shading*, which is another distortion than low contrast. It
# takes every large bright or dark object for shading, and so finds less to do as an image grows flatter.
#
# ## Building adaptive restorers
#
# The idea survives if each restorer does little to an undistorted image, and more the worse the image is. It need not
# restore *well*. So ours first estimate the distortion, and then correct in proportion. This form is ours and not the
# dissertation's. We settled its few constants on ten images that appear nowhere in the results below.
#
# ### Blur
#
# How can one image tell us how blurred it is? Blur it again. Smoothing lowers the slope of a sharp edge a lot, and that
# of a blurred edge hardly at all (Exercise 3). So we measure the strongest edges after smoothing by 1 pixel and by 2.
# The fraction $k$ of the squared slope that survives is 0.25 for a perfect step, and nears 1 as the blur grows.

# %%
from scipy.ndimage import gaussian_gradient_magnitude


def estimate_blur(x):
    grey = np.atleast_3d(x).mean(axis=2)  # (H, W)
    fine, coarse = (gaussian_gradient_magnitude(grey, s)[8:-8, 8:-8] for s in (1, 2))
    is_edge = fine >= np.quantile(fine, 0.99)  # the steepest 1 % of the pixels
    ratios = coarse[is_edge] / np.maximum(fine[is_edge], 1e-9)
    return min(float(np.median(ratios**2)), 1.0)


estimates = [estimate_blur(distort_image(original, blur=level)) for level in range(6)]
print("k at blur levels 0 to 5:", np.round(estimates, 2))

# %% [markdown]
# An *unsharp mask* sharpens by adding the image's difference from a blurred copy. We add $5k^4$ times that difference,
# so the gain $G$ now grows with the blur. The fourth power keeps it near zero for a sharp image.


# %% name="sharpen"
def sharpen_image(x):
    detail = x - gaussian_filter(x, 2, axes=(0, 1))
    strength = 5 * estimate_blur(x) ** 4
    return (x + strength * detail).clip(0, 1)


# %% name="changes" tags=["hide-input"]
height = 0.7 + 2.9 * plots.compute_panel_height(original, 3)
figure, axes = panels(3, 3, height=height)
sharpeners = {"Published": deconvolve_blindly, "Adaptive": sharpen_image}
changes = {name: [] for name in sharpeners}
for column, level in zip(axes.T, (1, 3, 5), strict=True):
    blurred = distort_image(original, blur=level)
    plots.show_unscaled(column[0], blurred, f"Blur level {level}")
    for ax, (name, restore) in zip(column[1:], sharpeners.items(), strict=True):
        change = 255 * np.atleast_3d(restore(blurred) - blurred).mean(axis=2)
        changes[name].append(f"{np.abs(change[8:-8, 8:-8]).mean():.1f}")
        show_image(ax, change, f"{name} change", cmap="RdBu_r", vmin=-12, vmax=12)
figure.colorbar(axes[2, 2].images[0], ax=axes[1:], label="grey levels", shrink=0.6)
captioned(
    figure,
    "What each restorer adds to the image above it. Away from the border the mean absolute change is "
    f"{', '.join(changes['Published'])} grey levels for blind deconvolution, and {', '.join(changes['Adaptive'])} for "
    "the sharpener that we just wrote.",
    alt="An image at three levels of blur, above maps in red and blue of what two restorers change in it.",
    kind="Live",
    data=source.title,
    credit=source.credit,
)

# %% [markdown]
# ### Noise and contrast
#
# Second differences cancel smooth structure and leave noise ([Immerkær, 1996](../book/references.md#immerkaer1996)).
# The package's `estimate_noise` measures them in the flattest tenth of the image. Each pixel then moves towards its
# local mean, by the fraction of the local variance that the noise explains, as in a *Wiener filter*. At an edge that
# fraction is small, so edges stay.

# %%
from healthattn.metrics.adaptive_restorers import estimate_noise
from scipy.ndimage import uniform_filter


def shrink_noise(x):
    noise = estimate_noise(x) ** 2  # one variance for the whole image
    mean, square = (uniform_filter(values, 5, axes=(0, 1)) for values in (x, x**2))
    explained = noise / np.maximum(square - mean**2, noise + 1e-12)  # 0 to 1
    strength = noise / (noise + (5 / 255) ** 2)  # a half at 5 grey levels
    return (x + strength * explained * (mean - x)).clip(0, 1)


# %% [markdown]
# Contrast is the simplest. If the grey levels span less than 70 % of the way from black to white, we stretch them to
# that. Quantiles stand in for the darkest and brightest pixel, so that one stray pixel cannot decide.


# %%
def stretch_contrast(x):
    low, high = map(float, np.quantile(x, [0.001, 0.999]))
    if high - low >= 0.7:
        return x
    middle, gain = (low + high) / 2, 0.7 / max(high - low, 1 / 255)
    new_middle = min(max(middle, 0.35), 0.65)  # leave room on both sides
    return (new_middle + gain * (x - middle)).clip(0, 1)


ADAPTIVE = {"noise": shrink_noise, "blur": sharpen_image, "contrast": stretch_contrast}

# %% [markdown]
# ### Scoring an image
#
# These restorers need no check by PIQE, and we drop it. They are what `nr_psim` uses by default, which gives us one
# more test. From here on we hand our own restorers and distance to `nr_psim`, since with LPIPS it saves a third of the
# work by computing the input's features once.

# %%
from dataclasses import asdict


def score_image(x):
    row = {"piqe": piqe(x), "reference": compute_distance(x, reference)}
    for form, restorers in {"published": PUBLISHED, "adaptive": ADAPTIVE}.items():
        quality = piqe if form == "published" else None
        scores = nr_psim(
            x, restorers=restorers, quality=quality, distance=compute_distance
        )
        row |= {f"{form}_{axis}": value for axis, value in asdict(scores).items()}
    return row  # the three axes and the total, in both forms


x = distort_image(original, noise=2, blur=4, contrast=3)
ours = [compute_distance(x, ADAPTIVE[axis](x)) for axis in AXES]
scores = nr_psim(x, distance=compute_distance)
expected = [scores.noise, scores.blur, scores.contrast]
print("The two agree:", compare_values(ours, expected))

# %% [markdown]
# Now the test that matters: does each score rise with its own distortion? We score every level of every axis. To put a
# number on "rises" we use *Spearman's rank correlation*. It is $+1$ if the score rises at every step from level 1 to
# level 5 and $-1$ if it falls at every step. We count it as 0 if the score never moves.

# %%
from functools import cache


@cache
def score_levels(noise, blur, contrast):
    return score_image(distort_image(original, noise, blur, contrast))


undistorted = {"noise": 0, "blur": 0, "contrast": 0}
copies = [("none", undistorted)]
copies += [(a, undistorted | {a: level}) for a in AXES for level in range(1, 6)]
live = pd.DataFrame(
    {"distortion": kind, **levels, **score_levels(*levels.values())}
    for kind, levels in copies
)

# %% tags=["hide-input"]
ranks = {
    form: ", ".join(
        f"{claims.compute_rank_correlation(live.assign(group=0), f'{form}_{axis}', axis).item():+.1f}"
        for axis in AXES
    )
    for form in chapter.FORMS
}
captioned(
    plots.plot_scores_by_level({DISTANCE_NAME: live}),
    "Each axis against its own distortion, for one image. The dotted line is the distance from the reference, which "
    f"the scores never see. Rank correlations over levels 1 to 5: {ranks['published']} as published, and "
    f"{ranks['adaptive']} with adaptive restorers.",
    alt="Three line charts of score against level, for noise, blur and contrast.",
    **LIVE_CAPTION,
)

# %% [markdown]
# The dissertation's Figure 7.3 shows a brain MR image at three levels of noise with its scores. Here is ours; under the
# `course` profile it shows a brain too.

# %% tags=["hide-input"]
by_noise, titled = select_distortion_rows(live, "noise"), {}
for level, grade in {1: "High", 3: "Medium", 5: "Low"}.items():
    row = by_noise.loc[level]
    title = f"{grade} quality\npublished {row['published_noise']:.3f}\nadaptive {row['adaptive_noise']:.3f}"
    titled[title] = distort_image(original, noise=level)
captioned(
    plots.draw_images(titled),
    f"The noise score at levels 1, 3 and 5. For the reference it is {by_noise.at[0, 'published_noise']:.3f} as "
    f"published and {by_noise.at[0, 'adaptive_noise']:.3f} in the adaptive form.",
    alt="One image with little, some and much noise, each with its two scores.",
    credit=source.credit,
    **LIVE_CAPTION,
)

# %% [markdown]
# ### Mixed distortions
#
# Each slider adds one distortion. The images are the input and its three adaptive restorations, and the bars are both
# forms' scores. Try blur alone. Then add noise to a blurred image, and watch the blur score: noise is made of tiny
# sharp edges, so one distortion can hide another.

# %% name="mixtures" tags=["hide-input"]
import itertools

SLIDER_LEVELS = (0, 3, 5)
max_total = max(
    score_levels(*levels)[f"{form}_total"]
    for levels in itertools.product(SLIDER_LEVELS, repeat=3)
    for form in chapter.FORMS
)


def draw_distortion(noise, blur, contrast):
    x, row = (
        distort_image(original, noise, blur, contrast),
        score_levels(noise, blur, contrast),
    )
    images = [x, *(restore(x) for restore in ADAPTIVE.values())]
    return captioned(
        plots.draw_restorations(images, row, max_total),
        f"At noise {noise}, blur {blur} and contrast {contrast}, the image lies {row['reference']:.3f} from its "
        f"reference. The total is {row['published_total']:.3f} as published and {row['adaptive_total']:.3f} in the "
        f"adaptive form. PIQE is {row['piqe']:.0f}.",
        alt="A distorted image and three restorations of it, above bar charts of the total and of each axis.",
        credit=source.credit,
        **LIVE_CAPTION,
    )


explore(
    draw_distortion,
    noise=Slider("Noise level", SLIDER_LEVELS),
    blur=Slider("Blur level", SLIDER_LEVELS, 5),
    contrast=Slider("Contrast loss", SLIDER_LEVELS),
)

# %% [markdown]
# ## Blind spots: what the three axes cannot see
#
# A total of 0 does not mean "perfect". It means that none of three restorers found anything to do. So what happens to
# damage that none of them was built for? We try three kinds. Heavy *JPEG compression* breaks the image into flat
# blocks. *Ghosting*, which movement causes in MR, adds a faint shifted copy. And *shading*, known in MR as a bias
# field, makes one side darker than the other.

# %%
import io

from PIL import Image

Image.fromarray(original).save(jpeg := io.BytesIO(), "jpeg", quality=1)
shifted = np.roll(reference, len(reference) // 6, axis=0)
ramp = np.linspace(0.3, 1.3, reference.shape[1])[:, None]  # (W, 1)
artefacts = {
    "Reference": reference,
    "JPEG": np.asarray(Image.open(jpeg)),
    "Ghosting": 0.75 * reference + 0.25 * shifted,
    "Shading": (np.atleast_3d(reference) * ramp).clip(0, 1).reshape(reference.shape),
}
artefact_scores = {name: score_image(to_unit_range(x)) for name, x in artefacts.items()}

# %% name="blind_spots" tags=["hide-input"]
titled = {
    f"{name}\ndistance {row['reference']:.2f}\ntotal {row['adaptive_total']:.4f}\nPIQE {row['piqe']:.0f}": artefacts[
        name
    ]
    for name, row in artefact_scores.items()
}
compressed = artefact_scores["JPEG"]
captioned(
    plots.draw_images(titled),
    f"Above each image: its distance from the reference, the adaptive total, and PIQE. The JPEG lies "
    f"{compressed['reference']:.2f} from the reference and has a total of {compressed['adaptive_total']:.4f}. Noise at "
    f"level 1 lies {by_noise.at[1, 'reference']:.2f} from it and has {by_noise.at[1, 'adaptive_total']:.4f}. The "
    "published form's totals are, from left to right, "
    + ", ".join(f"{row['published_total']:.3f}" for row in artefact_scores.values())
    + ".",
    alt="One image four times: undistorted, in coarse JPEG blocks, with a ghost, and darker on the left.",
    credit=source.credit,
    **LIVE_CAPTION,
)

# %% [markdown]
# Think of the JPEG as our restorers see it. Its blocks are flat, so there is no noise. Their borders are perfect steps,
# so there is no blur. It still runs from dark to bright, so the contrast is fine. A ruined brain image can thus get a
# total of 0.0000, the best score there is. PIQE looks for just such flat stretches, which is a reason to report it
# beside the axes. A low total never certifies an image.
#
# ## Steering an acquisition
#
# This is the use that the score was made for. Our simulated scanner has one setting, the exposure time $t$. Noise falls
# as $1/\sqrt{t}$, and blur from movement grows with $t$, so the best exposure lies somewhere between. The controller
# starts with the shortest, and doubles it for as long as the score improves. It never sees the reference.

# %%
from itertools import pairwise

EXPOSURES = [0.25, 0.5, 1, 2, 4, 8, 16, 32]


def acquire_image(t):
    return degrade_image(original, std=12 / t**0.5, sigma=t / 8)


def choose_exposure(score):
    """The first exposure that doubling does not improve on."""
    for t, longer in pairwise(EXPOSURES):
        if score[longer] >= score[t]:
            return t
    return EXPOSURES[-1]


by_exposure = pd.DataFrame({t: score_image(acquire_image(t)) for t in EXPOSURES}).T

# %% name="exposure" tags=["hide-input"]
TITLES = {
    "reference": "With the reference",
    "piqe": "PIQE alone",
    "published_total": "Published total",
    "adaptive_total": "Adaptive total",
}
objectives = by_exposure.rename(columns=TITLES)
chosen = {title: choose_exposure(objectives[title]) for title in TITLES.values()}
summary = ", ".join(
    f"{t:g} ({by_exposure.at[t, 'reference']:.3f})" for t in chosen.values()
)
captioned(
    plots.plot_exposures(objectives, chosen, [*map(acquire_image, chosen.values())]),
    f"Where a controller stops under four objectives, and the image that it gets. From left to right, the exposure "
    f"and the distance from the reference are {summary}. The scanner is simulated.",
    alt="Four charts of a score against exposure with the stopping point circled, above the four resulting images.",
    credit=source.credit,
    **LIVE_CAPTION,
)

# %% [markdown]
# ## The evidence
#
# There are two questions here, and it is only fair to keep them apart. Do the dissertation's results *reproduce*? And
# is the score *useful*? A falling blur score answers yes to the first and no to the second.
#
# ### Do the four tables reproduce?
#
# The first three tables use one photograph of TID2013, `i21`. We have that photograph but not its distorted copies, so
# we rebuild them. For blur the rebuilding is exact: the same recipe gives TID2013's files of another photograph bit for
# bit. For noise it is another draw of the same strength. For contrast, and for the brain image of the fourth table, we
# have only similar material, so compare the patterns and not the rows.

# %% tags=["hide-input"]
recorded = results.recorded(7)
rows = recorded.rows
for form in chapter.FORMS:
    rows[f"{form}_total"] = sum(rows[f"{form}_{axis}"] for axis in AXES)
level_rows, tid = rows[rows["arm"] == "ladders"], rows[rows["arm"] == "tid2013"]
i21 = tid[tid["group"] == "i21"]
brain = level_rows.query("data == 'brain_mr' and picture == 0")


def compare_with_table(number, rows, axis, caption, data):
    """One of the dissertation's tables, with our value after each of its own."""
    reported_rows = claims.REPORTED[number]
    computed_rows = select_distortion_rows(rows, axis).loc[1:]
    columns = {
        "PIQE": ("piqe", "piqe", 2),
        "PIQE restored": ("restored", f"restored_piqe_{axis}", 2),
        "NR-PSIM": ("score", f"published_{axis}", 3),
    }
    table = {"Level": reported_rows.index}
    for name, (reported, computed, digits) in columns.items():
        pairs = zip(reported_rows[reported], computed_rows[computed], strict=True)
        table[name] = [f"{a:.{digits}f} ({b:.{digits}f})" for a, b in pairs]
    return captioned_table(
        pd.DataFrame(table),
        f"The reported Table {number}, with our values in brackets. {caption}",
        kind="Recorded",
        data=data,
    )


# %% tags=["hide-input"]
compare_with_table(
    "7.1",
    i21,
    "noise",
    "Noise, restored by the median filter.",
    "TID2013's i21 with our draw of noise",
)

# %% name="blur_table" tags=["hide-input"]
compare_with_table(
    "7.2",
    i21,
    "blur",
    "Blur, restored by blind deconvolution.",
    "TID2013's i21, blurred exactly as in TID2013",
)

# %% tags=["hide-input"]
compare_with_table(
    "7.3",
    i21,
    "contrast",
    "Flat-field correction. Our levels only lower the contrast, and are not the same images as TID2013's.",
    "TID2013's i21 with our loss of contrast",
)

# %% tags=["hide-input"]
compare_with_table(
    "7.4",
    brain,
    "blur",
    "The dissertation does not say which image it used, or how strong its blur was.",
    "one real brain MR image (brain_mr) at 192 pixels",
)

# %% [markdown]
# The first two tables reproduce well. PIQE of the blurred images agrees to both decimals, the restored ones agree
# within one point, and the blur score falls for us too, though it turns up a little at the last level. We did have to
# search a little: of four starting kernels for the deconvolution, we kept the one that matched this table. The noise
# scores agree at the mild levels and part at the heavy ones, perhaps because the dissertation's LPIPS had another
# network under it.
#
# We could not reproduce the other two. Flat-field correction hardly changes our images, where the reported scores of
# 0.6 to 0.7 exceed those of the heaviest noise. Its settings must have been very different from ours. And in Table 7.4
# the blur score *rises*, with large gains in PIQE, which suggests a wider kernel there than in Table 7.2. That would
# fit our account: a restorer that suits the blur gives a score that follows it. Whatever we say about these two tables
# depends on our guess at the settings, and is marked **our reading**.
#
# ### Do their patterns hold on other images?
#
# Each table is of one image. We distorted 27: eleven photographs and sixteen brain MR images, shrunk to 192 pixels. The
# next figure is our version of the dissertation's Figure 7.2.

# %% name="many" tags=["hide-input"]
SETS = {"photographs": "Photographs", "brain_mr": "Brain MR"}
RECORDED_DATA = "photographs and real brain MR"
captioned(
    plots.plot_scores_by_level(
        {
            f"{title}: LPIPS": level_rows[level_rows["data"] == name]
            for name, title in SETS.items()
        }
    ),
    "Each score against its own distortion. Lines are medians over the images, and bands hold the middle half. The "
    "published score rises for noise alone, and the adaptive one on all three axes.",
    alt="Six line charts of score against level: noise, blur and contrast, for photographs and for brain MR.",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# Each table's pattern is a rank correlation, which we compute from the table itself. For contrast the dissertation
# notes that TID2013's levels are not in order, and that its score goes with PIQE instead, so that is the pattern we
# test. We average our correlations over the images, and give a 95 % *confidence interval* (CI) for that mean;
# [chapter 11](11_conclusion.ipynb) gives the rule. A claim is *supported* if the whole interval lies above zero,
# *contradicted* if it lies below, and *inconclusive* otherwise. Nothing is trained, so one seed is enough.

# %% name="verdicts" tags=["hide-input"]
claim_verdicts = [verdicts.judge(claim, rows) for claim in chapter.CLAIMS]
captioned_table(
    evidence.tabulate_verdicts(claim_verdicts).drop(columns="Seeds", errors="ignore"),
    f"Rank correlations, signed so that positive agrees with the claim. Reported is of one image, and ours is the "
    f"mean over {claim_verdicts[0].groups} others, or in the last line over the {claim_verdicts[-1].groups} "
    f"brain images among them. {evidence.format_provenance(recorded.runs)}",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# **The patterns of Tables 7.1 and 7.2 both recur on other images.** The noise score rises in all 27, and the blur score
# tends to fall in 23 of them. Their *replication* reads "smaller", because our mean lies below the table's correlation.
# For noise that hardly matters: the table's is 1, which a mean reaches only if every image is in perfect order.
#
# Under our reading, the patterns of Tables 7.3 and 7.4 did not carry over: their replication is "not replicated" and
# "opposite". We had other images, and settings that fail to give those tables, so this is no evidence that the reported
# numbers are wrong. It does show that the result depends on a restorer's settings.
#
# ### Is the score useful?
#
# This question is ours. To warn of a distortion, a score must rise with it.

# %% tags=["hide-input"]
further_verdicts = [verdicts.judge(claim, rows) for claim in chapter.FURTHER_CLAIMS]
captioned_table(
    evidence.tabulate_verdicts(further_verdicts)[
        ["Claim", "Verdict", "Ours", "95 % CI"]
    ],
    f"The mean rank correlation between score and level, over {further_verdicts[0].groups} images.",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# **As published, the score is useful for noise. With our settings it is not for blur or contrast.** The dissertation
# presents its method as a first demonstration, and its scheme leaves room for other restorers. That is all we needed.
# The next table is stricter: it counts the images in which a score rises at *every* step. PIQE alone is the baseline,
# since a method built on it should do better than it does.

# %% name="counts" tags=["hide-input"]
SCORES = {
    "PIQE alone": "piqe",
    "Published": "published_{}",
    "Published, no check by PIQE": "change_{}",
    "Adaptive": "adaptive_{}",
}
captioned_table(
    pd.DataFrame(
        {"Score": name}
        | {
            axis.capitalize(): "{} of {}".format(
                *claims.count_monotonic_images(rows, column.format(axis), axis)
            )
            for axis in AXES
        }
        for name, column in SCORES.items()
    ),
    "Images in which the score rises at every step from level 1 to level 5.",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# The adaptive scores put the five levels in the right order in 27 of 27 images, on every axis. We give no confidence
# interval, because resampling images that all agree would give one of zero width, and that would claim too much: a
# failure on one image in ten could still have escaped us. PIQE alone does nearly as well for noise and blur, but cannot
# tell the two apart, and is no guide to contrast.
#
# The published noise score loses its few images mostly to PIQE's check. That sets it to zero at level 1 in 22 of the 27
# images, and in some at a higher level too. Its blur and contrast scores run backwards, with the check or without it.
#
# Ranks hide one thing that the figure shows. Our blur score is far too *small*: at level 5 it is 0.06, where the true
# distance is 0.45, and up to level 3 it is typically under 0.001. No sharpener can put back detail that is gone.
#
# ### False alarms
#
# An axis should also stay quiet about the distortions that are absent. The table gives the undistorted images at their
# own size, since shrinking hides noise and blur, and then the shrunken ones with a single distortion at level 5.

# %% tags=["hide-input"]
cases = {"None": rows[rows["arm"] == "sound"]}
cases |= {a.capitalize(): select_distortion_rows(level_rows, a).loc[5] for a in AXES}
maxima = (f"{cases['None'][f'adaptive_{a}'].max():.3f} for {a}" for a in AXES)
captioned_table(
    pd.DataFrame(
        {"Form": form * (case == "None"), "Distortion": case}
        | {axis.capitalize(): part[f"{form}_{axis}"].median() for axis in AXES}
        for form in chapter.FORMS
        for case, part in cases.items()
    ),
    f"Each axis's median score. The largest adaptive scores of any undistorted image are {', '.join(maxima)}.",
    kind="Recorded",
    data=RECORDED_DATA,
)

# %% [markdown]
# Each adaptive score answers mainly to its own distortion. The total is under 0.03 for 23 of the 27 undistorted images.
# The other four are MR images that score for blur. The worst is 1,446 pixels high, far more than a brain scan usually
# has, so its edges really are many pixels wide.
#
# ### Agreement with the reference and with people
#
# Real images have several distortions at once, which the dissertation leaves to future work. We gave each image five
# random mixtures. With no single level to compare with, we ask whether the total ranks an image's copies as LPIPS does
# when it is given the reference.
#
# The last test is the one that counts, and for which we have least. People's average rating of a file is its *mean
# opinion score*. We have ten of TID2013's rated files, noise and blur on one photograph, and five more that we rebuilt
# exactly.

# %% name="opinions" tags=["hide-input"]
TOTALS = {
    "piqe": ("PIQE alone", GREEN),
    "published_total": ("Published total", BLUE),
    "adaptive_total": ("Adaptive total", ORANGE),
}
rated = tid.dropna(subset="opinion")
figure, axes = panels(1, 3, sharey=True)
for ax, (column, (name, colour)) in zip(axes, TOTALS.items(), strict=True):
    for (kind, part), marker, fill in zip(
        rated.groupby("distortion"), "os", ["none", colour], strict=True
    ):
        ax.plot(
            part[column],
            part["opinion"],
            marker,
            ms=5,
            color=colour,
            mfc=fill,
            label=kind,
        )
    ax.set_xlabel(name)
axes[0].set_ylabel("mean opinion score")
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
captioned(
    figure,
    f"People's ratings of {len(rated)} files, of {rated['group'].nunique()} photographs. Higher is better, so a good "
    "score would put every "
    "mark on one falling line.",
    alt="Three scatter plots of mean opinion against a quality score, with noisy and blurred files marked apart.",
    kind="Recorded",
    data="photographs of TID2013",
)


# %% tags=["hide-input"]
def correlate_with_reference(part, column):
    return np.median(
        [
            claims.spearman(copies[column], copies["reference"])
            for _, copies in part.groupby("group")
        ]
    )


single = level_rows[level_rows["distortion"] != "mixed"]
captioned_table(
    pd.DataFrame(
        {"Score": name}
        | {
            title: correlate_with_reference(single[single["data"] == dataset], column)
            for dataset, title in SETS.items()
        }
        | {
            "Mixtures": correlate_with_reference(
                level_rows[level_rows["distortion"] == "mixed"], column
            ),
            "Opinions": -claims.spearman(rated[column], rated["opinion"]),
        }
        for column, (name, _) in TOTALS.items()
    ),
    "Rank correlations; higher is better. The first three columns compare with LPIPS from the reference, within each "
    "image, and give the median: over its 16 copies with at most one distortion, or its 5 mixtures. The last "
    f"compares with how bad people found the {len(rated)} files. There, LPIPS with the reference reaches "
    f"{-claims.spearman(rated['reference'], rated['opinion']):.2f}.",
    kind="Recorded",
    data=f"{RECORDED_DATA}, and TID2013",
    digits=2,
)

# %% [markdown]
# Here the baseline has its day. On the rated files PIQE alone agrees with people far better than either total, at 0.95
# against 0.44 for ours. The plot shows why. Our score orders the noisy files and the blurred files each among
# themselves, but people mind blur much more than it does. Among an image's single distortions our total is the best of
# the three, and on mixtures the published one is slightly ahead. So read the axes one by one, and do not trust the
# total to trade noise against blur. We could weight the axes to fit these fifteen ratings, but would then have no
# ratings left to test the weights on.
#
# ## Try your own idea
#
# Our blur score is too small. Would a bolder sharpener come closer to the true distance? We change one line, and
# measure each version's absolute error on ten images, undistorted ones included, so that boldness has a price. With no
# model to train we call `judge` directly. It needs rows with an `arm` for each version and a `group` for each image.

# %%
from healthattn.data.datasets.reference_images import list_reference_images


def my_sharpen_image(x):
    detail = x - gaussian_filter(x, 2, axes=(0, 1))
    strength = 5 * estimate_blur(x) ** 2  # was ** 4
    return (x + strength * detail).clip(0, 1)


sources = list_reference_images(config.data)
if len(sources) < 10:  # too few for a confidence interval
    sources = list_reference_images("photographs")

trials = []
for group, image in enumerate(item.read(96) for item in sources[:10]):
    for level in (0, 3, 5):
        x = distort_image(image, blur=level)
        target = compute_distance(x, to_unit_range(image))
        for arm, restore in {"book": sharpen_image, "mine": my_sharpen_image}.items():
            error = abs(compute_distance(x, restore(x)) - target)
            trials.append({"arm": arm, "group": group, "error": error})

# %% [markdown]
# A claim names the arms to subtract and a metric for which higher is better. `judge` calls the metric with a row of
# `weights` for each resample of the images, which says how often each trial was drawn.

# %%
from healthattn.verdicts import Claim, judge


def compute_negative_error(rows, weights):  # weights: (resamples, rows)
    return -(weights @ rows["error"].to_numpy()) / weights.sum(axis=1)


contrast = {"mine": 1, "book": -1}
claim = Claim("Mine is closer", contrast, compute_negative_error, trained=False)
trial_rows = pd.DataFrame(trials).assign(seed=config.seed, split="test")
print(f"On {sources[0].title}, with {DISTANCE_NAME}:")
print(trial_rows.groupby("arm")["error"].mean().round(3).to_string(header=False))
print(judge(claim, trial_rows))

# %% [markdown]
# Ten images of 96 pixels can show a large difference on this kind of blur, and no more. A lower error is also only one
# virtue: does your version raise more false alarms on the undistorted images? To scale up, take more images at their
# own size, and all five levels. And if you try many ideas here, these ten have become your validation set. Judge the
# winner on others.
#
# ## Limits
#
# - **We designed the restorers for these distortions.** The images were new to them, but the kinds of damage were
#   not. That favours our form, and the published one had no such practice.
# - **Real damage is less tidy.** MR noise is not Gaussian, and once an image has been enlarged or compressed its noise
#   is spread over several pixels, where our estimate misses most of it. Compression, ghosting and shading have no
#   adaptive axis at all.
# - **The scores depend on size.** Blur is measured in pixels, so an enlarged image is a blurred one. Compare images of
#   one kind, at one size.
# - **Our contrast is not all contrast.** One bright label in a corner makes a flat image span the whole range. Too much
#   contrast is not scored.
# - **Looking good is not being useful.** LPIPS was fitted to opinions of everyday photographs. Nothing here shows that
#   a lower score helps anyone to find a tumour.
#
# ## Summary
#
# - SSIM and LPIPS need a reference. PIQE does not, but gives one number for all distortions.
# - NR-PSIM makes its own reference with a restorer, and so gets a score for each distortion.
# - It measures the restorer's *change*. That tracks the damage only if the restorer does more to a worse image, and
#   damage that no restorer sees scores as perfect.
# - The dissertation's noise and blur tables on TID2013 reproduce, the falling blur score included. Adaptive restorers
#   rank every level correctly, but undervalue blur, and PIQE alone agrees better with people.
# - Test a score on many images, on undistorted ones too, and beside the simplest baseline.
#
# ## Check your understanding

# %% tags=["hide-input"]
# @title Questions { display-mode: "form" }
show_quiz(
    Question(
        "A restorer returns its input unchanged. What does its axis score on a badly distorted image?",
        "0, the best score",
        "The score is the distance between the image and its restoration, and those are equal.",
        {
            "A high value, since the distortion is still there": "That needs the reference, which the score lacks.",
            "The same value as PIQE": "PIQE only decides whether to trust a restoration. It never enters the distance.",
        },
    ),
    Question(
        "Why does a fixed sharpener change a heavily blurred image less than a mildly blurred one?",
        "Little fine detail is left to amplify",
        "The change is (G - 1) H X. With G fixed, it shrinks as the blur drives H towards 0.",
        {
            "PIQE's check rejects its restoration": "The change falls without that check too.",
            "LPIPS and SSIM are both insensitive to blur": "Given the reference, both rise steeply with blur.",
        },
    ),
    Question(
        "Our blur score falls as blur rises, and so does the one in Table 7.2. What follows?",
        "The table reproduces, but the score cannot warn of blur",
        "Reproduction and usefulness are separate questions. Here the first answer is yes and the second no.",
        {
            "The dissertation's table has been contradicted by our experiment": "We got the same pattern as the table.",
            "The score has been validated": "Agreement shows that we built the same thing, and not that it is useful.",
        },
    ),
    Question(
        "An image has an adaptive total of 0.0000. What can you conclude?",
        "No restorer found anything to change",
        "That is all. A heavily compressed JPEG has flat blocks, sharp steps and full contrast, and can score so.",
        {
            "It is practically identical to its reference": "The score never sees the reference, and has blind spots.",
            "It is good enough for diagnosis": "Nothing in this chapter measures diagnostic value.",
        },
    ),
    Question(
        "A score has a rank correlation of 1 with the blur level. Which of these is guaranteed?",
        "It puts the levels in order",
        "Ranks say nothing about size. Our blur score is in perfect order and many times too small.",
        {
            "It is proportional to the true distance": "Any rising curve has a rank correlation of 1, however bent.",
            "It can be added to the noise score to rank mixed images": "A sum needs comparable sizes, not just order.",
        },
    ),
    Question(
        "A score works on 27 of 27 images, so every bootstrap resample gives the same mean. How sure can we be?",
        "It may still fail on one image in ten",
        "With that failure rate, 27 successes in a row have a probability of 0.9 to the power of 27, or about 6 %.",
        {
            "Certain, since the confidence interval has no width": "A bootstrap cannot draw an unseen failure.",
            "It fails on at most one image in 27": "The next 27 could go differently. The bound is nearer 3 in 27.",
        },
    ),
)

# %% [markdown]
# ## Exercises
#
# Each exercise has a stub to fill in, a check, and a folded solution. The check says "Not yet" until you are right.
# Running a solution replaces your answer, so run your own cell again before you check.
#
# ### Exercise 1: SSIM as a loss
#
# Restoration networks are often trained on 1 - SSIM, for which it needs a gradient. Write it as a PyTorch module for
# batches of shape (B, C, H, W). Use square windows of side `window` with equal weights, only those that lie wholly
# inside the image, and the constants of `compute_ssim_distance`. Return one mean over the batch. What does it give for
# a texture and its negative?

# %% tags=["exercise"]
import torch
import torch.nn.functional as F
from torch import nn


class SSIMLoss(nn.Module):
    def __init__(self, window=7):
        super().__init__()
        self.window = window

    def forward(self, x, y):  # both (B, C, H, W), from 0 to 1 -> a scalar
        raise NotImplementedError


# %% tags=["check", "hide-input"]
from skimage.metrics import structural_similarity


def verify_ssim_loss(window, shape):
    torch.manual_seed(window)
    x, noise, direction = torch.rand(3, *shape, dtype=torch.float64)
    y = 0.4 * x + 0.3 * noise

    def compute_expected(x):
        options = {
            "win_size": window,
            "channel_axis": 0,
            "use_sample_covariance": False,
        }
        planes = (images.flatten(0, 1).numpy() for images in (x, y))
        return 1 - structural_similarity(*planes, data_range=1, **options)

    expected, step = compute_expected(x), 1e-5 * direction
    expected_slope = (compute_expected(x + step) - compute_expected(x - step)) / 2e-5
    actual = SSIMLoss(window)(x.requires_grad_(), y)
    compare_values(actual, expected, f"the loss for window {window}")
    require(
        getattr(actual, "requires_grad", False),
        "The value is right, but it has no gradient.",
    )
    slope = (torch.autograd.grad(actual, x)[0] * direction).sum()
    return compare_values(slope, expected_slope, "the gradient along one direction")


check(
    lambda: verify_ssim_loss(7, (2, 1, 12, 15)) and verify_ssim_loss(3, (1, 3, 9, 8)),
    "F.avg_pool2d with stride=1 gives the mean of every whole window.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
class SSIMLoss(nn.Module):
    def __init__(self, window=7):
        super().__init__()
        self.pool = nn.AvgPool2d(window, stride=1)

    def forward(self, x, y):
        # For a texture and its negative the covariance is minus the variance, so
        # SSIM is negative, and the loss can come close to 2.
        mean_x, mean_y = self.pool(x), self.pool(y)
        squares, product = mean_x**2 + mean_y**2, mean_x * mean_y
        variances = self.pool(x**2 + y**2) - squares
        luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
        structure = (2 * (self.pool(x * y) - product) + 0.03**2) / (variances + 0.03**2)
        return 1 - (luminance * structure).mean()


# %% [markdown]
# ### Exercise 2: a fixed sharpener on one wave
#
# A Gaussian blur of $b$ pixels multiplies a wave of $\omega$ radians a pixel by $e^{-b^2\omega^2/2}$. A
# sharpener adds to its input the input's difference from a copy blurred by 1 pixel. Return the size of what it adds to
# a wave of size 1 that was first blurred by `blur`. Can that ever rise with `blur`?


# %% tags=["exercise"]
def compute_amplitude_change(omega, blur):
    raise NotImplementedError


# %% tags=["check", "hide-input"]
def simulate_amplitude_change(omega, blur):
    wave = gaussian_filter(np.cos(omega * np.arange(-100, 101)), blur)
    return (wave - gaussian_filter(wave, 1))[100]


check(
    lambda: all(
        compare_values(
            compute_amplitude_change(*case),
            simulate_amplitude_change(*case),
            f"the change for {case}",
            5e-4,
        )
        for case in [(0.5, 1), (0.5, 3), (1.0, 1.5)]
    ),
    "It is (G - 1) H. Write both with the exponential.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def compute_amplitude_change(omega, blur):
    # Never: only the second factor holds blur, and it falls. That is so
    # for every wave, and so for the energy of every image.
    return (1 - np.exp(-(omega**2) / 2)) * np.exp(-((blur * omega) ** 2) / 2)


# %% [markdown]
# ### Exercise 3: how wide is this edge?
#
# A step blurred by a Gaussian of $b$ pixels has a steepest slope in proportion to $1/b$, and blurs add as squares. You
# are given an edge's steepest slope after smoothing by 1 pixel, and after smoothing by 2. Return $b$. Why is the
# estimate poor for a wide edge in a noisy image?


# %% tags=["exercise"]
def estimate_edge_width(slope_after_1, slope_after_2):
    raise NotImplementedError


# %% tags=["check", "hide-input"]
from scipy.special import ndtr


def measure_edge_slopes(width, height):
    edge = height * ndtr(np.arange(-60, 61) / width)
    return [gaussian_filter(edge, s, order=1, truncate=6).max() for s in (1, 2)]


check(
    lambda: all(
        compare_values(
            estimate_edge_width(*measure_edge_slopes(b, height)), b, "the width", 0.01
        )
        for b, height in [(1, 1), (2, 50), (3.5, 0.2)]
    ),
    "The squared ratio of the slopes is k = (b² + 1) / (b² + 4). Solve for b.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def estimate_edge_width(slope_after_1, slope_after_2):
    # For a wide edge k is near 1, so a small error in it is a large one in b.
    k = (slope_after_2 / slope_after_1) ** 2
    return np.sqrt((4 * k - 1) / (1 - k))


# %% [markdown]
# ### Exercise 4: swap a restorer
#
# A detector with dead pixels leaves isolated black and white dots, known as *salt-and-pepper noise*. Write a restorer
# for a grey image from 0 to 1 that mends those and leaves the rest alone. The check gives it to `nr_psim` as the noise
# restorer, and expects a score under 0.01 for an undistorted image that rises with the number of dots. Why does a plain
# median filter fail?


# %% tags=["exercise"]
def restore_dead_pixels(image):
    raise NotImplementedError


# %% tags=["check", "hide-input"]
from skimage.data import gravel


def verify_dead_pixel_scores():
    clean, uniform = gravel()[:96, :96] / 255, np.random.default_rng(0).random((96, 96))
    options = {"distance": one_minus_ssim, "restorers": {"noise": restore_dead_pixels}}
    noise_scores = [
        nr_psim(
            np.where(uniform < fraction, uniform < fraction / 2, clean), **options
        ).noise
        for fraction in (0, 0.01, 0.03, 0.1)
    ]
    return require(
        noise_scores[0] < 0.01 and min(np.diff(noise_scores)) > 0.02,
        f"With 0, 1, 3 and 10 % of the pixels dead, your scores are {np.round(noise_scores, 3)}.",
    )


check(verify_dead_pixel_scores, "Take the median only where a pixel is at an extreme.")


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def restore_dead_pixels(image):
    # A plain median also removes the clean image's texture,
    # which the score would count as noise.
    is_dead = (image == 0) | (image == 1)
    return np.where(is_dead, median_filter(image, 3), image)


# %% [markdown]
# ### Exercise 5: a perceptual distance
#
# Write LPIPS, from its equation, around any network. `layers` is a list of modules, each applied to the output of the
# one before, and `weights` has a vector of channel weights for each. After each layer, scale the feature vectors to
# length 1 and add that layer's $d$. Hand the *unscaled* features to the next layer. Return one distance for each pair
# of images in the batch. What would dominate the sum without the scaling?


# %% tags=["exercise"]
class PerceptualDistance(nn.Module):
    def __init__(self, layers, weights):
        super().__init__()
        self.layers, self.weights = nn.ModuleList(layers), nn.ParameterList(weights)

    def forward(self, x, y):  # both (B, C, H, W) -> (B,)
        raise NotImplementedError


# %% tags=["check", "hide-input"]
def verify_perceptual_distance(batch_size, channels):
    torch.manual_seed(batch_size)
    layers = [nn.Conv2d(a, b, 3, stride=2, padding=1) for a, b in pairwise(channels)]
    weights = [nn.Parameter(torch.rand(count)) for count in channels[1:]]
    x, y = (
        torch.randn(batch_size, channels[0], 8, 12, requires_grad=True)
        for _ in range(2)
    )
    actual, expected = PerceptualDistance(layers, weights)(x, y), [0] * batch_size
    for i, depth in itertools.product(range(batch_size), range(len(layers))):
        a, b = (nn.Sequential(*layers[: depth + 1])(z[i]).flatten(1).T for z in (x, y))
        for f, g in zip(a, b, strict=True):  # one position at a time
            expected[i] += weights[depth] @ (f / f.norm() - g / g.norm()) ** 2 / len(a)
    inputs = [("x", x), ("y", y), ("the first weights", weights[0])]
    return compare_gradients(actual, torch.stack(expected), inputs)


check(
    lambda: (
        verify_perceptual_distance(2, [3, 4, 6])
        and verify_perceptual_distance(3, [1, 5])
    ),
    "A feature vector runs along the channel axis. See F.normalize.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
class PerceptualDistance(nn.Module):
    def __init__(self, layers, weights):
        super().__init__()
        self.layers, self.weights = nn.ModuleList(layers), nn.ParameterList(weights)

    def forward(self, x, y):
        # Without the scaling, the layers and positions with the largest activations
        # would dominate, whether or not they matter to the eye.
        total = 0
        for layer, w in zip(self.layers, self.weights, strict=True):
            x, y = layer(x), layer(y)  # (B, C, H, W)
            delta = F.normalize(x, dim=1) - F.normalize(y, dim=1)
            total = total + (w[:, None, None] * delta**2).sum(dim=1).mean(dim=(1, 2))
        return total


# %% [markdown]
# ### Exercise 6: find the bug
#
# This function should give the mean absolute change, in grey levels, that a 3 by 3 median filter makes to a grey image
# straight from a file. It passed its author's test on a floating-point image. On 8-bit files it finds even a clean
# photograph terribly noisy. Find the bug and repair it.


# %% tags=["exercise"]
def measure_median_change(image):  # (H, W), of any data type
    restored = median_filter(image, 3)
    return float(np.abs(image - restored).mean())


# %% tags=["check", "hide-input"]
def verify_median_change(dtype, spike):
    image = np.full((10, 10), 100, dtype)
    image[2, 2], image[6, 6] = 100 + spike, 100 - spike
    description = (
        f"the change for {image.dtype} with one pixel {spike} too high and one too low"
    )
    return compare_values(measure_median_change(image), 2 * spike / 100, description)


check(
    lambda: all(
        verify_median_change(*case)
        for case in [(float, 0.5), (np.uint8, 10), (np.uint8, 90), (np.uint16, 30)]
    ),
    "Print the difference before its absolute value is taken. What is its smallest element?",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def measure_median_change(image):
    # Unsigned integers wrap round: in 8 bits, 99 - 100 is 255. Convert before
    # subtracting, as this chapter does with every image.
    image = image.astype(float)
    return float(np.abs(image - median_filter(image, 3)).mean())


# %% [markdown]
# ### Open assignment: close a blind spot
#
# This one has no published answer. A controller will exploit any flaw in the score that guides it, and JPEG compression
# is one. Find another change that a scanner's software could plausibly make, which lowers the adaptive total while it
# moves the image further from its reference. Then add an axis, or change a restorer, to close one of the two gaps.
# Design on three images, and report on ten others that you chose beforehand, undistorted ones included.

# %% tags=["deck", "remove-cell"]
# @title Slides for lecturers { display-mode: "form" }
reported_blur = claims.REPORTED["7.2"]["score"]
agreement = {c: -claims.spearman(rated[c], rated["opinion"]) for c in TOTALS}
define_deck(
    Slide(
        "At the scanner there is no perfect image to compare with",
        "Cover the image on the left, the reference. The class can still say what is wrong with the others. Can a "
        "program? If so, it could adjust a scanner while the patient lies inside.",
        "Can we measure noise, blur and contrast from one image alone?",
        figure="distortions",
    ),
    Slide(
        "SSIM compares local means and covariances",
        "Structural similarity is a full-reference score: it needs the undistorted image. A Gaussian filter gives the "
        "statistics of every window at once.",
        "It is 1 for equal images, so 1 - SSIM is a distance.",
        code="ssim",
    ),
    Slide(
        "LPIPS compares a network's features",
        "The learned perceptual image patch similarity sums this over five layers of VGG-16. It needs a reference.",
        "$f$ is the unit feature vector at position $u$. The channel weights $w$ were fitted to people's judgements.",
        equation=r"d = \operatorname{mean}_u \sum_c w_c \big(f_{u,c}(x) - f_{u,c}(y)\big)^2",
    ),
    Slide(
        "PIQE needs no reference, but cannot name the fault",
        "PIQE removes the scene by local normalisation and judges the texture that is left. The cure for noise causes "
        "blur, so one number cannot tell a controller which way to go.",
        "It runs from 0, excellent, to 100.",
        figure="piqe",
    ),
    Slide(
        "NR-PSIM makes its own reference",
        "No-reference perceptual similarity is the dissertation's idea. Its restorers are a median filter, blind "
        "deconvolution and flat-field correction. Ask what we are assuming about them.",
        "A restorer $R_a$ removes one distortion $a$, and a distance $d$ measures the change. That is one *axis*.",
        equation=r"s_a = d\big(x, R_a(x)\big)",
    ),
    Slide(
        "PIQE guards each axis twice",
        "A median filter changes even a clean image. So a good image is not restored, and a restoration that is no "
        "better is not trusted.",
        figure="diagram",
    ),
    Slide(
        "One axis is a few lines of code",
        "Restorer, quality score and distance are all arguments. Ask what a restorer that does nothing would score.",
        code="score_axis",
    ),
    Slide(
        "The most blurred image gets the best score",
        "This is the dissertation's table, with our values in brackets. We get the same pattern, so it is no "
        "misprint. Let the class guess why.",
        f"From level 1 to 5, the reported blur score falls from {reported_blur[1]:.3f} to {reported_blur[5]:.3f}.",
        figure="blur_table",
    ),
    Slide(
        "The score measures the change, not the damage",
        "The two are equal only for a perfect restorer, with G = 1 / H. If G is fixed, the change shrinks with H: no "
        "fine detail is left to amplify.",
        "Blur scales a wave of size $X$ by $H$, and a sharpener scales it by $G$.",
        equation=r"\begin{aligned} \text{damage} &= (1 - H)\,X \\ \text{change} &= (G - 1)\,H\,X \end{aligned}",
    ),
    Slide(
        "An adaptive restorer does more to a worse image",
        "This part is ours. The estimate blurs the image again and sees how much of its edges' slope survives. Noise "
        "and contrast are treated in the same spirit.",
        "Estimate the distortion, and then correct in proportion.",
        code="sharpen",
    ),
    Slide(
        "Compare what the two sharpeners change",
        "Blur grows from left to right. The middle row is blind deconvolution, and the bottom row ours. Which responds "
        "to the blur?",
        figure="changes",
    ),
    Slide(
        "Adaptive scores rise on all three axes",
        "The dotted line is the true distance, which no score sees. Point out how far our blur score lies below it.",
        figure="many",
    ),
    Slide(
        "Reproducing a table does not make a score useful",
        "The first two patterns recur, the falling blur score included. The last two depend on settings that the "
        "dissertation does not give, so they test our reading and not its numbers.",
        "Noise and falling blur both reproduce. Only the first can guide a scanner.",
        figure="verdicts",
    ),
    Slide(
        "When every image agrees, report the count",
        f"{claims.describe_adaptive_scores(rows)} A bootstrap would give a zero-width interval, which overclaims.",
        figure="counts",
    ),
    Slide(
        "One distortion can hide another",
        "Start with blur alone, and then add noise. Noise is made of tiny sharp edges, so watch the blur score.",
        figure="mixtures",
    ),
    Slide(
        "A score can steer an exposure",
        "In this simulated scanner a short exposure is noisy and a long one blurred. The controller doubles it while "
        "the score improves. Compare each stopping point with the one on the left.",
        figure="exposure",
    ),
    Slide(
        "People agree best with the simple baseline",
        f"These are {len(rated)} rated files of TID2013, which is few. People mind blur more than our total does.",
        f"Rank correlation: PIQE {agreement['piqe']:.2f}, adaptive total {agreement['adaptive_total']:.2f}.",
        figure="opinions",
    ),
    Slide(
        "A low total never certifies an image",
        "Flat blocks have no noise and sharp borders. Close with the lesson: test a score on damage that it was not "
        "built for, on clean images, and beside the simplest baseline.",
        f"This JPEG has a total of {compressed['adaptive_total']:.4f}. Read each axis, and keep PIQE beside them.",
        figure="blind_spots",
    ),
)
