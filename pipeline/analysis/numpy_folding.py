"""The operators that NumPy computes exactly as a runtime does. The rest go to onnxruntime.

Each entry takes the node, its inferred output shape and its input arrays, and returns None where the
result would be an error or is left undefined.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import numpy_helper

from burnish.pipeline.graph import kinds
from burnish.pipeline.graph.arguments import axis_of, permutation, slice_cuts
from burnish.pipeline.graph.nodes import Node
from burnish.pipeline.graph.types import DTYPES, Array

Sizes = tuple[int, ...]
Entry = Callable[..., Any]


def _slice(node: Node, shape: Sizes, data: Array, *_: Array) -> Array | None:
    index = [slice(None)] * data.ndim
    cuts = slice_cuts(node)
    for axis, cut in (cuts or {}).items():
        match cut.extent(data.shape[axis]):
            case (int(first), int(count)):
                stop = first + count * cut.step
                index[axis] = slice(first, stop if stop >= 0 else None, cut.step) if count else slice(0)
            case _:
                return None
    return None if cuts is None else data[tuple(index)]


def _gather(node: Node, shape: Sizes, data: Array, indices: Array) -> Array | None:
    axis = axis_of(node, data.ndim)
    if axis is None or indices.dtype.kind != "i":
        return None
    size = data.shape[axis]
    return (
        data.take(indices, axis)
        if not indices.size or -size <= indices.min() <= indices.max() < size
        else None
    )


def _concat(node: Node, shape: Sizes, *parts: Array) -> Array | None:
    axis = node.attribute("axis") % len(shape)
    return (
        np.concatenate(parts, axis)
        if len({p.shape[:axis] + p.shape[axis + 1 :] for p in parts}) == 1
        else None
    )


def _cast(node: Node, shape: Sizes, data: Array) -> Array | None:
    dtype = DTYPES[node.attribute("to")]
    if data.dtype.kind == "f" and dtype.kind in "iu" and data.size:
        limits = np.iinfo(dtype)
        if not limits.min <= float(data.min()) <= float(data.max()) < limits.max + 1:
            return None
    return data.astype(dtype)


def _divide(node: Node, shape: Sizes, a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return None if _traps(a, b) else (a - np.fmod(a, b)) // b


def _modulo(node: Node, shape: Sizes, a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return np.fmod(a, b) if node.attribute("fmod") else None
    return None if _traps(a, b) else (np.fmod if node.attribute("fmod") else np.mod)(a, b)


def _traps(a: Array, b: Array) -> bool:
    """Whether an integer division could stop the processor."""
    return not b.all() or (
        a.dtype.kind == "i" and bool((b == -1).any() and (a == np.iinfo(a.dtype).min).any())
    )


def _constant_of_shape(node: Node, shape: Sizes, _: Array) -> Array | None:
    fill = fill_value(node)
    return None if fill is None else np.broadcast_to(fill, shape)


def fill_value(node: Node) -> Array | None:
    """What a ConstantOfShape fills its output with, as a scalar."""
    stored = node.attribute("value")
    if stored is None:
        return np.zeros((), np.float32)
    if stored.data_type not in DTYPES or any(size != 1 for size in stored.dims):
        return None
    return numpy_helper.to_array(stored).reshape(())


def _range(node: Node, shape: Sizes, start: Array, _: Array, delta: Array) -> Any:
    return (start.item() + np.arange(shape[0]) * delta.item()).astype(start.dtype)


def _elementwise(function: Callable[..., Any]) -> Entry:
    return lambda node, shape, *arrays: function(*arrays)


def _variadic(function: Callable[[Any, Any], Any]) -> Entry:
    return lambda node, shape, *arrays: functools.reduce(function, arrays)


MOVES: dict[str, Entry] = {
    "Concat": _concat,
    "Expand": lambda node, shape, data, *_: np.broadcast_to(data, shape),
    "Gather": _gather,
    "Slice": _slice,
    "Transpose": lambda node, shape, data: data.transpose(permutation(node)),
}
"""These only move elements, so they serve for symbolic ones too."""

TABLE: dict[str, Entry] = {
    **MOVES,
    **dict.fromkeys((*kinds.VIEWS, "Identity"), lambda node, shape, data, *_: data.reshape(shape)),
    "Abs": _elementwise(np.abs),
    "Add": _elementwise(np.add),
    "And": _elementwise(np.logical_and),
    "Cast": _cast,
    "Ceil": _elementwise(np.ceil),
    "ConstantOfShape": _constant_of_shape,
    "Div": _divide,
    "Equal": _elementwise(np.equal),
    "Floor": _elementwise(np.floor),
    "Greater": _elementwise(np.greater),
    "GreaterOrEqual": _elementwise(np.greater_equal),
    "Less": _elementwise(np.less),
    "LessOrEqual": _elementwise(np.less_equal),
    "Max": _variadic(np.maximum),
    "Min": _variadic(np.minimum),
    "Mod": _modulo,
    "Mul": _elementwise(np.multiply),
    "Neg": _elementwise(np.negative),
    "Not": _elementwise(np.logical_not),
    "Or": _elementwise(np.logical_or),
    "Range": _range,
    "Reciprocal": _elementwise(np.reciprocal),
    "Sqrt": _elementwise(np.sqrt),
    "Sub": _elementwise(np.subtract),
    "Where": _elementwise(np.where),
}
