"""The model's arithmetic, in the forms that numpy runs fastest.

Arrays are float32. Their axes are the kind of group, the value of M, and the kernel.
"""

import functools

import numpy as np

Array = np.ndarray

_RATIOS = 2**14  # in the table of a soft maximum


def floats(values: object) -> Array:
    return np.asarray(values, np.float32)


def over_kinds(operation: np.ufunc, values: Array) -> Array:
    """Reduce the first axis, and keep it."""
    return values if len(values) == 1 else operation.reduce(values, keepdims=True)


def divides(divisor: Array, whole_number: Array) -> Array:
    quotient = whole_number / divisor
    return quotient == np.floor(quotient)


def power(base: Array, exponent: float) -> Array:
    return np.exp(exponent * np.log(base))


def soft_maximum(sharpness: float, one: Array, other: Array) -> Array:
    """The p-norm of two values, for p = `sharpness`. For a single p it is looked up, to five digits."""
    larger = np.maximum(one, other) + 1e-9
    ratio = np.minimum(one, other) / larger
    if isinstance(sharpness, Array):
        return larger * (1 + ratio.clip(0, 1) ** sharpness) ** (1 / sharpness)
    return larger * _norms(sharpness).take((ratio * _RATIOS).astype(np.intp), mode="clip")


@functools.lru_cache(maxsize=16)
def _norms(sharpness: float) -> Array:
    return floats((1 + ((np.arange(_RATIOS) + 0.5) / _RATIOS) ** sharpness) ** (1 / float(sharpness)))
