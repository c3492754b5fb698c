"""Arrays as callers really have them, good and bad."""

import numpy as np
import pytest

from burnish.kernels import MAX_EDGES, MAX_NODES, depth_first_order, order_from_targets, reachable, toposort
from tests.kernels.graphs import family

CALLS = {
    "toposort": lambda src, dst, num_nodes: toposort(src, dst, num_nodes).order,
    "depth_first_order": depth_first_order,
    "reachable": lambda src, dst, num_nodes: reachable(src, dst, num_nodes, dst[:1]),
    "order_from_targets": lambda src, dst, num_nodes: order_from_targets(src, dst, num_nodes, dst[:1]),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def forms(ids):
    for dtype in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4", ">u8"):
        yield ids.astype(dtype)
    yield ids.repeat(2)[::2]
    yield ids[::-1].copy()[::-1]
    yield np.frombuffer(b"\0" + ids.tobytes(), ids.dtype, offset=1)
    yield ids.tolist()


@every_call
@pytest.mark.usefixtures("either_way")
def test_every_form_of_ids_gives_the_same_result_and_is_left_as_it_was(call):
    src, dst, num_nodes = family("random", 100)
    expected = call(src.copy(), dst.copy(), num_nodes)
    for given_src, given_dst in [(src.copy(), dst.copy()), *zip(forms(src), forms(dst), strict=True)]:
        result = call(given_src, given_dst, np.uint8(num_nodes))
        assert np.array_equal(result, expected)
        assert result.flags.writeable
        assert np.array_equal([given_src, given_dst], [src, dst])
    call(src, dst, num_nodes)
    assert src.flags.writeable


@every_call
@pytest.mark.parametrize(
    ("src", "dst", "num_nodes", "message"),
    [
        ([0, 3], [1, 2], 3, "src holds the id 3, out of range for 3 nodes"),
        ([0, 1], [1, -1], 3, "dst holds the id -1"),
        (np.array([-1], np.int8), [0], 1000, "src holds the id -1"),
        (np.array([-(2**31)], np.int32), [0], MAX_NODES, "src holds the id -2147483648"),
        (np.array([2**24], ">i4"), [0], 3, "src holds the id 16777216"),
        ([2**32], [1], 3, "src holds the id 4294967296"),
        (np.array([2**64 - 1], np.uint64), [1], 3, "src holds the id 18446744073709551615"),
        ([0], [0], 0, "out of range for 0 nodes"),
        ([0.0], [1], 3, "src must hold integers, not float64"),
        ([False], [True], 3, "src must hold integers, not bool"),
        ([[0]], [[1]], 3, "src must have one dimension, not 2"),
        ([0, 1], [1], 3, "src has 2 entries but dst has 1"),
        ([], [], -1, "num_nodes must be from 0"),
        ([], [], 10**12, "num_nodes must be from 0 to 1,000,000,000"),
        (np.broadcast_to(0, MAX_EDGES + 1), [1], 3, "the limit is 2,000,000,000"),
    ],
)
def test_bad_edges_are_refused(call, src, dst, num_nodes, message):
    with pytest.raises(ValueError, match=message):
        call(src, dst, num_nodes)


@pytest.mark.parametrize("call", [reachable, order_from_targets])
@pytest.mark.parametrize("targets", [[2], [-1], [True, False], [0.5], 1])
def test_bad_targets_are_refused(call, targets):
    with pytest.raises(ValueError, match=r"^targets"):
        call([0], [1], 2, targets)


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="'auto', 'cpu' or 'cuda', not 'gpu'"):
        toposort([0], [1], 2, device="gpu")
