"""Split PTX text into kernels, their variables and their instructions."""

import functools
import re
from dataclasses import dataclass, field

from .errors import UnsupportedError

# A kernel that has run is some 10,000 objects, and each full garbage collection visits them all.
KEPT_KERNELS = 32

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:loc|file)\s[^\n]*", re.DOTALL | re.MULTILINE)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{]*)\{")
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|(?P<text>[^;]*);)")
_VARIABLE = re.compile(
    r"\.(?P<space>param|shared|local|global|const)\s+(?:\.align\s+(?P<align>\d+)\s+)?\.[a-z](?P<bits>\d+)\s+"
    r"(?:\.ptr\s+)?(?:\.[a-z]+\s+)??(?:\.align\s+\d+\s+)?(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?"
    r"(?:\s*=\s*\{?(?P<values>[^};]*))?"
)
_REGISTERS = re.compile(r"\.reg\s*(?:\.v(\d)\s*)?\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)", re.DOTALL)
_NAME = re.compile(r"[%\w$]+")


@dataclass(frozen=True)
class Variable:
    """A parameter, or an array in one of the state spaces. Dynamic shared memory has size 0."""

    name: str
    space: str
    size: int
    alignment: int
    initial: bytes


@dataclass
class Scope:
    """The labels and registers that one pair of braces declares."""

    parent: "Scope | None"
    suffix: str
    labels: dict[str, int] = field(default_factory=dict)
    tables: dict[str, list[str]] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)
    vectors: dict[str, int] = field(default_factory=dict)

    def label(self, name: str) -> int:
        return self.parent.label(name) if self.parent and name not in self.labels else self.labels[name]

    def table(self, name: str) -> list[str]:
        return self.parent.table(name) if self.parent and name not in self.tables else self.tables[name]

    def owner(self, name: str) -> "tuple[Scope, int] | None":
        """The scope that declares a register, and the register's width in bits."""
        single = name.partition(".")[0]
        family = single.rstrip("0123456789") + "<"
        scope: Scope | None = self
        while scope:
            if width := scope.widths.get(single) or scope.widths.get(family):
                return scope, width
            scope = scope.parent
        return None


@dataclass(frozen=True)
class Statement:
    """The text of one instruction, and where it stands."""

    text: str
    line: int
    scope: Scope

    def __str__(self) -> str:
        text = re.sub(r"\{([^,}]+,)(?:[^,}]+,){4,}([^,}]+)\}", r"{\1 ...,\2}", " ".join(self.text.split()))
        return f"PTX line {self.line}: " + re.sub(r"[\w$]{40,}(param_\d+)", r"\1", text)


@dataclass(eq=False)
class PtxKernel:
    """One `.entry` of a module."""

    name: str
    target: str
    parameters: list[Variable]
    variables: list[Variable]
    required_block: tuple[int, ...] | None
    statements: list[Statement] = field(default_factory=list)


@functools.lru_cache(maxsize=KEPT_KERNELS)
def parse(ptx: str) -> dict[str, PtxKernel]:
    """The kernels of a PTX module, by name."""
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), ptx)
    target = re.search(r"\.target\s+(\w+)", text)
    entries = list(_ENTRY.finditer(text))
    if not target or not entries:
        raise UnsupportedError(f"not the text of a PTX module with a kernel: {ptx[:80]!r}")
    declarations = re.findall(r"^(?:\.\w+\s+)?\.(?:shared|global|const)\s[^;]*", text, re.MULTILINE)
    kernels = {}
    for entry in entries:
        block = re.search(r"\.reqntid\s+([\d, ]+)", entry[3])
        kernel = kernels[entry[1]] = PtxKernel(
            name=entry[1],
            target=target[1],
            parameters=_variables(entry[2] or ""),
            variables=_variables(";".join(declarations)),
            required_block=(*map(int, block[1].split(",")), 1, 1)[:3] if block else None,
        )
        _parse_body(kernel, text, entry.end())
    return kernels


def _variables(text: str) -> list[Variable]:
    variables = []
    for found in _VARIABLE.finditer(text):
        width = int(found["bits"]) // 8
        count = 1 if found["count"] is None else int(found["count"] or 0)
        values = [int(value, 0) for value in found["values"].split(",")] if found["values"] else []
        initial = b"".join((value % 256**width).to_bytes(width, "little") for value in values)
        alignment = int(found["align"] or width)
        variables.append(Variable(found["name"], found["space"], count * width, alignment, initial))
    return variables


def _parse_body(kernel: PtxKernel, text: str, position: int) -> None:
    scope: Scope | None = Scope(None, "")
    line, label = text.count("\n", 0, position) + 1, ""
    while scope and (found := _STATEMENT.match(text, position)):
        start = found.start(found.lastgroup or 0)
        line += text.count("\n", position, start)
        if found["brace"]:
            scope = Scope(scope, f"@{start}") if found["brace"] == "{" else scope.parent
        elif found["label"]:
            label = found["label"]
            scope.labels[label] = len(kernel.statements)
        elif found["text"].startswith("."):
            _declare(kernel, scope, found["text"], label)
        elif found["text"]:
            kernel.statements.append(Statement(found["text"], line, scope))
        position = found.end()
        line += text.count("\n", start, position)
    kernel.statements.append(Statement("ret", line, Scope(None, "")))


def _declare(kernel: PtxKernel, scope: Scope, text: str, label: str) -> None:
    if registers := _REGISTERS.match(text):
        length, bits, packed, names = registers.groups()
        for name in re.findall(r"[%\w$]+<?", re.sub(r"<\d+>", "<", names)):
            scope.widths[name] = int(bits or 1) * (2 if packed else 1)
            if length:
                scope.vectors[name] = int(length)
    elif text.startswith(".branchtargets"):
        scope.tables[label] = _NAME.findall(text)[1:]
    elif text.startswith(".param"):  # An argument of a call: it lives in a register.
        scope.widths.update({variable.name: 8 * variable.size for variable in _variables(text)})
    elif variables := _variables(text):
        kernel.variables += variables
    elif not text.startswith(".pragma"):
        raise UnsupportedError(f"the directive `{text}` is not simulated")
