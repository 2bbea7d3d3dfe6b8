"""Train a small Qwen3-MoE language model twice, on our experts and on transformers' eager ones.

python examples/train_moe.py              # on a GPU
python examples/train_moe.py --simulate   # a tiny model, on the CPU
"""

import argparse
import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import cute_kernels as ck

VOCABULARY = 32


def make_model(hidden: int, layers: int, experts: int) -> Any:
    config = Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        moe_intermediate_size=hidden // 2,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=experts,
        num_experts_per_tok=2,
    )
    return Qwen3MoeForCausalLM(config)


def make_text(steps: int, sequences: int, length: int) -> torch.Tensor:
    """A language in which each word decides the next."""
    successor = torch.randperm(VOCABULARY)
    words = [torch.randint(VOCABULARY, (steps, sequences))]
    while len(words) < length:
        words.append(successor[words[-1]])
    return torch.stack(words, dim=-1)


def train(model: Any, implementation: str, batches: torch.Tensor) -> Iterator[float]:
    """Only the experts and their routers learn, so the loss falls only if their gradients are right."""
    model = copy.deepcopy(model).to(batches.device).requires_grad_(False)
    model.set_experts_implementation(implementation)
    trained = [x.requires_grad_() for layer in model.model.layers for x in layer.mlp.parameters()]
    optimizer = torch.optim.Adam(trained, lr=0.5 / model.config.hidden_size)
    for batch in batches:
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--simulate", action="store_true", help="run a tiny model in the simulator")
    simulate = parser.parse_args().simulate

    ck.integrations.transformers.register()
    torch.manual_seed(0)
    model = make_model(32, layers=1, experts=4) if simulate else make_model(256, layers=2, experts=8)
    batches = make_text(6, sequences=4, length=8) if simulate else make_text(40, 16, 64).cuda()

    print("step  cute_kernels   eager")
    with ck.sim.simulate("sm_90a") if simulate else contextlib.nullcontext():
        curves = zip(train(model, "cute_kernels", batches), train(model, "eager", batches), strict=True)
        for step, (ours, eager) in enumerate(curves):
            print(f"{step:4}  {ours:12.4f}  {eager:6.4f}")


if __name__ == "__main__":
    main()
