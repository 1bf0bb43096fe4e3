"""What users wait for: whole commands and whole chapters, each in a process of its own."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import psutil
import quality
import scores

from healthattn.data.catalogue import get_manifest
from healthattn.data.download import fetch_dataset
from healthattn.metrics.vgg_weights import get_weights_path, load_vgg_weights
from healthattn.publishing.chapters import list_chapters

ROOT = Path(__file__).resolve().parents[1]
SCRATCH = Path("_build", "bench").resolve()  # the `course` book is left here, in chapters/_build/html
BASELINE_COMMIT = "02797e2"  # version 0.1.0
READ_SERIES = """
import time, pathlib
from healthattn.data import long_table
source = getattr(long_table, "load_dataset", None) or long_table.source
for _ in range(2):  # the first call imports PyTorch
    started = time.perf_counter()
    source(pathlib.Path("series.csv")).read()
print(time.perf_counter() - started)
"""


def make_empty_directory(name: str) -> Path:
    shutil.rmtree(SCRATCH / name, ignore_errors=True)
    (SCRATCH / name).mkdir(parents=True)
    return SCRATCH / name


def reset_cache(directory: Path) -> None:
    """Leave only LPIPS's weights in the directory's cache."""
    load_vgg_weights()
    shutil.rmtree(directory / "cache", ignore_errors=True)
    shutil.copytree(get_weights_path().parent, directory / "cache" / get_weights_path().parent.name)


def add_startup_script(directory: Path, name: str) -> None:
    """Have each kernel that `measure_process` starts in `directory` run the script `name` first."""
    (startup := directory / "ipython/profile_default/startup").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name(name), startup)


def measure_process(directory: Path, *arguments: str, source: Path = ROOT) -> tuple[float, float]:
    """Seconds, and the peak gigabytes resident in the whole process tree. The output goes to `output.log`."""
    variables = {"HEALTHATTN_CACHE": directory / "cache", "IPYTHONDIR": directory / "ipython", "PYTHONPATH": source}
    variables["BENCHMARK_COMMAND"] = " ".join(arguments[2:])
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    started, peak = time.perf_counter(), 0
    with (directory / "output.log").open("w") as log:
        process = psutil.Popen([sys.executable, *arguments], cwd=directory, env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
                process.wait(0.2)
    if process.returncode:
        raise RuntimeError((directory / "output.log").read_text()[-2000:])
    return time.perf_counter() - started, peak / 1e9


def write_masks(directory: Path, count: int) -> None:
    """The directories `truth` and `predictions`, of volumes of MR size."""
    shape, spacing = scores.VOLUMES["MR"]
    for name, shifts in (("truth", np.zeros(count)), ("predictions", np.geomspace(0.005, 0.15, count))):
        (directory / name).mkdir()
        for case, shift in enumerate(shifts):
            image = nibabel.Nifti1Image(scores.generate_organs(shape, shift, False).T, np.diag([*spacing[::-1], 1]))
            nibabel.save(image, directory / name / f"{case}.nii.gz")


def write_score_table(path: Path, count: int) -> None:
    """Dice scores of three labels for `count` cases."""
    rows, dice = np.arange(3 * count), np.random.default_rng(0).beta(20, 2, 3 * count)
    pd.DataFrame({"case": rows // 3, "label": rows % 3 + 1, "dice": dice}).to_csv(path, index=False)


def write_series_table(path: Path, count: int) -> None:
    """`count` series of 100 measurements."""
    rng, stay = np.random.default_rng(0), np.arange(size := 100 * count) // 100
    rows = {"series": stay, "patient": stay, "time": rng.integers(48, size=size), "label": stay % 2}
    rows |= {"variable": rng.choice([*"abcdefgh"], size), "value": rng.normal(size=size).round(2)}
    pd.DataFrame(rows).to_csv(path, index=False)


def measure_commands() -> Iterator[str]:
    """A table row for each command, beside its time in version 0.1.0 where that runs with today's libraries."""
    archive = subprocess.run(["git", "archive", BASELINE_COMMIT], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(baseline := make_empty_directory("baseline-source"), filter="data")
    sides = {make_empty_directory("baseline"): baseline, make_empty_directory("commands"): ROOT}
    for directory, source in sides.items():
        reset_cache(directory)
        add_startup_script(directory, "sample_kernel.py")
        quality.write_images(directory / "images", 512)
        write_masks(directory, 200)
        write_score_table(directory / "scores.csv", 1000)
        write_series_table(directory / "series.csv", 1000)
        for warm_up in ("-m compileall -q " + str(source / "healthattn"), "-m healthattn audit truth truth --out warm"):
            measure_process(directory, *warm_up.split(), source=source)  # bytecode, and numba's kernels

    def format_row(name: str, seconds: list[float], gigabytes: float) -> str:
        before = f"{seconds[0]:.2f} | {seconds[0] / seconds[-1]:.2f}" if len(seconds) > 1 else "|"
        return f"| {name} | {seconds[-1]:.2f} | {before} | {f'{gigabytes:.1f}' * (seconds[-1] > 1)} |"

    for line, note in [
        ("--help", ""),
        ("build", ""),
        ("build", ", with nothing changed"),
        ("handouts --out class --ref main", ", after that"),
        ("run 5", ""),
        ("quality images", ", four of 512 x 512"),
        ("audit predictions truth --out audit", ", 200 volumes of MR size"),
        ("audit scores.csv --out table", ", 1,000 cases"),
    ]:
        compared = [*sides.items()][line.startswith(("quality", "handouts")) :]
        results = [measure_process(path, "-m", "healthattn", *line.split(), source=code) for path, code in compared]
        yield format_row(f"`healthattn {line}`{note}", [seconds for seconds, _ in results], results[-1][1])
    peaks = [measure_process(directory, "-c", READ_SERIES, source=source)[1] for directory, source in sides.items()]
    seconds = [float((directory / "output.log").read_text().split()[-1]) for directory in sides]
    yield format_row("reading 100,000 rows of series, without the imports", seconds, peaks[-1])


def tabulate_samples() -> Iterator[str]:
    """Table rows with the kernels' seconds by category, from the logs that `measure_commands` left."""
    for command in ("build", "run 5"):
        for name, version in {"commands": "this one", "baseline": "0.1.0"}.items():
            log = pd.read_csv(SCRATCH / name / "samples.log", names=["command", "category", "seconds"])
            seconds = log[log["command"] == command].groupby("category")["seconds"].sum()
            cells = (f"{seconds.get(key, 0):.0f}" for key in ("pytorch", "figures", "imports", "export", "other"))
            yield f"| `{command}` | {version} | {' | '.join(cells)} |"


def measure_chapters() -> Iterator[str]:
    """Build the `course` book from an empty cache. Any data that is absent is downloaded first, untimed."""
    directory = make_empty_directory("chapters")
    add_startup_script(directory, "record_redraws.py")
    for chapter in list_chapters():
        for name in chapter.experiment.datasets:
            fetch_dataset(get_manifest(name))
    reset_cache(directory)
    measure_process(directory, "-m", "healthattn", "build", "--profile", "course")
    return tabulate_chapters(directory)


def tabulate_chapters(directory: Path) -> Iterator[str]:
    """A table row for each chapter of the `course` book that was built in `directory`."""
    log = pd.read_csv(directory / "redraws.log", sep=" ", names=["chapter", "slider", "seconds"])
    redraws = log.groupby(["chapter", "slider"])["seconds"].median().groupby("chapter").max()
    for chapter in list_chapters():
        cells = json.loads((directory / "_build/executed/course" / chapter.notebook.name).read_bytes())["cells"]
        seconds = sum(cell["metadata"]["papermill"]["duration"] for cell in cells)
        data_size = sum(get_manifest(name).size for name in chapter.experiment.datasets)
        page_size = (directory / "_build/html/notebooks" / f"{chapter.notebook.stem}.html").stat().st_size
        figures = f"{data_size / 1e6:.0f} | {seconds:.0f} | {redraws[chapter.notebook.stem[3:]]:.2f}"
        yield f"| {int(chapter.number)} | {figures} | {page_size / 1e6:.1f} |"
