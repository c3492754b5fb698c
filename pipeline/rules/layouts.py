"""Connected nodes that work alike in any order of axes, and changing that order for all of them."""

from __future__ import annotations

from operator import attrgetter

from burnish.pipeline.analysis.quantized import is_unit
from burnish.pipeline.graph import kinds
from burnish.pipeline.graph.arguments import axis_of, pad_widths, permutation, reduced_axes
from burnish.pipeline.graph.nodes import Graph, Node, Value
from burnish.pipeline.graph.types import Shape
from burnish.pipeline.passes.builder import Builder, Operand
from burnish.pipeline.passes.growth import NEGLIGIBLE_BYTES
from burnish.pipeline.rules.patterns import MAX_SIBLINGS, is_movable, with_axes
from burnish.pipeline.rules.rearrangements import inverse
from burnish.pipeline.rules.views import constant_target, reshaped, transposed

_MAX_NODES = 200
_ONE_OPERAND = kinds.REDUCTIONS | {"Clip", "Pad", "Split"}
_ORDERED_REDUCTIONS = kinds.REDUCTIONS - {"ReduceMax", "ReduceMin"}
_MOVABLE = kinds.ELEMENTWISE | _ONE_OPERAND | {"Concat"}


def _operands(node: Node) -> list[Value]:
    return node.inputs[:1] if node.op.kind in _ONE_OPERAND else node.inputs


class Region:
    def __init__(self, perm: tuple[int, ...], graph: Graph) -> None:
        self._perm = perm
        self._back = inverse(perm)
        self._graph = graph
        self._nodes: dict[Node, None] = {}
        self.values: dict[Value, None] = {}
        """All that the nodes read or write and that has as many axes as the permutation."""

    @classmethod
    def around(cls, start: Value, perm: tuple[int, ...], graph: Graph) -> Region | None:
        region, pending = cls(perm, graph), [start]
        while pending:
            value = pending.pop()
            if value in region.values or value.constant is not None or value.type.rank != len(perm):
                continue
            if value.uses > MAX_SIBLINGS or len(region._nodes) > _MAX_NODES:
                return None
            region.values[value] = None
            for node in (value.producer, *value.readers()):
                if node is not None and node not in region._nodes and region._can_move(node):
                    region._nodes[node] = None
                    pending += (*_operands(node), *node.outputs)
        return region if region._nodes else None

    def _can_move(self, node: Node) -> bool:
        kind, rank = node.op.kind, len(self._perm)
        if kind not in _MOVABLE or node.graph is not self._graph or len(node.inputs) > MAX_SIBLINGS:
            return False
        operands = _operands(node)
        if not any(value.constant is None and value.type.rank == rank for value in operands):
            return False
        if not all(map(self._can_follow, operands)) or not is_movable(node.outputs[0]):
            return False
        if is_unit(node):
            return False
        if kind in kinds.REDUCTIONS:
            axes = reduced_axes(node, rank)
            # That would hide a normalization from the rule that fuses it.
            if node.op.version >= 17 and axes == [rank - 1] and kind == "ReduceMean":
                return False
            kept = [axis for axis in self._perm if axis not in (axes or ())]
            return bool(axes) and (node.attribute("keepdims") or kept == sorted(kept))
        if kind == "Pad":
            widths = pad_widths(node, rank)
            is_fixed = widths is not None and all(isinstance(n, int) for width in widths for n in width)
            return is_fixed and node.attribute("mode") == "constant"
        return all(value.type.rank == rank for value in node.outputs)

    def _can_follow(self, operand: Value) -> bool:
        rank = operand.type.rank
        if rank is None or rank > len(self._perm) or not is_movable(operand):
            return False
        if operand.constant is None:
            return rank in (0, len(self._perm))
        return operand.array is not None and (
            operand.uses == 1 or operand.constant.nbytes <= 4 * NEGLIGIBLE_BYTES
        )

    def _moved(self, value: Value) -> Shape:
        return tuple((value.shape or ())[axis] for axis in self._perm)

    def _keeps_order(self, value: Value) -> bool:
        """Whether the permutation moves only axes of size 1."""
        axes = [axis for axis in self._perm if (value.shape or ())[axis] != 1]
        return axes == sorted(axes)

    def _view_before(self, value: Value, build: Builder) -> Node | None:
        """The view that makes this value, if it can as well make the transposed one."""
        view = value.produced_by(*kinds.VIEWS)
        if view is None or not self._keeps_order(value):
            return None
        target = constant_target(view.inputs[0].shape, self._moved(value), build.model.nonzero)
        return None if target is None else view

    def _is_free_view(self, reader: Node, value: Value, build: Builder) -> bool:
        """Whether a reader is a view that can as well read the transposed value."""
        shape = reader.outputs[0].shape if reader.op.kind in kinds.VIEWS else None
        if shape is None or reader.inputs[0] is not value or not self._keeps_order(value):
            return False
        return constant_target(self._moved(value), shape, build.model.nonzero) is not None

    def saving(self, build: Builder) -> int:
        """How many nodes fewer the graph has once this is transposed."""
        saved = 0
        # Another layout changes the order in which a reduction adds.
        sums = [node for node in self._nodes if node.op.kind in _ORDERED_REDUCTIONS]
        if not all(build.may_round(node.output, approximate=True) for node in sums):
            return 0
        for value in self.values:
            if any(n.op.kind == "Transpose" and permutation(n) is None for n in value.readers()):
                return 0
            outside = [reader for reader in value.readers() if reader not in self._nodes]
            if value.producer in self._nodes:
                saved += sum(n.op.kind == "Transpose" and permutation(n) == self._perm for n in outside)
                saved -= not all(
                    n.op.kind == "Transpose" or self._is_free_view(n, value, build) for n in outside
                )
            elif (move := value.produced_by("Transpose", *kinds.VIEWS)) and move.inputs[
                0
            ].producer in self._nodes:
                # It leads from the region back into it, so it would be counted twice and saved never.
                return 0
            elif (transpose := value.produced_by("Transpose")) is not None:
                saved += (not outside) - (permutation(transpose) != self._back)
            else:
                saved -= bool(outside) or self._view_before(value, build) is None
        return saved

    def transpose(self, build: Builder) -> None:
        moved: dict[Value, Value] = {}
        nodes = self._in_order()
        for node in nodes:
            build.anchor = node
            operands = [self._operand(value, moved, build) for value in _operands(node)]
            moved.update(zip(node.outputs, self._rebuild(node, operands, build), strict=True))
        for node in reversed(nodes):
            build.anchor = node
            for value in [value for value in node.outputs if value.uses]:
                self._hand_over(value, moved[value], build)

    def _in_order(self) -> list[Node]:
        """Nodes that one rewrite added share a position, so that alone does not order them."""
        ordered: dict[Node, None] = {}
        pending = sorted(self._nodes, key=attrgetter("position"), reverse=True)
        while pending:
            producers = [value.producer for value in pending[-1].inputs]
            waiting = [node for node in producers if node in self._nodes and node not in ordered]
            if waiting:
                pending += filter(None, waiting)
            else:
                ordered[pending.pop()] = None
        return list(ordered)

    def _operand(self, value: Value, moved: dict[Value, Value], build: Builder) -> Operand:
        if value in moved:
            return moved[value]
        if (array := value.array) is not None:
            padded = array.reshape((1,) * (len(self._perm) - array.ndim) + array.shape)
            return value if array.size == 1 else padded.transpose(self._perm)
        if value.shape == ():
            return value
        view = self._view_before(value, build)
        direct = view and reshaped(build, view.inputs[0], self._moved(value))
        moved[value] = direct or transposed(build, value, self._perm)
        return moved[value]

    def _rebuild(self, node: Node, operands: list[Operand], build: Builder) -> list[Value]:
        kind, rank, source = node.op.kind, len(self._perm), operands[0]
        operands = [*operands, *node.inputs[len(operands) :]]
        if kind in kinds.REDUCTIONS and isinstance(source, Value):
            axes = sorted(self._back[axis] for axis in reduced_axes(node, rank) or ())
            return [with_axes(build, kind, source, axes, keepdims=node.attribute("keepdims"))]
        if kind == "Pad":
            widths = pad_widths(node, rank) or []
            pads = [n for side in (0, 1) for axis in self._perm if isinstance(n := widths[axis][side], int)]
            if build.opset < 11:
                return [build.like(node, source, pads=pads)]
            return [build.like(node, source, pads, node.optional(2))]
        if kind in ("Concat", "Split"):
            first = build.like(node, *operands, axis=self._back[axis_of(node, rank) or 0])
            return first.producer.outputs if first.producer else []
        return [build.like(node, *operands)]

    def _hand_over(self, old: Value, new: Value, build: Builder) -> None:
        if old not in self.values:
            build.replace(old, new)
            return
        restored = build.op("Transpose", new, perm=self._back)
        for reader in [*old.readers()]:
            if reader.op.kind == "Transpose":
                build.replace(reader.output, transposed(build, restored, permutation(reader) or ()))
            elif self._is_free_view(reader, old, build):
                build.replace(reader.output, reshaped(build, new, reader.output.shape or ()) or reader.output)
        build.replace(old, restored)
