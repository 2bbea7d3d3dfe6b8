"""Every kind of kernel that a checkup tries. One more takes one more line.

A kind fixes what it is about, and leaves the rest to the library. The simplest come first, so that the first
failure names the part to suspect.
"""

from cute_kernels import Config
from cute_kernels.bench.checkup import trials
from cute_kernels.bench.checkup.trials import Kind, layer, product
from cute_kernels.bench.layer_contest import fp8_adapter, stored_fp8_adapter
from cute_kernels.bench.suites.cases import BACKWARD_GATE, SAVING_GATE
from cute_kernels.bench.suites.quantizers import OUT_FORMATS, QUANTIZERS
from cute_kernels.frontend.packing import NATIVE_PAIRS
from cute_kernels.quantized.checkpoint import RECIPES
from cute_kernels.schedulers import Dynamic, HeavyFirst, Persistent, SplitK, StreamK

PLAIN = Config((128, 128, 64), (1, 1), pingpong=False, swap_ab=False)
PAIR = Config((128, 256, 64), (2, 1), swap_ab=False)  # a 2-CTA MMA on Blackwell, and a multicast on Hopper
NARROWING = Config((64, 128, 64), (1, 1), swap_ab=True)  # the MMA's N follows a group's rows

KINDS: dict[str, Kind] = {
    "plain": product("dense", PLAIN, Persistent()),
    "64-rows": product("dense", Config((64, 64, 64), (1, 1), swap_ab=False), Persistent()),
    "256-rows": product("dense", Config((256, 128, 64), (1, 1), swap_ab=False), Persistent()),
    "transposed": product("dense", PLAIN, Persistent(), a_layout="column", b_layout="row", d_layout="column"),
    "multicast": product("dense", Config((128, 128, 64), (1, 2), swap_ab=False), Persistent()),
    "pair": product("dense", PAIR, Persistent()),
    "pair-swapped": product("dense", Config((256, 128, 64), (1, 2), swap_ab=True), Persistent()),
    "cluster-of-4": product("dense", Config((128, 128, 64), (2, 2), swap_ab=False), Persistent()),
    "dynamic": product("dense", PLAIN, Dynamic()),
    "dynamic-pair": product("forward", PAIR, Dynamic()),
    "heavy-first": product("wgrad", PLAIN, HeavyFirst()),
    "split-k": product("dense", PLAIN, SplitK(2)),
    "stream-k": product("dense", PLAIN, StreamK()),
    "stream-k-pair": product("wgrad", PAIR, StreamK()),
    "ragged-m": product("forward", PLAIN, Persistent()),
    "ragged-m-narrowing": product("forward", NARROWING, Persistent()),
    "ragged-m-narrowing-pair": product("dgrad", Config((256, 128, 64), (1, 2), swap_ab=True), Persistent()),
    "ragged-k": product("wgrad", PLAIN, Persistent()),
    "ragged-n": trials.ragged_n,
    "batch-with-counts": trials.batch_with_counts,
    "list": product("list"),
    "grouped-tensor": trials.grouped_tensor,
    "gather-m": product("forward", gather=True),
    "gather-k": product("wgrad", gather=True),
    "fp16-to-fp32": product("dense", dtype="fp16", out_dtype="fp32"),
    "tf32": trials.tf32,
    "fp8-row": product("forward", dtype="fp8-row"),
    "fp8-block": product("forward", dtype="fp8-block"),
    "fp8-block-ragged-k": product("wgrad", dtype="fp8-block"),
    "e4m3-times-e5m2": trials.mixed_fp8,
    "bias-c-gelu": product("forward", bias=True, c=True, activation="gelu"),
    "swiglu": product("forward", activation="swiglu"),
    "second-output": product("forward", activation=SAVING_GATE),
    "reads-and-reduction": product("dgrad", activation=BACKWARD_GATE),
    "hooks": trials.traced,
    **{f"weights-{name}": product("forward", weights=name) for name in RECIPES},
    **{f"quantizer-{name}": trials.quantizer(name) for name in QUANTIZERS},
    **{f"out-{name}": trials.quantized_result(name) for name in OUT_FORMATS},
    "out-gated-fp8": trials.quantized_result("fp8_1x128", dtype="fp8-block", activation="swiglu"),
    "precision-fp8": trials.in_fp8("forward", gather=True),
    "precision-fp8-ragged-k": trials.in_fp8("wgrad", gather=True),
    "layer-decoding": layer(tokens=1),
    "layer-training": layer(training=True),
    "layer-fp8-serving": layer(adapter=stored_fp8_adapter),
    "layer-fp8-training": layer(training=True, adapter=fp8_adapter),
}

HOPPER_KINDS: dict[str, Kind] = {
    "pingpong": product("dense", Config((128, 128, 64), (1, 1), pingpong=True), Persistent()),
    "shrinking": product("dense", Config((256, 128, 64), (1, 2), swap_ab=True, shrink=True), Persistent()),
    "cluster-split-k": product("dense", Config((64, 64, 64), (1, 1), cluster_k=2), Persistent()),
}
BLACKWELL_KINDS: dict[str, Kind] = {
    "one-accumulator": product("dense", Config((256, 256, 64), (2, 1), swap_ab=False), Persistent()),
    **{f"{a}-times-{b}": trials.native_pair(a, b, Config(cluster=(1, 1))) for a, b in NATIVE_PAIRS},
    "nvfp4-pair": trials.native_pair("nvfp4", "nvfp4", Config(cluster=(2, 1), swap_ab=False)),
}


def kinds_for(arch: str) -> dict[str, Kind]:
    return KINDS | (HOPPER_KINDS if arch == "sm_90a" else BLACKWELL_KINDS)
