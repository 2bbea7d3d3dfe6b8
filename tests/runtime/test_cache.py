"""The kernel cache: what is compiled again and what is not, and what may go wrong with its folder."""

import concurrent.futures
import errno
import importlib.util
import multiprocessing
import os
import signal
import stat
import tempfile

import pytest
from support import ARCHES, Case, Chip, Size, multiply
from support.candidates import meta_arguments
from support.compiles import Compiles

import cute_kernels as ck
from cute_kernels.runtime import cache, jit

pytestmark = pytest.mark.simulated

SCHEDULER_FILE = """
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cute_kernels.schedulers import Scheduler, Work


def position(index, space):
    return {position}


@dataclass(frozen=True)
class Mine(Scheduler):
    unroll: int = 1

    @cute.jit
    def run(self, space, worker, queue):
        for index in cutlass.range(worker.index, space.tiles, worker.count, unroll=self.unroll):
            queue.push(Work.whole(space.tile({index})))
"""


def check_a_product(out_dtype="bf16", **changes):
    case = Case(form="pingpong", out_dtype=out_dtype)
    with ck.sim.simulate("sm_90a") as simulator:
        case.check(Chip("cpu", "sm_90a", 4, simulator), Size(24, 40, 72), **changes)


def compiles_after_a_restart(folder=None, **changes):
    """Check a product with nothing cached in memory, and count what had to be compiled for it."""
    if folder is not None:
        os.environ["CUTE_KERNELS_CACHE_DIR"] = str(folder)
    jit._binaries.clear()
    with Compiles() as compiles:
        check_a_product(**changes)
    return compiles.count


def die_before_publishing(folder):
    os.replace = lambda *paths: signal.raise_signal(signal.SIGKILL)
    compiles_after_a_restart(folder)


@pytest.fixture
def processes():
    """Starts processes that have imported the package, and have compiled nothing."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["cute_kernels"])
    return context


@pytest.mark.slow
def test_a_second_process_compiles_nothing(cold_cache):
    assert compiles_after_a_restart() == 1
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(compiles_after_a_restart, cold_cache).result() == 0


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("geometry", ["dense", "ragged-m"])
def test_a_shortlist_of_kernels_serve_every_m(arch, geometry):
    case = Case(geometry, scheduler=None, form=None, out=None)
    call = meta_arguments(case, arch, Size(4096, 4096, 4096, (0,) * 8))
    with ck.dry_run(arch, compile=False) as choices:
        for m in [*range(1, 66), *range(80, 4097, 16)]:
            multiply(**call | {"a": call["a"][:m]})
    assert len({choice.spec for choice in choices}) <= 10


@pytest.mark.slow
def test_eight_cold_processes_compile_once_between_them(cold_cache, processes):
    with concurrent.futures.ProcessPoolExecutor(8, processes, max_tasks_per_child=1) as pool:
        assert sum(pool.map(compiles_after_a_restart, [cold_cache] * 8)) == 1
    assert len(cache.entries()) == 1


def test_cold_threads_compile_each_kernel_once(cold_cache):
    with Compiles() as compiles, concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(check_a_product, ["bf16", "fp16"] * 3))
    assert compiles.count == 2


@pytest.mark.slow
def test_a_writer_that_is_killed_leaves_no_entry_and_no_lock(cold_cache, processes):
    writer = processes.Process(target=die_before_publishing, args=(cold_cache,))
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    assert cache.entries() == []
    assert [compiles_after_a_restart(), compiles_after_a_restart()] == [1, 0]
    cache.clear()
    assert list(cold_cache.iterdir()) == []


@pytest.mark.slow
def test_a_damaged_entry_is_compiled_again_and_replaced(cold_cache):
    compiles_after_a_restart()
    (entry,) = cache.entries()
    whole = entry.read_bytes()
    middle = len(whole) // 2
    # One bit could be among those that a zip file ignores, and leave the contents whole.
    flipped = bytes(byte ^ (middle <= place < middle + 64) for place, byte in enumerate(whole))
    for damaged in (b"", whole[:middle], flipped):
        entry.write_bytes(damaged)
        assert [compiles_after_a_restart(), compiles_after_a_restart()] == [1, 0]


def test_no_flipped_bit_changes_what_is_read(cold_cache):
    binary = cache.Binary(b"a launcher", b"its PTX", b"its cubin")
    cache.write("key", binary)
    (entry,) = cache.entries()
    whole, results = entry.read_bytes(), set()
    for bit in range(8 * len(whole)):
        entry.write_bytes((int.from_bytes(whole, "little") ^ 1 << bit).to_bytes(len(whole), "little"))
        results.add(cache.read("key"))
    assert results == {None, binary}


def test_an_entry_under_another_key_is_not_used(cold_cache):
    cache.write("one", cache.Binary(b"launcher", b"ptx", b"cubin"))
    (entry,) = cache.entries()
    entry.with_stem("two").write_bytes(entry.read_bytes())
    assert cache.read("one").ptx == b"ptx"
    assert cache.read("two") is None


def test_the_folder_is_private_and_what_others_could_write_is_not_run(cold_cache):
    cache.write("key", cache.Binary(b"launcher", b"ptx", b"cubin"))
    (entry,) = cache.entries()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cold_cache, entry)] == [0o700, 0o600]
    for mode in (0o620, 0o602):
        entry.chmod(mode)
        assert cache.read("key") is None


@pytest.mark.parametrize(
    ("module", "function", "code"), [(tempfile, "mkstemp", errno.EROFS), (os, "replace", errno.ENOSPC)]
)
def test_a_read_only_or_full_folder_costs_only_a_warning(cold_cache, monkeypatch, module, function, code):
    real = getattr(module, function)

    def refuse(*arguments, **options):
        if str(cold_cache) in str((arguments, options)):
            raise OSError(code, os.strerror(code))
        return real(*arguments, **options)

    monkeypatch.setattr(module, function, refuse)
    with pytest.warns(UserWarning, match=f"not being cached.*{os.strerror(code)}"):
        check_a_product()
    assert [path for path in cold_cache.iterdir() if path.suffix != ".lock"] == []


def test_a_folder_that_cannot_be_made_costs_only_a_warning(cold_cache):
    cold_cache.write_text("a file in its place")
    with pytest.warns(UserWarning, match="not being cached"):
        check_a_product()


def test_the_default_folder_is_under_xdg_cache_home(monkeypatch, tmp_path):
    monkeypatch.delenv("CUTE_KERNELS_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() == tmp_path / "cute-kernels"


@pytest.mark.slow
def test_an_authors_scheduler_is_compiled_again_when_its_source_or_fields_change(cold_cache, tmp_path):
    def compiles(index="position(index, space)", position="index", **fields):
        file = tmp_path / "mine.py"
        file.write_text(SCHEDULER_FILE.format(index=index, position=position))
        spec = importlib.util.spec_from_file_location("mine", file)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return compiles_after_a_restart(scheduler=module.Mine(**fields))

    assert compiles() == 1
    assert compiles() == 0
    assert compiles(unroll=2) == 1
    assert compiles(position="space.tiles - 1 - index") == 1
    assert compiles(index="position(space.tiles - 1 - index, space)") == 1
