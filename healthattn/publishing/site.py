"""Running Jupyter Book on a staging copy, and replacing the site only after a successful build."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from healthattn.errors import HealthattnError
from healthattn.live.site import hash_runtime, report_missing_runtime
from healthattn.publishing import RAISE_GC_THRESHOLD
from healthattn.publishing.chapters import Chapter, list_chapters
from healthattn.publishing.site_files import KEY_FILE, list_site_files
from healthattn.runtime.checksums import hash_files, hash_package, hash_values
from healthattn.runtime.outputs import check_outputs
from healthattn.runtime.paths import get_book_root

STAGE = "healthattn-stage-"
NOT_RUN = "*This chapter was left out of the build, so it shows no outputs. `healthattn build {}` runs it.*"


def check_replaceable(site: Path) -> None:
    """Raise a `HealthattnError` if `site` has a file that was added or edited after the build."""
    check_outputs(list_site_files(site))


def _stage_sources(outputs: Mapping[Chapter, Path], stage: Path) -> None:
    """Copy the pages and executed notebooks to `stage`, under a configuration that executes nothing."""
    import jupytext
    import nbformat
    import yaml

    from healthattn.publishing.redaction import remove_build_artefacts

    root = get_book_root()
    for page in [root / "_toc.yml", *(root / "book").rglob("[!.]*")]:
        if page.is_file():  # copied without permissions, since an installed book may be read-only
            (target := stage / page.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(page, target)
    config = yaml.safe_load((root / "_config.yml").read_text(encoding="utf-8"))
    config["execute"]["execute_notebooks"] = "off"
    (stage / "_config.yml").write_text(yaml.safe_dump(config), encoding="utf-8")
    (stage / "notebooks").mkdir()
    for chapter in list_chapters():
        target = stage / "notebooks" / chapter.notebook.name
        if chapter in outputs:
            nbformat.write(remove_build_artefacts(nbformat.read(outputs[chapter], 4)), target)
            continue
        notebook = jupytext.read(chapter.script)
        notebook.cells.insert(1, nbformat.v4.new_markdown_cell(NOT_RUN.format(int(chapter.number))))
        for index, cell in enumerate(notebook.cells):
            cell.id = f"cell-{index}"  # random ones would make an unchanged book look changed
        nbformat.write(notebook, target)


def _run_jupyter_book(stage: Path) -> Path:
    """Run Jupyter Book with warnings as errors, and return the directory of its pages."""
    print("Writing the site with Jupyter Book", file=sys.stderr, flush=True)
    program = f"{RAISE_GC_THRESHOLD}; from jupyter_book.cli.main import main; main()"
    command = [
        sys.executable,
        "-X",
        "utf8",
        "-c",
        program,
        "build",
        str(stage),
        "--warningiserror",
        "--keep-going",
        "--quiet",
    ]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if process.returncode:
        # Warnings come first, and a traceback after them only says that there were some. Without any, it has the cause.
        warnings, _, traceback = process.stderr.partition("Traceback (most recent call last):\n")
        report = warnings.strip() or "".join(re.findall(r"(?m)^\S.*", traceback)[:1])
        report = report.replace(str(stage), str(get_book_root()))
        raise HealthattnError(f"Jupyter Book reported a problem. The site was left as it was.\n{report}")
    return stage / "_build" / "html"


def make_site(outputs: Mapping[Chapter, Path], build_directory: Path) -> Path:
    """Build `build_directory`/html from the pages and the executed notebooks. No other build may be running."""
    site = build_directory / "html"
    report_missing_runtime()
    for stale_stage in build_directory.glob(f"{STAGE}*"):  # from a build that was killed
        shutil.rmtree(stale_stage, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=STAGE, dir=build_directory) as temporary_directory:
        _stage_sources(outputs, stage := Path(temporary_directory))
        key = hash_values(hash_files(stage, filter(Path.is_file, stage.rglob("*"))), hash_package(), hash_runtime())
        is_complete = (site / "index.html").exists() and (site / KEY_FILE).exists()
        if not (is_complete and (site / KEY_FILE).read_text(encoding="utf-8") == key):
            new_site = _run_jupyter_book(stage)
            (new_site / KEY_FILE).write_text(key, encoding="utf-8")
            if site.exists():
                check_replaceable(site)  # a file may have been added while the chapters ran
                site.rename(stage / "previous")
            new_site.rename(site)
    return site / "index.html"
