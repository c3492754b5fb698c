"""Choosing the nodes that compute in float16.

Every node that can is chosen, except those downstream of a value that may leave float16's range, and those
upstream of an operator that needs all of its input's digits.
"""

from collections.abc import Iterable
from operator import attrgetter

from onnx import numpy_helper

from burnish.pipeline.conversions.half_constants import (
    LARGEST,
    MOVERS,
    finite_range,
    is_like_a_mask,
    is_tiny,
    mask_path,
)
from burnish.pipeline.conversions.half_slots import Slots, half_slots
from burnish.pipeline.graph.kinds import PREDICATES, QUANTIZATION, RANDOM
from burnish.pipeline.graph.model import Model
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.operator import ML_DOMAIN
from burnish.pipeline.graph.types import BOOL, DOUBLE, DTYPES, FLOAT, FLOAT16, Array


def _kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


_WIDENING = _kinds(
    """Cosh CumProd CumSum DFT Det Exp Pow Range Reciprocal ReduceL1 ReduceProd ReduceSum ReduceSumSquare STFT
    Sinh Tan"""
)
"""Ordinary inputs can give results beyond float16's range."""
_NARROWING = _kinds(
    """Atan Cos Div Erf GroupNormalization HardSigmoid InstanceNormalization LayerNormalization Log LogSoftmax
    LpNormalization RMSNormalization Sigmoid Sign Sin Softmax Softsign Tanh"""
)
"""They bring wide values back into range."""
_WIDE_WITHIN = _kinds(
    """Log LpNormalization MeanVarianceNormalization NegativeLogLikelihoodLoss ReduceL2 ReduceLogSum
    ReduceLogSumExp SoftmaxCrossEntropyLoss"""
)
_ALWAYS_FLOAT32 = _WIDE_WITHIN | RANDOM | QUANTIZATION
_EXACTING = _kinds(
    """AffineGrid BitCast Ceil Cos DynamicQuantizeLinear Floor GridSample MaxRoiPool Mod NonMaxSuppression
    OneHot QuantizeLinear Range RoiAlign Round Sin Tan Unique"""
)
"""They take counts, coordinates or angles, or round, so an input's last digits matter."""
_PRODUCTS = _kinds("Attention Conv ConvTranspose DeformConv Einsum GRU Gemm LSTM MatMul RNN")
_FOLLOWERS = MOVERS | PREDICATES | _kinds("ArgMax ArgMin ConstantOfShape NonZero")
"""They gain nothing from float16, so they take whichever type spares a Cast."""
READS_ANY_TYPE = _kinds("Cast Shape Size")
_TABLE_ELEMENTS = 256
"""A product with a constant up to this size, such as rotary frequencies, is no layer of the network."""


class Plan:
    def __init__(self, model: Model) -> None:
        self._nodes = sorted([node for node in model.nodes if node.alive], key=attrgetter("position"))
        self.half: dict[Node, Slots] = {node: slots for node in self._nodes if (slots := half_slots(node))}
        """The nodes that compute in float16, with the slots that change."""
        self.masks: list[Value] = []
        """Constants, and outputs of ConstantOfShape, that are clamped as attention masks."""
        self.bounds: list[Value] = []
        """Bounds of Clip that are clamped."""
        self.kept: list[Value] = []
        """Constants that do not fit, and keep nodes in float32 that would not be otherwise."""
        self._defaults = {
            value: tensor for graph in model.graph.walk() for value, tensor in graph.defaults.items()
        }
        self._on_mask_paths: set[Node] = set()
        too_large, too_small = self._sort_constants(model)
        self._keep_sensitive_nodes()
        for value in (*too_large, *too_small):
            readers = [value.producer] if value.producer else value.readers()
            if any(reader in self.half for reader in readers):
                self.kept.append(value)
        self._keep(value.producer for value in (*too_large, *too_small))
        self._keep_downstream(too_large, through_layers=True)
        self._keep_downstream(too_small, through_layers=False)
        self._spare_casts()

    def wants_half(self, node: Node, slot: int) -> bool:
        return node in self.half and slot in self.half[node].inputs

    def _keep(self, nodes: Iterable[Node | None]) -> None:
        for node in filter(None, nodes):
            self.half.pop(node, None)

    def _sort_constants(self, model: Model) -> tuple[list[Value], list[Value]]:
        """Find the masks and bounds, and return the other constants that are too large and too small."""
        fills = [node.output for node in self._nodes if node.kind == "ConstantOfShape"]
        too_large, too_small = [], []
        for value in (*model.constants.values, *self._defaults, *fills):
            if not value.uses or value.type.elem_type != FLOAT or (array := self._elements(value)) is None:
                continue
            low, high = finite_range(array)
            overflows, may_change = max(-low, high) > LARGEST, value not in self._defaults
            path = mask_path(value.readers()) if may_change and is_like_a_mask(low, high) else set()
            if path and all(node in self.half for node in path):
                self._on_mask_paths |= path
                self.masks += [value] * overflows
            elif overflows and value.constant and all(_is_bound_of(value, n) for n in value.readers()):
                self.bounds.append(value)
            elif overflows:
                too_large.append(value)
            elif is_tiny(low, high):
                too_small.append(value)
        return too_large, too_small

    def _elements(self, value: Value) -> Array | None:
        if value.producer is not None:
            fill = value.producer.attribute("value")
            return None if fill is None else numpy_helper.to_array(fill)
        tensor = self._defaults.get(value, value.constant)
        return tensor.array if tensor is not None and tensor.elem_type == FLOAT else None

    def _keep_sensitive_nodes(self) -> None:
        nodes = self._nodes
        widening = [node for node in nodes if _widens(node) and node not in self._on_mask_paths]
        exacting = [node for node in nodes if _is_exacting(node)]
        settings = [
            value
            for node, slots in self.half.items()
            for slot, value in enumerate(node.inputs)
            if slot not in slots.inputs
        ]
        self._keep([*widening, *exacting, *(node for node in nodes if node.kind in _ALWAYS_FLOAT32)])
        self._keep_downstream([value for node in widening for value in node.outputs], through_layers=False)
        self._keep_upstream([*settings, *(value for node in exacting for value in node.inputs)])
        # Runtimes look for DequantizeLinear, an operator and QuantizeLinear with nothing between them.
        self._keep(node.inputs[0].producer for node in nodes if node.kind == "QuantizeLinear")
        self._keep_downstream([n.output for n in nodes if n.kind == "DequantizeLinear"], through_layers=True)

    def _keep_downstream(self, values: list[Value], *, through_layers: bool) -> None:
        pending, seen = list(values), set()
        while pending:
            value = pending.pop()
            for node in value.readers() if value.type.elem_type == FLOAT else ():
                if node in seen or (not through_layers and (node in self._on_mask_paths or _is_layer(node))):
                    continue
                seen.add(node)
                self.half.pop(node, None)
                if node is node.graph.sink:
                    pending += node.graph.owner.outputs if node.graph.owner else ()
                elif node.subgraphs:
                    pending += (inner for subgraph in node.subgraphs for inner in subgraph.inputs)
                elif not _narrows(node, value):
                    pending += node.outputs
                else:
                    seen.remove(node)

    def _keep_upstream(self, values: list[Value]) -> None:
        pending, seen = list(values), set()
        while pending:
            value = pending.pop()
            node = value.producer
            if node is None or node in seen or value.type.elem_type != FLOAT or _is_layer(node):
                continue
            seen.add(node)
            self.half.pop(node, None)
            pending += node.inputs
            pending += (result for subgraph in node.subgraphs for result in subgraph.outputs)

    def _spare_casts(self) -> None:
        """Leave in float32 the followers that would only stand between two Casts."""
        half = self.half
        from_float32: dict[Node, None] = {}
        for node in self._nodes:
            if node in half and (node.kind in _FOLLOWERS or node.kind == "Cast"):
                operands = [node.inputs[slot] for slot in half[node].inputs]
                if node not in self._on_mask_paths and not any(
                    _is_weight(value) or (value.producer in half and value.producer not in from_float32)
                    for value in operands
                ):
                    from_float32[node] = None
        for node in reversed(from_float32):
            results = [node.outputs[slot] for slot in half[node].outputs]
            readers = [
                each for value in results for each in value.readers() if each.kind not in READS_ANY_TYPE
            ]
            if not readers or not all(reader in half for reader in readers):
                del half[node]


def _is_weight(value: Value) -> bool:
    return value.constant is not None and value.constant.size > _TABLE_ELEMENTS


def _is_layer(node: Node) -> bool:
    if node.kind == "Gather":
        return _is_weight(node.inputs[0])
    if node.kind != "MatMul" and node.kind != "Einsum":
        return node.kind in _PRODUCTS
    # An outer product, as of positions and frequencies, sums nothing.
    shape = node.inputs[0].shape
    return not (shape and shape[-1] == 1) and not any(value.type.rank == 1 for value in node.inputs)


def _is_bound_of(value: Value, node: Node) -> bool:
    return node.kind == "Clip" and node.inputs[0] is not value


def _widens(node: Node) -> bool:
    if node.kind in ("Cast", "CastLike"):
        source = node.inputs[0].type.elem_type
        is_small = source in (BOOL, FLOAT, FLOAT16, DOUBLE) or (
            source in DTYPES and DTYPES[source].itemsize == 1
        )
        return not is_small
    return node.kind in _WIDENING or (node.kind == "Mul" and node.inputs[0] is node.inputs[1])


def _narrows(node: Node, wide: Value) -> bool:
    """A quotient is in range if the wide value is its divisor, as in a normalization."""
    if node.kind == "Div":
        return wide is node.inputs[1] and wide.constant is None
    return node.kind in _NARROWING


def _is_exacting(node: Node) -> bool:
    if node.kind in ("Cast", "CastLike"):
        return node.output.type.elem_type not in (BOOL, FLOAT, FLOAT16, DOUBLE)
    return node.kind in _EXACTING or node.op.proto.domain == ML_DOMAIN
