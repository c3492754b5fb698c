"""Makes two models draw the same random numbers.

`onnxruntime.set_seed` cannot: it mixes in each node's index, which changes when other nodes go.
"""

import onnx

from burnish.pipeline.graph.kinds import RANDOM
from burnish.pipeline.verify.nodes import all_nodes

_SEED = 5


def plant_seeds(model: onnx.ModelProto) -> None:
    """All random operators get the same seed, so that nodes need not be paired across models."""
    for node in all_nodes(model):
        may_train = node.op_type == "Dropout" and len(node.input) > 2
        if node.domain in ("", "ai.onnx") and (may_train or node.op_type in RANDOM):
            seed = onnx.helper.make_attribute("seed", _SEED if may_train else float(_SEED))
            stated = next((attribute for attribute in node.attribute if attribute.name == "seed"), None)
            (stated or node.attribute.add()).CopyFrom(seed)
