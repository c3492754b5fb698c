"""A tree ensemble whose attributes hold all of its data, as scikit-learn's converter writes one."""

import numpy as np
import onnx
from onnx import TensorProto, helper

FEATURES = 20
DEPTH = 9
_BYTES_PER_NODE = 33


def make(size_bytes: int) -> onnx.ModelProto:
    """Full binary trees with random splits, behind a Cast and before an Identity that can be removed."""
    per_tree, rng = 2 ** (DEPTH + 1) - 1, np.random.default_rng(0)
    trees = max(size_bytes // (_BYTES_PER_NODE * per_tree), 1)
    tree_ids, node_ids = np.divmod(np.arange(trees * per_tree), per_tree)
    is_leaf = node_ids >= per_tree // 2
    ensemble = helper.make_node(
        "TreeEnsembleRegressor",
        ["features"],
        ["sum"],
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_treeids=tree_ids.tolist(),
        nodes_nodeids=node_ids.tolist(),
        nodes_featureids=rng.integers(0, FEATURES, len(node_ids)).tolist(),
        nodes_values=rng.standard_normal(len(node_ids)).tolist(),
        nodes_modes=np.where(is_leaf, "LEAF", "BRANCH_LEQ").tolist(),
        nodes_truenodeids=np.where(is_leaf, 0, 2 * node_ids + 1).tolist(),
        nodes_falsenodeids=np.where(is_leaf, 0, 2 * node_ids + 2).tolist(),
        target_treeids=tree_ids[is_leaf].tolist(),
        target_nodeids=node_ids[is_leaf].tolist(),
        target_ids=[0] * int(is_leaf.sum()),
        target_weights=rng.standard_normal(is_leaf.sum()).tolist(),
    )
    nodes = [
        helper.make_node("Cast", ["x"], ["features"], to=TensorProto.FLOAT),
        ensemble,
        helper.make_node("Identity", ["sum"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", FEATURES])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", 1])
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(
        helper.make_graph(nodes, "forest", [x], [y]), ir_version=8, opset_imports=imports
    )
