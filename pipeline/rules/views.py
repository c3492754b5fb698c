"""Giving a tensor another shape, or another order of axes, with one node and no shape arithmetic."""

from collections.abc import Sequence

from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.arguments import permutation
from burnish.pipeline.graph.nodes import Value
from burnish.pipeline.graph.sizes import NonzeroSizes
from burnish.pipeline.graph.types import Shape
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.rules.patterns import is_movable, with_axes


def reshaped(build: Builder, source: Value, shape: Shape) -> Value | None:
    """The elements of `source` in this shape, which is known to hold them; None if no one node can do it."""
    current = source.shape
    if current == shape:
        return source
    if current is not None and is_movable(source):
        if axes := _extra_ones(shape, current):
            return with_axes(build, "Unsqueeze", source, axes)
        if axes := _extra_ones(current, shape):
            return with_axes(build, "Squeeze", source, axes)
    if (target := constant_target(current, shape, build.model.nonzero)) is not None:
        return build.op("Reshape", source, target)
    if current is not None and len(shape) == 2 and build.opset >= 9 and is_movable(source):
        for axis in range(len(current) + 1):
            if (sizes.product(current[:axis]), sizes.product(current[axis:])) == shape:
                return build.op("Flatten", source, axis=axis)
    return None


def transposed(build: Builder, source: Value, perm: Sequence[int]) -> Value:
    """A Transpose of `source`, merged with the one that made it, or no node if they cancel."""
    inner = source.produced_by("Transpose")
    if inner is not None and (first := permutation(inner)) is not None and len(first) == len(perm):
        source, perm = inner.inputs[0], [first[axis] for axis in perm]
    return source if list(perm) == sorted(perm) else build.op("Transpose", source, perm=[*perm])


def constant_target(current: Shape | None, shape: Shape, nonzero: NonzeroSizes) -> list[int] | None:
    """A Reshape target for this shape, with 0 to copy a size and -1 for one that follows from the rest."""
    target = []
    for axis, size in enumerate(shape):
        if isinstance(size, int) and size > 0:
            target.append(size)
        else:
            target.append(0 if current is not None and current[axis : axis + 1] == (size,) else -1)
    if -1 not in target:
        return target
    # Nothing follows from the rest if the rest may be empty.
    others = [size for size, entry in zip(shape, target, strict=True) if entry != -1]
    return target if target.count(-1) == 1 and all(size in nonzero for size in others) else None


def _extra_ones(long: Shape, short: Shape) -> list[int] | None:
    """The axes of size 1 without which the first shape is the second."""
    extra, matched = [], 0
    for axis, size in enumerate(long):
        if short[matched : matched + 1] == (size,):
            matched += 1
        elif size == 1:
            extra.append(axis)
        else:
            return None
    return extra if matched == len(short) else None
