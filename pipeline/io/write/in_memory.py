"""Turning a model in memory into a file, which is all that the reader takes."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import EncodeError, Message
from onnx import GraphProto, ModelProto, TensorProto
from onnx.external_data_helper import save_external_data, set_external_data, uses_external_data

from burnish.pipeline.errors import BadInputError
from burnish.pipeline.limits import MAX_FILE_BYTES


def write_source(model: ModelProto, folder: Path) -> Path:
    """Write the model into a new folder, and leave it unchanged."""
    if any(map(uses_external_data, model.graph.initializer)):
        raise BadInputError("its weights are in side files; pass its path, or load it with its weights")
    folder.mkdir()
    encoded = _encoded(model)
    if encoded is None:
        encoded = _encoded(_with_weights_moved_out(model, folder))
    if encoded is None:
        raise BadInputError(
            "it is past protobuf's limit of 2 GiB; save it with external data and pass its path"
        )
    path = folder / "model.onnx"
    path.write_bytes(encoded)
    return path


def _encoded(model: ModelProto) -> bytes | None:
    """None if the model is too large for one file."""
    with suppress(EncodeError, ValueError):
        if len(encoded := model.SerializeToString()) <= MAX_FILE_BYTES:
            return encoded
    return None


def _with_weights_moved_out(model: ModelProto, folder: Path) -> ModelProto:
    """`onnx.save` would strip the caller's model of its weights, and a whole copy would double the memory."""

    def moved_out(weight: TensorProto) -> TensorProto:
        if not weight.HasField("raw_data"):
            return weight
        moved = copy.deepcopy(weight)
        set_external_data(moved, "weights")
        save_external_data(moved, str(folder))
        return TensorProto(**_fields(moved, but="raw_data"))

    weights = map(moved_out, model.graph.initializer)
    graph = GraphProto(initializer=weights, **_fields(model.graph, but="initializer"))
    return ModelProto(graph=graph, **_fields(model, but="graph"))


def _fields(message: Message, *, but: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != but}
