"""The shapes derived for fused operators, held against what onnxruntime computes."""

import numpy as np
import pytest

import burnish
from burnish.pipeline.graph import sizes
from burnish.pipeline.graph.types import DTYPES
from tests.pipeline.rules.behaviour import feed_for, session
from tests.pipeline.rules.case_files import build

X = "float[n, s, 16] x"
QKV = "float[n, 4, s, 8] q, float[n, 2, s, 8] k, float[n, 2, s, 8] v"
PAST = "float[n, 2, p, 8] keys, float[n, 2, p, 8] values"
IMAGE = "uint8[n, 6, 7, 4] x, uint8 z"
CASES = [
    (f"{QKV}, {PAST}", 'y, y2, y3, y4 = Attention(q, k, v, "", keys, values)'),
    (f"{X}, float[n, p, 8] k", "y = Attention <q_num_heads = 4, kv_num_heads = 2> (x, k, k)"),
    (f"{X}, float[n, s, 4] c", "y = RotaryEmbedding <num_heads = 2> (x, c, c)"),
    (X, "y = RMSNormalization(x, W[16])"),
    (X, "y = SimplifiedLayerNormalization(x, W[16])"),
    (X, "y = com.microsoft.Attention <num_heads = 2> (x, W[16, 48], W[48])"),
    (X, "y = com.microsoft.Attention <num_heads = 2, qkv_hidden_sizes = [8, 8, 4]> (x, W[16, 20], W[20])"),
    (
        f"{X}, float[n, p, 16] k, float[n, p, 6] v",
        "y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, k, v)",
    ),
    (f"{X}, {PAST}", "y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, keys, values)"),
    (
        "float[1, 3, 48] x",
        "a = Cast <to = 6> ([2])\nb = Cast <to = 6> (3)\ny, c, d = com.microsoft.GroupQueryAttention "
        '<num_heads = 4, kv_num_heads = 1> (x, "", "", "", "", a, b)',
    ),
    (f"{X}, int64[n, s] ids", "y = com.microsoft.RotaryEmbedding(x, ids, W[8, 4], W[8, 4])"),
    (X, 'y, "", "", y2 = com.microsoft.SkipLayerNormalization(x, x, W[16], W[16])'),
    (X, "y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, W[16])"),
    (
        "int32[n, s] ids",
        'y, m = com.microsoft.EmbedLayerNormalization(ids, "", W[4, 8], W[9, 8], "", W[8], W[8])',
    ),
    (X, "y = com.microsoft.FastGelu(x)"),
    (X, "y = com.microsoft.BiasGelu(x, W[16])"),
    (X, "y = com.microsoft.FusedMatMul <transA = 1> (x, x)"),
    (
        f"{X}, uint8[5, 1, 8] w",
        "y = com.microsoft.MatMulNBits <K = 16, N = 5, bits = 4, block_size = 16> (x, w, W[5])",
    ),
    (f"{X}, uint8[16, 5] w", "y = com.microsoft.DynamicQuantizeMatMul(x, w, 0.5)"),
    ("uint8[n, s, 16] x, uint8[16, 5] w", "y = com.microsoft.MatMulIntegerToFloat(x, w, 0.5, 0.5)"),
    (
        "uint8[n, 16] x, uint8[5, 16] w, uint8 z",
        "y = com.microsoft.QGemm <transB = 1> (x, 0.5, z, w, 0.5, z)",
    ),
    ("uint8[n, 1] x, uint8[s] w, uint8 z", "y = com.microsoft.QLinearAdd(x, 0.5, z, w, 0.5, z, 0.5, z)"),
    ("int16[n, 4] x, int16[4, s] w", "y = com.microsoft.MatMulInteger16(x, w)"),
    ("float[n, 4] x", 'y = com.microsoft.FusedGemm <activation = "Relu", transB = 1> (x, W[5, 4])'),
    ("float[n, 4] x, float[s, 4] k", "y = com.microsoft.CDist(x, k)"),
    ("float[n, 3, 4, 4] x, float[n, s, 5, 2] at", "y = com.microsoft.GridSample(x, at)"),
    (X, "y = com.microsoft.Trilu(x)"),
    (
        "float[n, 3, 9, 8] x",
        'y = com.microsoft.FusedConv <activation = "Relu", strides = [2, 1]> (x, W[5, 3, 3, 3])',
    ),
    (
        f"{IMAGE}, uint8[5, 4, 3, 3] w",
        "y = com.microsoft.QLinearConv <channels_last = 1> (x, 0.5, z, w, 0.5, z, 0.5, z)",
    ),
    (IMAGE, "y = com.microsoft.NhwcMaxPool <kernel_shape = [2, 3]> (x)"),
    (IMAGE, "y = com.microsoft.QLinearAveragePool <kernel_shape = [2, 3]> (x, 0.5, z, 0.5, z)"),
    (IMAGE, "y = com.microsoft.QLinearGlobalAveragePool(x, 0.5, z, 0.5, z)"),
    (IMAGE, "y = com.microsoft.QLinearGlobalAveragePool <channels_last = 1> (x, 0.5, z, 0.5, z)"),
    (IMAGE, "y = com.microsoft.QLinearConcat <axis = -1> (0.5, z, x, 0.5, z, x, 0.5, z)"),
    (f"{IMAGE}, bool[4] c", "y = com.microsoft.QLinearWhere(c, x, 0.5, z, x, 0.5, z, 0.5, z)"),
    (
        f"{X}, uint8[1, 16, 8] w, uint8[1, 2, 8] r, uint8[1] z",
        'y, y2, y3 = com.microsoft.DynamicQuantizeLSTM <hidden_size = 2> (x, w, r, "", "", "", "", "", '
        "W[1], z, W[1], z)",
    ),
    (
        "uint8[4, 8] w, int64[n, s] ids",
        "y = com.microsoft.GatherBlockQuantized <block_size = 16> (w, ids, W[4, 1])",
    ),
]


def derived_types(model):
    types = []

    @burnish.graph_pass()
    def note(graph, build):
        types[:] = [value.type for value in graph.outputs]

    burnish.optimize(model, passes=[note], only=["note"], verify=False)
    return types


@pytest.mark.parametrize(("ports", "nodes"), CASES)
def test_derived_types_are_the_real_ones(ports, nodes):
    model, named = build(f"({ports})", nodes, 23), {"n": 2, "s": 3, "p": 5}
    known = {sizes.named(name): size for name, size in named.items()}
    known[sizes.named("p") + sizes.named("s")] = 8
    order = [size for name, size in named.items() if f"{name}," in ports or f"{name}]" in ports]
    for derived, real in zip(
        derived_types(model), session(model).run(None, feed_for(model, order)), strict=True
    ):
        assert DTYPES[derived.elem_type] == real.dtype
        assert tuple(known.get(size, size) for size in derived.shape) == np.shape(real)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.MatMulNBits(x)",
        'y = com.microsoft.MatMulNBits <N = "many"> (x, x, x)',
        "y, y2, y3 = com.microsoft.MultiHeadAttention <num_heads = 0> (x)",
        "y = com.microsoft.GatherBlockQuantized <gather_axis = 7> (x, x, x)",
        'y = com.microsoft.FusedConv <strides = "long"> (x, x)',
        "y = com.microsoft.QLinearAveragePool(x)",
    ],
)
def test_a_malformed_node_gets_no_fixed_shape(nodes):
    assert derived_types(build(f"({X})", nodes, 17))[0].fixed_shape is None
