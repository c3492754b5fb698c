"""Writing a stored graph again with its nodes in another order, and all else as it was."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from burnish import kernels
from burnish.kernels.memory import gathered
from burnish.pipeline.io.read.columns import Columns, Mask
from burnish.pipeline.io.read.ordering import Dependencies, arrange_columns, weight_mask
from burnish.pipeline.io.wire import spans, tags
from burnish.pipeline.io.wire.chunks import Chunk, Deferred, nested
from burnish.pipeline.io.wire.fields import Ints, Span, walk
from burnish.pipeline.io.wire.nesting import INNER_KINDS, TensorRewrite, with_tensors
from burnish.pipeline.options import Device, Order

_CHUNK_BYTES = 2**21
_FEW_RECORDS = 16
_WORTH_LEAVING_BYTES = 2**16


class Reorderer:
    def __init__(self, order: Order, device: Device, rewrite_tensor: TensorRewrite | None) -> None:
        self._order = order
        self._device = device
        self._rewrite_tensor = rewrite_tensor
        self.sorts: dict[Columns, kernels.Toposort] = {}
        self.changed = False

    def encode(self, columns: Columns) -> list[Chunk]:
        """The main graph or a function."""
        return self._arrange(columns, False).encode(0)

    def _arrange(self, columns: Columns, outer_weights: Mask | bool) -> _Arranged:
        """`outer_weights` says which of the subgraphs' `free_ids` are initializers."""
        is_weight = weight_mask(columns, outer_weights)
        self.sorts[columns], rows = arrange_columns(
            columns, Dependencies.of(columns, is_weight), self._device, self._order
        )
        moved = bool((rows[1:] < rows[:-1]).any())
        self.changed |= moved
        inner = self._arrange(columns.inner, is_weight[columns.captured]) if columns.inner else None
        return _Arranged(columns, rows, moved, inner, self._rewrite_tensor)


class _Arranged:
    """The records of some graphs in their new order."""

    def __init__(
        self,
        columns: Columns,
        rows: Ints,
        moved: bool,
        inner: _Arranged | None,
        rewrite: TensorRewrite | None,
    ) -> None:
        self._columns, self._inner, self._rewrite = columns, inner, rewrite
        self.is_as_stored: bool = not (moved or rewrite) and (inner is None or inner.is_as_stored)
        self._kinds = INNER_KINDS["function" if columns.is_function else "graph"]
        records = columns.records
        node_records = np.flatnonzero(columns.is_node).astype(np.int32)
        sequence = np.arange(len(records.tag), dtype=np.int32)
        sequence[columns.is_node] = gathered(node_records, rows)
        self._starts, self._ends = gathered(records.record_start, sequence), gathered(records.end, sequence)
        self._offsets = records.message.searchsorted(
            np.arange(columns.graph_count + 1, dtype=np.int32)
        ).tolist()

        # Large records and those that change inside are taken one by one, the rest in bulk.
        is_special = self._ends - self._starts >= _WORTH_LEAVING_BYTES
        if rewrite:
            is_special |= ~columns.is_node & np.isin(records.tag, [*self._kinds])
        graphs_change = inner is not None and not inner.is_as_stored
        changes = [
            any(
                graphs_change if each.graph_count else rewrite and each.holds_tensors
                for each in operator.embedded.values()
            )
            for operator in columns.operators
        ]
        self._changes = changes
        if any(changes):
            is_special[columns.is_node] |= np.array(changes)[columns.operator_ids[rows]]
        places = np.flatnonzero(is_special)
        special = sequence[places]
        rows_of_special = np.where(columns.is_node[special], node_records.searchsorted(special), -1)
        parts = places, records.tag[special], records.start[special], rows_of_special
        self._special: list[tuple[int, int, int, int]] = [
            *zip(*(part.tolist() for part in parts), strict=True)
        ]
        """Each one's place in the sequence, tag, payload's start, and row if it is a node."""
        self._special_offsets = places.searchsorted(self._offsets).tolist()

    def encode(self, graph: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        done = self._offsets[graph]
        for place, tag, start, row in self._special[
            self._special_offsets[graph] : self._special_offsets[graph + 1]
        ]:
            chunks += self._copy(done, place)
            payload, data = (start, self._ends.item(place)), self._columns.data
            if row >= 0 and self._changes[self._columns.operator_ids[row]]:
                chunks += nested(tag, self._encode_node(payload, row))
            elif row < 0 and self._rewrite and tag in self._kinds:
                chunks += nested(tag, with_tensors(data, payload, self._kinds[tag], self._rewrite))
            else:
                chunks += self._copy(place, place + 1)
            done = place + 1
        return [*chunks, *self._copy(done, self._offsets[graph + 1])]

    def _copy(self, first: int, last: int) -> list[Chunk]:
        data, starts, ends = self._columns.data, self._starts[first:last], self._ends[first:last]
        if last - first <= _FEW_RECORDS:
            return spans.slices(data, starts, ends)
        bounds = spans.offsets(ends - starts)
        cuts = [
            *bounds.searchsorted(np.arange(0, bounds[-1], _CHUNK_BYTES, dtype=np.int32)).tolist(),
            last - first,
        ]
        return [
            Deferred(
                int(bounds[stop] - bounds[start]),
                partial(spans.gather, data, starts[start:stop], ends[start:stop]),
            )
            for start, stop in itertools.pairwise(cuts)
        ]

    def _encode_node(self, span: Span, row: int) -> list[Chunk]:
        columns, data = self._columns, self._columns.data
        embedded, places = columns.operators[columns.operator_ids[row]].embedded, itertools.count()
        subgraphs = itertools.count(columns.subgraph_offsets.item(row) if self._inner else 0)
        chunks: list[Chunk] = []
        for tag, record, payload in walk(data, span):
            attribute = embedded.get(next(places)) if tag == tags.NODE_ATTRIBUTE else None
            if attribute and attribute.graph_count:
                chunks += nested(tag, self._encode_graphs(payload, subgraphs))
            elif attribute and attribute.holds_tensors and self._rewrite:
                chunks += nested(tag, with_tensors(data, attribute.span, "attribute", self._rewrite))
            else:
                chunks.append(data[slice(*record)])
        return chunks

    def _encode_graphs(self, attribute: Span, subgraphs: Iterator[int]) -> list[Chunk]:
        assert self._inner is not None
        chunks: list[Chunk] = []
        for tag, record, _ in walk(self._columns.data, attribute):
            if tag in (tags.ATTRIBUTE_GRAPH, tags.ATTRIBUTE_GRAPHS):
                chunks += nested(tag, self._inner.encode(next(subgraphs)))
            else:
                chunks.append(self._columns.data[slice(*record)])
        return chunks
