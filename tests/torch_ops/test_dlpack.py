"""Arrays of other libraries: no copy, and the right order between streams."""

import gc
import os
import time

import numpy as np
import pytest
import torch
from support import assert_exact, reference

import cute_kernels as ck
from cute_kernels.epilogues import add_residual
from cute_kernels.frontend import plan

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

SIZE = 256
DELAY_CYCLES = 200_000_000  # about 0.1 s, far longer than the host needs to queue the rest


@pytest.fixture
def addresses(monkeypatch):
    """Where the operands of each product lay."""
    seen, run = [], plan.CallPlan.run

    def spy(self, call):
        seen.append((call.a.data_ptr(), call.b.data_ptr()))
        return run(self, call)

    monkeypatch.setattr(plan.CallPlan, "run", spy)
    return seen


def test_numpy_arrays_in_any_argument(simulated, addresses):
    a, b, out = (simulated.integers(*s, dtype=torch.float16) for s in ((24, 16), (3, 16, 32), (24, 32)))
    offs = simulated.indices([5, 5, 19])
    expected, given = reference(a, b, offs=offs, out=out), out.numpy()
    assert ck.grouped_mm(a.numpy(), b.numpy(), offs=offs.numpy(), out=given) is given
    assert_exact(out, expected)
    assert_exact(ck.grouped_mm(a, b.numpy(), offs=offs), reference(a, b, offs=offs))
    assert addresses == [(a.data_ptr(), b.data_ptr())] * 2


def test_numpy_arrays_in_an_epilogue(simulated):
    a, residual = (simulated.integers(16, 16, dtype=torch.float16) for _ in range(2))
    squares, expected = np.zeros(16, np.float32), a.double() @ a.double() + residual.flip(0)
    assert_exact(
        ck.gemm(a, a, epilogue=add_residual(residual=residual.numpy()[::-1], squares=squares)), expected
    )
    assert_exact(torch.from_numpy(squares), expected.square().sum(1))
    for wrong, message in [
        (np.frombuffer(bytes(64), np.float32), "is read-only"),
        (squares[::-1], "has neg"),
    ]:
        with pytest.raises(ValueError, match=f"squares of add_residual {message}"):
            ck.gemm(a, a, epilogue=add_residual(residual=residual, squares=wrong))


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_arrays_on_a_gpu_in_an_epilogue(gpu, library):
    arrays, a = pytest.importorskip(library), gpu.ones(SIZE, SIZE, dtype=torch.float16)
    residual, squares = arrays.full((SIZE, SIZE), -254, arrays.float16), arrays.zeros(SIZE, arrays.float32)
    if library != "cupy":
        with pytest.raises(TypeError, match="squares of add_residual is a JAX array"):
            ck.gemm(a, a, epilogue=add_residual(residual=residual, squares=squares))
        squares = gpu.nans(SIZE, dtype=torch.float32)
    d = ck.gemm(a, a, epilogue=add_residual(residual=residual, squares=squares))
    assert (squares == 4 * SIZE).all() and (d == 2).all()


def test_negative_strides(simulated):
    a, b = (simulated.integers(16, 16, dtype=torch.float16) for _ in range(2))
    assert_exact(ck.gemm(a.numpy()[::-1], b), reference(a.flip(0), b))
    with pytest.raises(ValueError, match="out has negative strides"):
        ck.gemm(a, b, out=np.empty((16, 16), np.float16)[::-1])


def test_arrays_that_cannot_be_written_or_exported(simulated):
    a = simulated.ones(16, 16, dtype=torch.float16)
    with pytest.raises(ValueError, match="out is read-only"):
        ck.gemm(a, a, out=np.frombuffer(bytes(512), np.float16).reshape(16, 16))
    with pytest.raises(TypeError, match="b cannot be passed through DLPack"):
        ck.gemm(a, np.ones((16, 16), ">f2"))


class Bare:
    """An array with nothing but DLPack's two methods. `forced` replace the consumer's options."""

    def __init__(self, array, **forced):
        self._array, self._forced = array, forced

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options | self._forced)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def off_alignment(tensor):
    array = np.frombuffer(bytearray(tensor.nbytes + 1), np.float16, offset=1).reshape(tensor.shape)
    array[:] = tensor.numpy()
    return array


versioned = pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs DLPack 1")


@versioned
def test_what_cannot_be_read_where_it_lies_is_copied(simulated):
    a, bias = (simulated.integers(*shape, dtype=torch.float16) for shape in ((16, 16), (16,)))
    for wrap in (np.asarray, Bare):
        result = ck.gemm(wrap(a.numpy()[::-1]), wrap(off_alignment(a)), bias=wrap(off_alignment(bias)))
        assert_exact(result, reference(a.flip(0), a, bias=bias))
    assert_exact(ck.gemm(Bare(a.numpy(), max_version=None), a), reference(a, a))


@versioned
def test_an_export_that_cannot_take_the_result_is_refused(simulated):
    a = simulated.ones(16, 16, dtype=torch.float16)
    blank = np.zeros((16, 16), np.float16)
    for out, message in [
        (Bare(np.frombuffer(bytes(512), np.float16).reshape(16, 16)), "out is read-only"),
        (Bare(blank, copy=True), "out exports a copy"),
        (Bare(blank[::-1]), "out has negative strides"),
        (Bare(blank[::-1], max_version=None), "out has negative strides"),
        (off_alignment(a), "out must start on a multiple of its elements' 2 bytes"),
        (torch.from_numpy(off_alignment(a)), "out must start on a multiple of its elements' 2 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            ck.gemm(a, a, out=out)
    assert not simulated.simulator.launches


def test_cupy_work_before_and_after_is_in_order(gpu, addresses):
    cupy = pytest.importorskip("cupy")
    theirs, ours = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
    with theirs, torch.cuda.stream(ours):
        a, b, out, seen = (cupy.ones((SIZE, SIZE), cupy.float16) for _ in range(4))
        # The first round loads every kernel, which may synchronise. Then each stream in turn is late.
        for value, late in enumerate([ours, torch.cuda.ExternalStream(theirs.ptr), ours], start=1):
            torch.cuda.synchronize()
            with torch.cuda.stream(late):
                torch.cuda._sleep(DELAY_CYCLES)
            a.fill(value)
            assert ck.gemm(a, b, out=out) is out
            a.fill(-1)
            cupy.copyto(seen, out)
            assert (seen.get() == value * SIZE).all()
    assert set(addresses) == {(a.data.ptr, b.data.ptr)}


def test_a_jax_array_is_read_after_it_is_made_and_before_it_is_reused(gpu, addresses):
    jax = pytest.importorskip("jax")
    jnp = jax.numpy

    @jax.jit
    def slowly(start):
        """Counts 2,000 up from `start`, in passes over 64 MiB."""
        counted = jax.lax.fori_loop(0, 2000, lambda _, x: x[::-1] + 1, jnp.full((4096, 4096), start))
        return counted[:SIZE, :SIZE].astype(jnp.float16)

    b = jnp.ones((SIZE, SIZE), jnp.float16)
    with torch.cuda.stream(torch.cuda.Stream()):
        for value, delay in ((1, 0), (2, 0), (3, 5 * DELAY_CYCLES)):
            torch.cuda._sleep(delay)
            a = slowly(value - 2000.0)
            result = ck.gemm(a, b)
            assert addresses[-1] == (a.unsafe_buffer_pointer(), b.unsafe_buffer_pointer())
            del a
            jax.block_until_ready([jnp.full((SIZE, SIZE), -1, jnp.float16) for _ in range(8)])
            assert (result == value * SIZE).all()
        assert (np.asarray(jax.dlpack.from_dlpack(result)) == 3 * SIZE).all()
    with pytest.raises(TypeError, match="out is a JAX array"):
        ck.gemm(b, b, out=b)


def test_an_array_is_kept_during_its_launch_and_no_longer(gpu):
    cupy = pytest.importorskip("cupy")
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        a, b = cupy.ones((SIZE, SIZE), cupy.float16), gpu.ones(SIZE, SIZE, dtype=torch.float16)
    ck.gemm(a, b)
    torch.cuda._sleep(5 * DELAY_CYCLES)
    result = ck.gemm(a, b)
    del a
    time.sleep(0.05)
    assert pool.used_bytes() > 0
    assert (result == SIZE).all()
    deadline = time.monotonic() + 10
    while pool.used_bytes() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert pool.used_bytes() == 0


def test_an_array_that_is_being_kept_does_not_end_a_capture(gpu):
    a = gpu.ones(SIZE, SIZE, dtype=torch.float16)
    expected, graph = ck.gemm(a, a), torch.cuda.CUDAGraph()
    gc.collect()  # as `torch.cuda.graph` does: freeing another test's CuPy pool would end the capture
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # the second is first waited for during the capture
            torch.cuda._sleep(DELAY_CYCLES)
            ck.gemm(Bare(a), a)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        time.sleep(1)
        result = ck.gemm(a, a)
        graph.capture_end()
    graph.replay()
    assert_exact(result, expected)


def test_another_library_may_read_its_out_at_once(gpu):
    a, out = gpu.ones(SIZE, SIZE, dtype=torch.float16), gpu.nans(SIZE, SIZE, dtype=torch.float16)
    ck.gemm(a, a, out=torch.empty_like(out))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        ck.gemm(a, a, out=Bare(out))
    assert (out == SIZE).all()
