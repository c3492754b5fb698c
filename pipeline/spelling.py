"""Help with a mistyped name."""

import difflib
import itertools
from collections.abc import Iterable

_CANDIDATES = 20_000


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of an error message: the nearest known name, if one is near."""
    nearest = difflib.get_close_matches(name, [*itertools.islice(known, _CANDIDATES)], n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
