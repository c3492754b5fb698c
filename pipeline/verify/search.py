"""Finds generated inputs on which a model runs and gives something to compare."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator

from burnish.pipeline.options import Options
from burnish.pipeline.verify.inputs.ports import Port
from burnish.pipeline.verify.inputs.sizes import Layout, Sizes
from burnish.pipeline.verify.inputs.values import CannotGenerateError, Style, generate
from burnish.pipeline.verify.noise import error_gain, run_nudged
from burnish.pipeline.verify.runtime import RuntimeFailureError, Session, Values
from burnish.pipeline.verify.trial import Trial

_MOST_LAYOUTS = 100
_SEARCH_SECONDS = 120.0
_RANKS = (2, 1, 4, 3, 0)
_MOST_BLANKS = 4
# Far from what it was trained on, a model can blow rounding errors up until no comparison holds.
_STEADY_GAIN = 4096


class Search:
    """Tries each style of values on a bounded list of sizes."""

    def __init__(self, session: Session, ports: list[Port], options: Options, *, seeded: bool) -> None:
        self._session = session
        self._ports = ports
        self._half = options.fp16
        self._seeded = seeded
        ranks = _RANKS if any(port.dims is None for port in ports) else _RANKS[:1]
        self._sizes = [Sizes(ports, options, rank) for rank in ranks]
        self._deadline = time.monotonic() + _SEARCH_SECONDS
        self.obstacle: str | None = None
        """Why the first attempt, which is the likeliest, came to nothing."""

    def trials(self) -> Iterator[Trial]:
        """At most two, with different sizes unless the model runs on only one."""
        first = self._find(0, lambda: self._layouts(0))
        if first is None:
            if only := self._find(1, lambda: self._layouts(1)):
                yield only[0]
            return
        trial, taken = first
        yield trial
        second = self._find(1, lambda: (new for new in self._layouts(1) if new.shapes != taken.shapes))
        if second := second or self._find(1, lambda: [taken]):
            yield second[0]

    def realistic(self, count: int, seed: int) -> list[Values]:
        for style in Style:
            if found := self._first_with_outputs(self._layouts(0), style, 0):
                return [generate(self._ports, found[1], style, 0, (seed, draw)) for draw in range(count)]
        return []

    def run(self, origin: str, feed: Values) -> Trial:
        trial = Trial(origin, feed, self._session.run(feed))
        # A second run of a random model would show its next draws, not its rounding.
        if not self._seeded:
            trial.nudged = run_nudged(self._session, feed, half=self._half)
        return trial

    def _layouts(self, setting: int) -> Iterator[Layout]:
        # Ranks take turns, so that each gets its likeliest plans.
        turns = itertools.zip_longest(*(sizes.plans() for sizes in self._sizes))
        seen: list[Layout] = []
        for plans in turns:
            for sizes, plan in zip(self._sizes, plans, strict=True):
                if plan and (layout := sizes.layout(plan, setting)) not in seen:
                    seen.append(layout)
                    yield layout
                if len(seen) == _MOST_LAYOUTS:
                    return

    def _find(self, setting: int, layouts: Callable[[], Iterable[Layout]]) -> tuple[Trial, Layout] | None:
        best, least_gain = None, math.inf
        for style in Style:
            # Ones and zeros show so little that they are worse than any values that gave numbers.
            if style in (Style.ONES, Style.ZEROS) and least_gain < math.inf:
                break
            if found := self._first_with_outputs(layouts(), style, setting):
                gain = math.inf if found[0].is_spoilt() else error_gain(found[0], half=self._half)
                if best is None or gain < least_gain:
                    best, least_gain = found, gain
            if least_gain < _STEADY_GAIN:
                break
        return best

    def _first_with_outputs(
        self, layouts: Iterable[Layout], style: Style, setting: int
    ) -> tuple[Trial, Layout] | None:
        blanks = 0
        for layout in layouts:
            if blanks == _MOST_BLANKS or time.monotonic() > self._deadline:
                break
            if trial := self._attempt(layout, style, setting):
                if not trial.is_blank():
                    return trial, layout
                self.obstacle = self.obstacle or "the original gives nothing but NaN or empty outputs"
                blanks += 1
        return None

    def _attempt(self, layout: Layout, style: Style, setting: int) -> Trial | None:
        try:
            feed = generate(self._ports, layout, style, setting)
            return self.run("generated inputs", feed)
        except (CannotGenerateError, RuntimeFailureError) as error:
            self.obstacle = self.obstacle or str(error)
            return None
