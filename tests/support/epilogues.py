"""Runs a chain of epilogues on guarded tensors, and holds every output against the same functions in fp64."""

import math

import torch

from cute_kernels.epilogues import Index, Read, Reduce, Write

from .reference import _boxes, assert_exact, dirty_memory, multiply, reference


def check_chain(chip, arguments, chain, layouts="row", dtypes=torch.bfloat16, close=False):
    """`arguments` are a call's. `layouts` and `dtypes` serve all fields, or map some of their names.

    The functions must work on tensors too. Returns the result, and the fields' tensors by name.
    """
    arguments = {name: x for name, x in arguments.items() if name != "activation"}
    out = arguments.pop("out", None)
    x, live = _by_group(arguments)
    batched = reference(**arguments).ndim == 3
    bound, tensors, expected = [], {}, {}
    for declared in chain:
        leading = _split(x, declared.pair) if declared.pair else (x,)
        live = _split(live, declared.pair)[0] if declared.pair else live
        made = {
            name: _make(
                chip,
                field,
                live.shape,
                batched,
                _for(layouts, name, "row"),
                _for(dtypes, name, torch.bfloat16),
            )
            for name, field in declared.fields.items()
        }
        x, outputs = _apply(declared, leading, made, live.shape)
        expected |= {name: _expected(declared.fields[name], y, live, batched) for name, y in outputs.items()}
        bound.append(declared(**{name: made[name] for name in declared.arguments}))
        tensors |= made
    if out is not None and x is not None:
        arguments["out"] = chip.nans(
            *live.shape[not batched :], dtype=out.dtype, layout=_for(layouts, "out", "row")
        )
    elif x is None:
        arguments.pop("out_dtype", None)
    with dirty_memory():
        result = multiply(**arguments, epilogue=bound)
    if x is None:
        assert result is None
    else:
        _compare("D", result, _merged(x, live, batched, math.nan if out is not None else 0), close)
    for name, wanted in expected.items():
        field = next(each.fields[name] for each in chain if name in each.fields)
        _compare(name, tensors[name], wanted, close or getattr(field, "op", "") == "logsumexp")
    return result, tensors


def _for(choice, name, default):
    return choice.get(name, default) if isinstance(choice, dict) else choice


def _compare(name, found, wanted, close):
    try:
        if close:
            rtol = max(torch.finfo(found.dtype).eps, 2e-5)
            torch.testing.assert_close(found, wanted.to(found.dtype), rtol=rtol, atol=2e-5, equal_nan=True)
        else:
            assert_exact(found, wanted)
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from None


def _by_group(arguments):
    """The sums as (G, M, N), and which of them belong to each group."""
    x = reference(**arguments)
    a = arguments["a"] if arguments.get("gather") is None else arguments["gather"][:, None]
    boxes = _boxes(a, arguments["b"], arguments.get("offs"), arguments.get("counts"))
    live = torch.zeros(len(boxes), *x.shape[-2:], dtype=torch.bool, device=x.device)
    for group, (rows, columns, _) in enumerate(boxes):
        live[group, rows, columns] = True
    return x.expand(live.shape), live


def _split(x, pair):
    return x.chunk(2, -1) if pair == "halves" else (x[..., 0::2], x[..., 1::2])


def _joined(pair_of, pair):
    return torch.cat(pair_of, -1) if pair == "halves" else torch.stack(pair_of, -1).flatten(-2)


def _make(chip, field, shape, batched, layout, dtype):
    if isinstance(field, Index):
        return None
    axes = "gmn"[not batched :] if isinstance(field, Write) else field.axes
    extents = dict(zip("gmn", shape, strict=True))
    extents["n"] *= 2 if getattr(field, "pair", None) else 1
    extents = [extents[axis] for axis in axes]
    if isinstance(field, Read):
        return chip.integers(*extents, dtype=dtype, layout=layout) if axes or dtype else 1.5
    return chip.nans(*extents, dtype=torch.float32 if isinstance(field, Reduce) else dtype, layout=layout)


def _apply(declared, leading, made, shape):
    inputs = {}
    for name, field in declared.fields.items():
        if isinstance(field, Index):
            side = "gmn".index(field.axis)
            inputs[name] = _spread(torch.arange(shape[side], device=leading[0].device), field.axis)
        elif isinstance(field, Read):
            values = _spread(made[name], field.axes) if torch.is_tensor(made[name]) else made[name]
            inputs[name] = _split(values, field.pair) if field.pair else values
    returned = declared.function(*leading, **inputs)
    if not declared.result:
        return None, returned
    return returned if isinstance(returned, tuple) else (returned, {})


def _spread(values, axes):
    return values.double()[tuple(slice(None) if axis in axes else None for axis in "gmn")]


def _merged(values, live, batched, elsewhere):
    values = torch.where(live, values, 0)
    if not batched:
        values, live = values.sum(0), live.any(0)
    return torch.where(live, values, elsewhere)


def _expected(field, values, live, batched):
    if isinstance(field, Write) and field.pair:
        return _joined([_merged(x, live, batched, math.nan) for x in values], field.pair)
    if isinstance(field, Write):
        return _merged(values, live, batched, math.nan)
    terms = torch.where(live, values, 0.0 if field.op == "add" else -math.inf).double()[None]
    dims = [0, *(1 + side for side, axis in enumerate("gmn") if axis not in field.axes)]
    return {"add": torch.sum, "max": torch.amax, "logsumexp": torch.logsumexp}[field.op](terms, dims)
