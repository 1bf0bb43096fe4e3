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
# # 11. What held, and what is still open
#
# [Open in Colab](https://colab.research.google.com/github/YOUR_ORG/healthattn/blob/main/notebooks/11_conclusion.ipynb)
#
# We began with six questions from the [dissertation](../book/references.md#rajamani2023thesis), and have since rebuilt
# seven studies and tested each again. One chapter at a time, it is easy to remember the striking results and forget the
# rest. So here they all are, on one page and under one rule. **Which claims held in our experiments, which did not, and
# which could we not decide?**
#
# Keep in mind what is being scored. Our experiments were sized for a small computer, and several use other data than
# the dissertation's. A verdict says what happened when the idea was carried into that setting. It is no mark for the
# original work, whose methods were described well enough to be built again, and interesting enough to be worth it.
#
# After about 45 minutes with this chapter you will be able to
#
# - read a forest plot, and tell an underpowered test from a failed replication;
# - compute a confidence interval that counts the luck of both seeds and patients;
# - answer each of the six questions, with the limits of the answer;
# - explain how few seeds, or a choice among many settings, can make a gain out of nothing;
# - pick an open problem, and plan a fair test of it.
#
# You need [chapter 1](01_introduction.ipynb), and will get more from this one with any of the seven studies behind you.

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
# This chapter trains nothing and downloads nothing. It reads the recorded results that come with the book, so it is the
# same under every profile. The seed drives two simulations.

# %% tags=["parameters"]
profile = None  # makes no difference here
seed = 0

# %% tags=["hide-input"]
import textwrap
from collections import Counter

import numpy as np
from healthattn import power, results, verdicts
from healthattn.deck import Slide, define_deck
from healthattn.exercises import check, compare_values, require
from healthattn.experiments import (
    attention_regularisation,
    corner_case_claims,
    image_quality_claims,
    scoreboard,
    segmentation,
    speech_emotion,
)
from healthattn.explorer import Slider, explore
from healthattn.figures import BLUE, GREEN, GREY, ORANGE, PINK, captioned, panels
from healthattn.metrics.accuracy import unweighted_accuracy
from healthattn.quiz import Question, show_quiz
from matplotlib.lines import Line2D
from scipy import stats

# %% [markdown]
# ## The scoreboard
#
# First the whole book in seven lines. No finding is typed in: the next cell judges every chapter's claims afresh from
# its recorded rows. Read each finding together with the set-up beside it.

# %%
all_entries = scoreboard.judge_all_claims()
claimed = [entry for entry in all_entries if not entry.further]
further = [entry for entry in all_entries if entry.further]
primary = [entry for entry in claimed if entry.primary]

# %% name="overview" tags=["hide-input"]
scoreboard.render_overview(
    all_entries,
    f"These findings rest on {len(primary)} primary tests, each a headline claim of its study. This page has "
    f"{len(all_entries)} comparisons in all: {len(claimed) - len(primary)} more test the dissertation's other claims, "
    f"and {len(further)} are our own questions. No confidence interval is corrected for their number.",
)

# %% [markdown]
# ### The forest plot
#
# A sentence throws away most of what we know. A **forest plot** keeps it: a dot for each estimate, and a line for its
# 95 % **confidence interval**, the range of true differences that our data are compatible with. Look first at where a
# line lies against its threshold, then at how long it is, and then at whether it reaches the reported gain. Most
# scores run from 0 to 1, and we call 0.01 a *point*.

# %% name="forest" tags=["hide-input"]
STYLES = {
    "supported": (BLUE, "o"),
    "contradicted": (ORANGE, "s"),
    "inconclusive": (GREY, "o"),
    "no verdict": ("darkgrey", "x"),
}
REPORTED_STYLE = {"color": PINK, "marker": "D", "ms": 6, "ls": ""}


def show_interval(ax, y, verdict, scale=100):
    colour, marker = STYLES[verdict.word]
    ax.plot([scale * verdict.low, scale * verdict.high], [y, y], color=colour, lw=2)
    ax.plot(
        scale * verdict.estimate,
        y,
        marker,
        color=colour,
        mfc="white" if verdict.word == "inconclusive" else colour,
        ms=6,
    )


def make_legend_handles(words):
    return [
        Line2D(
            [],
            [],
            color=colour,
            marker=marker,
            mfc="white" if word == "inconclusive" else colour,
            label=word,
        )
        for word, (colour, marker) in STYLES.items()
        if word in words
    ]


def format_label(entry):
    """The chapter and the claim, with the data set if that chapter has several."""
    bases = {other.basis for other in claimed if other.chapter == entry.chapter}
    data = f" ({entry.basis.data})" if len(bases) > 1 else ""
    label = f"{entry.chapter}. {entry.verdict.claim.text}{data}"
    return textwrap.fill(label.replace(" %", "%"), 36)


plotted = [entry for entry in claimed if entry.verdict.word != "not tested"]
gains = [entry for entry in plotted if entry.verdict.claim.trained]
correlations = [entry for entry in plotted if not entry.verdict.claim.trained]
figure, axes = panels(2, 1, height=7.2, height_ratios=[len(gains), len(correlations)])
for ax, entries, scale in zip(axes, [gains, correlations], [100, 1], strict=True):
    for y, entry in enumerate(entries):
        claim = entry.verdict.claim
        threshold = -scale * verdicts.NO_LOSS_MARGIN * claim.no_loss
        ax.plot([threshold, threshold], [y - 0.5, y + 0.5], color="black", lw=1)
        show_interval(ax, y, entry.verdict, scale)
        if claim.reported is not None:
            ax.plot(scale * claim.reported, y - 0.25, **REPORTED_STYLE)
    ax.set_yticks(range(len(entries)), map(format_label, entries))
    ax.set(ylim=(len(entries) - 0.5, -0.5))
    ax.grid(axis="y", color="0.93")
axes[0].set(xlabel="difference, in points of each chapter's score")
axes[1].set(xlabel="rank correlation", xlim=(-1.15, 1.15))
other_handles = [
    Line2D([], [], label="reported", **REPORTED_STYLE),
    Line2D([], [], color="black", lw=1, label="threshold"),
]
figure.legend(
    handles=make_legend_handles({e.verdict.word for e in plotted}) + other_handles,
    loc="outside lower center",
    ncols=5,
)
inconclusive = [
    e.verdict
    for e in gains
    if e.verdict.word == "inconclusive" and e.verdict.claim.reported is not None
]
captioned(
    figure,
    f"Of the {len(inconclusive)} inconclusive lines with a reported figure, "
    f"{sum(v.holds_reported for v in inconclusive)} hold that figure in their confidence interval. The "
    f"{len(claimed) - len(plotted)} claims that were not tested are left out. The scores differ between chapters, so "
    "compare each line with its own threshold.",
    alt="A forest plot of the dissertation's claims, each with our estimate, its interval and the reported figure.",
    kind="Recorded",
    data="the data named in the scoreboard",
)

# %% [markdown]
# "Inconclusive" turns out to cover quite different things. Chapter 5's intervals for the gain are short, and end below
# one point, so they rule out the reported gain of 2.4 in our setting. Those of chapters 6 and 10 hold both zero and the
# reported gain. They agree with the dissertation as well as they agree with no effect, and only a larger experiment
# could choose.
#
# ### Two questions for each claim
#
# So we ask two things. The **verdict** is about the sign: *supported* if the whole interval lies above the threshold,
# *contradicted* if it lies below, and otherwise *inconclusive*. The threshold is 0 for a claim of a gain, and $-0.01$
# for a claim of no loss. The **replication** label asks whether the reported number held. The two questions follow
# [LeBel et al. (2019)](../book/references.md#lebel2019), and the short labels are ours:
#
# | Our interval | holds the reported gain | excludes it |
# |---|---|---|
# | excludes 0 | replicated | smaller, larger or opposite |
# | holds 0 | underpowered | not replicated |
#
# A claim of no loss is replicated if it is supported. If the method never changed anything, the claim is *not tested*.
# For an underpowered claim, the table gives the size that would have a **statistical power** of 80 %: four chances in
# five of "supported", if the reported gain is real. A *group* is a patient, speaker, artist, recording or image.


# %% tags=["hide-input"]
def format_verdict_counts(entries):
    counts = Counter(entry.verdict.word for entry in entries)
    return ", ".join(
        f"{count} {word}" for word, count in sorted(counts.items(), reverse=True)
    )


substitute_count = sum(
    entry.basis.relation == scoreboard.SUBSTITUTE for entry in claimed
)
corner_rows = results.recorded(4).rows
scoreboard.render_scoreboard(
    claimed,
    f"The dissertation's claims, as {len(claimed)} tests: {format_verdict_counts(claimed)}. {substitute_count} of "
    "them use substitute data, and so test the idea and not the number. In chapter 4: "
    f"{corner_case_claims.describe_balanced_checkpoint(corner_rows)} "
    f"{corner_case_claims.describe_outlier_flags(corner_rows)}",
)

# %% [markdown]
# Do not add the lines up into a grade. They differ in importance, several share the same runs, and how many each
# chapter has was our choice. Chapter 7's figures are rank correlations: ours is a mean over images, and each reported
# one is of a single image, so "smaller" is no surprise there. Chapter 8's loss on Activity comes after a fiftieth of
# the published epochs. The [analysis plan](../book/analysis_plan.md) fixes the longer and larger runs that are to
# follow.
#
# ### The questions that we added
#
# The chapters also judge some controls, some changes of condition, and two methods of our own. These are not the
# dissertation's claims, so they have a table to themselves. In chapter 8, "the same" is the gain from training on 80 %
# fewer points.

# %% tags=["hide-input"]
scoreboard.render_scoreboard(
    further,
    f"{len(further)} further tests under the same rule: {format_verdict_counts(further)}. A rough interval rests on "
    f"fewer than {verdicts.MIN_GROUPS} test groups. In chapter 7: "
    f"{image_quality_claims.describe_adaptive_scores(results.recorded(7).rows)}",
)

# %% [markdown]
# ## The six research questions
#
# **1. Whom does a good model fail?** Some patients do fare much worse than the mean suggests, and the dissertation's
# advice to score every case is the most useful habit in this book. Its outlier detector found the worst case of seven
# of our nine networks, but flagged other cases too. Its remedy, the balanced checkpoint, never came into play, even in
# five runs of the published 180 epochs. So finding corner cases is practical, and repairing them is still
# open ([chapter 4](04_corner_cases.ipynb)).
#
# **2. Can we learn from few labels?** Yes: sixty X-rays gave a Dice above 0.93. Noise inside attention added 0.2
# points on one source and 0.1 on another, which we cannot tell from zero, and we saw no sign that it helps more with
# fewer images. Ordinary augmentation did more. We used other images at a much lower resolution, where attention has
# less to do ([chapter 5](05_attention_regularisation.ipynb)).
#
# **3. Does a network use the context?** Criss-cross attention and its deformed form are cheap ways to reach across an
# image. Both estimates lean the dissertation's way, and both are inconclusive. A control with its attention switched
# off scored as well as either, so we cannot credit the context ([chapter 6](06_deformable_attention.ipynb)).

# %% [markdown]
# **4. Did the image get better?** The idea works: repair the image, and measure how far it moved. As published it
# follows noise. Its blur score falls as blur rises, just as in the dissertation's Table 7.2, so that table reproduces
# but the score cannot warn of blur. Hold our contrast results loosely, since they depend on our reading of the method.
# With restorers that adapt to the image, all three follow their distortions. We designed those restorers for these
# kinds of damage, a real scanner has others, and PIQE alone agrees better with people ([chapter
# 7](07_image_quality.ipynb)).
#
# **5. How little can we measure?** *Training* on 30 % fewer time points loses nothing on PhysioNet, as reported. The
# gain from training on 80 % fewer depends on the conditions: on the published split we found a loss after short
# training, and no clear difference after four times as long, which is still far short of the published schedule. On
# four unseen recordings our estimate is the reported gain, but so few cannot tell it from zero. *Measuring* less is
# another matter, since the test patients then have gaps too. Leaving out 80 % cost six or seven points on both sets.
# Leaving out 30 % cost about one, and on PhysioNet the claim of no loss is then inconclusive ([chapter
# 8](08_sparse_series.ipynb)).
#
# **6. Can a network hear the whole phrase?** A recurrent network recognised four acted emotions in unheard speakers
# with an unweighted accuracy above 80 %. We found no gain from the learnt activation, and cannot rule out the reported
# one. Our corpus has short sentences and no dialogue, so it is a weak test of long range
# ([chapter 10](10_speech_emotion.ipynb)). For music, attention does make the tagger less than half the size, just as
# reported, although fewer operations need not mean less time ([chapter 9](09_music_mood.ipynb)). Here is what it does
# to the tags.

# %% tags=["hide-input"]
music = [entry for entry in claimed if entry.chapter == 9]
scoreboard.render_scoreboard(
    music,
    " ".join(
        f"“{entry.verdict.claim.text}” is {entry.verdict.word}, at {100 * entry.verdict.estimate:+.1f} points."
        for entry in music
    ),
)

# %% [markdown]
# ## What this teaches about evidence
#
# ### The confidence interval
#
# Two kinds of luck move a result. Another seed gives another network, and other patients give another test. The
# interval has to count both. Take the *paired* difference between two methods, with the same seed and on the same
# patients, so that whatever they share cancels. Over $S$ seeds its mean is our estimate $\hat\Delta$, and
#
# $$
# \hat\Delta \pm t \sqrt{v_\text{seed} + v_\text{group}}
# $$
#
# is the interval. $v_\text{seed}$ is the sample variance of the $S$ differences, divided by $S$. For $v_\text{group}$
# we use a *bootstrap*: draw the $G$ test patients with replacement, recompute the estimate, and take the variance of
# many such estimates, times $G / (G - 1)$. That works for any metric, an AUC included. Here it is for chapter 5.

# %% name="variances"
rows = results.recorded(5).rows.query("split == 'test' and data == 'lung_xray'")
rows = rows.assign(dice=segmentation.case_dice)
scores = rows.pivot_table("dice", ["group", "case"], ["arm", "seed"])
differences = scores["rcca_noise"] - scores["rcca"]  # (images, seeds)
by_patient = differences.mean(axis=1).groupby("group").agg(["sum", "size"])
S, G = differences.shape[1], len(by_patient)

v_seed = differences.mean().var(ddof=1) / S
draws = np.random.default_rng(seed).multinomial(G, np.full(G, 1 / G), 2000)
estimates = draws @ by_patient["sum"] / (draws @ by_patient["size"])
v_group = estimates.var() * G / (G - 1)

# %% [markdown]
# With plenty of data $t$ would be 1.96. But a variance from ten seeds is itself a rough guess, and Student's $t$
# distribution widens the interval to pay for that. Its *degrees of freedom* $\nu$ say how much data stands behind the
# variance. For a sum of two variances, Satterthwaite's approximation gives
#
# $$
# \nu = \frac{(v_\text{seed} + v_\text{group})^2}
# {\frac{v_\text{seed}^2}{S - 1} + \frac{v_\text{group}^2}{G - 1}} .
# $$

# %%
degrees = (v_seed + v_group) ** 2 / (v_seed**2 / (S - 1) + v_group**2 / (G - 1))
half_width = stats.t.ppf(0.975, degrees) * np.sqrt(v_seed + v_group)
estimate = differences.mean().mean()
packaged = verdicts.judge(attention_regularisation.CLAIMS[0], rows)
print(f"By hand: {estimate - half_width:+.4f} to {estimate + half_width:+.4f}")
print(f"judge:   {packaged.low:+.4f} to {packaged.high:+.4f}")

# %% [markdown]
# ### False verdicts
#
# A 95 % confidence interval makes a promise that we can test. If the true difference is zero, it should exclude zero in
# only 5 % of studies. So we simulate 2,000 studies *with no true effect* at each size, and count the decisive verdicts.
# Beside our rule stand two common short cuts: a t-test over seeds on a fixed test set, and a t-test over patients with
# the seeds averaged. Before you move the slider, guess: does either short cut become safe with more data?

# %% name="false_verdicts" tags=["hide-input"]
SIMULATED_SEEDS, SIMULATED_GROUPS = [3, 5, 10, 20], [4, 14, 50, 200]
RULES = {
    "seeds only": (ORANGE, "s--"),
    "groups only": (GREEN, "^:"),
    "both": (BLUE, "o-"),
}
false_rates = {
    groups: [power.simulate_false_verdicts(n, groups, seed) for n in SIMULATED_SEEDS]
    for groups in SIMULATED_GROUPS
}


def draw_false_verdicts(groups):
    figure, ax = panels(height=3)
    worst = {}
    for rule, (colour, style) in RULES.items():
        rates = [100 * by_rule[rule] for by_rule in false_rates[groups]]
        label = rule.replace("groups", "patients").replace("both", "both (our rule)")
        ax.plot(SIMULATED_SEEDS, rates, style, color=colour, label=label)
        worst[rule] = max(rates)
    ax.axhline(5, color="black", lw=1, label="the promised 5 %")
    ax.set(xlabel="seeds", ylabel="false verdicts, %", ylim=(0, 70))
    ax.set_xticks(SIMULATED_SEEDS)
    figure.legend(loc="outside lower center", ncols=4)
    return captioned(
        figure,
        f"With {groups} test patients, counting only the seeds' luck gives up to {worst['seeds only']:.0f} % false "
        f"verdicts, only the patients' up to {worst['groups only']:.0f} %, and both up to {worst['both']:.0f} %.",
        alt=f"False verdicts against the number of seeds, for three rules and {groups} test patients.",
        kind="Live",
        data="simulated scores (not real data)",
    )


explore(draw_false_verdicts, groups=Slider("Test patients", SIMULATED_GROUPS, 14))

# %% [markdown]
# Each short cut gets *worse* with more of the data that it counts. Its interval shrinks, while the luck that it ignores
# stays. How much worse depends on the sizes of the two kinds of luck, which we chose for this simulation.
#
# ### Variation between seeds
#
# Take the first five seeds of chapters 5 and 10, and suppose that we had stopped sooner. The slider
# shows every experiment that we might then have run: with one seed there are five of them, and with two there are ten.
# Start at one seed, and ask what you would have written about each line had it been your only result.

# %% name="seed_subsets" tags=["hide-input"]
studies = {
    "5. Noise in attention (Dice)": (
        attention_regularisation.CLAIMS[0],
        results.recorded(5).rows.query("seed < 5"),
    ),
    "10. AReLU against tanh (accuracy)": (
        speech_emotion.CLAIMS[0],
        results.recorded(10).rows.query("seed < 5"),
    ),
}
SEED_COUNTS = range(1, 6)
subset_verdicts = {
    name: {n: scoreboard.judge_seed_subsets(*study, n) for n in SEED_COUNTS}
    for name, study in studies.items()
}


def draw_seed_subsets(count):
    figure, axes = panels(1, 2, height=3.4, sharey=True)
    findings, words = [], set()
    for ax, (name, by_count) in zip(axes, subset_verdicts.items(), strict=True):
        by_subset = by_count[count]
        # Two seeds can give an interval many times as wide as any other.
        all_verdicts = [v for n in by_count if n != 2 for v in by_count[n].values()]
        for y, verdict in enumerate(by_subset.values()):
            show_interval(ax, y, verdict)
            words.add(verdict.word)
        ax.axvline(0, color="black", lw=1)
        ax.set_yticks(
            range(len(by_subset)), [" ".join(map(str, seeds)) for seeds in by_subset]
        )
        limits = (
            105 * min(v.low for v in all_verdicts),
            105 * max(v.high for v in all_verdicts),
        )
        ax.set(
            title=name,
            xlabel="gain, in points",
            xlim=limits,
            ylim=(len(by_subset) - 0.5, -0.5),
        )
        ax.locator_params(axis="x", nbins=5)
        positive_count = sum(v.low > 0 for v in by_subset.values())
        negative_count = sum(v.high < 0 for v in by_subset.values())
        findings.append(f"{positive_count} above zero and {negative_count} below")
    axes[0].set(ylabel="seeds used")
    figure.legend(
        handles=make_legend_handles(words), loc="outside lower center", ncols=4
    )
    return captioned(
        figure,
        f"With {count} of the {SEED_COUNTS[-1]} seeds, the number of possible experiments is {len(by_subset)}. "
        f"Counting intervals that miss zero, the left has {findings[0]}, and the right {findings[1]}.",
        alt=f"Two forest plots, with an interval for every choice of {count} of the recorded seeds.",
        kind="Recorded",
        data="real chest X-rays (lung_xray) and real acted speech (EmoDB)",
    )


explore(draw_seed_subsets, count=Slider("Number of seeds", SEED_COUNTS))

# %% [markdown]
# With one seed, the estimates in each panel disagree even in sign. An interval from one seed knows only the luck of the
# test set, and so can look sure of itself; that is why we give no verdict on fewer than three. Even three are few. In
# chapter 5 some choices of three seeds would have earned "supported", where all five do not. So fix the seeds
# beforehand, and report them all. More seeds cannot do everything, though: every line here uses the same test patients
# or speakers, and their luck stays.
#
# ### Selection bias
#
# Now suppose that we try several settings of a method, run each once, and report the best against a baseline. In this
# simulation *no setting is any better than the baseline*. The only thing that varies is luck, of the size that we
# recorded between the seeds of chapter 10's baseline.

# %%
baseline = results.recorded(10).rows.query("arm == 'tanh'")
seed_std = 100 * np.std(
    [unweighted_accuracy(run) for _, run in baseline.groupby("seed")], ddof=1
)

simulated_scores = np.random.default_rng(seed).normal(0, seed_std, (20_000, 11))
# Column 0 is the baseline, and the others are ten settings that are no better.
apparent_gains = (
    np.maximum.accumulate(simulated_scores[:, 1:], axis=1) - simulated_scores[:, :1]
)

# %% name="selection" tags=["hide-input"]
setting_counts = np.arange(1, apparent_gains.shape[1] + 1)
figure, ax = panels(height=2.8)
ax.fill_between(
    setting_counts,
    *np.percentile(apparent_gains, [25, 75], axis=0),
    color=BLUE,
    alpha=0.2,
    lw=0,
    label="middle half",
)
ax.plot(setting_counts, apparent_gains.mean(axis=0), "o-", color=BLUE, label="mean")
ax.axhline(0, color="black", lw=1, label="true gain")
ax.set(
    xlabel="settings tried", ylabel="apparent gain, in points", xticks=setting_counts
)
figure.legend(loc="outside lower center", ncols=3)
captioned(
    figure,
    f"With a standard deviation of {seed_std:.1f} points between runs, the best of five equal settings seems to gain "
    f"{apparent_gains[:, 4].mean():.1f} points on average, and beats the baseline in "
    f"{(apparent_gains[:, 4] > 0).mean():.0%} of the simulated studies.",
    alt="The apparent gain rises with the number of settings tried, while the true gain stays at zero.",
    kind="Live",
    data="simulated scores (not real data)",
)

# %% [markdown]
# This does not show that any published gain was luck. Our small corpus may well be noisier than a large one. It shows
# why the choice has to be made on validation data, and the winner then tested once. The warning applies to us too: our
# intervals are not corrected for their number, so a line that only just clears its threshold deserves a second
# experiment.
#
# ### Four more habits
#
# - **Switch the mechanism off.** A new module brings extra layers along with its idea. Only a control that keeps the
#   layers and drops the idea can say which of them helped.
# - **Run the plain baseline.** On PhysioNet, gradient boosting on simple summaries ranked the patients better than our
#   attention network did.
# - **Split by what will be new.** Human Activity's accuracy fell by seven points when we tested on unseen recordings in
#   place of windows dealt at random. That is more than any gain claimed on it.
# - **Test the sentence that you want to write.** "We can train on less" and "we can measure less" sound alike, and need
#   different experiments.
#
# Our own work has limits that no interval shows. We read the methods from their descriptions and may have misread some.
# We trained at small sizes, often briefly, and have not run the `thesis` profile's training. Nothing was tested in a
# clinic. Where the dissertation's text and tables gave us trouble, the [errata](../book/errata.md) say how we read
# them.

# %% [markdown]
# ## The dissertation's future work
#
# The dissertation closes with directions for others to take, and its chapters suggest a few more. We made a start on
# these.
#
# - **Choosing a checkpoint automatically** (chapter 4). We took the epoch that is best for its own worst cases. It
#   brought new patients no gain that we can detect.
# - **Other kinds of noise** (chapter 5). Uniform noise, like Gaussian, cannot be told from no noise at all.
# - **Which deformation matters** (chapter 6). We deformed query, key or value alone, with one seed each. All three lie
#   within the range of the main networks' seeds, so the question stands.
# - **Subsampling by wavelets** (chapter 8). A good suggestion: its mean scores beat random subsampling on both data
#   sets. But it sees the whole series, so it can choose what to store and not what to measure.
# - **Other recurrent networks** (chapter 10). An LSTM, and GRUs with Leaky ReLU or Mish, all come within three points
#   of the plain GRU, whose own seeds span more than six.

# %% [markdown]
# These we have left untouched:
#
# - corner cases in tasks that build on segmentation: telling objects of one kind apart, tracking them through frames,
#   and retrieving similar patients;
# - noise inside attention for classification, and inside attention whose cost grows only linearly;
# - corner cases in classification and detection;
# - a rated reference set of medical images;
# - choosing convolution or attention for each layer automatically, and CBAM in the music tagger;
# - a subsampling rate that is learnt for each task;
# - what a recurrent network's workings can tell us about how emotion is carried in speech.
#
# To those we would add the plainest project of all: take an inconclusive line of the scoreboard, and run it at the
# published size with enough seeds to decide it. The [student projects](../book/course/projects.md) are the place to
# start. Whichever you choose, write down the claim, the baseline, the split and the seeds before you look at a test
# score. Then the result is worth reporting whichever way it falls.
#
# ## Summary
#
# - A verdict belongs to an experiment. Read the data and the interval along with the word.
# - An inconclusive interval may rule the reported gain out (not replicated), or hold it (underpowered).
# - A confidence interval must count the luck of both seeds and test patients.
# - Scoring every case, and making a reference by repairing an image, are ideas to take away and use.
# - A gain of a point or two is about the size of the luck in many small experiments. Seeds, controls and a clean test
#   set are how we tell the two apart.

# %% [markdown]
# ## Check your understanding

# %% tags=["hide-input"]
# @title Questions { display-mode: "form" }
show_quiz(
    Question(
        "A paper reports +0.02. Our 95 % confidence interval runs from -0.01 to +0.04. What did we learn?",
        "The test was underpowered.",
        "The interval holds both zero and the reported gain, so it cannot choose between them.",
        {
            "The reported gain did not replicate.": "That needs an interval that excludes +0.02.",
            "The method has no effect.": "An interval that holds zero does not show that the effect is zero.",
        },
    ),
    Question(
        "With 14 test patients, you run 100 seeds instead of 10. What happens to the interval?",
        "It narrows, but only to a limit.",
        "The seeds' variance shrinks. Every seed is tested on the same patients, so their luck stays.",
        {
            "It becomes about a third as wide.": "That would hold if the seeds were the only source of variance.",
            "It stays exactly as it was.": "One of its two variances is divided by the number of seeds.",
        },
    ),
    Question(
        "Why do we resample patients, and not single images?",
        "One patient's images are alike.",
        "They are not independent evidence. Counting them as such would make the interval too narrow.",
        {
            "There are fewer patients, so it is faster.": "It is hardly faster, and speed is not the reason.",
            "A bootstrap cannot resample images.": "It can, but the interval would then be too narrow.",
        },
    ),
    Question(
        "A checkpoint rule chose the usual epoch in every run, so every difference is exactly 0. What follows?",
        "The rule was not tested.",
        "It never acted, so the runs say nothing about what happens when it does.",
        {
            "The rule certainly has no effect.": "The interval has no width only because the two arms are one model.",
            "The claim for the rule is contradicted.": "That needs an interval below zero.",
        },
    ),
    Question(
        "You try ten settings, none better than the baseline, and report the best test score. What do you expect?",
        "An apparent gain.",
        "The maximum of ten noisy scores lies above their common mean. Choose on validation data instead.",
        {
            "No gain, since the errors average out.": "They would in a mean, but you took the maximum.",
            "A loss, since most settings overfit.": "By assumption all are equally good, and you keep the luckiest.",
        },
    ),
)

# %% [markdown]
# ## Exercises
#
# Each exercise has a stub to fill in, a check, and a folded solution. The check says "Not yet" until you are right.
# Running a solution replaces your function, so run your own cell again before you check.
#
# ### Exercise 1: the replication label
#
# Return the label from the two-by-two table above, for a confidence interval from `low` to `high` and a positive
# `reported` gain. Then look at chapter 5's line of the scoreboard: how far would its interval have to move to be
# "smaller", and would that change what you tell a colleague?


# %% tags=["exercise"]
def label_replication(low, high, reported):
    raise NotImplementedError


# %% tags=["check", "hide-input"]
def check_label(low, high, reported):
    claim = verdicts.Claim("", {}, segmentation.mean_dice, reported)
    expected = verdicts.Verdict(claim, (low + high) / 2, low, high, 5, 20).replication
    actual = label_replication(low, high, reported)
    return require(
        actual == expected,
        f"For {low} to {high} against {reported}, you gave {actual!r}, not {expected!r}.",
    )


INTERVALS = [(1, 3), (0.5, 1), (3, 5), (-3, -1), (-1, 3), (-1, 1), (0, 1)]
check(
    lambda: all(check_label(*ends, gain) for ends in INTERVALS for gain in (2, 4)),
    "Ask first whether the interval holds zero. One that touches it does.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def label_replication(low, high, reported):
    # Chapter 5's lower end is a hair below zero. Just above it, the label
    # would be "smaller", and the message the same: far less than reported.
    holds_reported = low <= reported <= high
    if low <= 0 <= high:
        return "underpowered" if holds_reported else "not replicated"
    if holds_reported:
        return "replicated"
    if high < 0:
        return "opposite"
    return "smaller" if high < reported else "larger"


# %% [markdown]
# ### Exercise 2: how many seeds?
#
# The difference between two methods varies from seed to seed with a standard deviation of `deviation`. The mean of $n$
# seeds then has a 95 % confidence interval of about $\pm 1.96 \times \text{deviation} / \sqrt{n}$. Return the least $n$
# at which that half-width is no more than `gain`. Try a deviation of three points with gains of 2, 1 and 0.5. Why is
# the answer too hopeful?


# %% tags=["exercise"]
def count_required_seeds(deviation, gain):
    raise NotImplementedError


# %% tags=["check", "hide-input"]
def search_seed_count(deviation, gain):
    return next(n for n in range(1, 1000) if 1.96 * deviation / n**0.5 <= gain)


check(
    lambda: all(
        compare_values(
            count_required_seeds(*case), search_seed_count(*case), f"n for {case}"
        )
        for case in [(3, 2), (3, 1), (3, 0.5), (0.3, 2.4)]
    ),
    "Solve for n, and round up.",
)


# %% tags=["solution", "hide-cell"]
# @title Solution { display-mode: "form" }
def count_required_seeds(deviation, gain):
    # 9, 35 and 139: half the gain needs four times the seeds. Even so, a
    # true gain of that size clears zero only half of the time, and the
    # sampling error of the test set is not included.
    return int(np.ceil((1.96 * deviation / gain) ** 2))


# %% tags=["deck", "remove-cell"]
# @title Slides for lecturers { display-mode: "form" }
undecided_count = sum(
    entry.verdict.replication in ("underpowered", "not tested") for entry in primary
)
define_deck(
    Slide(
        "Two kinds of luck move every result",
        text="Another seed gives another network. Other patients give another test.",
        equation=r"\operatorname{Var} \hat\Delta \approx v_\text{seed} + v_\text{group}",
        notes="Delta is the paired difference between two methods: same seed, same patients. Ask which of the two "
        "variances the last paper that the students read had reported.",
    ),
    Slide(
        "Seeds give one variance, and a bootstrap of patients the other",
        code="variances",
        notes="These are chapter 5's recorded rows. All of a patient's images are drawn together, since they are "
        "not independent.",
    ),
    Slide(
        "The confidence interval counts both",
        text="With few seeds, $t$ is well above 1.96.",
        equation=r"\hat\Delta \pm t \sqrt{v_\text{seed} + v_\text{group}}",
        notes="The degrees of freedom are Satterthwaite's. With three seeds and no other variance, t is 4.3.",
    ),
    Slide(
        "Ignoring either kind of luck gives false verdicts",
        figure="false_verdicts",
        notes="There is no true effect in this simulation. Have the class guess before you move the slider. Each "
        "short cut gets worse with more of what it counts.",
    ),
    Slide(
        "A verdict is about the sign",
        text="The interval runs from $L$ to $U$. The threshold $b$ is 0, or $-0.01$ for a claim of no loss.",
        equation=r"\begin{cases} \text{supported} & L > b \\ \text{contradicted} & U < b \\ "
        r"\text{inconclusive} & \text{otherwise} \end{cases}",
        notes="Inconclusive does not mean no effect. The next slide splits it in two.",
    ),
    Slide(
        "Replication is about the reported size",
        equation=r"\begin{array}{l|ll} \text{interval} & \text{holds the gain} & \text{excludes it} \\ \hline "
        r"\text{excludes 0} & \text{replicated} & \text{smaller, larger, opposite} \\ "
        r"\text{holds 0} & \text{underpowered} & \text{not replicated} \end{array}",
        notes="An underpowered test says that our experiment was too small. It says nothing against the paper.",
    ),
    Slide(
        "Read each finding together with its set-up",
        figure="overview",
        notes="On substitute data or a short schedule we test the idea, not the number. For chapter 8, add that "
        "training on less and measuring less are different claims: measuring 80 % fewer points costs several points.",
    ),
    Slide(
        f"{undecided_count} of the {len(primary)} primary tests are still open",
        figure="forest",
        notes="For each line ask three things: which side of the threshold, how long, and whether it reaches the "
        "reported diamond. Compare chapter 5 with chapter 10. Claims that were not tested have no line.",
    ),
    Slide(
        "One seed can tell either story",
        figure="seed_subsets",
        notes="Start with one seed, and ask what each line's author would have written. Fix the seeds beforehand, "
        "and report them all.",
    ),
    Slide(
        "The best of several settings is flattered",
        text=f"Five equal settings: the best seems to gain {apparent_gains[:, 4].mean():.1f} points.",
        figure="selection",
        notes="No setting is better than the baseline here. Choose on validation data, and test the winner once.",
    ),
    Slide(
        "Half the gain needs four times the data",
        text="Write down claim, baseline, split and seeds before you see a test score.",
        equation=r"n \approx \left(\frac{2.8\,\sigma}{\text{gain}}\right)^2",
        notes="This is the size for 80 % power: 2.8 is 1.96 plus 0.84. It applies to seeds and to patients, each "
        "with its own standard deviation. The book's analysis plan is a worked example.",
    ),
)
