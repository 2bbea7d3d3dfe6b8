"""The public products."""

from collections.abc import Callable
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from .call import Call
from .config import Config
from .plan import product
from .schedulers import Scheduler


class Options(TypedDict, total=False):
    """Of `D = activation(alpha * (scaled A) @ (scaled B) + beta * C + bias)`, summed in fp32."""

    c: Tensor | None
    alpha: float | Tensor
    beta: float | Tensor
    bias: Tensor | None
    activation: str | Callable[..., Any] | None
    scale_a: Tensor | None
    scale_b: Tensor | None
    out: Tensor | None
    out_dtype: torch.dtype | None
    scheduler: Scheduler | None
    config: Config | None


def gemm(a: Tensor, b: Tensor, **options: Unpack[Options]) -> Tensor:
    """`(M,K) @ (K,N)`, or batched `(L,M,K) @ (L,K,N)`. A transpose is a view: pass `w.mT`."""
    return product(Call(a, b, False, None, None, None, **options))


def grouped_mm(
    a: Tensor,
    b: Tensor,
    *,
    offs: Tensor | None = None,
    counts: Tensor | None = None,
    gather: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """One product for each group, in one launch and with no host synchronisation.

    ======= ======= ===================================== =======
    a       b       `offs`, G cumulative ends, cuts       result
    ======= ======= ===================================== =======
    (M,K)   (G,K,N) the rows of a, or of `a[gather]`      (M,N)
    (M,K)   (K,N)   K                                     (G,M,N)
    (G,M,K) (K,N)   the columns of b                      (M,N)
    (G,M,K) (G,K,N) nothing; `counts[g]` rows may be live (G,M,N)
    ======= ======= ===================================== =======

    What belongs to no group is zero in a new output, and untouched in `out`.
    """
    return product(Call(a, b, True, offs, counts, gather, **options))
