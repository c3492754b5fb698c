"""Guesses at the dynamic sizes of a model's inputs, the most telling first."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from burnish.pipeline.options import Options
from burnish.pipeline.verify.inputs.formulas import Formula, parse_formula
from burnish.pipeline.verify.inputs.ports import Dim, Port

Shapes = dict[str, tuple[int, ...]]

# Each of these has one entry per setting.
_BATCH = (2, 1)
_DISTINCT = ((5, 3, 7, 4, 6, 9, 10, 11), (7, 4, 3, 9, 5, 6, 11, 10))
_ALIKE = (4, 8)
_IMAGES = (
    ((64, 96, 32), (96, 32, 64)),
    ((64,), (128,)),
    ((224,), (448,)),
    ((256,), (384,)),
    ((512,), (640,)),
    ((4096,), (16000,)),
)
_MOST_SEARCHED = 5
_CACHE = r"past|cache"


class Role(Enum):
    BATCH = auto()
    SPATIAL = auto()
    PAST = auto()
    TOTAL = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Plan:
    """A way to choose sizes, which gives other sizes for each of the two settings."""

    tied: bool = False
    """Whether sizes without a name are equal where they have the same role and axis."""
    alike: bool = False
    """Whether all sizes are equal, but for the batch and images."""
    image: int = 0
    fixed: tuple[tuple[str, int], ...] = ()
    total: tuple[str, str, str] | None = None
    """One size, and the two that it is the sum of."""


@dataclass(frozen=True)
class Layout:
    """The shape of each input, and the sizes that lengths and positions must agree with."""

    shapes: Shapes
    length: int
    past: int


def pinned_sizes(ports: list[Port], options: Options) -> dict[str, int]:
    """The named sizes that the options fix, also by way of an input's shape."""
    pinned = dict(options.dims)
    for port in ports:
        for dim, size in zip(port.dims or (), options.input_shapes.get(port.name, ()), strict=False):
            if isinstance(dim, str):
                pinned[dim] = size
    return pinned


class Sizes:
    """The dynamic sizes of a model, with inputs of unknown rank taken to have `rank`."""

    def __init__(self, ports: list[Port], options: Options, rank: int) -> None:
        self._pinned = pinned_sizes(ports, options)
        self._dims: dict[str, list[int | str]] = {}
        self._roles: dict[str, Role] = {}
        self._unnamed: dict[str, int] = {}
        self._formulas: dict[str, Formula] = {}
        for port in ports:
            self._add(port, options.input_shapes.get(port.name), rank)
        self._find_formulas()
        self._length = next(iter(self._having(Role.OTHER) + self._having(Role.SPATIAL)), None)
        self._past = next(iter(self._having(Role.PAST)), None)

    def plans(self) -> Iterator[Plan]:
        totals = self._having(Role.TOTAL)
        total = (totals[0], self._past, self._length) if totals and self._past and self._length else None
        yield Plan(total=total)
        tied = Plan(tied=True, total=total)
        single = replace(tied, fixed=tuple((name, 1) for name in self._having(Role.BATCH)))
        for image in range(len(_IMAGES)):
            yield replace(tied, image=image)
            yield replace(single, image=image)
        free = [name for name in self._roles if name not in self._pinned and self._tie(name) == name]
        # Sizes that are tied to another come last: one of them may be a mask that only looks like its tokens.
        lengths = [name for name, role in self._roles.items() if role != Role.BATCH]
        lengths = sorted(lengths, key=lambda name: self._tie(name) != name)[:_MOST_SEARCHED]
        for three in itertools.combinations(lengths, 3):
            for whole in three:
                first, second = (name for name in three if name != whole)
                yield replace(tied, total=(whole, first, second))
        for size, name in itertools.product((1, 3), free[:_MOST_SEARCHED]):
            yield replace(tied, fixed=((name, size),))
        if self._length:
            yield replace(single, fixed=(*single.fixed, (self._length, 1)))
        for plan in (tied, single):
            yield replace(plan, alike=True)
            yield replace(plan, alike=True, total=None)
        yield replace(tied, fixed=tuple((name, 0) for name in self._having(Role.PAST)))
        for size in (2, 16, 128, 1):
            yield Plan(fixed=tuple((name, size) for name in self._roles))

    def layout(self, plan: Plan, setting: int) -> Layout:
        sizes = self._choose(plan, setting)
        shapes = {
            name: tuple(sizes[dim] if isinstance(dim, str) else dim for dim in dims)
            for name, dims in self._dims.items()
        }
        fixed_length = next((shape[1] for shape in shapes.values() if len(shape) > 1), 1)
        length = sizes[self._length] if self._length else fixed_length
        return Layout(shapes, length, sizes[self._past] if self._past else 0)

    def _choose(self, plan: Plan, setting: int) -> dict[str, int]:
        given = dict(plan.fixed) | self._pinned
        distinct = itertools.chain(_DISTINCT[setting], itertools.count(12))
        spatial = itertools.cycle(_IMAGES[plan.image][setting])
        batches = self._having(Role.BATCH)
        sizes: dict[str, int] = {}
        for name, role in self._roles.items():
            if role == Role.SPATIAL:
                size = next(spatial)
            elif role == Role.BATCH and (name == batches[0] or plan.alike):
                size = _BATCH[setting]
            else:
                size = _ALIKE[setting] if plan.alike else next(distinct)
            sizes[name] = given.get(name, size)
        if plan.total:
            whole, first, second = plan.total
            if whole not in given:
                sizes[whole] = sizes[first] + sizes[second]
            elif first not in given or second not in given:
                free, other = (second, first) if first in given else (first, second)
                sizes[free] = max(sizes[whole] - sizes[other], 0)
        for name in self._unnamed if plan.tied else ():
            if name not in (plan.total or ()):
                sizes[name] = given.get(name, sizes[self._tie(name)])
        for name, formula in self._formulas.items():
            if name not in given and (value := formula.value(sizes)) is not None:
                sizes[name] = value
        return sizes

    def _add(self, port: Port, pinned_shape: tuple[int, ...] | None, rank: int) -> None:
        dims: list[Dim] = [None] * (port.needed_rank or rank) if port.dims is None else list(port.dims)
        if pinned_shape is not None:
            dims = list(pinned_shape)
            if port.dims is not None and len(port.dims) == len(dims):
                # Pinned names keep their roles, since other sizes may follow from them.
                dims = [
                    old if isinstance(old, str) else new for old, new in zip(port.dims, dims, strict=True)
                ]
        self._dims[port.name] = []
        for axis, dim in enumerate(dims):
            name = f"{port.name}[{axis}]" if dim is None else dim
            self._dims[port.name].append(name)
            if isinstance(name, str):
                self._roles.setdefault(name, _role(port, dim, axis, len(dims)))
                if port.needed_size and port.needed_size[0] in (axis, axis - len(dims)):
                    self._pinned.setdefault(name, port.needed_size[1])
                elif dim is None:
                    self._unnamed[name] = axis

    def _find_formulas(self) -> None:
        for name in list(self._roles):
            formula = parse_formula(name)
            # "batch-size" is a name, unless "batch" and "size" are sizes too.
            if formula and ("-" not in name or all(part in self._roles for part in formula.names)):
                self._formulas[name] = formula
                for part in formula.names:
                    self._roles.setdefault(part, self._roles[name])

    def _having(self, role: Role) -> list[str]:
        return [name for name, has in self._roles.items() if has == role and name not in self._formulas]

    def _tie(self, name: str) -> str:
        """The first size that an unnamed one is likely to equal."""
        if name not in self._unnamed:
            return name
        role, axis = self._roles[name], self._unnamed[name]
        return next(other for other in self._having(role) if self._unnamed.get(other, axis) == axis)


def _role(port: Port, dim: Dim, axis: int, rank: int) -> Role:
    name = dim.lower() if isinstance(dim, str) else ""
    if "batch" in name:
        return Role.BATCH
    if "total" in name:
        return Role.TOTAL
    if re.search(_CACHE, name):
        return Role.PAST
    if re.search("height|width", name) or (port.windowed and axis > 0):
        return Role.SPATIAL
    if axis == 0 and (rank > 1 or not name):
        return Role.BATCH
    return Role.PAST if port.named(_CACHE) and rank > 2 else Role.OTHER
