"""Einsum as Transposes, MatMuls and sums, for the opsets before 12."""

from typing import NamedTuple

from burnish.pipeline.conversions.opset.call import Call, NotConvertibleError, Result, down_from
from burnish.pipeline.graph.nodes import Value

_DIGITS = "0123456789"
"""Labels for the axes that an ellipsis stands for."""
_UNIT = "_"


class _Term(NamedTuple):
    value: Value
    labels: str


@down_from(12, "Einsum")
def _einsum_by_products(call: Call) -> Result:
    terms, wanted = _parse(call)
    result = terms[0]
    for index, term in enumerate(terms[1:], 2):
        result = _product(
            call, result, term, needed=wanted + "".join(later.labels for later in terms[index:])
        )
    return _arranged(call, _summed(call, result, needed=wanted), wanted)


def _parse(call: Call) -> tuple[list[_Term], str]:
    left, arrow, right = call.get("equation").replace(" ", "").partition("->")
    terms, widest = [], ""
    for slot, spelled in enumerate(left.split(",")):
        count = call.rank(slot) - len(spelled) + len("...") if "..." in spelled else 0
        ellipsis = _DIGITS[len(_DIGITS) - count :]
        terms.append(_Term(call[slot], spelled.replace("...", ellipsis)))
        widest = max(widest, ellipsis, key=len)
    if any(len(set(term.labels)) < len(term.labels) for term in terms):
        raise NotConvertibleError("it first appears in opset 12, and no older operator takes a diagonal")
    once = sorted(label for label in left if label.isalpha() and left.count(label) == 1)
    return terms, right.replace("...", widest) if arrow else widest + "".join(once)


def _product(call: Call, left: _Term, right: _Term, needed: str) -> _Term:
    """One label each gives a MatMul's rows, columns and inner axis. All others are its batch."""
    left, right = _summed(call, left, needed + right.labels), _summed(call, right, needed + left.labels)
    labels = "".join(dict.fromkeys(left.labels + right.labels))
    inner = next((label for label in reversed(labels) if label not in needed), None)
    if inner is None:
        return _Term(call.op("Mul", _arranged(call, left, labels), _arranged(call, right, labels)), labels)
    row = next((label for label in reversed(left.labels) if label not in right.labels), _UNIT)
    column = next((label for label in reversed(right.labels) if label not in left.labels), _UNIT)
    batch = "".join(label for label in labels if label not in (row, inner, column))
    operands = _arranged(call, left, batch + row + inner), _arranged(call, right, batch + inner + column)
    return _summed(call, _Term(call.op("MatMul", *operands), batch + row + column), needed)


def _summed(call: Call, term: _Term, needed: str) -> _Term:
    if not (axes := [axis for axis, label in enumerate(term.labels) if label not in needed]):
        return term
    labels = "".join(label for label in term.labels if label in needed)
    return _Term(call.op("ReduceSum", term.value, axes, keepdims=0), labels)


def _arranged(call: Call, term: _Term, labels: str) -> Value:
    """With its axes in this order, and a size of 1 for each label that it lacks."""
    value, order = term.value, [term.labels.index(label) for label in labels if label in term.labels]
    if order != sorted(order):
        value = call.op("Transpose", value, perm=order)
    missing = [axis for axis, label in enumerate(labels) if label not in term.labels]
    return call.op("Unsqueeze", value, missing) if missing else value
