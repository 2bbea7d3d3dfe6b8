"""Keeps a user's text, such as a case's name, as text on a terminal, in Markdown, in XML and in CSV."""

import html
import re

# Controls, line breaks, changes of direction, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # _ means nothing inside a word
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_STARTS_AS_TEXT = re.compile(r"[^\W\d_]|\d+x")  # a letter, or a shape such as 128x256
_VALUE = re.compile(rf"(true|false)\s*|({_MONTHS})[a-z]*[\s./-]*\d[\d\s,./-]*", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def printable(words: str) -> str:
    """One line, with Python's escape for each character that would not show as itself."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), words)


def markdown(words: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(words))


def markdown_code(words: str) -> str:
    """A code span, whose fence is longer than any run of backticks inside it."""
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    margin = " " * (len(fence) > 1 or not words)
    return f"{fence}{margin}{printable(words)}{margin}{fence}"


def xml(words: str) -> str:
    return html.escape(printable(words))


def cell(words: str) -> str:
    """With an apostrophe before anything that a spreadsheet might take for a formula, a number or a date."""
    words = printable(words)
    is_text = not words or (_STARTS_AS_TEXT.match(words) and not _VALUE.fullmatch(words))
    return words if is_text else f"'{words}"


def explain(error: BaseException) -> str:
    """An exception in one line, without the colours that the DSL gives its own."""
    return f"{type(error).__name__}: {' '.join(_COLOUR.sub('', str(error)).split())[:400]}"
