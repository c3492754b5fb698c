"""These passes remove and merge views: Reshape, Flatten, Squeeze and Unsqueeze."""

from burnish.pipeline.graph import kinds, sizes
from burnish.pipeline.graph.arguments import axis_of, ints_argument, reduced_axes, slice_cuts
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import NodeResult, Outcome, node_pass
from burnish.pipeline.rules.patterns import scalar_operand, with_axes
from burnish.pipeline.rules.views import constant_target, reshaped

_MAX_STEPS = 4


@node_pass(*kinds.VIEWS)
def remove_trivial_views(node: Node, build: Builder) -> NodeResult:
    """Removes a Reshape, Flatten, Squeeze or Unsqueeze that does not change the shape."""
    source = node.inputs[0]
    if source.type.shape is None:
        return Outcome.SHAPES_UNKNOWN
    return source if source.type.shape == node.outputs[0].type.shape else None


@node_pass(*kinds.VIEWS)
def merge_views(node: Node, build: Builder) -> Value | None:
    """Merges consecutive Reshape, Flatten, Squeeze and Unsqueeze nodes into one."""
    inner = node.inputs[0].produced_by(*kinds.VIEWS)
    if inner is None:
        return None
    if inner.op.kind == node.op.kind == "Unsqueeze" and node.output.shape is None:
        return _merge_unsqueezes(inner, node, build)
    return _view_like(node, inner.inputs[0], build)


def _merge_unsqueezes(inner: Node, node: Node, build: Builder) -> Value | None:
    first, second = ints_argument(inner, "axes", 1), ints_argument(node, "axes", 1)
    if not first or not second or min(*first, *second) < 0:
        return None
    axes = list(first)
    for added in sorted(second):
        axes = [*(axis + (axis >= added) for axis in axes), added]
    return with_axes(build, "Unsqueeze", inner.inputs[0], sorted(axes))


def _view_like(node: Node, source: Value, build: Builder) -> Value | None:
    """What a view yields, made from another tensor with the same elements."""
    shape = node.output.shape
    if shape is not None and (view := reshaped(build, source, shape)) is not None:
        return view
    if node.op.kind != "Reshape":
        return None
    target = node.inputs[1].type.elements
    if node.attribute("allowzero"):
        return build.like(node, source, node.inputs[1])
    if target is None:
        return None
    # A size that turns out to be 0 is copied from the input, and that is now another tensor.
    old, new = node.inputs[0].shape or (), source.shape or ()
    may_differ = [
        size
        for axis, size in enumerate(target)
        if size not in build.model.nonzero
        and not (axis < len(old) and old[axis : axis + 1] == new[axis : axis + 1])
    ]
    if not may_differ:
        return build.like(node, source, node.inputs[1])
    if build.opset >= 14 and target == shape:
        return build.like(node, source, node.inputs[1], allowzero=1)
    return None


@node_pass("Reshape")
def make_reshape_targets_constant(node: Node, build: Builder) -> NodeResult:
    """Replaces the computed shape of a Reshape with a constant that has 0 and -1 for the dynamic sizes.

    A -1 is used only where the other sizes cannot be 0, so empty inputs still work.
    """
    source, shape = node.inputs[0], node.outputs[0].shape
    if node.inputs[1].constant is not None:
        return None
    if shape is None:
        return Outcome.SHAPES_UNKNOWN
    if (target := constant_target(source.shape, shape, build.model.nonzero)) is not None:
        return build.like(node, source, target, allowzero=None)
    if (view := reshaped(build, source, shape)) is None:
        # A later Reshape may yet show that a size cannot be 0.
        build.postponed.append(node)
    return view


@node_pass(*kinds.VIEWS, fusion=True)
def merge_views_around_elementwise(node: Node, build: Builder) -> Value | None:
    """Merges two views that have only elementwise operators between them."""
    steps: list[tuple[Node, Value]] = []
    value = node.inputs[0]
    while len(steps) < _MAX_STEPS and value.uses == 1 and (step := value.producer) is not None:
        if (operand := _only_variable(step)) is None:
            break
        steps.append((step, operand))
        value = operand
    first = value.only_from(*kinds.VIEWS)
    if first is None or not steps:
        return None
    value = first.inputs[0]
    for step, operand in reversed(steps):
        value = build.like(step, *(value if each is operand else each for each in step.inputs))
    return _view_like(node, value, build)


def _only_variable(node: Node) -> Value | None:
    """The input of an elementwise node whose other inputs, if any, are plain numbers."""
    if node.op.kind in kinds.UNARY or node.op.kind == "Cast":
        return node.inputs[0]
    if node.op.kind in ("Add", "Div", "Mul", "Pow", "Sub") and (operands := scalar_operand(node)):
        return operands[0] if () in (value.shape for value in node.inputs if value.constant) else None
    return None


@node_pass(*kinds.VIEWS, fusion=True)
def absorb_views(node: Node, build: Builder) -> Value | None:
    """Folds a view into a reduction's `keepdims` or into the constant indices of a Gather.

    A Slice of one element whose axis is then squeezed becomes a Gather.
    """
    inner, shape = node.inputs[0].only_from(*kinds.REDUCTIONS, "Gather", "Slice"), node.output.shape
    if inner is None or shape is None or (source := inner.inputs[0].shape) is None:
        return None
    if inner.op.kind in kinds.REDUCTIONS:
        axes = reduced_axes(inner, len(source))
        keeps = not inner.attribute("keepdims")
        other = [
            1 if axis in (axes or ()) else size
            for axis, size in enumerate(source)
            if keeps or axis not in (axes or ())
        ]
        return (
            build.like(inner, *inner.inputs, keepdims=int(keeps)) if axes and tuple(other) == shape else None
        )
    if inner.op.kind == "Slice":
        return _gather_for_slice(inner, node, build)
    axis, indices = axis_of(inner, len(source)), inner.inputs[1].array
    if axis is None or indices is None:
        return None
    before, after = source[:axis], source[axis + 1 :]
    middle = [size for size in shape[axis : len(shape) - len(after)] if isinstance(size, int)]
    if (*before, *middle, *after) != shape or sizes.product(middle) != indices.size:
        return None
    if not build.budget.allows(indices.nbytes, inner.inputs[1:]):
        return None
    build.budget.spend(indices.nbytes, inner.inputs[1:])
    return build.like(inner, inner.inputs[0], indices.reshape(middle))


def _gather_for_slice(cut: Node, view: Node, build: Builder) -> Value | None:
    source, cuts = cut.inputs[0], slice_cuts(cut)
    if cuts is None or len(cuts) != 1 or source.shape is None:
        return None
    ((axis, along),) = cuts.items()
    match along.extent(source.shape[axis]):
        case (int(index), 1) if view.output.shape == source.shape[:axis] + source.shape[axis + 1 :]:
            return build.op("Gather", source, build.constant(index, "int64"), axis=axis)
    return None
