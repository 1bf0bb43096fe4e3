"""A small Sphinx site with the three live models, in Chromium. Starting one takes seconds, so each has one test."""

import base64
import functools
import gzip
import json
import os
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from skimage.data import astronaut
from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace

from healthattn.data.images import read_image, resize_image
from healthattn.live import site as extension
from healthattn.runtime.paths import get_book_root

CHROMIUM = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
VIEWS = ("segmentation", "series", "speech")
SETTINGS = {
    "segmentation": [{"noise_std": 0.7}, {"noise_std": 32}],
    "series": [{"percent": 37, "query_time": 0}, {"percent": 0}, {"percent": 81}],
    "speech": [{"alpha": 0.99, "beta": 2}, {"alpha": 0.3, "beta": -4}],
}
COPY_TENSORS = """(root, kind) => JSON.stringify(
    Object.entries(root.liveModel[kind]).map(([name, {dims, data}]) => [name, dims, [...data]]))"""


def build_site(directory, fragments):
    """A site with a page for each HTML fragment."""
    (directory / "index.rst").write_text("No model", encoding="utf-8")
    for name, fragment in fragments.items():
        (directory / f"{name}.rst").write_text(f":orphan:\n\n.. raw:: html\n\n   {fragment}", encoding="utf-8")
    config = {"extensions": [extension.__name__], "html_static_path": [str(get_book_root() / "book/_static")]}
    with docutils_namespace():
        Sphinx(directory, None, directory / "html", directory / "trees", "html", config, status=None).build()
    return directory / "html"


def test_without_the_runtime_the_component_is_removed_and_one_line_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(extension, "find_runtime_files", list)
    fragment = '<div class="live-model"><script type="text/plain">live-payload:QUJD</script></div><p>After</p>'
    (notebook := tmp_path / "html/_sources/chapter.ipynb").parent.mkdir(parents=True)
    notebook.write_text(json.dumps(fragment), encoding="utf-8")
    page = (build_site(tmp_path, {"page": fragment}) / "page.html").read_text(encoding="utf-8")
    assert "After" in page and "live" not in page
    assert "QUJD" not in json.loads(notebook.read_text(encoding="utf-8"))
    capsys.readouterr()
    extension.report_missing_runtime()
    assert capsys.readouterr().err == f"{extension.NO_RUNTIME}\n"


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site(request, shared_directory, browser):
    with FileLock(shared_directory / "live.lock"):
        if not (directory := shared_directory / "the módels").joinpath("html/index.html").exists():
            directory.mkdir(exist_ok=True)
            build_site(directory, {name: request.getfixturevalue(f"{name}_case")[0].render_html() for name in VIEWS})
    return directory / "html"


@pytest.fixture(scope="module")
def browser():
    if not (CHROMIUM and extension.find_runtime_files()):
        pytest.skip("needs chromium on the PATH, and `npm install`")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def server_url(site):
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def start_model(browser, base_url, view):
    """Start a model by keyboard, on a phone-sized touch screen. It may raise no error, and load only site files."""
    with browser.new_context(viewport={"width": 390, "height": 900}, has_touch=True) as context:
        page, urls, errors = context.new_page(), [], []
        context.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(f"{base_url}/{view}.html")
        assert not re.search("runtime-|model-", str(urls))
        page.get_by_role("button", name="Run the network").press("Enter")
        expect(page.get_by_role("status")).not_to_have_text(re.compile("^$|^Loading"), timeout=120_000)
        expect(page.get_by_role("status")).not_to_contain_text(re.compile("could not start|failed"))
        loaded_urls = [url for url in urls if not url.startswith(("blob:", "data:"))]
        yield page
        assert all(url.startswith(base_url) for url in loaded_urls) and str(urls).count("/runtime-") == 1
        assert [url for url in urls if not url.startswith(("blob:", "data:"))] == loaded_urls
        assert errors == [] and page.locator(".live-model img").count() == 0
        assert page.locator(".live-model").evaluate("root => root.scrollWidth <= root.clientWidth")
        page.emulate_media(media="print")
        expect(page.locator(".live-model")).to_be_hidden()


def check_outputs(page, case):
    """Assert that the page's outputs are PyTorch's for the page's inputs, and return both."""
    page.wait_for_selector("[data-state=idle]")
    inputs, outputs = (
        {name: torch.tensor(data, dtype=torch.float32).view(dims) for name, dims, data in json.loads(text)}
        for text in (page.locator(".live-model").evaluate(COPY_TENSORS, kind) for kind in ("inputs", "outputs"))
    )
    for actual, expected in case[1](inputs, outputs):
        torch.testing.assert_close(actual, expected.float(), atol=1e-3, rtol=0)
    return inputs, outputs


def check_settings(page, case):
    """Check each example under each of `SETTINGS`, all of which must give different probabilities."""
    probabilities, model = [], case[0]
    for index, example in enumerate(model.examples[:3]):
        page.get_by_label("Example").select_option(index=index)
        for setting in SETTINGS[model.view]:
            for name, value in setting.items():
                page.locator(f"input[name={name}]").fill(str(value))
            inputs, outputs = check_outputs(page, case)
            expected = example.inputs | {name: torch.tensor(float(value)) for name, value in setting.items()}
            torch.testing.assert_close({name: inputs[name] for name in expected}, expected)
            if setting.get("percent") != 0:  # all empty series are equal
                probabilities.append(outputs["probabilities"].numpy().tobytes())
    assert len(set(probabilities)) == len(probabilities) >= 4
    page.get_by_role("button", name="Reset").click()
    torch.testing.assert_close(check_outputs(page, case)[0], model.get_inputs(example))


def test_segmentation_from_a_file_url(browser, site, segmentation_case, tmp_path):
    with start_model(browser, site.as_uri(), "segmentation") as page:
        check_settings(page, segmentation_case)
        mask, attention = page.locator(".live-paintable").first, page.locator(".live-attention").first
        status, width = page.get_by_role("status"), attention.bounding_box()["width"]
        attention.tap(position={"x": 0.75 * width, "y": 0.1 * width})
        expect(status).to_contain_text("row 0, column 3")
        attention.press("ArrowDown")
        expect(status).to_contain_text("row 1, column 3")
        mask.press("Space")
        mask.tap(position={"x": 0.25 * width, "y": 0.75 * width})
        inputs, outputs = check_outputs(page, segmentation_case)
        assert inputs["paint"][12, 27] == inputs["paint"][27, 9] == 1 and inputs["paint"][27, 27] == 0
        expect(status).to_contain_text(f"Dice is {outputs['dice'][0]:.3f} for first")

        Image.new("L", (9, 9)).save(tmp_path / "blank.png")
        (tmp_path / "text.png").write_text("text")
        for name, cause in {"blank.png": "it is blank", "text.png": "use PNG"}.items():
            page.locator("[type=file]").set_input_files(tmp_path / name)
            expect(page.get_by_role("alert")).to_contain_text(f"{name} could not be opened: {cause}")
        Image.fromarray(astronaut()[:333]).save(path := tmp_path / "own.png")
        transfer = page.evaluate_handle(
            """text => {
                const transfer = new DataTransfer();
                transfer.items.add(new File([Uint8Array.from(atob(text), c => c.charCodeAt(0))], 'own.png'));
                return transfer;
            }""",
            base64.b64encode(path.read_bytes()).decode(),
        )
        mask.dispatch_event("drop", {"dataTransfer": transfer})
        expect(status).to_contain_text("no Dice score")
        actual = check_outputs(page, segmentation_case)[0]["image"]
        np.testing.assert_allclose(actual, resize_image(read_image(path), 36), atol=1e-3)
        expect(page.get_by_text("not a medical device")).to_be_visible()


def test_series_over_http(browser, server_url, series_case):
    with start_model(browser, server_url, "series") as page:
        check_settings(page, series_case)
        chart = page.locator("svg").first
        chart.locator(".live-kept").last.tap(force=True)
        inputs, _ = check_outputs(page, series_case)
        variable = int(page.get_by_label("Variable of chart 1").input_value())
        assert inputs["removed"].nonzero().tolist() == [[inputs["observed"][:, variable].nonzero().max(), variable]]
        for key, removed_count in [("ArrowLeft", 1), ("Space", 2), ("Space", 1)]:
            chart.press(key)
            inputs, outputs = check_outputs(page, series_case)
            assert inputs["removed"].sum() == chart.locator(".live-removed").count() == removed_count
        name, probability = series_case[0].metadata["classes"][-1], outputs["probabilities"][-1]
        expect(page.get_by_role("status")).to_contain_text(f"“{name}” has a probability of {probability:.1%}")


def test_speech_and_coalescing_of_changes(browser, site, speech_case):
    with start_model(browser, site.as_uri(), "speech") as page:
        check_settings(page, speech_case)
        page.locator("input[name=alpha]").evaluate(
            """slider => {
                const model = slider.closest('.live-model').liveModel, request = model.request;
                window.runCount = 0;
                model.request = message => (runCount++, request(message));
                for (let step = 0; step < 50; step++) { slider.stepUp(); slider.dispatchEvent(new Event('input')); }
            }"""
        )
        inputs, outputs = check_outputs(page, speech_case)
        assert page.evaluate("runCount") == 2 and float(inputs["alpha"]) == pytest.approx(0.51)
        emotion = speech_case[0].metadata["classes"][outputs["probabilities"].argmax()]
        expect(page.get_by_role("status")).to_contain_text(f"predicts {emotion}")
        page.wait_for_function("document.querySelector('audio').duration > 0.3")


def test_a_missing_runtime_file_is_reported_and_without_javascript_nothing_shows(browser, server_url):
    with browser.new_context() as context:
        context.route("**/runtime-*.js", lambda route: route.abort())
        (page := context.new_page()).goto(f"{server_url}/speech.html")
        page.get_by_role("button", name="Run the network").click()
        expect(page.get_by_role("status")).to_contain_text("could not start")
    with browser.new_context(java_script_enabled=False) as context:
        (page := context.new_page()).goto(f"{server_url}/speech.html")
        assert page.locator(".live-model").count() == 1 and page.locator(".live-model").is_hidden()


def test_pages_are_small_and_share_one_runtime_and_models_name_no_source_file(site):
    assert max(path.stat().st_size for path in site.glob("*.html")) < 20_000
    paths = list(site.rglob("model-*.js"))
    assert len(list(site.rglob("runtime-*.js"))) == 1 and len(paths) == len(VIEWS)
    for path in paths:
        graphs = json.loads(gzip.decompress(base64.b64decode(path.read_text().split('"')[3])))["graphs"]
        assert not any(re.search(rb'\w{4}\.py[":]', base64.b64decode(graph)) for graph in graphs.values())


@pytest.mark.parametrize("chapter_number", ["05", "08", "10"])
def test_the_built_chapter_runs_its_network(browser, quick_build, chapter_number):
    (path,) = (quick_build / "html/notebooks").glob(f"{chapter_number}_*.html")
    with browser.new_context() as context:
        (page := context.new_page()).goto(path.as_uri())
        page.get_by_role("button", name="Run the network").click()
        expect(page.locator(".live-model [role=status]")).to_contain_text(re.compile("Dice|%"), timeout=120_000)
        expect(page.locator(".explorer").last).to_be_visible()
