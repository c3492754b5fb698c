"""Shape rules of the operators that compute."""

import re

from onnx import TensorProto

from burnish.pipeline.analysis.registry import FRESH, as_size, broadcast_shapes, like_input, shape_rule
from burnish.pipeline.graph import kinds, sizes
from burnish.pipeline.graph.arguments import reduced_axes
from burnish.pipeline.graph.nodes import Node
from burnish.pipeline.graph.sizes import Dim, NonzeroSizes
from burnish.pipeline.graph.types import BOOL, INT32, INT64, Shape, TensorType, tensor_type

_EINSUM_TERM = re.compile(r"[a-zA-Z]*\.?[a-zA-Z]*")
"""With a dot for the ellipsis."""


@shape_rule(
    *kinds.UNARY,
    *("BatchNormalization", "Clip", "CumSum", "GroupNormalization", "Hardmax", "InstanceNormalization"),
    *("LayerNormalization", "LogSoftmax", "LpNormalization", "LRN", "ScatterElements", "ScatterND"),
    *("Softmax", "Trilu"),
)
def _same(node: Node, _: NonzeroSizes) -> TensorType | None:
    return like_input(node, node.inputs[0].shape) if len(node.outputs) == 1 else None


@shape_rule("Dropout")
def _dropout(node: Node, _: NonzeroSizes) -> list[TensorType]:
    output = like_input(node, node.inputs[0].shape)
    mask = tensor_type(BOOL, output.shape) if node.op.version >= 10 else tensor_type(0)
    return [output, mask][: len(node.outputs)]


@shape_rule(*kinds.BROADCASTING, "PRelu")
def _broadcast(node: Node, _: NonzeroSizes) -> TensorType:
    types = [value.type for value in node.inputs]
    if node.kind in kinds.PREDICATES:
        elem_type = BOOL
    else:
        alike = types[1:] if node.kind == "Where" else types[:1] if node.kind == "Pow" else types
        elem_type = max(operand.elem_type for operand in alike)
    return tensor_type(elem_type, broadcast_shapes(operand.shape for operand in types))


@shape_rule("Cast")
def _cast(node: Node, _: NonzeroSizes) -> TensorType:
    return tensor_type(node.attribute("to"), node.inputs[0].shape)


@shape_rule("CastLike")
def _cast_like(node: Node, _: NonzeroSizes) -> TensorType:
    return tensor_type(node.inputs[1].type.elem_type, node.inputs[0].shape)


@shape_rule("DequantizeLinear")
def _dequantize(node: Node, _: NonzeroSizes) -> TensorType:
    return tensor_type(node.attribute("output_dtype") or node.inputs[1].type.elem_type, node.inputs[0].shape)


@shape_rule("QuantizeLinear")
def _quantize(node: Node, _: NonzeroSizes) -> TensorType:
    zero_point = node.optional(2)
    elem_type = (
        zero_point.type.elem_type if zero_point else node.attribute("output_dtype") or TensorProto.UINT8
    )
    return tensor_type(elem_type, node.inputs[0].shape)


@shape_rule(*kinds.REDUCTIONS)
def _reduce(node: Node, _: NonzeroSizes) -> TensorType:
    shape, keeps = node.inputs[0].shape, node.attribute("keepdims")
    if shape is None:
        return like_input(node, None)
    axes = reduced_axes(node, len(shape))
    if axes is None:
        return like_input(node, [FRESH] * len(shape) if keeps else None)
    return like_input(
        node, [1 if axis in axes else size for axis, size in enumerate(shape) if keeps or axis not in axes]
    )


@shape_rule("MatMul", "MatMulInteger")
def _matmul(node: Node, _: NonzeroSizes) -> TensorType:
    left, right = (value.type for value in node.inputs[:2])
    elem_type = INT32 if node.kind == "MatMulInteger" else left.elem_type or right.elem_type
    if not left.shape or not right.shape:
        return tensor_type(elem_type)
    batch = broadcast_shapes([left.shape[:-2], right.shape[:-2]])
    columns = right.shape[-1:] if len(right.shape) > 1 else ()
    return tensor_type(elem_type, None if batch is None else batch + left.shape[-2:-1] + columns)


@shape_rule("Gemm")
def _gemm(node: Node, _: NonzeroSizes) -> TensorType:
    left, right = (
        shape if (shape := value.shape) and len(shape) == 2 else (FRESH, FRESH) for value in node.inputs[:2]
    )
    elem_type = max(value.type.elem_type for value in node.inputs)
    return tensor_type(elem_type, [left[bool(node.attribute("transA"))], right[not node.attribute("transB")]])


@shape_rule("Einsum")
def _einsum(node: Node, _: NonzeroSizes) -> TensorType:
    """onnx's own rule takes a letter's first size, although a size of 1 broadcasts."""
    left, arrow, result = node.attribute("equation").replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    if len(terms) != len(node.inputs) or not all(map(_EINSUM_TERM.fullmatch, (*terms, result))):
        return like_input(node, None)
    parts: dict[str, list[Shape]] = {}
    for term, value in zip(terms, node.inputs, strict=True):
        if (shape := value.shape) is None or not (
            len(shape) >= len(term) - 1 if "." in term else len(shape) == len(term)
        ):
            return like_input(node, None)
        start = 0
        for letter in term:
            end = start + (len(shape) - len(term) + 1 if letter == "." else 1)
            parts.setdefault(letter, []).append(shape[start:end])
            start = end
    if not arrow:
        once = [letter for letter in parts if letter == "." or left.count(letter) == 1]
        # Runtimes disagree on whether capitals come first.
        result = "".join(sorted(once)) if left in (left.lower(), left.upper()) else "?"
    pieces = [broadcast_shapes(parts[letter]) if letter in parts else None for letter in result]
    return like_input(node, None if None in pieces else [size for piece in pieces for size in piece or ()])


@shape_rule("Conv", "ConvInteger")
def _conv(node: Node, nonzero: NonzeroSizes) -> TensorType:
    source, weight = (value.type for value in node.inputs[:2])
    elem_type = INT32 if node.kind == "ConvInteger" else source.elem_type or weight.elem_type
    if weight.shape is None or len(weight.shape) < 3:
        return tensor_type(elem_type)
    if source.shape is None or len(source.shape) != len(weight.shape):
        return tensor_type(elem_type, [FRESH, weight.shape[0], *[FRESH] * (len(weight.shape) - 2)])
    counts = _windows(node, source.shape, weight.shape[2:])
    if node.op.kind == "Conv" and node.graph.parent is None:
        # Conv fails where its window does not fit even once.
        for count in counts:
            if count is not FRESH:
                nonzero.add(count)
    return tensor_type(elem_type, [source.shape[0], weight.shape[0], *counts])


@shape_rule("ConvTranspose")
def _conv_transpose(node: Node, _: NonzeroSizes) -> TensorType | None:
    """onnx's own rule counts `output_padding` with SAME, and loses axes to a small `output_shape`."""
    (source, weight), given = (value.shape for value in node.inputs[:2]), node.attribute("output_shape")
    is_padded = any(node.attribute("output_padding", ()))
    if not given and not (is_padded and node.attribute("auto_pad").startswith("SAME")):
        return None
    if source is None or weight is None or not len(source) == len(weight) >= 3:
        return like_input(node, None)
    spatial = given if len(given or ()) == len(weight) - 2 else [FRESH] * (len(weight) - 2)
    return like_input(node, [source[0], weight[1] * node.attribute("group"), *spatial])


@shape_rule("AveragePool", "LpPool", "MaxPool")
def _pool(node: Node, _: NonzeroSizes) -> list[TensorType]:
    source, kernel = node.inputs[0].shape, node.attribute("kernel_shape")
    shape = None
    if source is not None and len(source) == len(kernel) + 2:
        shape = [*source[:2], *_windows(node, source, kernel)]
    return [like_input(node, shape), tensor_type(INT64, shape)][: len(node.outputs)]


def _windows(node: Node, source: Shape, kernel: Shape) -> list[Dim]:
    """How often a sliding window fits along each spatial axis."""
    rank, padding = len(kernel), node.attribute("auto_pad")
    strides, dilations = (node.attribute(name) or (1,) * rank for name in ("strides", "dilations"))
    pads = (padding == "NOTSET" and node.attribute("pads")) or (0,) * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank) or min(strides, default=1) < 1:
        return [FRESH] * rank
    counts, is_pool = [], node.kind.endswith("Pool")
    for axis, (size, stride) in enumerate(zip(source[2:], strides, strict=True)):
        room = size + pads[axis] + pads[axis + rank] - (kernel[axis] - 1) * dilations[axis] - 1
        count: Dim | None = sizes.floor_divide(room, stride) + 1
        if padding.startswith("SAME"):
            count = (
                sizes.ceil_divide(size, stride)
                if dilations[axis] == 1 and not node.attribute("ceil_mode")
                else None
            )
        elif sizes.upper(room) < 0:
            count = None
        elif is_pool and stride > 1 and sizes.upper(size - room) > max(sizes.lower(size), 1):
            # Where the window is wider than the input, onnxruntime may still yield one element.
            count = None
        elif node.attribute("ceil_mode") and stride > 1:
            # Opsets and runtimes disagree on a last window that starts in the padding.
            steps = sizes.ceil_divide(room, stride)
            count = (
                steps + 1
                if padding == "NOTSET" and sizes.at_most(steps * stride + 1, size + pads[axis])
                else None
            )
        counts.append(as_size(count))
    return counts


@shape_rule("Resize", "Upsample")
def _resize(node: Node, _: NonzeroSizes) -> TensorType:
    shape = node.inputs[0].shape
    if shape is None:
        return like_input(node, None)
    is_plain = (
        node.attribute("axes") is None
        and node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
        and node.attribute("coordinate_transformation_mode") != "tf_crop_and_resize"
    )
    target, scales = (
        node.optional(3),
        node.optional(2 if node.op.version >= 11 and node.kind == "Resize" else 1),
    )
    if is_plain and target is not None and len(wanted := target.type.elements or ()) == len(shape):
        return like_input(node, [*map(as_size, wanted)])
    if (
        is_plain
        and scales is not None
        and (factors := scales.array) is not None
        and factors.shape == (len(shape),)
    ):
        return like_input(node, [*map(_scaled, shape, factors.tolist())])
    return like_input(node, [FRESH] * len(shape))


def _scaled(size: Dim, factor: float) -> Dim:
    """Only factors that multiply exactly: with others, runtimes round differently."""
    if not 0 < factor < 2**16 or not float(factor * 16).is_integer():
        return FRESH
    return sizes.floor_divide(size * int(factor * 16), 16)
