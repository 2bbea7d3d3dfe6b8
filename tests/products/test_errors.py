"""A mistake that the host can see is named before any launch, and `out` stays as it was."""

import inspect
from dataclasses import dataclass

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime import targets
from cute_kernels.schedulers import Persistent, Scheduler, SplitK, StreamK

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class T:
    """Stands for a tensor on the chip under test."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16


def f32(*shape):
    return T(shape, torch.float32)


class Unfrozen(Scheduler):
    def run(self, space, worker, queue):
        raise AssertionError("it must be refused before it is compiled")


@dataclass(frozen=True)
class Listed(Persistent):
    favourites: object = None


@dataclass
class Leaky:
    slope: float

    def __call__(self, x):
        return x * self.slope


DENSE = {"a": T((16, 256)), "b": T((256, 24)), "out": T((16, 24))}
GROUPED = DENSE | {"b": T((3, 256, 24)), "offs": T((3,), torch.int32)}
IN_FP8 = {"a": T((16, 256), FP8), "b": T((256, 24), FP8)}

GEMM_MISTAKES = [
    ({"b": T((24, 256))}, ValueError, r"K = 256.*w\.mT"),
    ({"b": T((2, 256, 24))}, ValueError, "both be 2-D"),
    ({"a": T((256,))}, ValueError, "both be 2-D"),
    ({"a": T((2, 16, 256)), "b": T((3, 256, 24))}, ValueError, "b must hold 2"),
    ({"a": [[1.0]]}, TypeError, "a must be a tensor"),
    ({"b": None}, TypeError, "b must be a tensor"),
    ({"b": T((256, 24), torch.float16)}, TypeError, r"b\.to\(a\.dtype\)"),
    ({"a": T((16, 256), torch.int8)}, TypeError, "a must be bfloat16"),
    ({"a": f32(16, 256), "b": f32(256, 24)}, TypeError, "allow_tf32"),
    ({"b": torch.empty(256, 24, dtype=torch.bfloat16, device="meta")}, ValueError, r"b\.to\(a\.device\)"),
    ({"out": T((24, 16))}, ValueError, r"out must have shape \(16, 24\)"),
    ({"out": T((16, 24), FP8)}, TypeError, "out must be torch.bfloat16"),
    ({"out_dtype": torch.float32}, TypeError, "out_dtype is torch.float32 but out"),
    ({"out": None, "out_dtype": torch.int32}, TypeError, "out_dtype must be"),
    ({"c": T((16, 23)), "beta": 1.0}, ValueError, r"c must have shape \(16, 24\)"),
    ({"c": T((16, 24), torch.int32), "beta": 1.0}, TypeError, "c must be"),
    ({"beta": 1.0}, ValueError, "beta multiplies c, and there is none"),
    ({"beta": f32(1)}, ValueError, "beta multiplies c, and there is none"),
    ({"alpha": "2"}, TypeError, "alpha must be a float"),
    ({"alpha": T((1,))}, TypeError, "alpha must be torch.float32"),
    ({"bias": T((16,))}, ValueError, r"bias must have shape \(24,\)"),
    ({"activation": "tanh"}, ValueError, "activation must be one of.*relu"),
    ({"activation": ["relu"]}, ValueError, "activation must be one of.*relu"),
    ({"activation": torch.nn.functional.gelu}, TypeError, "activation.*torch cannot run.*gelu"),
    ({"activation": torch.nn.SiLU()}, TypeError, "activation.*torch cannot run.*silu"),
    ({"activation": Leaky(0.1)}, TypeError, "activation.*Leaky.*frozen=True"),
    ({"activation": "swiglu", "b": T((256, 23))}, ValueError, "must be even"),
    ({"activation": "swiglu"}, ValueError, r"out must have shape \(16, 12\)"),
    ({"scale_a": f32()}, TypeError, "for FP8"),
    (IN_FP8 | {"scale_a": f32(16)}, ValueError, r"scale_a must have shape .*\(16, 1\).*\(16, 2\)"),
    (IN_FP8 | {"scale_b": T((1, 24))}, TypeError, "scale_b must be torch.float32"),
    (IN_FP8 | {"scale_a": f32(16, 2)}, ValueError, r"pairs.*\(2, 1\)"),
    ({"scheduler": StreamK}, TypeError, r"instance.*StreamK\(\)"),
    ({"scheduler": Unfrozen()}, TypeError, "frozen=True"),
    ({"scheduler": Listed(favourites=[1])}, TypeError, "scheduler.*use tuples"),
    ({"scheduler": Persistent(band=2**32)}, ValueError, "band is 4294967296, and the limit"),
    ({"scheduler": StreamK(), "config": ck.Config(batch_invariant=True)}, ValueError, "use SplitK"),
    ({"config": {"tile": (128, 128, 64)}}, TypeError, "config must be"),
    ({"config": ck.Config(tile=(128, 128, 48))}, ValueError, r"nearest valid.*\(128, 128, 64\)"),
    ({"config": ck.Config(tile=(512, 512, 64))}, ValueError, "nearest valid"),
    ({"config": ck.Config(cluster=(3, 1))}, ValueError, "nearest valid.*cluster="),
    ({"config": ck.Config(cluster=(2, 1), sm_count=1)}, ValueError, "does not fit on 1 SM"),
    ({"config": ck.Config(stages=99)}, ValueError, "fit in shared memory"),
    ({"transpose_b": True}, TypeError, "transpose_b"),
]
GROUPED_MISTAKES = [
    ({"offs": None}, ValueError, "offs is needed.*cumsum"),
    ({"offs": [4, 8, 16]}, TypeError, "offs must be a tensor"),
    ({"offs": f32(3)}, TypeError, "offs must be torch.int32 or torch.int64"),
    ({"offs": T((4,), torch.int32)}, ValueError, "each of the 3 groups"),
    ({"offs": T((3, 1), torch.int32)}, ValueError, "offs must be 1-D"),
    ({"offs": torch.empty(3, dtype=torch.int32, device="meta")}, ValueError, r"offs\.to\(a\.device\)"),
    ({"a": T((3, 16, 256))}, ValueError, "offs has nothing to cut"),
    ({"counts": T((3,), torch.int32)}, ValueError, "counts needs a 3-D a"),
    ({"gather": f32(16)}, TypeError, "gather must be torch.int32"),
    ({"a": T((3, 16, 256)), "b": T((256, 24)), "gather": T((16,), torch.int32)}, ValueError, "gather needs"),
    ({"beta": f32(2), "c": T((16, 24))}, ValueError, r"beta must have shape .*\(3,\)"),
    (
        IN_FP8 | {"a": T((3, 256), FP8), "b": T((3, 256, 24), FP8), "out": None, "scale_a": f32(3)},
        ValueError,
        r"scale_a has shape \(3,\).*\(3, 1\) .*row.*\(3, 1, 1\) .*group",
    ),
    (
        IN_FP8 | {"b": T((3, 256, 3), FP8), "out": None, "scale_b": f32(3)},
        ValueError,
        r"scale_b .*\(1, 3\) .*column",
    ),
    ({"bias": T((2, 24))}, ValueError, r"\(24,\) or \(3, 24\)"),
    (
        IN_FP8 | {"a": T((3, 16, 256), FP8), "scale_a": f32(16, 2), "scale_b": f32(2, 1)},
        ValueError,
        r"offs cuts N.*\(2, 24\)",
    ),
]


def _assert_refused(chip, function, arguments, error, message):
    arguments = {
        name: chip.nans(*x.shape, dtype=x.dtype) if isinstance(x, T) else x for name, x in arguments.items()
    }
    with pytest.raises(error, match=message):
        function(**arguments)
    if arguments["out"] is not None:
        assert (arguments["out"].view(torch.uint8) == 0xFF).all()
    assert not (chip.simulated and chip.simulator.launches)


@pytest.mark.parametrize(("changes", "error", "message"), GEMM_MISTAKES)
def test_gemm(chip, changes, error, message):
    _assert_refused(chip, ck.gemm, DENSE | changes, error, message)


@pytest.mark.parametrize(("changes", "error", "message"), GROUPED_MISTAKES)
def test_grouped_mm(chip, changes, error, message):
    _assert_refused(chip, ck.grouped_mm, GROUPED | changes, error, message)


@pytest.mark.parametrize(
    ("function", "keyword", "advice"),
    [
        (ck.gemm, "activaton", "the nearest is 'activation'"),
        (ck.gemm, "offs", "that is for grouped_mm"),
        (ck.grouped_gemm, "precision", "that is for gemm and grouped_mm"),
        (ck.gemm, "grouped", "the nearest is"),
        (ck.gemm, "trans_b", "a transpose is a view"),
        (ck.grouped_mm, "offsets", "the nearest is 'offs'"),
        (ck.grouped_mm, "sm_count", r"pass config=Config\(sm_count="),
        (ck.grouped_gemm, "output_dtype", "the nearest is 'out_dtype'"),
    ],
)
def test_a_wrong_keyword(function, keyword, advice):
    a = torch.ones(16, 16, dtype=torch.bfloat16)
    with pytest.raises(TypeError, match=f"^{function.__name__} has no option '{keyword}': {advice}"):
        function(a, a, alpha=2.0, **{keyword: 1})


def test_an_output_that_overlaps_itself(chip):
    out = chip.nans(1, 24).expand(16, 24)
    _assert_refused(chip, ck.gemm, DENSE | {"out": out}, ValueError, "share memory")


def _freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (torch._neg_view, ValueError, r"c\S*\.resolve_neg"),
        (torch.Tensor.to_sparse, TypeError, r"c\S*\.to_dense"),
        (_freed, ValueError, r"c\S* has no memory"),
    ],
)
@pytest.mark.parametrize("lists", [False, True])
def test_a_tensor_whose_memory_does_not_hold_its_values(spoil, error, message, lists):
    def multiply(c):
        return ck.grouped_gemm([a], [a], c=[c], beta=1.0) if lists else ck.gemm(a, a, c=c, beta=1.0)

    a, target = torch.ones(16, 16, dtype=torch.bfloat16), targets.Dry("sm_90a", 4, compile=False)
    target.device = a.device
    with targets.use(target):
        multiply(a)  # its plan must not serve the next call
        with pytest.raises(error, match=message):
            multiply(spoil(a))
    assert len(target.choices) == 1


def test_vmap(simulated):
    a = simulated.ones(2, 16, 16)
    with pytest.raises(TypeError, match=r"a has no memory.*vmap"):
        torch.vmap(ck.gemm)(a, a)


@pytest.mark.parametrize("sm_count", [0, -1, 1.5, "132"])
def test_a_dry_run_needs_some_sms(sm_count):
    with pytest.raises((TypeError, ValueError), match="sm_count must be"), ck.dry_run(sm_count=sm_count):
        pass


def test_partial_sums_have_a_limit():
    a = torch.empty(2**14, 2**14, dtype=torch.bfloat16, device="meta")
    with ck.dry_run(compile=False), pytest.raises(ValueError, match="limit is 16 GiB: use fewer splits"):
        ck.gemm(a, a, scheduler=SplitK(64))


def test_a_call_that_was_planned_is_refused_once_tf32_is_off(chip, tf32):
    a, b = chip.ones(16, 8, dtype=torch.float32), chip.ones(8, 16, dtype=torch.float32)
    ck.gemm(a, b)
    torch.backends.cuda.matmul.allow_tf32 = False
    with pytest.raises(TypeError, match="allow_tf32"):
        ck.gemm(a, b)


def test_cpu_tensors_outside_the_simulator():
    a = torch.ones(16, 16, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"a\.cuda\(\).*simulate"):
        ck.gemm(a, a)


@pytest.mark.parametrize(
    ("kind", "fields", "error", "message"),
    [
        (ck.Config, {"tile": (128, 128)}, ValueError, "tile must be 3 ints"),
        (ck.Config, {"tile": (128, 0, 64)}, ValueError, "at least 1"),
        (ck.Config, {"cluster": 2}, ValueError, "cluster must be 2 ints"),
        (ck.Config, {"sm_count": 0}, ValueError, "sm_count must be at least 1"),
        (ck.Config, {"avg_m": 1.5}, TypeError, "avg_m must be an int"),
        (ck.Config, {"pingpong": "yes"}, TypeError, "pingpong must be True or False"),
        (ck.Config, {"fast_accum": "false"}, TypeError, "fast_accum must be True or False"),
        (SplitK, {"splits": 0}, ValueError, "splits must be at least 1"),
        (Persistent, {"order": "k"}, ValueError, "order must be"),
    ],
)
def test_options_check_themselves(kind, fields, error, message):
    with pytest.raises(error, match=message):
        kind(**fields)


@pytest.mark.parametrize("function", [ck.gemm, ck.grouped_mm, ck.grouped_gemm])
def test_help_shows_every_option_with_its_default(function):
    parameters = inspect.signature(function).parameters
    defaults = {"alpha": 1.0} | dict.fromkeys(
        ["c", "beta", "bias", "activation", "scale_a", "scale_b", "out", "out_dtype", "scheduler", "config"]
    )
    assert {name: parameters[name].default for name in defaults} == defaults
    assert all(f"{name}: " in ck.gemm.__doc__ for name in defaults)
