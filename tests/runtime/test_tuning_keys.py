"""A tuning file names problems and schedulers by texts that never change, so that stored files stay valid."""

import json

import cutlass.cute as cute
import pytest
import torch

import cute_kernels as ck
from cute_kernels.heuristics import tuning
from cute_kernels.schedulers import Dynamic, HeavyFirst, Persistent, SplitK, StreamK


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@cute.jit
def halved(x):
    return x * 0.5


def dense(**options):
    ck.gemm(A, B, **options)


def fp8(scale_a, scale_b):
    a, b = (empty(*x.shape, dtype=torch.float8_e4m3fn) for x in (A, B.mT))
    scale_a, scale_b = (empty(*shape, dtype=torch.float32) for shape in (scale_a, scale_b))
    ck.gemm(a, b.mT, scale_a=scale_a, scale_b=scale_b)


def grouped_tensors():
    a = ck.GroupedTensor(empty(512 * 256), (512, 256), SIZES)
    ck.grouped_gemm(a, ck.GroupedTensor(empty(4 * 384 * 256), (384, 256)).mT)


A, B, SIZES = empty(512, 256), empty(384, 256).mT, empty(4, dtype=torch.int32)
BATCH_A, BATCH_B = empty(4, 512, 256), empty(4, 384, 256).mT
CALLS = {
    "dense": dense,
    "batched": lambda: ck.gemm(BATCH_A, BATCH_B),
    "alpha": lambda: dense(alpha=2.0),
    "c": lambda: dense(c=empty(512, 384)),
    "bias": lambda: dense(bias=empty(384)),
    "all terms": lambda: dense(alpha=2.0, c=empty(512, 384), bias=empty(384), out_dtype=torch.float32),
    "relu": lambda: dense(activation="relu"),
    "gelu": lambda: dense(activation="gelu"),
    "silu": lambda: dense(activation="silu"),
    "swiglu": lambda: dense(activation="swiglu"),
    "own activation": lambda: dense(activation=halved),
    "tensor scales": lambda: fp8((), ()),
    "row scales": lambda: fp8((512, 1), (1, 384)),
    "block scales": lambda: fp8((512, 2), (2, 3)),
    "ragged m": lambda: ck.grouped_mm(A, BATCH_B, offs=SIZES),
    "gather": lambda: ck.grouped_mm(A, BATCH_B, offs=SIZES, gather=empty(512, dtype=torch.int32)),
    "ragged n": lambda: ck.grouped_mm(BATCH_A, B, offs=SIZES),
    "ragged k": lambda: ck.grouped_mm(A, B, offs=SIZES),
    "masked": lambda: ck.grouped_mm(BATCH_A, BATCH_B, counts=SIZES),
    "list": lambda: ck.grouped_gemm([A, empty(40, 80)], [B, empty(336, 80).mT]),
    "grouped tensors": grouped_tensors,
}
KEYS = {
    "dense": "dense 1x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct",
    "batched": "dense 4x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct",
    "alpha": "dense 1x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct scale",
    "c": "dense 1x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct source",
    "bias": "dense 1x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct bias",
    "all terms": "dense 1x512x384x256 bfloat16:k bfloat16:k float32:n direct scale source bias",
    "relu": "dense 1x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct relu",
    "gelu": "dense 1x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct gelu",
    "silu": "dense 1x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct silu",
    "swiglu": "dense 1x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct gated",
    "own activation": "dense 1x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct halved",
    "tensor scales": "dense 1x512x384x256 float8e4m3fn:k float8e4m3fn:k bfloat16:n promoted scale scale",
    "row scales": "dense 1x512x384x256 float8e4m3fn:k float8e4m3fn:k bfloat16:n promoted scale scale",
    "block scales": "dense 1x512x384x256 float8e4m3fn:k float8e4m3fn:k bfloat16:n block-scaled",
    "ragged m": "ragged-m 4x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct",
    "gather": "ragged-m 4x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct gather",
    "ragged n": "ragged-n 4x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct",
    "ragged k": "ragged-k 4x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct",
    "masked": "masked 4x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct",
    "list": "members-b8880199 2x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct",
    "grouped tensors": "devicemembers-4668230a 4x512x384x256 bfloat16:k bfloat16:k bfloat16:n direct",
}


@pytest.mark.parametrize("name", CALLS)
def test_a_problems_key(name):
    with ck.dry_run(compile=False) as choices:
        CALLS[name]()
    assert [choice.problem.key for choice in choices] == [KEYS[name]]


def test_the_schedulers_names(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_TUNING_FILE", str(file := tmp_path / "tuning.json"))
    named = {"Persistent": Persistent(), "Dynamic": Dynamic(), "SplitK": SplitK(2), "StreamK": StreamK()}
    named["HeavyFirst"] = HeavyFirst()
    choices = {name: (ck.Config(), scheduler) for name, scheduler in named.items()}
    tuning.store("gpu", choices)
    entries = json.loads(file.read_text())["gpus"]["gpu"]
    assert [entry["scheduler"]["name"] for entry in entries.values()] == list(named)
    assert tuning.load(file) == {"gpu": choices}
