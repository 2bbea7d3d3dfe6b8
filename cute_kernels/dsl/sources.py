"""The text of the code that is compiled, as it was when it was first read.

The DSL reads a function's file when it first traces the function, which may be hours after the import. An
edit or an upgrade in between would mix two versions, and cache the result under the key of one.
"""

import contextlib
import hashlib
import importlib.util
import linecache
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_COMPILED_IN = (
    "schedulers/**/*.py",
    "device/*.py",
    "hopper/*.py",
    "blackwell/*.py",
    "moe/kernels.py",
    "jit.py",
)


def _read_library() -> dict[Path, bytes]:
    return {file: file.read_bytes() for pattern in _COMPILED_IN for file in sorted(_ROOT.glob(pattern))}


_library = _read_library()
_lines = {str(file): importlib.util.decode_source(x).splitlines(True) for file, x in _library.items()}

LIBRARY_DIGEST = hashlib.sha256(b"\0".join(_library.values())).hexdigest()


def require_unchanged() -> None:
    """This module is imported before the library's others. Call this after them."""
    if _read_library() != _library:
        raise ImportError(f"the files in {_ROOT} changed while they were being imported: start again")


def remember(file: str) -> None:
    """Keep the text that `inspect` has just read from an author's file."""
    if lines := linecache.getlines(file):
        _lines[file] = lines


@contextlib.contextmanager
def remembered() -> Iterator[None]:
    """Let `inspect` see the kept texts. An entry without a time is never checked against its file."""
    entries = {file: (0, None, lines, file) for file, lines in _lines.items()}
    before = {file: linecache.cache[file] for file in entries if file in linecache.cache}
    linecache.cache.update(entries)
    try:
        yield
    finally:
        for file in entries:
            linecache.cache.pop(file, None)
        linecache.cache.update(before)
