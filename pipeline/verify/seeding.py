"""Makes two models draw the same random numbers.

`onnxruntime.set_seed` cannot: it mixes in each node's index, which changes when other nodes go.
"""

from pathlib import Path

import onnx

from burnish.pipeline.verify.nodes import all_nodes

_SEED = 5
_DRAWING = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def plant_seeds(model: onnx.ModelProto) -> None:
    """All random operators get the same seed, so that nodes need not be paired across models."""
    for node in all_nodes(model):
        may_train = node.op_type == "Dropout" and len(node.input) > 2
        if node.domain in ("", "ai.onnx") and (may_train or node.op_type in _DRAWING):
            seed = onnx.helper.make_attribute("seed", _SEED if may_train else float(_SEED))
            stated = next((attribute for attribute in node.attribute if attribute.name == "seed"), None)
            (stated or node.attribute.add()).CopyFrom(seed)


def follow_links(model: onnx.ModelProto, path: Path) -> Path:
    """Point a model at its real side files, and return their folder.

    Given bytes, onnxruntime no longer knows that the model was a link into that folder.
    """
    tensors = list(model.graph.initializer)
    for node in all_nodes(model):
        for attribute in node.attribute:
            tensors += (attribute.t, *attribute.g.initializer)
    locations = [entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"]
    targets = [(path.parent / entry.value).resolve() for entry in locations]
    folder = path.resolve().parent
    if not all(target.is_relative_to(folder) for target in targets):
        return path.parent.resolve()
    for entry, target in zip(locations, targets, strict=True):
        entry.value = str(target.relative_to(folder))
    return folder
