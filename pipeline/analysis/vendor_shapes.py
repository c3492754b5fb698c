"""Shape rules of the fused operators: onnxruntime's own, and the standard ones for transformers."""

from collections.abc import Callable, Sequence

from onnx import NodeProto, TensorProto

from burnish.pipeline.analysis.registry import FRESH, SHAPE_RULES, broadcast_shapes, like_input, shape_rule
from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.nodes import Node, Value
from burnish.pipeline.graph.operator import ONNXRUNTIME_DOMAIN, Operator, signature
from burnish.pipeline.graph.sizes import Dim, NonzeroSizes
from burnish.pipeline.graph.types import FLOAT, INT32, UNKNOWN, Shape, TensorType, tensor_type

_Rule = Callable[[Node], list[TensorType]]
_TWINS_OPSET = 17
"""onnxruntime's convolutions and pools have the attributes that the standard ones have here."""


def _vendor_rule(names: str, *, inputs: int, domain: str = ONNXRUNTIME_DOMAIN) -> Callable[[_Rule], _Rule]:
    """No schema has checked these nodes, so a rule sees only those that have at least `inputs` inputs.

    It gives the types of the first outputs, and the others stay unknown.
    """

    def register(rule: _Rule) -> _Rule:
        def checked(node: Node, _: NonzeroSizes) -> list[TensorType] | None:
            if len(node.inputs) < inputs:
                return None
            return [*rule(node), *[UNKNOWN] * len(node.outputs)][: len(node.outputs)]

        shape_rule(*(f"{domain}::{name}" for name in names.split()))(checked)
        return rule

    return register


def _count(node: Node, name: str) -> Dim:
    """An attribute that holds a positive integer."""
    number = node.attribute(name)
    return number if isinstance(number, int) and number > 0 else FRESH


def _shape(node: Node, index: int, rank: int) -> Shape:
    """The shape of an input that has this rank wherever the node runs."""
    value = node.optional(index)
    return value.shape if value and value.shape and len(value.shape) == rank else (FRESH,) * rank


def _elem_type(node: Node, index: int) -> int:
    value = node.optional(index)
    return value.type.elem_type if value else 0


def _rank(node: Node, index: int) -> int | None:
    value = node.optional(index)
    return value.type.rank if value else None


def _sum(a: Dim, b: Dim) -> Dim:
    return FRESH if a is FRESH or b is FRESH else a + b


def _product(a: Dim, b: Dim) -> Dim:
    return FRESH if a is FRESH or b is FRESH else a * b


def _share(width: Dim, heads: Dim) -> Dim:
    share = None if width is FRESH or heads is FRESH else sizes.exact_quotient(width, heads)
    return FRESH if share is None else share


def _product_shape(left: Shape | None, right: Shape | None) -> Shape | None:
    if not left or not right or (batch := broadcast_shapes([left[:-2], right[:-2]])) is None:
        return None
    return batch + left[-2:-1] + (right[-1:] if len(right) > 1 else ())


@shape_rule("RotaryEmbedding")
def _rotary_embedding(node: Node, _: NonzeroSizes) -> TensorType:
    return like_input(node, node.inputs[0].shape)


@shape_rule("RMSNormalization")
def _rms_normalization(node: Node, _: NonzeroSizes) -> TensorType:
    return tensor_type(_elem_type(node, 1), node.inputs[0].shape)


@shape_rule("Attention")
def _attention(node: Node, _: NonzeroSizes) -> list[TensorType]:
    """onnx's own rule gives 0 for a dynamic size."""
    rank = _rank(node, 0)
    if rank == 3:
        heads, groups = _count(node, "q_num_heads"), _count(node, "kv_num_heads")
        (batch, queries, _width), (_batch, keys, key_width) = _shape(node, 0, 3), _shape(node, 1, 3)
        key_size, value_size = _share(key_width, groups), _share(_shape(node, 2, 3)[2], groups)
        result: Shape | None = (batch, queries, _product(heads, value_size))
    else:
        batch, heads, queries, _size = _shape(node, 0, 4)
        _batch, groups, keys, key_size = _shape(node, 1, 4) if rank else (FRESH,) * 4
        value_size = _shape(node, 2, 4)[3]
        result = (batch, heads, queries, value_size) if rank == 4 else None
    total = _sum(_shape(node, 4, 4)[2], keys) if node.optional(4) else keys
    return [
        like_input(node, result),
        like_input(node, (batch, groups, total, key_size)),
        tensor_type(_elem_type(node, 2), (batch, groups, total, value_size)),
        like_input(node, (batch, heads, queries, total)),
    ][: len(node.outputs)]


@_vendor_rule("BiasGelu FastGelu Gelu QuickGelu RotaryEmbedding", inputs=1)
@_vendor_rule("BiasAdd BiasSoftmax GroupNorm Inverse Trilu", inputs=1)
@_vendor_rule("QLinearLeakyRelu QLinearSigmoid QLinearSoftmax", inputs=4)
def _same(node: Node) -> list[TensorType]:
    return [like_input(node, node.inputs[0].shape)]


@_vendor_rule("LayerNormalization SimplifiedLayerNormalization", inputs=2, domain="")
def _early_normalization(node: Node) -> list[TensorType]:
    """onnxruntime put these in the standard domain, at opsets that do not have them."""
    return [tensor_type(_elem_type(node, 1), node.inputs[0].shape)]


@_vendor_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", inputs=3)
def _skip_normalization(node: Node) -> list[TensorType]:
    result = like_input(node, node.inputs[0].shape)
    return [result, tensor_type(FLOAT), tensor_type(FLOAT), result]


@_vendor_rule("EmbedLayerNormalization", inputs=7)
def _embed_normalization(node: Node) -> list[TensorType]:
    batch, length = _shape(node, 0, 2)
    result = tensor_type(_elem_type(node, 2), (batch, length, _shape(node, 2, 2)[1]))
    return [result, tensor_type(INT32), result]


@_vendor_rule("Attention QAttention", inputs=2)
def _projecting_attention(node: Node) -> list[TensorType]:
    elem_type = _elem_type(node, 2 if node.op.proto.op_type == "QAttention" else 0)
    match node.attribute("qkv_hidden_sizes"):
        case (_, _, int(given)):
            width: Dim = given
        case _:
            width = _share(_shape(node, 1, 2)[1], 3)
    batch, length, _width = _shape(node, 0, 3)
    heads = _count(node, "num_heads")
    return [
        tensor_type(elem_type, (batch, length, width)),
        tensor_type(elem_type, (2, batch, heads, FRESH, _share(width, heads))),
    ]


@_vendor_rule("MultiHeadAttention", inputs=1)
def _multi_head_attention(node: Node) -> list[TensorType]:
    query, heads = node.inputs[0].shape, _count(node, "num_heads")
    if query is None or len(query) not in (3, 5):
        return [like_input(node, None)]
    if _rank(node, 2) == 3:
        width = _shape(node, 2, 3)[2]
    elif _rank(node, 2) == 4:
        width = _product(heads, _shape(node, 2, 4)[3])
    elif node.optional(2) is None:
        width = query[2] if len(query) == 3 and node.optional(1) else _product(heads, _shape(node, 0, 5)[4])
    else:
        width = FRESH
    cache = like_input(node, (query[0], heads, FRESH, FRESH))
    return [like_input(node, (*query[:2], width)), cache, cache]


@_vendor_rule("GroupQueryAttention", inputs=7)
def _group_query_attention(node: Node) -> list[TensorType]:
    """The length of the new cache depends on the values of inputs, not only on their shapes."""
    batch, length, width = _shape(node, 0, 3)
    heads, groups = _count(node, "num_heads"), _count(node, "kv_num_heads")
    if node.optional(1) is None:
        width = _product(heads, _share(width, _sum(heads, _product(2, groups))))
    caches = [
        tensor_type(_elem_type(node, past), (batch, groups, FRESH, _shape(node, past, 4)[3]))
        for past in (3, 4)
    ]
    return [like_input(node, (batch, length, width)), *caches]


@_vendor_rule("MatMulBnb4 MatMulNBits", inputs=3)
def _block_quantized_product(node: Node) -> list[TensorType]:
    rows = node.inputs[0].shape
    columns = _count(node, "N" if node.attribute("transB", 1) else "K")
    return [like_input(node, (*rows[:-1], columns) if rows else None)]


@_vendor_rule("DynamicQuantizeMatMul MatMulIntegerToFloat", inputs=3)
def _quantized_product(node: Node) -> list[TensorType]:
    return [tensor_type(_elem_type(node, 2), _product_shape(node.inputs[0].shape, node.inputs[1].shape))]


@_vendor_rule("MatMulInteger16", inputs=2)
def _wide_integer_product(node: Node) -> list[TensorType]:
    is_unsigned = _elem_type(node, 0) == _elem_type(node, 1) == TensorProto.UINT16
    elem_type = _elem_type(node, 0) and _elem_type(node, 1) and (TensorProto.UINT32 if is_unsigned else INT32)
    return [tensor_type(elem_type, _product_shape(node.inputs[0].shape, node.inputs[1].shape))]


@_vendor_rule("FusedMatMul TransposeMatMul", inputs=2)
def _fused_product(node: Node) -> list[TensorType]:
    shapes = []
    for value, side in zip(node.inputs, "AB", strict=False):
        shape = None if node.attribute(f"transBatch{side}") else value.shape
        if shape and len(shape) > 1 and node.attribute(f"trans{side}"):
            shape = (*shape[:-2], shape[-1], shape[-2])
        shapes.append(shape)
    return [like_input(node, _product_shape(*shapes))]


@_vendor_rule("QGemm", inputs=6)
def _quantized_gemm(node: Node) -> list[TensorType]:
    rows = _shape(node, 0, 2)[bool(node.attribute("transA"))]
    columns = _shape(node, 3, 2)[not node.attribute("transB")]
    return [tensor_type(_elem_type(node, 8) if node.optional(7) else FLOAT, (rows, columns))]


@_vendor_rule("FusedGemm", inputs=2)
def _fused_gemm(node: Node) -> list[TensorType]:
    rows = _shape(node, 0, 2)[bool(node.attribute("transA"))]
    return [like_input(node, (rows, _shape(node, 1, 2)[not node.attribute("transB")]))]


@_vendor_rule("CDist", inputs=2)
def _distances(node: Node) -> list[TensorType]:
    return [like_input(node, (_shape(node, 0, 2)[0], _shape(node, 1, 2)[0]))]


@_vendor_rule("GridSample", inputs=2)
def _grid_sample(node: Node) -> list[TensorType]:
    return [like_input(node, (*_shape(node, 0, 4)[:2], *_shape(node, 1, 4)[1:3]))]


@_vendor_rule("DynamicQuantizeLSTM", inputs=3)
def _quantized_lstm(node: Node) -> list[TensorType]:
    length, batch, _width = _shape(node, 0, 3)
    state = (1 + (node.attribute("direction") == "bidirectional"), batch, _count(node, "hidden_size"))
    return [like_input(node, (length, *state)), like_input(node, state), like_input(node, state)]


def _shape_as(op_type: str, node: Node, shapes: Sequence[Shape | None]) -> Shape | None:
    """What the standard operator makes of these shapes, with those of the node's attributes that it has."""
    known = signature("", op_type, _TWINS_OPSET)
    assert known is not None
    proto = NodeProto(op_type=op_type)
    proto.attribute.extend(each for each in node.op.proto.attribute if each.name in known.attribute_types)
    operator = Operator(proto, _TWINS_OPSET, len(shapes), 1)
    if operator.signature is None:
        return None
    inputs = [Value(None) for _ in shapes]
    for value, shape in zip(inputs, shapes, strict=True):
        value.type = tensor_type(FLOAT, shape)
    twin = Node(operator, inputs, [Value(None)], b"", node.graph, node.position)
    answer = SHAPE_RULES[op_type](twin, NonzeroSizes())
    assert answer is not None
    return (answer[0] if isinstance(answer, list) else answer).shape


def _windowed(node: Node, result_of: Callable[[Shape], Shape | None]) -> list[TensorType]:
    """`result_of` takes and gives shapes with the channels on the second axis."""
    shape = node.inputs[0].shape
    if shape is None or len(shape) < 3:
        return [like_input(node, None)]
    if not node.attribute("channels_last") and node.op.proto.op_type != "NhwcMaxPool":
        return [like_input(node, result_of(shape))]
    result = result_of((shape[0], shape[-1], *shape[1:-1]))
    return [like_input(node, result and (result[0], *result[2:], result[1]))]


@_vendor_rule("FusedConv", inputs=2)
@_vendor_rule("QLinearConv", inputs=8)
def _convolution(node: Node) -> list[TensorType]:
    weight = node.inputs[1 if node.op.proto.op_type == "FusedConv" else 3]
    return _windowed(node, lambda shape: _shape_as("Conv", node, [shape, weight.shape]))


@_vendor_rule("NhwcMaxPool QLinearAveragePool", inputs=1)
def _pool(node: Node) -> list[TensorType]:
    return _windowed(node, lambda shape: _shape_as("MaxPool", node, [shape]))


@_vendor_rule("QLinearGlobalAveragePool", inputs=5)
def _global_pool(node: Node) -> list[TensorType]:
    return _windowed(node, lambda shape: (*shape[:2], *[1] * (len(shape) - 2)))


@_vendor_rule("QLinearConcat", inputs=5)
def _quantized_concat(node: Node) -> list[TensorType]:
    shapes = [value.shape for value in node.inputs[2::3]]
    return [tensor_type(_elem_type(node, 2), _shape_as("Concat", node, shapes))]


@_vendor_rule("QLinearWhere", inputs=9)
def _quantized_choice(node: Node) -> list[TensorType]:
    shape = broadcast_shapes([node.inputs[slot].shape for slot in (0, 1, 4)])
    return [tensor_type(_elem_type(node, 1), shape)]


@_vendor_rule("QLinearAdd QLinearMul", inputs=7)
def _quantized_arithmetic(node: Node) -> list[TensorType]:
    return [like_input(node, broadcast_shapes([node.inputs[0].shape, node.inputs[3].shape]))]


@_vendor_rule("DequantizeLinear", inputs=2)
def _dequantize(node: Node) -> list[TensorType]:
    return [tensor_type(_elem_type(node, 1), node.inputs[0].shape)]


@_vendor_rule("QuantizeLinear", inputs=2)
def _quantize(node: Node) -> list[TensorType]:
    return [tensor_type(_elem_type(node, 2), node.inputs[0].shape)]


@_vendor_rule("GatherBlockQuantized", inputs=3)
def _block_quantized_gather(node: Node) -> list[TensorType]:
    table, indices, axis = node.inputs[0].shape, node.inputs[1].shape, node.attribute("gather_axis", 0)
    if not table or indices is None or axis not in range(-len(table), len(table)):
        return [tensor_type(_elem_type(node, 2))]
    axis %= len(table)
    shape = (*table[:axis], *indices, *table[axis + 1 :])
    if _elem_type(node, 0) == TensorProto.UINT8 and shape:
        # Each byte holds several elements of the last axis.
        per_byte = _share(8, _count(node, "bits") if node.attribute("bits") else 4)
        shape = (*shape[:-1], _product(shape[-1], per_byte) if axis < len(table) - 1 else FRESH)
    return [tensor_type(_elem_type(node, 2), shape)]
