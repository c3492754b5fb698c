"""Symbolic sizes: polynomials with integer coefficients, interned so that equal means identical."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import TypeAlias
from weakref import WeakValueDictionary

MAX_SIZE = 2**31 - 1
"""No dynamic size is taken to pass this; exporters assume as much when they cast shapes to int32."""
_MAX_TERMS = _MAX_DEGREE = 12
_INT64_LIMIT = 2**63


class Atom:
    """A factor that polynomial arithmetic cannot look into: a symbol, a quotient, a minimum."""

    __slots__ = ("__weakref__", "arguments", "is_data", "kind", "lower", "opaque", "upper")

    def __init__(self, kind: str, arguments: tuple[Dim, ...], lower: int, upper: int) -> None:
        self.kind = kind
        self.arguments = arguments
        self.lower = lower
        self.upper = upper
        self.opaque: bool = kind == "?" or any(map(is_opaque, arguments))
        self.is_data: bool = (kind == "?" and lower < 0) or any(map(is_data, arguments))


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Size:
    """An integer that is known only at run time."""

    __slots__ = ("__weakref__", "lower", "opaque", "terms", "upper")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.lower = self.upper = 0
        self.opaque: bool = False
        """Whether it depends on something other than the named sizes of the inputs."""
        for monomial, coefficient in terms.items():
            low = high = coefficient
            for atom in monomial:
                corners = (low * atom.lower, low * atom.upper, high * atom.lower, high * atom.upper)
                low, high = min(corners), max(corners)
                self.opaque |= atom.opaque
            self.lower += low
            self.upper += high

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return 0 if other is self else self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        return name_of(self) or "?"


Dim: TypeAlias = int | Size

_sizes: WeakValueDictionary[Hashable, Size] = WeakValueDictionary()
_atoms: WeakValueDictionary[Hashable, Atom] = WeakValueDictionary()


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Size) else {(): dim}


# Every layer of a model repeats the same arithmetic.
@lru_cache(maxsize=1024)
def _sum(size: Size, other: Dim) -> Dim:
    terms = dict(size.terms)
    for monomial, coefficient in _terms(other).items():
        terms[monomial] = terms.get(monomial, 0) + coefficient
    return _polynomial(terms)


@lru_cache(maxsize=1024)
def _product(size: Size, other: Dim) -> Dim:
    terms: Terms = {}
    for left, left_coefficient in size.terms.items():
        for right, right_coefficient in _terms(other).items():
            monomial = tuple(sorted(left + right, key=id)) if right else left
            terms[monomial] = terms.get(monomial, 0) + left_coefficient * right_coefficient
    return _polynomial(terms)


def _polynomial(terms: Terms) -> Dim:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if not any(terms):
        return terms.get((), 0)
    key = frozenset(terms.items())
    if (size := _sizes.get(key)) is not None:
        return size
    if len(terms) > _MAX_TERMS or max(map(len, terms)) > _MAX_DEGREE:
        return unknown_integer()
    return _sizes.setdefault(key, Size(terms))


def _applied(kind: str, arguments: tuple[Dim, ...], low: int, high: int, *, ordered: bool = True) -> Dim:
    key = (kind, arguments if ordered else frozenset(arguments))
    return _polynomial({(_atoms.setdefault(key, Atom(kind, arguments, low, high)),): 1})


def named(name: str) -> Dim:
    return _applied(f"${name}", (), 0, MAX_SIZE)


def name_of(dim: Dim) -> str | None:
    atom = as_atom(dim)
    return atom.kind[1:] if atom and atom.kind.startswith("$") else None


def unknown_size() -> Dim:
    """A size that equals no other."""
    return _polynomial({(Atom("?", (), 0, MAX_SIZE),): 1})


def unknown_integer() -> Dim:
    return _polynomial({(Atom("?", (), -_INT64_LIMIT, _INT64_LIMIT),): 1})


def is_opaque(dim: Dim) -> bool:
    return isinstance(dim, Size) and dim.opaque


def is_data(dim: Dim) -> bool:
    """Whether this depends on an arbitrary integer, with which arithmetic may overflow."""
    return isinstance(dim, Size) and dim.opaque and any(atom.is_data for term in dim.terms for atom in term)


def lower(dim: Dim) -> int:
    return dim.lower if isinstance(dim, Size) else dim


def upper(dim: Dim) -> int:
    return dim.upper if isinstance(dim, Size) else dim


def as_atom(dim: Dim) -> Atom | None:
    if isinstance(dim, Size) and len(dim.terms) == 1:
        ((monomial, coefficient),) = dim.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def _arguments(dim: Dim, kind: str) -> tuple[Dim, ...]:
    atom = as_atom(dim)
    return atom.arguments if atom is not None and atom.kind == kind else ()


def product(dims: Iterable[Dim]) -> Dim:
    fixed = 1
    dynamic: Dim = 1
    for dim in dims:
        if isinstance(dim, int):
            fixed *= dim
        else:
            dynamic = dim * dynamic
    return dynamic if fixed == 1 else dynamic * fixed


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial that, times `divisor`, is `dividend`, if one is easily found."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    if dividend is divisor:
        return 1
    if len(_terms(divisor)) > 1:
        return _quotient_by_sum(dividend, divisor)
    ((factors, scale),) = _terms(divisor).items()
    quotient: Terms = {}
    for monomial, coefficient in _terms(dividend).items():
        rest = list(monomial)
        for atom in factors:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % scale:
            return None
        quotient[tuple(rest)] = coefficient // scale
    return _polynomial(quotient)


def _quotient_by_sum(dividend: Dim, divisor: Dim) -> Dim | None:
    """Finds a quotient of one term, as in `4 * batch * (past + new)` by `past + new`."""
    if len(_terms(dividend)) != len(_terms(divisor)):
        return None
    first = _polynomial(dict([next(iter(_terms(divisor).items()))]))
    guesses = (exact_quotient(_polynomial(dict([term])), first) for term in _terms(dividend).items())
    return next((guess for guess in guesses if guess is not None and guess * divisor == dividend), None)


def floor_divide(dividend: Dim, divisor: int) -> Dim:
    """Round down a division by a positive number."""
    if isinstance(dividend, int):
        return dividend // divisor
    whole = _polynomial({m: c // divisor for m, c in dividend.terms.items() if not m or c % divisor == 0})
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(c for m, c in rest.terms.items() if m))
    if common > 1:
        return whole + floor_divide(
            _polynomial({m: c // common for m, c in rest.terms.items()}), divisor // common
        )
    offset = rest.terms.get((), 0)
    match _arguments(rest - offset, "//"):
        case (inner, int(inner_divisor)) if inner_divisor < MAX_SIZE:
            return whole + floor_divide(inner + offset * inner_divisor, inner_divisor * divisor)
    return whole + _applied("//", (rest, divisor), rest.lower // divisor, rest.upper // divisor)


def ceil_divide(dividend: Dim, divisor: int) -> Dim:
    return floor_divide(dividend + (divisor - 1), divisor)


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Integer division as Div does it, which rounds towards zero."""
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact
    if lower(dividend) < 0 or lower(divisor) < 0 or divisor == 0:
        return None
    if isinstance(divisor, int):
        return floor_divide(dividend, divisor)
    return _applied("//", (dividend, divisor), 0, upper(dividend))


def remainder(dividend: Dim, divisor: Dim) -> Dim | None:
    """What is left by a division that rounds down."""
    if not isinstance(divisor, int) or divisor <= 0:
        return None
    rest = _polynomial({m: c % divisor for m, c in _terms(dividend).items()})
    return rest if isinstance(rest, int) else _applied("%", (rest, divisor), 0, divisor - 1)


def at_most(small: Dim, large: Dim) -> bool:
    """Whether `small <= large` is certain."""
    if small is large or upper(small) <= lower(large):
        return True
    if isinstance(small, int) and isinstance(large, int):
        return False
    return lower(large - small) >= 0 or large in _arguments(small, "min") or small in _arguments(large, "max")


def minimum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    if at_most(a, b):
        return a
    if at_most(b, a):
        return b
    return _applied("min", (a, b), min(lower(a), lower(b)), min(upper(a), upper(b)), ordered=False)


def maximum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    if at_most(a, b):
        return b
    if at_most(b, a):
        return a
    return _applied("max", (a, b), max(lower(a), lower(b)), max(upper(a), upper(b)), ordered=False)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two axes broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for this, other in ((a, b), (b, a)):
        # min(n, limit), as when a position table is sliced, broadcasts with n only to n.
        limits = _arguments(other, "min")
        if isinstance(this, int) or (this in limits and any(lower(d) > 0 for d in limits if d is not this)):
            return this
    members = tuple(
        dict.fromkeys((_arguments(a, "broadcast") or (a,)) + (_arguments(b, "broadcast") or (b,)))
    )
    if len(members) > _MAX_TERMS:
        members = (a, b)
    return _applied("broadcast", members, 0, max(upper(a), upper(b)), ordered=False)


class NonzeroSizes:
    """The sizes that cannot be 0 in any run that the model survives."""

    def __init__(self) -> None:
        self._known: set[Atom | Size] = set()

    def add(self, dim: Dim) -> None:
        if isinstance(dim, Size):
            self._known.add(dim)
            if len(dim.terms) == 1:
                self._known.update(*dim.terms)

    def __contains__(self, dim: Dim) -> bool:
        if isinstance(dim, int):
            return dim != 0
        if dim.lower > 0 or dim in self._known:
            return True
        if not all(c > 0 and all(atom.lower >= 0 for atom in m) for m, c in dim.terms.items()):
            return False
        return any(all(atom.lower > 0 or atom in self._known for atom in monomial) for monomial in dim.terms)
