"""Time one MoE experts layer in eager mode, ours beside transformers' grouped_mm implementation."""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.bench.commands import options
from cute_kernels.bench.render.display import Table, figure
from cute_kernels.bench.target import CompileTarget
from cute_kernels.frontend.shapes import MOST_EXTENT, MOST_GROUPS

IMPLEMENTATIONS = (ck.integrations.transformers.NAME, "grouped_mm")
ROUNDS = 9
PAUSE_SECONDS = 0.05  # keeps the card below its power limit
TOLERANCE = 2 * torch.finfo(torch.bfloat16).eps  # each side rounds its intermediates several times


@dataclasses.dataclass(frozen=True)
class LayerSizes:
    """By default, those of Qwen3-30B-A3B."""

    hidden: int = 2048
    intermediate: int = 768
    experts: int = 128
    top_k: int = 8
    tokens: int = 8192
    decode_tokens: int = 16

    @property
    def memory(self) -> int:
        """The bytes that it needs at least: the weights in fp32, routing scores, and the experts' rows."""
        tokens, weights = max(self.tokens, self.decode_tokens), 3 * self.hidden * self.intermediate
        rows = tokens * self.top_k * (self.hidden + 2 * self.intermediate)
        return 4 * self.experts * (weights + tokens) + 2 * rows


class LayerPass:
    """One pass of a layer over fixed inputs, with routing drawn at random."""

    def __init__(self, layer: Any, top_k: int, tokens: int, backward: bool, burst: int) -> None:
        experts, _, hidden = layer.gate_up_proj.shape
        noise = functools.partial(torch.randn, device=layer.gate_up_proj.device)
        scores, self._ids = noise(tokens, experts).topk(top_k)
        self._weights = scores.softmax(1).bfloat16().requires_grad_(backward)
        self._x = noise(tokens, hidden).bfloat16().requires_grad_(backward)
        self._d_out = noise(tokens, hidden).bfloat16() if backward else None
        self._layer = layer
        self.name = f"forward{' and backward' * backward}, {tokens} tokens"
        self.burst = burst

    def run(self, implementation: str, times: int = 1) -> dict[str, Tensor]:
        """The last pass's output and gradients."""
        self._layer.config._experts_implementation = implementation
        with torch.set_grad_enabled(self._d_out is not None):
            for _ in range(times - 1):
                self._pass()
            return self._pass()

    def _pass(self) -> dict[str, Tensor]:
        out = self._layer(self._x, self._ids, self._weights)
        if self._d_out is None:
            return {"output": out}
        leaves = {"x": self._x, "routing weights": self._weights, **dict(self._layer.named_parameters())}
        gradients = torch.autograd.grad(out, list(leaves.values()), self._d_out)
        return {"output": out.detach()} | {
            f"gradient of {x}": g for x, g in zip(leaves, gradients, strict=True)
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for field in dataclasses.fields(LayerSizes):
        option = "--" + field.name.replace("_", "-")
        kind = options.up_to(MOST_GROUPS) if field.name == "experts" else options.positive
        parser.add_argument(option, type=kind, default=field.default, metavar="N", help="default %(default)s")
    parser.add_argument("--profile", action="store_true", help="also print our time by kernel")


def run(args: argparse.Namespace) -> int:
    sizes = LayerSizes(**{field.name: getattr(args, field.name) for field in dataclasses.fields(LayerSizes)})
    if sizes.top_k > sizes.experts:
        raise ValueError("a token cannot take an expert twice: give --top-k at most --experts")
    if (choices := max(sizes.tokens, sizes.decode_tokens) * sizes.top_k) > MOST_EXTENT:
        raise ValueError(f"the tokens times --top-k are {choices}, and the limit is {MOST_EXTENT}")
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("this command needs transformers: pip install 'cute-kernels[transformers]'")
    target = CompileTarget.present()
    target.require_room("the layer", sizes.memory)
    workloads = make_workloads(sizes, "cuda")
    errors = [(each.name, *error) for each in workloads for error in differences(each).items()]
    print(f"{target.name}: bf16, {sizes}, median of {ROUNDS} rounds")
    header = ["pass", "ours ms", "theirs ms", "speedup", "ours MiB", "theirs MiB", "memory"]
    Table(header, [_row(each) for each in workloads]).show()
    Table(["pass", "tensor", "relative difference"], [[*e[:2], figure(e[2], 4)] for e in errors], 2).show()
    for each in workloads if args.profile else ():
        _profile(each).show()
    if all(error <= TOLERANCE for *_, error in errors):
        return 0
    print(f"\nthe implementations differ by more than {TOLERANCE}")
    return 1


def make_workloads(sizes: LayerSizes, device: str) -> list[LayerPass]:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    ck.integrations.transformers.register()
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        hidden_size=sizes.hidden, moe_intermediate_size=sizes.intermediate, num_experts=sizes.experts
    )
    with torch.device(device):
        layer = Qwen3MoeExperts(config).bfloat16()
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    return [
        LayerPass(layer, sizes.top_k, sizes.tokens, backward=True, burst=4),
        LayerPass(layer, sizes.top_k, sizes.tokens, backward=False, burst=8),
        LayerPass(layer, sizes.top_k, sizes.decode_tokens, backward=False, burst=20),
    ]


def differences(workload: LayerPass) -> dict[str, float]:
    """For each result, the norm of the two implementations' difference over the norm of theirs."""
    ours, theirs = (workload.run(name) for name in IMPLEMENTATIONS)
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    return {name: (norm(ours[name] - x) / norm(x).clamp(min=1e-30)).item() for name, x in theirs.items()}


def _row(workload: LayerPass) -> list[str]:
    bursts = [functools.partial(workload.run, name, workload.burst) for name in IMPLEMENTATIONS]
    ours, theirs = (1e3 * seconds / workload.burst for seconds in _median_seconds(bursts))
    peaks = [_peak_bytes(functools.partial(workload.run, name)) / 2**20 for name in IMPLEMENTATIONS]
    times = figure(ours, 3), figure(theirs, 3), f"{theirs / ours:.2f}x"
    return [workload.name, *times, *map(figure, peaks), f"{peaks[0] / peaks[1]:.0%}"]


def _median_seconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    """By the wall clock, from idle GPU to idle GPU: host time counts wherever the GPU waits for it."""
    rounds: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + ROUNDS):  # the first fills the allocator's cache
        for call, times in zip(calls, rounds, strict=True):
            torch.cuda.synchronize()
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[1:]) for times in rounds]


def _peak_bytes(call: Callable[[], object]) -> int:
    """Beyond the weights and the inputs."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def _profile(workload: LayerPass) -> Table:
    """Our kernels in launch order, in the last of three passes.

    A kernel may start early and wait for the one before it, so each is charged from that one's end.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        workload.run(IMPLEMENTATIONS[0], times=3)
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() or () if event.device_type.name == "CUDA"]
    kernels.sort(key=lambda event: event.time_range.end)
    rows = []
    for before, kernel in list(itertools.pairwise(kernels))[-(len(kernels) // 3) :]:
        start = max(kernel.time_range.start, before.time_range.end)
        busy, idle = kernel.time_range.end - start, start - before.time_range.end
        rows.append([kernel.name.removesuffix("_cutlass_0")[:80], figure(busy), figure(idle)])
    return Table([workload.name, "us", "idle before, us"], rows)
