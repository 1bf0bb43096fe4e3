import asyncio
from types import SimpleNamespace

import pandas as pd
import pytest

from healthattn import explorer
from healthattn.explorer import Slider, explore
from healthattn.figures import Captioned, captioned, captioned_table, panels
from healthattn.figures.segmentation import select_cases_by_quantile

MARKUP = '<script>"&'


def test_markup_is_escaped_in_captions_tables_and_sliders(monkeypatch):
    shown = []
    monkeypatch.setattr(explorer, "display", shown.append)
    figure = captioned(panels(height=1)[0], MARKUP, alt=MARKUP, kind="Live", data=MARKUP, credit=MARKUP)
    explore(lambda value: figure, value=Slider(MARKUP, [MARKUP, "other"]))
    for html in (shown[0].data, captioned_table(pd.DataFrame({MARKUP: [MARKUP]}), MARKUP, kind="Live").html):
        assert "<script" not in html and "&lt;script" in html


def test_live_sliders_prefetch_the_reachable_frames_until_another_cell_runs(monkeypatch):
    shell, calls = SimpleNamespace(execution_count=1, suffix=""), []
    monkeypatch.setattr(explorer, "get_ipython", lambda: shell)
    monkeypatch.setattr(explorer, "PREFETCH_DELAY", 0)

    def draw(a, b):
        calls.append((a, b))
        if (a, b) == (0, 1):
            raise ValueError("this frame must not stop the prefetching")
        return Captioned("", f"{a}{b}{shell.suffix}")

    async def run_event_loop():
        for _ in range(50):
            await asyncio.sleep(0)

    async def move_sliders():
        a, b, output = explorer._build_widget(draw, {"a": Slider("a", range(5)), "b": Slider("b", range(2))}).children
        await run_event_loop()
        assert calls == [(0, 0)]  # nothing is prefetched between the cells of "Run all"
        a.index = 1
        await run_event_loop()
        assert calls == [(0, 0), (1, 0), (1, 1), (2, 0), (3, 0), (4, 0)]
        calls.clear()
        b.index = 1
        assert (output.value, calls) == ("11", [])
        await run_event_loop()
        assert calls == [(0, 1), (2, 1), (3, 1), (4, 1)]
        a.index = 2
        calls.clear()
        shell.suffix, shell.execution_count = " edited", 2
        await run_event_loop()
        assert calls == []
        a.index = 3
        assert output.value == "31 edited"

    asyncio.run(move_sliders())


def test_too_many_frames_are_refused_before_any_is_drawn():
    with pytest.raises(ValueError, match="81 combinations"):
        explore(pytest.fail, a=Slider("a", range(9)), b=Slider("b", range(9)))


def test_slider_start_must_be_one_of_its_values():
    with pytest.raises(ValueError, match="must start"):
        Slider("level", [1, 2], start=3)


def test_cases_are_selected_from_worst_to_best():
    scores = {10: 0.9, 11: 0.1, 12: 0.5, 13: 0.7, 14: 0.3}
    assert select_cases_by_quantile(scores, 3) == [11, 12, 10]
    assert select_cases_by_quantile(scores, 9) == [11, 14, 12, 13, 10]
