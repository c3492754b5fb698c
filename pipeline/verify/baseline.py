"""Runs the original, and keeps all that is needed to judge results without it."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

from burnish.pipeline.errors import BadInputError
from burnish.pipeline.options import Options
from burnish.pipeline.verify.inputs.ports import Port
from burnish.pipeline.verify.noise import run_nudged
from burnish.pipeline.verify.runtime import RuntimeFailureError, Session, Values
from burnish.pipeline.verify.search import Search
from burnish.pipeline.verify.trial import Trial, arrays

_TRIALS = 2
_REDRAWS = 2


@dataclass(frozen=True)
class Supplied:
    """A user's inputs."""

    name: str
    feed: Values


@dataclass
class Baseline:
    trials: list[Trial] = field(default_factory=list)
    obstacle: str | None = None
    """Why there are no trials."""
    random_sizes: set[str] = field(default_factory=set)
    """The outputs whose sizes change from one random draw to the next."""


def run_original(
    path: Path, ports: list[Port], options: Options, supplied: Supplied | None, *, seeded: bool
) -> Baseline:
    try:
        with Session(path, seeded=seeded) as session:
            baseline = _find_trials(Search(session, ports, options, seeded=seeded), options, supplied)
            if not seeded or not baseline.trials:
                return baseline
            dropped = True
            baseline.random_sizes = _random_sizes(session, baseline.trials)
        # Every run uses up draws, and only a new session starts from the seed again.
        if dropped:
            with Session(path, seeded=True) as session:
                for trial in baseline.trials:
                    trial.outputs = session.run(trial.feed)
        with Session(path, seeded=True) as session:
            for trial in baseline.trials:
                trial.nudged = run_nudged(session, trial.feed, half=options.fp16)
        return baseline
    except RuntimeFailureError as error:
        return Baseline(obstacle=f"the original cannot be run: {error}")


def _find_trials(search: Search, options: Options, supplied: Supplied | None) -> Baseline:
    trials = []
    if supplied:
        try:
            trial = search.run(supplied.name, supplied.feed)
            trials = [] if trial.is_blank() else [trial]
        except RuntimeFailureError as error:
            if options.verify_inputs:
                raise BadInputError(f"the original does not run on {supplied.name}: {error}") from None
    trials += itertools.islice(search.trials(), _TRIALS - len(trials))
    if trials:
        return Baseline(trials)
    return Baseline(
        obstacle=f"no usable inputs were found (give some with --verify-inputs): {search.obstacle}"
    )


def _random_sizes(session: Session, trials: list[Trial]) -> set[str]:
    return {
        name
        for trial in trials * _REDRAWS
        for name, value in session.run(trial.feed).items()
        if [array.shape for array in arrays(value)] != [array.shape for array in arrays(trial.outputs[name])]
    }
