"""Symbolic sizes against plain integers: what is called equal, ordered or bounded must be so."""

import itertools
import operator
import random

import pytest

from burnish.pipeline.graph import sizes

SETTINGS = [*itertools.product((0, 1, 2, 7, 12), repeat=2)]
BETWEEN_SIZES = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.minimum, min),
    (sizes.maximum, max),
]
BY_A_NUMBER = [
    (sizes.floor_divide, operator.floordiv),
    (sizes.ceil_divide, lambda dividend, divisor: -(-dividend // divisor)),
    (sizes.remainder, operator.mod),
]


def random_sizes(seed):
    """Pairs of a size and its values at each of the settings."""
    rng = random.Random(seed)
    made = [(sizes.named(name), [setting[at] for setting in SETTINGS]) for at, name in enumerate("nm")]
    numbers = [(number, [number] * len(SETTINGS)) for number in (1, 2, 3, 4, 6)]
    for _ in range(40):
        symbolic, plain = step = rng.choice(BETWEEN_SIZES + BY_A_NUMBER)
        (a, lefts), (b, rights) = rng.choice(made), rng.choice(numbers + made * (step in BETWEEN_SIZES))
        if max(map(abs, values := [*map(plain, lefts, rights)])) < 10_000:
            made.append((symbolic(a, b), values))
    return made


@pytest.mark.parametrize("seed", range(40))
def test_what_is_claimed_of_sizes_holds_for_their_values(seed):
    made = random_sizes(seed)
    for size, values in made:
        assert sizes.lower(size) <= min(values) <= max(values) <= sizes.upper(size)
        assert size not in sizes.NonzeroSizes() or all(values)
    for (a, lefts), (b, rights) in itertools.permutations(made, 2):
        assert a != b or lefts == rights
        assert not sizes.at_most(a, b) or all(map(operator.le, lefts, rights))
        if isinstance(factor := sizes.exact_quotient(a, b), int):
            assert lefts == [factor * right for right in rights]


def test_sizes_that_are_spelled_differently_are_one():
    batch, past, new = map(sizes.named, ("batch", "past", "new"))
    assert (past + new) * batch - batch * new is batch * past
    assert sizes.exact_quotient(4 * batch * (past + new), past + new) is batch * 4
    assert sizes.floor_divide(sizes.floor_divide(new, 2), 2) is sizes.floor_divide(new, 4)
    assert sizes.unknown_size() is not sizes.unknown_size()
