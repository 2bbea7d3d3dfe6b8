"""What a kernel was compiled to. Nothing here needs a GPU."""

import importlib.metadata
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from functools import cached_property

from .cache import Binary

_REGISTER_COUNT, _STACK_SIZE = 0x2F, 0x12  # EIATTR_REGCOUNT and EIATTR_MIN_STACK_SIZE, in .nv.info
_SIZED = 4  # the format of an attribute whose value follows its header


class CompiledKernel:
    """The code and the resources of a product's kernel. The code includes that of its reductions."""

    def __init__(self, binary: Binary) -> None:
        self._binary = binary

    def __repr__(self) -> str:
        return f"<CompiledKernel {self.name}>"

    @property
    def name(self) -> str:
        """As a profiler lists it."""
        return min(re.findall(r"\.entry (\w+)", self.ptx), key=lambda name: not name.startswith("ck_gemm"))

    @property
    def ptx(self) -> str:
        return self._binary.ptx.decode().rstrip("\0")

    @property
    def cubin(self) -> bytes:
        return self._binary.cubin

    @cached_property
    def sass(self) -> str:
        return disassemble(self.cubin)

    @property
    def registers(self) -> int:
        """Of each thread, at launch. Warps may then trade them with `setmaxnreg`."""
        return self._attribute(_REGISTER_COUNT)

    @property
    def spills(self) -> int:
        """The bytes of each thread's stack, which holds what did not fit in registers."""
        return self._attribute(_STACK_SIZE)

    @property
    def static_smem(self) -> int:
        """The bytes of shared memory that the cubin declares for each CTA."""
        return sum(size for name, _, size in _sections(self.cubin) if name == f".nv.shared.{self.name}")

    @property
    def dynamic_smem(self) -> int:
        """The bytes of shared memory that the launch asks for, for each CTA."""
        if not self._binary.dynamic_smem:
            raise RuntimeError("this release of CuTe DSL does not show the shared memory of a launch")
        return int(self._binary.dynamic_smem)

    def _attribute(self, wanted: int) -> int:
        """Each has a header of four bytes, and these two then have a function's symbol and a number."""
        at, size = next((at, size) for name, at, size in _sections(self.cubin) if name == ".nv.info")
        end = at + size
        while at < end:
            form, attribute, length = struct.unpack_from("<BBH", self.cubin, at)
            if (
                attribute == wanted
                and _symbol(self.cubin, struct.unpack_from("<I", self.cubin, at + 4)[0]) == self.name
            ):
                return struct.unpack_from("<I", self.cubin, at + 8)[0]
            at += 4 + length * (form == _SIZED)
        raise RuntimeError(f"the cubin of {self.name} lacks the attribute {wanted:#x}")


def disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        done = subprocess.run([_nvdisasm(), "-c", file.name], capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"{done.args[0]} failed, and may be older than the compiler: {done.stderr.strip()}")
    return done.stdout


def _nvdisasm() -> str:
    """From its wheel, or else from the path."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    tool = next((str(file.locate()) for file in files if file.name == "nvdisasm"), shutil.which("nvdisasm"))
    if tool is None:
        raise FileNotFoundError("SASS needs NVIDIA's nvdisasm: pip install 'cute-kernels[sass]'")
    return tool


def _symbol(elf: bytes, index: int) -> str:
    starts = {name: offset for name, offset, _ in _sections(elf)}
    start = starts[".strtab"] + struct.unpack_from("<I", elf, starts[".symtab"] + 24 * index)[0]
    return elf[start : elf.index(0, start)].decode()


def _sections(elf: bytes) -> Iterator[tuple[str, int, int]]:
    """The name, offset and size of each section of a 64-bit ELF file."""
    table, stride, count, of_names = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ", elf, table + index * stride) for index in range(count)]
    for name, offset, size in headers:
        start = headers[of_names][1] + name
        yield elf[start : elf.index(0, start)].decode(), offset, size
