"""Says whether a result computes what its original does."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from burnish.pipeline.errors import BadInputError, VerificationError
from burnish.pipeline.options import Options
from burnish.pipeline.report import Verification
from burnish.pipeline.verify.baseline import Baseline, Supplied, run_original
from burnish.pipeline.verify.compare import Comparison, Difference, Kind
from burnish.pipeline.verify.failures import UnknownOpsetError
from burnish.pipeline.verify.inputs.ports import read_ports
from burnish.pipeline.verify.inputs.supplied import read_supplied
from burnish.pipeline.verify.nodes import all_nodes
from burnish.pipeline.verify.rounding import force_rounding
from burnish.pipeline.verify.runtime import RuntimeFailureError, Session, Values
from burnish.pipeline.verify.tolerance import choose_tolerance
from burnish.pipeline.verify.trial import Trial, arrays, is_float

_EXCUSES = {
    Kind.TIE: "rounding may have tipped a near tie",
    Kind.CHAOS: "the original moves about as much when the last bits of its inputs change",
}


class Mismatch(VerificationError):  # noqa: N818
    """The result differs from the original, or does not run where the original does."""


@dataclass(frozen=True)
class Subject:
    """The original."""

    path: Path
    skeleton: onnx.ModelProto
    """Without large payloads, and sorted; of a very large graph, only the inputs and outputs."""
    random_outputs: frozenset[str]
    """The outputs that depend on a random operator or a training Dropout."""


class Verifier:
    """Checks any number of results against one original, with one model in memory at a time.

    A user's inputs are read at once, so that a bad file is refused before any work. The original runs
    during the first check.
    """

    def __init__(self, subject: Subject, options: Options, inputs: Path | None) -> None:
        self._subject = subject
        self._options = options
        self._seeded = bool(subject.random_outputs)
        self._ports = read_ports(subject.skeleton)
        self._operators = frozenset(node.op_type for node in all_nodes(subject.skeleton))
        self._supplied = None
        if inputs is not None:
            try:
                self._supplied = Supplied(inputs.name, read_supplied(inputs, self._ports, options))
            except BadInputError:
                if options.verify_inputs:
                    raise

    def check(self, result: Path, float_types: frozenset[int], *, lossy: bool = False) -> Verification:
        """Raises Mismatch if the result differs. `float_types` are those that either model computes in."""
        trials = self._baseline.trials
        if not trials:
            return Verification(status="unverified", reason=self._baseline.obstacle)
        tolerance = choose_tolerance(float_types, self._operators, self._options)
        comparison = Comparison(tolerance)
        doubts: list[str] = []
        try:
            with Session(result, seeded=self._seeded) as session:
                for trial in trials:
                    doubts += self._compare(trial, session.run(trial.feed), comparison)
            if lossy:
                self._require_no_overflow(result, trials)
        except RuntimeFailureError as error:
            if isinstance(error, UnknownOpsetError) and self._options.opset is not None:
                return Verification(status="unverified", reason=f"the result cannot be run: {error}")
            raise Mismatch(f"the result cannot be run, though the original can: {error}") from None
        if doubts:
            return Verification(status="unverified", reason=doubts[0], runs=len(trials))
        return Verification(
            status="verified",
            max_difference=comparison.largest,
            rtol=tolerance.rtol,
            atol=comparison.atol,
            runs=len(trials),
        )

    @cached_property
    def _baseline(self) -> Baseline:
        return run_original(
            self._subject.path, self._ports, self._options, self._supplied, seeded=self._seeded
        )

    def _compare(self, trial: Trial, outputs: Values, comparison: Comparison) -> list[str]:
        """Raises Mismatch for a difference that shows a fault, and returns those that need not."""
        doubts = []
        for name, wanted in trial.outputs.items():
            if name not in outputs:
                raise Mismatch(f"output {name!r} is missing from the result")
            nudged = trial.nudged.get(name) if self._options.atol is None else None
            difference = comparison.difference(wanted, outputs[name], nudged)
            if difference is None:
                continue
            finding = f"on {trial}, output {name!r} {difference.text}"
            excuse = self._excuse(name, difference)
            if excuse is None:
                raise Mismatch(finding)
            doubts.append(f"{finding}; {excuse}")
        return doubts

    def _require_no_overflow(self, result: Path, trials: list[Trial]) -> None:
        with Session(result, [lambda m: force_rounding(m.graph.node)], seeded=self._seeded) as session:
            for trial in trials:
                for name, value in session.run(trial.feed).items():
                    if _count_not_finite(value) > _count_not_finite(trial.outputs.get(name)):
                        raise Mismatch(f"on {trial}, a value overflows float16 and spoils output {name!r}")

    def _excuse(self, name: str, difference: Difference) -> str | None:
        random_value = difference.kind in (Kind.VALUE, Kind.TIE) and name in self._subject.random_outputs
        if random_value or (difference.kind == Kind.SIZE and name in self._baseline.random_sizes):
            return "its random operators had the same seed, but may draw in another order"
        return _EXCUSES.get(difference.kind)


def _count_not_finite(value: object) -> int:
    return sum(
        array.size - int(np.count_nonzero(np.isfinite(array))) for array in arrays(value) if is_float(array)
    )
