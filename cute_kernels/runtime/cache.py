"""The disk cache of compiled kernels. A failure to read or write it only costs a compile."""

import contextlib
import hashlib
import io
import os
import re
import stat
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

_SUFFIX = ".kernel"
_KEYED = r"[0-9a-f]{32}\.kernel"  # an entry's name, with a key from `key_of`
_PATIENCE_S = 120  # for another process that is compiling the same kernel


class Binary(NamedTuple):
    launcher: bytes  # an object file with the TVM-FFI entry point and the cubin inside
    ptx: bytes
    cubin: bytes
    dynamic_smem: bytes = b""  # of the first launch, in decimal digits. Empty if it is not a constant


def directory() -> Path:
    if named := os.environ.get("CUTE_KERNELS_CACHE_DIR"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cute-kernels"


def entries() -> list[Path]:
    """Those that `write` made, damaged ones included. The folder may hold other people's files too."""
    return [path for path in _files(f"*{_SUFFIX}") if re.fullmatch(_KEYED, path.name) or _is_signed(path)]


def clear() -> None:
    """Remove every entry, with its lock and whatever a killed process left half written."""
    litter = [path for path in _files("*") if re.fullmatch(rf"{_KEYED}\.(lock|\w+\.draft)", path.name)]
    for path in entries() + litter:
        path.unlink(missing_ok=True)


def key_of(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()[:32]


def read(key: str) -> Binary | None:
    """None for an entry that is missing, damaged (a zip file has checksums) or not safe to run."""
    try:
        with open(directory() / (key + _SUFFIX), "rb") as file:
            if not _trusted(os.fstat(file.fileno())):
                return None
            with zipfile.ZipFile(file) as archive:
                return Binary(*map(archive.read, Binary._fields)) if archive.comment == key.encode() else None
    except Exception:  # damage surfaces as many kinds of error
        return None


def write(key: str, binary: Binary) -> None:
    """Readers see the whole entry or none."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:  # not compressed: inflating would slow each load by a third
        archive.comment = key.encode()
        for name, data in binary._asdict().items():
            archive.writestr(name, data)
    try:
        handle, name = tempfile.mkstemp(prefix=f"{key}{_SUFFIX}.", suffix=".draft", dir=_private_directory())
        try:
            with open(handle, "wb") as draft:
                draft.write(buffer.getvalue())
            os.replace(name, directory() / (key + _SUFFIX))
        finally:
            Path(name).unlink(missing_ok=True)
    except OSError as error:
        warnings.warn(f"kernels are not being cached in {directory()}: {error.strerror}", stacklevel=1)


@contextlib.contextmanager
def building(key: str) -> Iterator[None]:
    """Let one process build an entry while the others wait. Without the lock, each builds its own."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a timeout is one too
            stack.enter_context(filelock.FileLock(_private_directory() / f"{key}{_SUFFIX}.lock", _PATIENCE_S))
        yield


def _files(pattern: str) -> list[Path]:
    return sorted(path for path in directory().glob(pattern) if path.is_file() and not path.is_symlink())


def _is_signed(path: Path) -> bool:
    """Whether a file is an archive that carries its own name as its key."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == os.fsencode(path.stem) and archive.namelist() == list(Binary._fields)
    except Exception:  # as in `read`
        return False


def _private_directory() -> Path:
    directory().mkdir(0o700, parents=True, exist_ok=True)
    return directory()


def _trusted(status: os.stat_result) -> bool:
    """An entry is code: run only what nobody but this user, or root, can have written."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
