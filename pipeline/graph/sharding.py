"""Sharding specifications name a node's inputs and outputs, so they must follow those through rewrites."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from onnx import NodeProto

from burnish.pipeline.graph.labels import may_be_sharded

if TYPE_CHECKING:
    from burnish.pipeline.graph.model import Model
    from burnish.pipeline.graph.nodes import Node, Value

_FIRST_IR_VERSION = 11


def note_shardings(model: Model) -> Shardings:
    """The first call must come before any value is renamed or replaced."""
    if model.graph.shardings is None:
        may_shard = model.header.ir_version >= _FIRST_IR_VERSION or len(model.header.configuration) > 0
        model.graph.shardings = Shardings(model.nodes if may_shard else ())
    return model.graph.shardings


class Shardings:
    """The value that each specification refers to."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._ports: dict[bytes, dict[str | None, tuple[Value, int]]] = {}
        """By label and name: the value and its slot. Slots of outputs are -1, -2 and so on."""
        for node in [node for node in nodes if may_be_sharded(node.label)]:
            if NodeProto.FromString(node.label).device_configurations:
                self._ports.setdefault(node.label, {}).update(
                    (value.name, (value, slot)) for slot, value in _slots(node).items()
                )

    def update_names(self, nodes: Iterable[Node]) -> None:
        """Write the values' final names, and drop what describes a tensor that a node no longer has."""
        for node in [node for node in nodes if node.label in self._ports] if self._ports else ():
            label, ports = NodeProto.FromString(node.label), self._ports[node.label]
            for configuration in label.device_configurations:
                specifications = configuration.sharding_spec
                for index in reversed(range(len(specifications))):
                    port = ports.get(specifications[index].tensor_name)
                    if (value := port and _successor(node, *port)) and value.name:
                        specifications[index].tensor_name = value.name
                    else:
                        del specifications[index]
            node.label = label.SerializeToString()


def _slots(node: Node) -> dict[int, Value]:
    return dict(enumerate(node.inputs)) | {~slot: value for slot, value in enumerate(node.outputs)}


def _successor(node: Node, old: Value, slot: int) -> Value | None:
    slots = _slots(node)
    new = old if old in slots.values() else slots.get(slot)
    return new if new is not None and (old.shape in (None, new.shape) or new.shape is None) else None
