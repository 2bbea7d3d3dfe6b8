"""The decorator that makes an epilogue of a function, and the binding of one to a call's tensors."""

import inspect
import uuid
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from .fields import Declaration, Index, Pair, Read, Reduce, Write, check_pair

DECLARED: weakref.WeakValueDictionary[str, "DeclaredEpilogue"] = weakref.WeakValueDictionary()
"""Every epilogue by its `token`: torch.compile can guard on a string and pass it on, but not an object."""


class BoundEpilogue:
    """An epilogue with a value for each of its `arguments`: what `epilogue=` takes, alone or in a list."""

    __slots__ = ("declared", "values")

    def __init__(self, declared: "DeclaredEpilogue", values: list[Any]) -> None:
        self.declared = declared
        self.values = values


class DeclaredEpilogue:
    """A function with its fields. Call it with their tensors, by name."""

    def __init__(
        self,
        function: Callable[..., Any],
        fields: dict[str, Declaration],
        pair: Pair | None,
        result: bool,
        backward: "DeclaredEpilogue | None",
    ) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.fields = fields
        self.pair = pair
        self.result = result
        self.backward = backward
        self.arguments = [name for name, field in fields.items() if not isinstance(field, Index)]
        self.outputs = [name for name, field in fields.items() if isinstance(field, Write | Reduce)]
        self.scalars = [name for name, field in fields.items() if field == Read("")]
        axes = [getattr(fields[name], "axes", "mn") for name in self.arguments]
        self.with_rows = [index for index, x in enumerate(axes) if x.startswith("m")]  # of the arguments
        self.token = uuid.uuid4().hex
        DECLARED[self.token] = self
        self._expected = set(self.arguments)
        self.__doc__ = function.__doc__

    def __call__(self, /, *unnamed: Any, **tensors: Any) -> BoundEpilogue:
        if unnamed or tensors.keys() != self._expected:
            raise TypeError(f"{self._mismatch(unnamed, tensors)}: call it as {self}")
        return BoundEpilogue(self, [tensors[name] for name in self.arguments])

    def __deepcopy__(self, memo: Any) -> "DeclaredEpilogue":
        return self  # as with a function

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{name}=...' for name in self.arguments)})"

    def _mismatch(self, unnamed: tuple[Any, ...], tensors: dict[str, Any]) -> str:
        if unnamed:
            return f"{self.name} takes its tensors by name"
        if extra := [name for name in tensors if name not in self._expected]:
            return f"{self.name} takes no tensor {', '.join(extra)}"
        return f"{self.name} is missing {', '.join(name for name in self.arguments if name not in tensors)}"


def epilogue(
    *bare: Any,
    pair: Pair | None = None,
    result: bool = True,
    backward: DeclaredEpilogue | None = None,
    **fields: Declaration,
) -> Callable[[Callable[..., Any]], DeclaredEpilogue]:
    """Make an epilogue of a `@cute.jit` function, which handles one element in `Float32`.

    The function takes `x`, and then its inputs by name. It returns its result, or that and a dict of its
    other outputs.

    Args:
        pair: "halves" or "adjacent", if two columns of the product make one of D. The function then starts
            with `gate, up`.
        result: False if there is no D. The function then returns only the dict.
        backward: An epilogue that gives the gradient of `x`. Its own `x` is the gradient of the result.
            It may read this one's fields by their names, and this one's `x` as `saved`.
        fields: A `Read`, `Index`, `Write` or `Reduce` for each input and output.
    """
    if bare:
        raise TypeError("epilogue takes only keywords: write @epilogue(), with the parentheses")
    check_pair(pair)
    if not isinstance(result, bool):
        raise TypeError(f"result must be True or False, not {result!r}: give a field another name")
    if not (backward is None or isinstance(backward, DeclaredEpilogue)):
        raise TypeError(f"backward must be a function with @epilogue(...), not {backward!r}")
    for name, field in fields.items():
        if not isinstance(field, Declaration):
            raise TypeError(f"{name} must be a Read(...), Index(...), Write() or Reduce(...), not {field!r}")
    if not result and not any(isinstance(field, Write | Reduce) for field in fields.values()):
        raise ValueError("with result=False, an epilogue needs a Write or a Reduce: it would store nothing")

    def declare(function: Callable[..., Any]) -> DeclaredEpilogue:
        inputs = [name for name, field in fields.items() if isinstance(field, Read | Index)]
        _check_function(function, ["gate", "up"] if pair else ["x"], inputs)
        return DeclaredEpilogue(function, fields, pair, result, backward)

    return declare


def _check_function(function: Any, leading: list[str], inputs: list[str]) -> None:
    hashable = isinstance(function, Hashable)
    if not (callable(function) and hashable) or isinstance(function, DeclaredEpilogue):
        raise TypeError(f"@epilogue(...) must stand above a @cute.jit function, not {function!r}")
    if str(getattr(function, "__module__", "")).partition(".")[0] == "torch":
        raise TypeError(f"an epilogue is compiled into the kernel, where torch's {function!r} cannot run")
    try:
        signature = inspect.signature(function)
    except ValueError:  # it does not tell
        return
    try:
        signature.bind(*leading, **dict.fromkeys(inputs))
    except TypeError as error:
        name = getattr(function, "__name__", "the function")
        raise TypeError(
            f"{name} must take ({', '.join([*leading, *inputs])}), as its declaration says: {error}"
        ) from None
