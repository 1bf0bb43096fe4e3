"""Each tuned layer against its textbook form, forward and backward in float32."""

import copy
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import torch
from timing import Work, compare_times, measure_medians, measure_tensor_megabytes
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from healthattn.layers import ARGRU, CrissCrossAttention, LocalSelfAttention, MultiTimeAttention
from healthattn.textbook.criss_cross import criss_cross
from healthattn.textbook.local import local_attention
from healthattn.textbook.multi_time import multi_time

Sides = tuple[Work, Work]


def assert_agreement(plain: Tensor, ours: Tensor) -> None:
    assert (plain - ours).norm() < 5e-3 * plain.norm()  # a GPU convolves in TF32


def make_map_sides(textbook: Callable[..., Tensor], layer: nn.Module, shape: tuple[int, ...]) -> Sides:
    """Both passes through a layer on feature maps (B, C, H, W), each side in its own memory layout."""
    x = torch.randn(shape)
    upstream = torch.randn(layer(x).shape)

    def make_side(forward: Callable[[Tensor], Tensor], layout: torch.memory_format) -> Work:
        start, gradient = x.clone(memory_format=layout).requires_grad_(), upstream.clone(memory_format=layout)
        return lambda: torch.autograd.grad(forward(start), [start, *layer.parameters()], gradient)[0]

    sides = make_side(partial(textbook, layer=layer), torch.contiguous_format), make_side(layer, torch.channels_last)
    assert_agreement(sides[0](), sides[1]())
    return sides


def make_criss_cross_sides(*shape: int) -> Sides:
    nn.init.ones_((layer := CrissCrossAttention(shape[1])).gamma)
    return make_map_sides(criss_cross, layer, shape)


def make_local_sides(*shape: int) -> Sides:
    return make_map_sides(local_attention, LocalSelfAttention(shape[1], 128), shape)


def make_multi_time_sides(batch: int, steps: int, variables: int) -> Sides:
    """Generated series about as sparse as PhysioNet's: 74 of 203 time points, with a seventh of the variables."""
    layer, queries = MultiTimeAttention(variables, 128), torch.linspace(0, 1, 128)[None]
    lengths = (74 + 23 * torch.randn(batch, 1, 1)).clamp(1, steps)
    mask = (torch.rand(batch, steps, variables) < 1 / 7) & (torch.arange(steps)[:, None] < lengths)
    inputs = queries, torch.rand(batch, steps).sort().values, torch.randn(mask.shape) * mask, mask.float()
    upstream = torch.randn(batch, 128, 128)

    def run_passes(forward: Callable[..., Tensor]) -> Tensor:
        return torch.autograd.grad(forward(*inputs), [*layer.parameters()], upstream)[0]

    sides = partial(run_passes, partial(multi_time, layer=layer)), partial(run_passes, layer)
    assert_agreement(sides[0](), sides[1]())
    return sides


def make_gru_sides(batch: int, steps: int, bidirectional: bool = True, ragged: bool = False) -> Sides:
    """Ragged lengths are spread evenly from a tenth of the longest."""
    theirs, ours = nn.GRU(45, 128, batch_first=True, bidirectional=bidirectional), ARGRU(45, 128, bidirectional)
    with torch.no_grad():
        from_input, from_state, bias, second = map(torch.stack, zip(*theirs.all_weights, strict=True))
    weights = {"from_input": from_input, "from_state": from_state, "inner_bias": second[:, None, 256:]}
    ours.load_state_dict(weights | {"bias": (bias + second * (torch.arange(384) < 256))[:, None]}, strict=False)
    x, upstream = torch.randn(batch, steps, 45), torch.randn(batch, steps, 128 * (1 + bidirectional))
    lengths = torch.linspace(steps, steps / 10 if ragged else steps, batch).long()
    host_lengths = lengths.cpu()

    def run_peer() -> Tensor:
        if not ragged:
            return theirs(x)[0]
        return pad_packed_sequence(theirs(pack_padded_sequence(x, host_lengths, batch_first=True))[0], True)[0]

    with_tanh = copy.deepcopy(ours)
    with_tanh.activation = nn.Tanh()
    assert_agreement(run_peer(), with_tanh(x, lengths)[0])
    return (
        lambda: torch.autograd.grad(run_peer(), [*theirs.parameters()], upstream),
        lambda: torch.autograd.grad(ours(x, lengths)[0], [*ours.parameters()], upstream),
    )


# The name, what builds the two sides from a size, the sizes, and the number of timed rounds.
CASES = [
    ("criss-cross attention", make_criss_cross_sides, [(4, 32, 12, 12), (4, 32, 64, 64), (2, 128, 97, 97)], 41),
    ("multi-time attention", make_multi_time_sides, [(16, 203, 41), (128, 203, 41)], 3),
    ("local attention", make_local_sides, [(4, 64, 48, 341)], 3),
    ("local attention", make_local_sides, [(4, 128, 24, 85), (4, 128, 12, 21)], 15),
    ("GRU", partial(make_gru_sides, bidirectional=False), [(32, 100)], 21),
    ("BiGRU", make_gru_sides, [(32, 100), (64, 300)], 15),
]
TARGETS = {"criss-cross attention": 2, "local attention": 8, "GRU": 2, "BiGRU": 2}
# An operator is of the first kind whose pattern matches its name.
OPERATOR_KINDS = {
    "products": "mm_?$",
    "elementwise": "softmax|::(exp2|log2|sigmoid|mul|add|addcmul|sub|rsub|div|lerp|sum|amax|where|.?.?relu|threshold)",
    "copies": "::(copy_|cat|fill_|zero_|index|masked_fill|embedding)",
    "overhead": "",
}


def format_size(size: tuple[int, ...]) -> str:
    return " x ".join(map(str, size))


def measure_on_cpu() -> Iterator[str]:
    """Table rows with time and memory. Measuring the memory also warms both sides up."""
    ragged = ("BiGRU, varied lengths", partial(make_gru_sides, ragged=True), [(32, 100)], 15)
    for name, make_sides, sizes, rounds in [*CASES, ragged]:
        for size in sizes:
            sides = make_sides(*size)
            memory = " | ".join(f"{measure_tensor_megabytes(side):.0f}" for side in sides)
            yield f"| {name} | {format_size(size)} | {compare_times(*sides, rounds)} | {memory} |"
    sides = make_local_sides(*(size := (4, 128, 24, 85)))
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(torch.get_num_threads())]
    try:
        yield f"| local attention, cores busy | {format_size(size)} | {compare_times(*sides, 5)} | | |"
    finally:
        for process in busy:
            process.kill()


def profile_operators() -> Iterator[str]:
    """Table rows that divide our time among kinds of operator, for the layers that miss their target speed-up."""
    for name, make_sides, sizes, rounds in CASES:
        for size in sizes if name in TARGETS and rounds > 3 else ():
            sides = make_sides(*size)
            plain_seconds, our_seconds = measure_medians(*sides, rounds)
            with torch.profiler.profile() as profile:
                for _ in range(rounds):
                    sides[1]()
            shares = Counter()
            for event in profile.key_averages():
                kind = next(kind for kind, pattern in OPERATOR_KINDS.items() if re.search(pattern, event.key))
                shares[kind] += event.self_cpu_time_total
            parts = (our_seconds * shares[kind] / shares.total() for kind in OPERATOR_KINDS)
            cells = " | ".join(f"{1000 * value:.1f}" for value in (plain_seconds / TARGETS[name], our_seconds, *parts))
            yield f"| {name} | {format_size(size)} | {TARGETS[name]} | {cells} |"


def measure_on_device(device: torch.device) -> Iterator[str]:
    """Table rows with times alone. A CPU takes only the first size of each case."""
    for name, make_sides, sizes, _ in CASES:
        for size in sizes if device.type != "cpu" else sizes[:1]:
            with device:
                sides = make_sides(*size)
            compare_times(*sides, 1)
            yield f"| {name} | {format_size(size)} | {compare_times(*sides, 3 if device.type == 'cpu' else 21)} |"
