"""A model's local functions, and what their calls add up to."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from onnx import FunctionProto

from burnish.pipeline.errors import BadInputError
from burnish.pipeline.io.read.columns import Columns
from burnish.pipeline.limits import MAX_EXPANDED_NODES, MAX_FUNCTION_DEPTH

FunctionKey = tuple[str, str, str]
"""A domain, an operator type and an overload."""


@dataclass(frozen=True, eq=False)
class Function:
    header: FunctionProto
    """The function without its nodes."""
    body: Columns

    @property
    def key(self) -> FunctionKey:
        return self.header.domain, self.header.name, self.header.overload


class Functions:
    """The functions by key. Recursion and calls nested too deep are refused."""

    def __init__(self, functions: Iterable[Function]) -> None:
        self._functions: dict[FunctionKey, Function] = {}
        for function in functions:
            if self._functions.setdefault(function.key, function) is not function:
                raise BadInputError(f"the function {function.header.name!r} is defined more than once")
        self._calls = {key: self.direct_counts(function.body) for key, function in self._functions.items()}
        self._depths: dict[FunctionKey, int] = {}
        for key in self._functions:
            self._measure_depth(key, ())

    def __iter__(self) -> Iterator[Function]:
        return iter(self._functions.values())

    def get(self, key: FunctionKey) -> Function | None:
        return self._functions.get(key)

    def copy(self) -> "Functions":
        return copy.copy(self)

    def keep_only(self, keys: Iterable[FunctionKey]) -> None:
        kept = set(keys)
        self._functions = {key: function for key, function in self._functions.items() if key in kept}

    def _measure_depth(self, key: FunctionKey, callers: tuple[FunctionKey, ...]) -> int:
        if key in callers:
            chain = " -> ".join(repr(name) for _, name, _ in (*callers[callers.index(key) :], key))
            raise BadInputError(f"a local function is recursive: {chain}")
        if key not in self._depths and len(callers) <= MAX_FUNCTION_DEPTH:
            callees = [callee for callee in self._calls[key] if callee in self._functions]
            self._depths[key] = 1 + max((self._measure_depth(c, (*callers, key)) for c in callees), default=0)
        if self._depths.get(key, len(callers)) > MAX_FUNCTION_DEPTH:
            raise BadInputError(
                f"functions call one another more than {MAX_FUNCTION_DEPTH} deep, which is the limit"
            )
        return self._depths[key]

    @staticmethod
    def direct_counts(body: Columns) -> Counter[FunctionKey]:
        """The nodes of a graph and its subgraphs by operator, with each call as one node."""
        counts: Counter[FunctionKey] = Counter()
        for columns in body.walk():
            for operator, count in zip(
                columns.operators, np.bincount(columns.operator_ids).tolist(), strict=True
            ):
                counts[operator.proto.domain, operator.proto.op_type, operator.proto.overload] += count
        return counts

    def with_callees(self, direct: Counter[FunctionKey]) -> Counter[FunctionKey]:
        """How often each operator and each function is reached, through any calls."""
        counts = direct.copy()
        for key in sorted(self._functions, key=self._depths.__getitem__, reverse=True):
            if calls := counts[key]:
                for callee, count in self._calls[key].items():
                    counts[callee] += calls * count
        if self._functions and counts.total() - direct.total() > MAX_EXPANDED_NODES:
            raise BadInputError(
                f"the local functions expand to more than the limit of {MAX_EXPANDED_NODES:,} nodes"
            )
        return counts

    def expand(self, direct: Counter[FunctionKey]) -> Counter[FunctionKey]:
        """Counts by operator in which each call stands for its function's body."""
        return Counter(
            {key: count for key, count in self.with_callees(direct).items() if key not in self._functions}
        )
