"""Says whether a result computes what its original does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path, PurePath

from onnx import TensorProto

from burnish.pipeline.options import Options
from burnish.pipeline.report import Verification
from burnish.pipeline.verify import noise
from burnish.pipeline.verify.baseline import Baseline, Supplied
from burnish.pipeline.verify.compare import Comparer, Difference, Kind
from burnish.pipeline.verify.failures import OutOfMemoryError, RuntimeFailureError, UnknownOpsetError
from burnish.pipeline.verify.inputs import scenarios
from burnish.pipeline.verify.inputs.supplied import OtherSizesError
from burnish.pipeline.verify.inputs.values import Style
from burnish.pipeline.verify.model_file import ModelFile
from burnish.pipeline.verify.original import Original
from burnish.pipeline.verify.rounding import force_rounding
from burnish.pipeline.verify.runtime import Edit, Session
from burnish.pipeline.verify.seeding import random_keys
from burnish.pipeline.verify.tables import changed_rows
from burnish.pipeline.verify.tolerance import Scale, choose_tolerance
from burnish.pipeline.verify.trial import Trial, arrays, is_float
from burnish.pipeline.verify.verdict import Finding, Standing, Verdict

LEAST_RESULT_SECONDS = 20.0
_SLOWEST_RESULT = 50
_ROUNDING_OF_TYPICAL_VALUES = 2e-6
_NARROW_FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16}


class _ResultFailedError(Exception):
    def __init__(self, error: RuntimeFailureError, trial: Trial | None) -> None:
        self.error, self.trial = error, trial


class Verifier:
    """Checks any number of results against one original, with one model in memory at a time.

    A user's inputs are read at once, so that a bad file is refused before any work. The original runs
    during the first check. `float16` is for results that were converted to float16 on purpose, and
    `foreign` for those of other tools, whose random operators may draw in another order.
    """

    def __init__(
        self,
        original: Path,
        options: Options,
        inputs: Sequence[Path] = (),
        *,
        float16: bool = False,
        foreign: bool = False,
    ) -> None:
        self.original = Original(original)
        self._options = options
        self._float16 = float16
        self._foreign = foreign
        self._baselines: dict[bool, Baseline | str] = {}
        self._supplied: list[Supplied] = []
        self._typical: dict[str, float] = {}
        self.passed_over: list[str] = []
        """Why files that were only found beside the model are not used."""
        types = self.original.element_types
        all_double = TensorProto.DOUBLE in types and not types & _NARROW_FLOATS
        self._tolerance_for = lru_cache(
            partial(choose_tolerance, options=options, all_double=all_double, float16=float16)
        )
        named = {PurePath(name).name for name in options.verify_inputs}
        for path in inputs:
            read = partial(self.original.read_inputs, path, options)
            try:
                read()
                self._supplied.append((path.name, read))
            except OtherSizesError as error:
                if path.name in named:
                    raise
                self.passed_over.append(f"{error}, so it was not used for verification")

    def check(self, result: Path) -> Verification:
        """Raises Mismatch if the result differs."""
        return self.judge(result, thorough=False).verification()

    def judge(self, result: Path, *, thorough: bool) -> Verdict:
        """Unless `thorough`, this stops at the first difference that shows a fault."""
        verdict = Verdict(notes=list(self.passed_over))
        try:
            self._judge(result, verdict, thorough=thorough)
        except _ResultFailedError as failed:
            error, unknown = failed.error, self._foreign or self._options.opset is not None
            if isinstance(error, OutOfMemoryError) or (isinstance(error, UnknownOpsetError) and unknown):
                verdict.obstacle = f"the result cannot be run: {error}"
            else:
                what = f"run on {failed.trial}" if failed.trial else "loaded"
                verdict.failed_trial = failed.trial
                verdict.failure = f"the result cannot be {what}, though the original can: {error}"
        except RuntimeFailureError as error:
            verdict.obstacle = f"the original cannot be run: {error}"
        except MemoryError:
            verdict.obstacle = "there is not enough memory to compare the outputs"
        return verdict

    def comparer(self, trial: Trial, name: str) -> Comparer:
        """For one value on one input set."""
        scenario = trial.recipe.scenario if trial.recipe else scenarios.TYPICAL
        # Tiny inputs make tiny outputs, but the constants that were added and taken off again stay as large.
        tiny = scenario.scale < 1 and self._options.atol is None
        return Comparer(
            self._tolerance_for,
            least_atol=self._typical.get(name, 0) * _ROUNDING_OF_TYPICAL_VALUES if tiny else 0,
            may_fill_nan=scenario.may_give_nan and any(port.is_mask for port in self.original.ports),
            may_be_half=self._float16,
        )

    def _judge(self, result: Path, verdict: Verdict, *, thorough: bool) -> None:
        by_key, rows = False, {}
        if self.original.random_keys or (
            any(port.table for port in self.original.ports) and not self._float16
        ):
            file = ModelFile(result)
            model = file.proto()
            by_key = bool(self.original.random_keys) and random_keys(model) <= self.original.random_keys
            rows = {} if self._float16 else changed_rows(self.original, file, model)
            del file, model
        baseline = self._baseline(by_key)
        if baseline.obstacle:
            verdict.obstacle = (
                f"no usable inputs were found (give some with --verify-inputs): {baseline.obstacle}"
            )
        compare = partial(self._compare, result, baseline, verdict, thorough=thorough)
        compare(baseline.trials)
        typical = next((trial.recipe for trial in baseline.trials if trial.recipe), None)
        if rows and typical and not verdict.mismatch:
            directed = replace(typical, scenario=scenarios.CHANGED_ROWS)
            compare(baseline.series(replace(directed, rows={name: each}) for name, each in rows.items()))
        for style in (Style.FAINT, Style.SMALL):
            doubts = {finding.trial: finding for finding in verdict.having(Standing.DOUBTFUL)}
            if not doubts or verdict.mismatch or not all(trial.recipe for trial in doubts):
                break
            # Far from what it was trained on, a model can blow rounding errors up until no comparison holds.
            calmer = baseline.redrawn(tuple(doubts), style)
            if len(calmer) == len(doubts) and not any(trial.is_spoilt() for trial in calmer):
                verdict.notes.append(f"inputs were drawn again, because {next(iter(doubts.values()))}")
                verdict.findings = [finding for finding in verdict.findings if finding.trial not in doubts]
                compare(calmer)

    def _baseline(self, by_key: bool) -> Baseline:
        if by_key not in self._baselines:
            try:
                baseline = Baseline(
                    self.original, self._options, self._supplied, plausible=self._float16, by_key=by_key
                )
                self._baselines[by_key] = baseline
                self._typical = _largest_values(baseline.trials)
            except RuntimeFailureError as error:
                self._baselines[by_key] = str(error)
        if isinstance(found := self._baselines[by_key], str):
            raise RuntimeFailureError(found)
        return found

    def _compare(
        self, result: Path, baseline: Baseline, verdict: Verdict, series: list[Trial], *, thorough: bool
    ) -> None:
        seeding = baseline.seeding()
        if self._float16:
            # The file itself must load and run, but only forced rounding shows what a GPU will compute.
            list(self._run(result, seeding, baseline, series[:1]))
            seeding = [*seeding, force_rounding]
        findings = list(self._run(result, seeding, baseline, series))
        verdict.findings += findings
        if self._options.atol is not None:
            return
        open_trials = list(dict.fromkeys(each.trial for each in findings if each.standing == Standing.WRONG))
        # One trial mostly settles a real fault, so the others wait for it.
        for trials in (open_trials[:1], open_trials[1:]):
            self._explain([finding for finding in findings if finding.trial in trials], baseline, series)
            if not thorough and any(f.standing == Standing.WRONG and f.trial in trials for f in findings):
                return

    def _run(
        self, result: Path, edits: list[Edit], baseline: Baseline, series: list[Trial]
    ) -> Iterator[Finding]:
        trial = None
        try:
            with Session(result, edits) as session:
                session.limit = max(LEAST_RESULT_SECONDS, _SLOWEST_RESULT * baseline.longest_run)
                for trial in series:
                    feed = trial.feed()
                    outputs = session.run(session.narrowed(feed) if self._float16 else feed)
                    del feed
                    for name in trial.contents:
                        difference = Difference(Kind.TYPE, "is missing from the result")
                        if name in outputs:
                            difference = self.comparer(trial, name).difference(
                                trial.output(name), outputs[name]
                            )
                        standing = Standing.WRONG if difference.kind else Standing.AGREES
                        yield Finding(trial, name, difference, standing)
                    del outputs
        except RuntimeFailureError as error:
            raise _ResultFailedError(error, trial) from None

    def _explain(self, findings: list[Finding], baseline: Baseline, series: list[Trial]) -> None:
        """Excuse each difference that the original shows too, when it is disturbed."""
        probes = noise.HALF_NUDGES if self._float16 else noise.NUDGES
        if TensorProto.FLOAT16 in self.original.element_types:
            probes = (*probes, noise.ROUNDING)
        if self._foreign and self.original.random_keys:
            probes = (*probes, *noise.OTHER_DRAWS)
        for probe in probes:
            left = [f for f in findings if f.standing == Standing.WRONG and f.difference.kind != Kind.TYPE]
            trials = list(dict.fromkeys(finding.trial for finding in left))
            movements = baseline.movements(series, trials, probe, self.comparer)
            for finding in left:
                movement = movements[finding.trial].get(finding.name)
                if movement and noise.explains(movement, finding.difference):
                    slight = noise.is_slight(finding.difference) and not probe.draw
                    finding.standing = Standing.WIDENED if slight else Standing.DOUBTFUL
                    finding.cause = probe.cause


def _largest_values(trials: list[Trial]) -> dict[str, float]:
    """Of each output on the first generated trial, if a later one has tiny values."""
    generated = [trial for trial in trials if trial.recipe]
    if not any(trial.recipe and trial.recipe.scenario.scale < 1 for trial in generated):
        return {}
    return {
        name: max(Scale.of(each).largest for each in arrays(generated[0].output(name)) if is_float(each))
        for name in generated[0].floats
    }
