"""The text of the library's code, as it was when it was imported.

The DSL reads a function's file when it first traces the function, which may be hours after the import. An
edit or an upgrade in between would mix two versions, and cache the result under the key of one.
"""

import contextlib
import io
import linecache
from collections.abc import Iterator, Mapping

_lines: dict[str, list[str]] = {}


def remember(texts: Mapping[str, str]) -> None:
    """Keep the text of each of these files, for every later compile."""
    _lines.update({file: io.StringIO(text).readlines() for file, text in texts.items() if text})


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
