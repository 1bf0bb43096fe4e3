"""Sliders that work with a kernel and without one."""

import asyncio
import itertools
import json
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from html import escape
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import HTML, display

from healthattn.figures import Captioned
from healthattn.runtime.progress import is_kernel_live

MAX_FRAMES = 64
PREFETCH_DELAY = 0.05  # seconds before each prefetched frame, in which the kernel handles any waiting message

# Runs in the browser on every move: read the sliders as the digits of a frame's number, and show only that frame.
_SHOW_FRAME = """
let frame = 0;
for (const slider of this.querySelectorAll('input')) {
  const texts = JSON.parse(slider.dataset.texts);
  frame = frame * texts.length + slider.valueAsNumber;
  slider.nextElementSibling.textContent = texts[slider.value];
  slider.setAttribute('aria-valuetext', texts[slider.value]);
}
this.querySelectorAll('.explorer-frame').forEach((element, i) => { element.hidden = i !== frame; });
"""


@dataclass(frozen=True)
class Slider:
    """One slider: its label, its selectable values, and the value to start from (by default the first).

    A deck opens at the frame of the starting values, and the PDF shows only that one.
    """

    label: str
    values: Sequence[Any]
    start: Any = None

    def __post_init__(self) -> None:
        if len(self.values) == 0 or (self.start is not None and self.start not in self.values):
            raise ValueError(f"the slider {self.label!r} needs values, and must start at one of them")

    @property
    def position(self) -> int:
        """The index of the starting value."""
        return 0 if self.start is None else list(self.values).index(self.start)

    @property
    def texts(self) -> list[str]:
        """What is shown beside the slider for each value."""
        return [f"{value:g}" if isinstance(value, float) else str(value) for value in self.values]


def explore(draw: Callable[..., Captioned], **sliders: Slider) -> None:
    """Show `draw(name=value, ...)` under a slider for each keyword.

    In Jupyter or Colab these are ipywidgets. After a move, the idle kernel draws the frames that are one more move
    away, and they are reused until another cell runs. Under papermill or Jupyter Book every combination is drawn
    now, and the page switches between the images with no kernel and no network. So keep `draw` cheap: it should look
    up anything slow.
    """
    if (frames := math.prod(len(slider.values) for slider in sliders.values())) > MAX_FRAMES:
        raise ValueError(f"these sliders have {frames} combinations, and a page holds at most {MAX_FRAMES}")
    display(_build_widget(draw, sliders) if is_kernel_live() else HTML(_build_html(draw, sliders)))


def _draw_frame(draw: Callable[..., Captioned], sliders: dict[str, Slider], indices: Sequence[int]) -> str:
    return draw(**{name: sliders[name].values[index] for name, index in zip(sliders, indices, strict=True)}).html


def _list_frames(sliders: dict[str, Slider]) -> list[tuple[int, ...]]:
    return list(itertools.product(*(range(len(slider.values)) for slider in sliders.values())))


def _build_widget(draw: Callable[..., Captioned], sliders: dict[str, Slider]) -> Any:
    import ipywidgets

    controls = {
        name: ipywidgets.SelectionSlider(
            options=list(zip(slider.texts, slider.values, strict=True)),
            index=slider.position,
            description=slider.label,
            continuous_update=False,
            style={"description_width": "initial"},
            layout={"width": "30em", "max_width": "100%"},
        )
        for name, slider in sliders.items()
    }
    shell: Any = get_ipython()

    @lru_cache(MAX_FRAMES)
    def get_frame(indices: tuple[int, ...], execution_count: int) -> str:
        """`execution_count` is in the cache key, because any cell may change the variables that `draw` reads."""
        return _draw_frame(draw, sliders, indices)

    def get_state() -> tuple[tuple[int, ...], int]:
        return tuple(control.index for control in controls.values()), shell.execution_count

    def prefetch_frames(frames: list[tuple[int, ...]], state: tuple[tuple[int, ...], int]) -> None:
        if frames and state == get_state():
            with suppress(Exception):  # it is raised again if the reader moves to this frame
                get_frame(frames[0], state[1])
            asyncio.get_running_loop().call_later(PREFETCH_DELAY, prefetch_frames, frames[1:], state)

    def show_frame(_: object) -> None:
        indices, _ = state = get_state()
        output.value = get_frame(*state)
        reachable = [frame for frame in _list_frames(sliders) if sum(map(operator.ne, frame, indices)) == 1]
        reachable.sort(key=lambda frame: math.dist(frame, indices))
        asyncio.get_running_loop().call_later(PREFETCH_DELAY, prefetch_frames, reachable, state)

    output = ipywidgets.HTML(get_frame(*get_state()))
    for control in controls.values():
        control.observe(show_frame, "index")
    return ipywidgets.VBox([*controls.values(), output])


def _build_html(draw: Callable[..., Captioned], sliders: dict[str, Slider]) -> str:
    labels, frames = [], []
    for slider in sliders.values():
        text = escape(slider.texts[slider.position])
        labels.append(
            f'<label><span>{escape(slider.label)}</span> <input type="range" min="0" max="{len(slider.values) - 1}" '
            f'value="{slider.position}" autocomplete="off" aria-valuetext="{text}" '
            f'data-texts="{escape(json.dumps(slider.texts))}"> <output>{text}</output></label>'
        )
    start = tuple(slider.position for slider in sliders.values())
    for indices in _list_frames(sliders):
        content = _draw_frame(draw, sliders, indices)
        frames.append(f'<div class="explorer-frame"{"" if indices == start else " hidden"}>{content}</div>')
    controls = f'<div class="explorer-controls">{"".join(labels)}</div>'
    return f'<div class="explorer" oninput="{escape(_SHOW_FRAME)}">{controls}{"".join(frames)}</div>'
