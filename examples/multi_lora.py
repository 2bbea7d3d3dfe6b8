"""Serve and train LoRA adapters of different ranks in one batch, with no padding to a common rank.

python examples/multi_lora.py              # on a GPU
python examples/multi_lora.py --simulate   # a tiny layer, on the CPU
"""

import argparse
import contextlib
from typing import Any

import torch
from torch import Tensor, nn

import cute_kernels as ck


class Adapters(nn.Module):
    """Adapters of one rank."""

    def __init__(self, count: int, rank: int, features: int, alpha: float = 16.0) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(count, rank, features) / features**0.5)
        self.up = nn.Parameter(torch.randn(count, features, rank) / alpha)
        self.scale = alpha / rank


class MultiLoraLinear(nn.Module):
    """A frozen linear layer. Adapters are numbered through `ranks`, which maps a rank to how many have it."""

    def __init__(self, features: int, ranks: dict[int, int]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(features, features) / features**0.5, requires_grad=False)
        self.families: Any = nn.ModuleList(Adapters(count, rank, features) for rank, count in ranks.items())

    def forward(self, x: Tensor, adapters: Tensor) -> Tensor:
        """`adapters` names each token's adapter, or is -1. Two products serve all of one rank."""
        y = ck.gemm(x, self.weight.mT)
        for family in self.families:
            count = len(family.down)
            ids, order = adapters.where((adapters >= 0) & (adapters < count), count).sort(stable=True)
            offs = torch.searchsorted(ids, torch.arange(count, device=ids.device), right=True)
            # The other families' tokens lie past the last offset, where they cost no MMA work and give zeros.
            low = ck.grouped_mm(x, family.down.mT, offs=offs, gather=order)
            y = y.index_add(0, order, ck.grouped_mm(low, family.up.mT, offs=offs, alpha=family.scale))
            adapters = adapters - count
        return y

    def loop(self, x: Tensor, adapters: Tensor) -> Tensor:
        """The same in fp32, one adapter at a time."""
        y = x.float() @ self.weight.float().mT
        members = [(down, up, f.scale) for f in self.families for down, up in zip(f.down, f.up, strict=True)]
        for adapter, (down, up, scale) in enumerate(members):
            y = y + (adapters == adapter)[:, None] * scale * (x.float() @ down.float().mT @ up.float().mT)
        return y


def compare(features: int, tokens: int, ranks: dict[int, int], device: str) -> None:
    layer = MultiLoraLinear(features, ranks).to(device, torch.bfloat16)
    x, d_y = torch.randn(2, tokens, features, device=device, dtype=torch.bfloat16)
    adapters = torch.randint(-1, sum(ranks.values()), (tokens,), device=device)
    trained = dict(layer.families.named_parameters())
    ours, loop = (
        [y, *torch.autograd.grad(y, list(trained.values()), d_y.to(y.dtype))]
        for y in (layer(x, adapters), layer.loop(x, adapters))
    )
    print("relative difference from a loop over the adapters")
    for name, found, expected in zip(["output", *(f"{x}.grad" for x in trained)], ours, loop, strict=True):
        print(f"{name:12}  {(found.float() - expected).norm() / expected.float().norm():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--simulate", action="store_true", help="run a tiny layer in the simulator")
    simulate = parser.parse_args().simulate
    torch.manual_seed(0)
    with ck.sim.simulate("sm_90a") if simulate else contextlib.nullcontext():
        if simulate:
            compare(features=32, tokens=24, ranks={2: 2, 8: 3}, device="cpu")
        else:
            compare(features=4096, tokens=2048, ranks={2: 3, 16: 8, 64: 4}, device="cuda")


if __name__ == "__main__":
    main()
