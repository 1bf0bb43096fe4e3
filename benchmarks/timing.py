"""Measuring time and memory, on the CPU or a GPU."""

import importlib
import itertools
import statistics
import time
import tracemalloc
from collections.abc import Callable
from types import ModuleType

import torch

Work = Callable[[], object]


def read_clock() -> float:
    """Seconds, after any queued GPU work has finished."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(work: Work) -> float:
    """Wall time of one call."""
    started = read_clock()
    work()
    return read_clock() - started


def format_ratio(plain_seconds: float, our_seconds: float) -> str:
    """Three table cells: each side's milliseconds, and their ratio."""
    return f"{1000 * plain_seconds:.2f} | {1000 * our_seconds:.2f} | {plain_seconds / our_seconds:.2f}"


def measure_medians(plain: Work, ours: Work, rounds: int) -> list[float]:
    """Each side's median seconds, with the two timed alternately."""
    times = [(measure_seconds(plain), measure_seconds(ours)) for _ in range(rounds)]
    return list(map(statistics.median, zip(*times, strict=True)))


def compare_times(plain: Work, ours: Work, rounds: int) -> str:
    """`format_ratio` of `measure_medians`."""
    return format_ratio(*measure_medians(plain, ours, rounds))


def measure_tensor_megabytes(work: Work) -> float:
    """The peak memory that PyTorch allocates on the CPU during the call."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))) / 1e6


def measure_array_megabytes(work: Work) -> float:
    """The same for Python and NumPy."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def import_monai() -> ModuleType:
    """MONAI 1.6 uses `torch.jit.interface` on import, which torch 2.16 removed."""
    vars(torch.jit).setdefault("interface", lambda cls: cls)
    return importlib.import_module("monai")
