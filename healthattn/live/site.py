"""The Sphinx extension that gives live models their runtime, and keeps both out of the pages until one is started."""

import base64
import gzip
import hashlib
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from healthattn.runtime.checksums import hash_file, hash_values
from healthattn.runtime.paths import get_book_root

if TYPE_CHECKING:
    from sphinx.application import Sphinx

NO_RUNTIME = "The site has no live models, since onnxruntime-web is not installed: run `npm install` (Node.js 26)."
RUNTIME_FILES = ("ort.wasm.min.js", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")
PAYLOAD = re.compile(r"live-payload:([A-Za-z0-9+/=]+)")
COMPONENT = re.compile(
    rf'(<div class="live-model")(.*?)<script type="text/plain">{PAYLOAD.pattern}</script></div>', re.S
)


def find_runtime_files() -> list[Path]:
    """onnxruntime-web's `RUNTIME_FILES`, from the current directory or else the checkout; none if any is missing."""
    for root in (Path.cwd(), get_book_root()):
        files = [root / "node_modules/onnxruntime-web/dist" / name for name in RUNTIME_FILES]
        if all(map(Path.is_file, files)):
            return files
    return []


def hash_runtime() -> str:
    """A digest of the runtime, so that installing it outdates a site."""
    return hash_values(*map(hash_file, find_runtime_files()))


def report_missing_runtime() -> None:
    """Print `NO_RUNTIME` to standard error if the runtime is not installed."""
    if not find_runtime_files():
        print(NO_RUNTIME, file=sys.stderr, flush=True)


def _write_script(directory: Path, prefix: str, content: str) -> Path:
    """Store `content` in a classic script, the only kind of file that a page on `file://` may load.

    The name has a digest of the content, so that a browser's cache is never stale.
    """
    name = f"{prefix}-{hashlib.sha256(content.encode()).hexdigest()[:12]}"
    directory.mkdir(parents=True, exist_ok=True)
    (path := directory / f"{name}.js").write_text(f'liveModels.files["{name}"] = {content};\n', encoding="utf-8")
    return path


def _pack_runtime(files: list[Path]) -> str:
    library, loader = (path.read_text(encoding="utf-8") for path in files[:2])
    wasm = base64.b64encode(gzip.compress(files[2].read_bytes(), compresslevel=6, mtime=0)).decode()
    return json.dumps({"library": library, "loader": loader, "wasm": wasm})


def setup(app: "Sphinx") -> dict[str, bool]:
    """Sphinx's entry point."""
    runtime_files, directory = find_runtime_files(), Path(app.outdir, "_static", "live")
    runtime_scripts: list[Path] = []  # written for the first component
    if not runtime_files:
        print(NO_RUNTIME)  # for a plain `jupyter-book build`; `healthattn build` discards this stream

    def link_component(match: re.Match[str]) -> str:
        if not runtime_files:
            return ""
        if not runtime_scripts:
            runtime_scripts.append(_write_script(directory, "runtime", _pack_runtime(runtime_files)))
        runtime, model = runtime_scripts[0], _write_script(directory, "model", f'"{match[3]}"')
        megabytes = (runtime.stat().st_size + model.stat().st_size) / 1e6
        attributes = f'data-runtime="{runtime.stem}" data-model="{model.stem}" data-megabytes="{megabytes:.0f}"'
        return f"{match[1]} {attributes}{match[2]}</div>"

    def link_components(app: "Sphinx", page: str, template: str, context: dict[str, Any], tree: object) -> None:
        if COMPONENT.search(context.get("body", "")):
            context["body"] = COMPONENT.sub(link_component, context["body"])
            if runtime_files:
                app.add_css_file("live/component.css")
                app.add_js_file("live/component.js", loading_method="defer")

    def remove_payloads_from_downloads(*_: object) -> None:
        for path in Path(app.outdir, "_sources").rglob("*.ipynb"):
            if PAYLOAD.search(text := path.read_text(encoding="utf-8")):
                path.write_text(PAYLOAD.sub("", text), encoding="utf-8")

    app.connect("html-page-context", link_components)
    app.connect("build-finished", remove_payloads_from_downloads)
    return {"parallel_read_safe": True}
