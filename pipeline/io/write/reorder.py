"""Writing a stored graph again with its nodes in another order, and all else as it was."""

from collections.abc import Callable, Iterator

import numpy as np

from burnish import kernels
from burnish.pipeline.io.read.columns import Columns, Mask
from burnish.pipeline.io.read.ordering import sort_columns, weight_mask
from burnish.pipeline.io.wire import spans, tags
from burnish.pipeline.io.wire.chunks import Chunk, nested
from burnish.pipeline.io.wire.fields import Ints, Span, walk
from burnish.pipeline.options import Device, Order

_RECORDS_PER_CHUNK = 2**18
_WORTH_LEAVING_BYTES = 2**16


class Reorderer:
    """`rewrite_tensor` gives the new encoding of a tensor, or None to leave it as it is."""

    def __init__(
        self, order: Order, device: Device, rewrite_tensor: Callable[[Span], list[Chunk] | None] | None
    ) -> None:
        self._order = order
        self._device = device
        self._rewrite_tensor = rewrite_tensor
        self.sorts: dict[Columns, kernels.Toposort] = {}
        self.changed = False

    def encode(self, columns: Columns, outer_weights: Mask | bool = False) -> list[Chunk]:
        """`outer_weights` says which of a subgraph's `free_ids` are initializers."""
        is_weight = weight_mask(columns, outer_weights)
        dependencies, sort = sort_columns(columns, self._device, is_weight)
        self.sorts[columns] = sort
        rows = dependencies.arrange(self._order, sort.levels)
        self.changed |= bool((rows[1:] < rows[:-1]).any())
        del dependencies

        records = columns.records
        node_records = np.flatnonzero(columns.is_node).astype(np.int32)
        sequence = np.arange(len(records.tag), dtype=np.int32)
        sequence[node_records] = node_records[rows]
        # Large records and those that change inside are taken one by one, the rest in bulk.
        is_special = records.end - records.start >= _WORTH_LEAVING_BYTES
        embeds = np.array([bool(operator.embedded) for operator in columns.operators], np.bool_)
        if self._rewrite_tensor is None:
            embeds &= np.array([bool(operator.subgraphs) for operator in columns.operators], np.bool_)
        elif not columns.is_function:
            is_special |= records.tag == tags.GRAPH_INITIALIZER
        is_special[node_records[embeds[columns.operator_ids]]] = True

        chunks: list[Chunk] = []
        done = 0
        for place in np.flatnonzero(is_special[sequence]).tolist():
            chunks += self._copy(columns, sequence[done:place])
            record = int(sequence[place])
            chunks += self._encode_record(columns, record, int(node_records.searchsorted(record)), is_weight)
            done = place + 1
        return [*chunks, *self._copy(columns, sequence[done:])]

    @staticmethod
    def _copy(columns: Columns, records: Ints) -> Iterator[Chunk]:
        for first in range(0, len(records), _RECORDS_PER_CHUNK):
            part = records[first : first + _RECORDS_PER_CHUNK]
            yield spans.join(columns.data, columns.records.record_start[part], columns.records.end[part])

    def _encode_record(self, columns: Columns, record: int, row: int, is_weight: Mask) -> list[Chunk]:
        records = columns.records
        tag, span = int(records.tag[record]), (int(records.start[record]), int(records.end[record]))
        if columns.is_node[record]:
            subgraphs = (
                self.encode(inner, is_weight[columns.captured[inner]])
                for inner in columns.operators[columns.operator_ids[row]].subgraphs
            )
            return nested(tag, self._encode_fields(columns.data, span, subgraphs, is_node=True))
        if tag == tags.GRAPH_INITIALIZER and not columns.is_function and (tensor := self._tensor(span)):
            return nested(tag, tensor)
        return [columns.data[records.record_start[record] : span[1]]]

    def _tensor(self, span: Span) -> list[Chunk] | None:
        return self._rewrite_tensor(span) if self._rewrite_tensor else None

    def _encode_fields(
        self, data: memoryview, span: Span, subgraphs: Iterator[list[Chunk]], *, is_node: bool
    ) -> list[Chunk]:
        """The fields of a node, or of one of its attributes. `subgraphs` are the node's, encoded."""
        chunks: list[Chunk] = []
        for tag, record, payload in walk(data, span):
            inner = None
            if is_node:
                if tag == tags.NODE_ATTRIBUTE:
                    inner = self._encode_fields(data, payload, subgraphs, is_node=False)
            elif tag in (tags.ATTRIBUTE_GRAPH, tags.ATTRIBUTE_GRAPHS):
                inner = next(subgraphs)
            elif tag in (tags.ATTRIBUTE_TENSOR, tags.ATTRIBUTE_TENSORS):
                inner = self._tensor(payload)
            chunks += [data[slice(*record)]] if inner is None else nested(tag, inner)
        return chunks
