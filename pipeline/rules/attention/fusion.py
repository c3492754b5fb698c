"""Replacing a block by a fused operator."""

from typing import Any, NamedTuple

from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.nodes import Value
from burnish.pipeline.graph.operator import ONNXRUNTIME_DOMAIN
from burnish.pipeline.graph.sizes import Dim
from burnish.pipeline.graph.types import DTYPES, FLOAT, FLOAT16, Shape
from burnish.pipeline.passes.builder import Builder
from burnish.pipeline.passes.definition import NoFusionError
from burnish.pipeline.passes.matcher import require_fusible
from burnish.pipeline.rules.attention.guards import unless_empty
from burnish.pipeline.rules.attention.masks import MaskBuilder
from burnish.pipeline.rules.attention.operands import Operand
from burnish.pipeline.rules.attention.recognition import Block
from burnish.pipeline.rules.attention.scheduling import delay
from burnish.pipeline.rules.views import transposed

_SWAP_HEADS = (0, 2, 1, 3)
_LONG_SEQUENCE = 1024


class _Inputs(NamedTuple):
    """Each is [batch, heads, positions, features], with no broadcasting left but over a mask's first two."""

    query: Value
    key: Value
    value: Value
    mask: Value | None


def fuse(block: Block, build: Builder) -> None:
    is_standard = build.has("Attention") and not _is_faster_as_multi_head(block, build)
    for replaced in filter(None, (block.result.output, block.weights)):
        require_fusible(build, replaced, "Attention", 0 if build.model.target == "onnxruntime" else 23)
    if not is_standard and build.model.target != "onnxruntime":
        raise NoFusionError(f"the Attention of opset {build.opset} is not supported")
    build.anchor = block.result
    inputs = _inputs(block, build, is_standard=is_standard)
    result, *weights = _attention(block, inputs, build) if is_standard else _multi_head(block, inputs, build)
    shapes = block.shapes
    if block.value.scale != 1:
        result = build.op("Mul", result, build.constant(block.value.scale, DTYPES[result.type.elem_type]))
    result = transposed(build, _in_frame(block, result, block.frames[-1]), block.result_perm)
    if block.weights is not None:
        restored = _in_frame(block, weights[0], shapes.of(block.weights))
        if restored.type.elem_type != block.weights.type.elem_type:
            raise NoFusionError("its weights are read by other nodes in float32")
        if not delay(block.weight_readers, block.result):
            raise NoFusionError("its values depend on its weights")
        build.replace(block.result.output, result)
        build.replace(block.weights, restored)
    else:
        build.replace(block.result.output, result)


def _is_faster_as_multi_head(block: Block, build: Builder) -> bool:
    """On a CPU, MultiHeadAttention wins in float16, and on long sequences if it can use flash attention."""
    keys, heads = block.key.shape[-2], block.query.shape[:-2]
    is_plain = not block.softcap and block.weights is None and block.key.repeats == 1
    sizes_are_fixed = all(
        isinstance(size, int) for size in (*heads[1:], block.key.shape[-1], block.value.shape[-1])
    )
    if build.model.target != "onnxruntime" or not (
        is_plain and sizes_are_fixed and block.key.shape[:-2] == heads
    ):
        return False
    is_long = not block.terms and sizes.lower(keys) >= _LONG_SEQUENCE
    return is_long or block.result.output.type.elem_type == FLOAT16


def _in_frame(block: Block, value: Value, frame: Shape) -> Value:
    batch, heads, *matrix = block.shapes.of(value)
    if len(frame) == len(block.frames[0]) == 4 and frame[:2] == block.frames[0][:2]:
        return value
    return block.shapes.reshape(value, (*((batch * heads,) if len(frame) == 3 else frame[:-2]), *matrix))


def _head_count(block: Block) -> Dim:
    """Where batch and heads share an axis, a shape from before they were joined tells them apart."""
    leading = block.frames[0][:-2]
    operands = (block.query, block.key, block.value)
    if len(leading) == 2 and block.frames[-1][:-2] == leading:
        if len(block.value.shape) > 4:
            raise NoFusionError("its values have more axes than its weights")
        return leading[1]
    if block.frames[-1][:-2] == leading and len(leading) == 1 and len({o.shape[:-2] for o in operands}) > 1:
        if len(block.value.shape) > 3:
            raise NoFusionError("its values have more axes than its weights")
        return 1
    if not block.query.shape[:-2] == block.key.shape[:-2] == leading or (
        block.value.shape[:-2] != block.frames[-1][:-2]
    ):
        raise NoFusionError("its queries, keys and values are not known to have the same batch axes")
    if len(leading) > 1:
        return leading[-1]
    for shape in (*block.frames, *block.query.earlier_shapes(), *block.value.earlier_shapes()):
        is_split = len(shape) == 4 and shape[0] * shape[1] == sizes.product(leading)
        if is_split and isinstance(shape[1], int) and shape[1] % block.key.repeats == 0:
            return shape[1]
    return block.key.repeats


def _by_heads(operand: Operand, heads: Dim, block: Block, build: Builder) -> Value:
    """An operand as [batch, heads, positions, features], with its own sizes."""
    leading, repeats = operand.shape[:-2], operand.repeats
    if len(block.frames[0]) == 4 and block.frames[-1][:-2] == block.frames[0][:-2]:
        batch, heads = (1, 1, *leading)[-2:]
    else:
        batch = _quotient(sizes.product(leading), heads)
    shape = (batch, _quotient(heads, repeats), *operand.shape[-2:])
    return block.shapes.reshape(operand.build(build), shape)


def _quotient(count: Dim, divisor: Dim) -> Dim:
    if (quotient := sizes.exact_quotient(count, divisor)) is None:
        raise NoFusionError("its heads are not known to divide into equal groups")
    return quotient


def _inputs(block: Block, build: Builder, *, is_standard: bool) -> _Inputs:
    shapes, heads = block.shapes, _head_count(block)
    query, key, value = (
        _by_heads(each, heads, block, build) for each in (block.query, block.key, block.value)
    )
    leading = _quotient(sizes.product(block.frames[0][:-2]), heads), heads
    shapes.offer(query, key, value)
    if block.key.repeats == block.value.repeats == 1 and not isinstance(heads, int):
        # Sizes that may or may not be equal are made so, as the plain operators would.
        for other in (key, value):
            query = shapes.expand(query, {-3: shapes.of(other)[1]})
        heads = shapes.of(query)[1]
        key, value = (shapes.expand(each, {-3: heads}) for each in (key, value))
    groups = shapes.of(key)[1]
    if shapes.of(query)[1] != heads or groups != shapes.of(value)[1] or block.query.repeats > 1:
        raise NoFusionError("its keys and values are not known to have the same heads, and its queries all")
    if groups * block.key.repeats not in (1, heads) or groups * block.value.repeats not in (1, heads):
        raise NoFusionError("its keys and its queries are not known to have the same number of heads")
    if block.key.shape[-2] == 1 != block.value.shape[-2] or (block.key.shape[-1] == 1) != (
        block.query.shape[-1] == 1
    ):
        raise NoFusionError("it broadcasts its keys")
    if 0 in (*shapes.of(query), *shapes.of(key), *shapes.of(value)):
        raise NoFusionError("it is always empty")
    masks = MaskBuilder(block, build, *leading, avoids_lowest=is_standard)
    for term in block.query_factors:
        query = build.op(term.node.kind, query, masks.factor(term))
    mask = masks.mask()
    # The plain operators broadcast every axis, and the fused ones hardly any.
    for other in (key, value):
        query = shapes.expand(query, {-4: shapes.of(other)[0]})
    if mask is not None:
        shapes.offer(mask)
        batch, mask_heads, rows, _ = (1, 1, 1, 1, *shapes.of(mask))[-4:]
        if sizes.broadcast(heads, mask_heads) != heads:
            raise NoFusionError("its mask is not known to have as many heads as its queries")
        query = shapes.expand(query, {-4: batch, -2: rows})
        mask = shapes.expand(mask, {-4: 1, -2: shapes.of(query)[2], -1: shapes.of(key)[2]})
    key, value = (shapes.expand(each, {-4: shapes.of(query)[0]}) for each in (key, value))
    shapes.offer(query, key, value)
    return _Inputs(query, key, value, mask)


def _has_fixed_heads(inputs: _Inputs) -> bool:
    shapes = [value.shape or () for value in inputs[:3]]
    return all(isinstance(size, int) for shape in shapes for size in shape[1::2])


def _join_heads(value: Value, build: Builder) -> Value:
    """[batch, positions, heads * features]. The passes cancel this against the split that came before."""
    _, heads, _, features = value.shape or ()
    width = heads * features
    assert isinstance(width, int)
    return build.op("Reshape", transposed(build, value, _SWAP_HEADS), [0, 0, width])


def _split_heads(value: Value, inputs: _Inputs, build: Builder) -> Value:
    heads, features = (inputs.query.shape or ())[1], (inputs.value.shape or ())[3]
    assert isinstance(heads, int)
    assert isinstance(features, int)
    return transposed(build, build.op("Reshape", value, [0, 0, heads, features]), _SWAP_HEADS)


def _attention(block: Block, inputs: _Inputs, build: Builder) -> list[Value]:
    """The standard operator. It never gets `is_causal`, since a mask that looks causal may not be."""
    batch, heads, queries, _ = inputs.query.shape or ()
    _, groups, keys, features = inputs.value.shape or ()
    attributes: dict[str, Any] = {"scale": block.scale}
    if block.softcap:
        attributes["softcap"] = block.softcap
    if block.softmax.output.type.elem_type != inputs.query.type.elem_type:
        attributes["softmax_precision"] = FLOAT
    operands, results = list(inputs[:3]), [(batch, heads, queries, features)]
    is_joined = block.value.is_transposed and _has_fixed_heads(inputs)
    if is_joined:
        operands = [_join_heads(value, build) for value in inputs[:3]]
        results = [(batch, queries, heads * features)]
        attributes |= {"q_num_heads": heads, "kv_num_heads": groups}
    if block.weights is not None:
        results.append((batch, heads, queries, keys))
        attributes["qk_matmul_output_mode"] = 3

    def attend() -> list[Value]:
        outputs = build.ops(
            "Attention", 1 if block.weights is None else 4, *operands, inputs.mask, **attributes
        )
        for unused in outputs[1:3]:
            unused.name = ""
        return outputs[::3]

    extents = [*(inputs.query.shape or ()), *(inputs.value.shape or ())[1:]]
    result, *weights = unless_empty(
        build, block.shapes, extents, attend, results, inputs.query.type.elem_type
    )
    return [_split_heads(result, inputs, build) if is_joined else result, *weights]


def _multi_head(block: Block, inputs: _Inputs, build: Builder) -> list[Value]:
    """onnxruntime's own operator, which needs no newer opset and takes empty tensors."""
    heads = (inputs.query.shape or ())[1]
    if block.softcap or block.weights is not None or (inputs.key.shape or ())[1] != heads:
        raise NoFusionError("MultiHeadAttention has no softcap, no output of weights and no grouped heads")
    if not _has_fixed_heads(inputs):
        raise NoFusionError("the number or the size of its heads is not fixed")
    query, key, value = _join_heads(inputs.query, build), inputs.key, inputs.value
    if block.value.is_transposed:
        key, value = _join_heads(key, build), _join_heads(value, build)
    kind = f"{ONNXRUNTIME_DOMAIN}::MultiHeadAttention"
    result = build.op(kind, query, key, value, None, None, inputs.mask, num_heads=heads, scale=block.scale)
    if block.zeroes_masked_rows:
        zero = build.constant(0, DTYPES[result.type.elem_type])
        result = build.op("Where", build.op("IsNaN", result), zero, result)
    return [_split_heads(result, inputs, build)]
