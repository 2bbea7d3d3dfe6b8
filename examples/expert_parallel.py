"""Shard a layer's experts over ranks, and overlap the all-to-all with products that leave it some SMs.

torchrun --nproc-per-node 8 examples/expert_parallel.py                             # NCCL, a GPU a rank
torchrun --nproc-per-node 2 examples/expert_parallel.py --backend gloo              # ranks may share a GPU
torchrun --nproc-per-node 2 examples/expert_parallel.py --simulate                  # on the CPU

It is tested with two ranks over gloo. It has not run on several GPUs.
"""

import argparse
import contextlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import cute_kernels as ck

TOP_K = 2


class Exchange:
    """An all-to-all of rows that is under way."""

    def __init__(self, rows: Tensor, send: list[int], receive: list[int]) -> None:
        self._rows, self._sizes = rows, (send, receive)
        sent = _on_the_wire(rows.detach().contiguous())
        self._received = sent.new_empty(sum(receive), *rows.shape[1:])
        self._work = dist.all_to_all_single(self._received, sent, receive, send, async_op=True)

    def wait(self) -> Tensor:
        self._work.wait()
        return _Arrival.apply(self._rows, self._received.to(self._rows.device), *self._sizes)


class _Arrival(torch.autograd.Function):
    """Sends the gradient of the rows that arrived back to where they came from."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, received: Tensor, send: list[int], receive: list[int]) -> Tensor:
        ctx.way_back = receive, send
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return Exchange(gradient, *ctx.way_back).wait(), None, None, None


def _on_the_wire(x: Tensor) -> Tensor:
    return x.cpu() if dist.get_backend() == "gloo" else x


class Microbatch:
    """Some of this rank's tokens, on their way to their experts and back."""

    def __init__(self, x: Tensor, ids: Tensor, weights: Tensor, local_experts: int) -> None:
        ranks = dist.get_world_size()
        ids, self._order = ids.flatten().sort(stable=True)
        counts = torch.bincount(ids // local_experts, minlength=ranks)
        # An all-to-all takes its sizes from the host. The experts themselves never synchronise.
        self._send, self._receive = (
            counts.tolist(),
            Exchange(counts, [1] * ranks, [1] * ranks).wait().tolist(),
        )
        self._weights = weights
        self._ids = Exchange(ids % local_experts, self._send, self._receive)
        self._rows = Exchange(x[self._order // TOP_K], self._send, self._receive)

    def compute(self, up: Tensor, down: Tensor, config: ck.Config) -> None:
        rows, ids = self._rows.wait(), self._ids.wait()[:, None]
        y = ck.moe.experts(rows, ids, rows.new_ones(ids.shape), up.mT, down.mT, config=config)
        self._rows = Exchange(y, self._receive, self._send)

    def result(self) -> Tensor:
        y = self._rows.wait()[self._order.argsort()].unflatten(0, (-1, TOP_K))
        return (y * self._weights[..., None]).sum(1).to(y.dtype)


def sharded_experts(
    x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor, sm_count: int
) -> Tensor:
    """`up` and `down` are this rank's experts. One half of the tokens travels while the other is computed."""
    cuts = slice(len(x) // 2), slice(len(x) // 2, None)
    halves = [Microbatch(x[cut], ids[cut], weights[cut], len(up)) for cut in cuts]
    for half in halves:
        half.compute(up, down, ck.Config(sm_count=sm_count))
    return torch.cat([half.result() for half in halves])


def compare(tokens: int, hidden: int, local_experts: int, sm_count: int, device: torch.device) -> None:
    """Hold this rank's share against one device that has all tokens and all experts."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)

    def leaf(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape) * scale).to(device, torch.bfloat16).requires_grad_()

    tokens, experts = ranks * tokens, ranks * local_experts
    ids = torch.rand(tokens, experts).topk(TOP_K).indices.to(device)
    x, weights, d_y = leaf(tokens, hidden), leaf(tokens, TOP_K), leaf(tokens, hidden).detach()
    up, down = (leaf(experts, hidden, width, scale=width**-0.5) for width in (hidden, hidden // 2))
    whole = ck.moe.experts(x, ids, weights, up.mT, down.mT)
    expected = [whole, *torch.autograd.grad(whole, [x, weights, up, down], d_y)]

    x, ids, weights, up, down, d_y, *expected = (
        t.chunk(ranks)[rank] for t in (x, ids, weights, up, down, d_y, *expected)
    )
    y = sharded_experts(x, ids, weights, up, down, sm_count)
    found = [y, *torch.autograd.grad(y, [x, weights, up, down], d_y)]
    worst = max(
        ((a - b).float().norm() / b.float().norm()).item() for a, b in zip(found, expected, strict=True)
    )
    print(f"rank {rank}: output and gradients differ from one device's by at most {worst:.4f}\n", end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backend", choices=["nccl", "gloo"], default="nccl")
    parser.add_argument(
        "--simulate", action="store_true", help="run a tiny layer in the simulator, with gloo"
    )
    parser.add_argument("--spare-sms", type=int, default=16, help="SMs left to NCCL (default %(default)s)")
    args = parser.parse_args()

    with contextlib.ExitStack() as stack:
        if args.simulate:
            stack.enter_context(ck.sim.simulate("sm_90a", sm_count=4))
            sizes, device = (8, 32, 2, 3), torch.device("cpu")
        else:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            torch.cuda.set_device(device)
            sizes = (4096, 1024, 8, torch.cuda.get_device_properties().multi_processor_count - args.spare_sms)
        os.environ.setdefault("NCCL_MAX_CTAS", str(args.spare_sms))
        dist.init_process_group("gloo" if args.simulate else args.backend)
        stack.callback(dist.destroy_process_group)
        compare(*sizes, device)


if __name__ == "__main__":
    main()
