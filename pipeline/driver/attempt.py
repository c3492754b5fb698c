"""One attempt at a conversion: load a stored model, rewrite it, and write the result to a folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from burnish.pipeline.conversions import fp16, interface, opset, pinning
from burnish.pipeline.errors import ConversionError
from burnish.pipeline.graph.model import Model
from burnish.pipeline.graph.operator import OLDEST_OPSET
from burnish.pipeline.io.read.loader import Loader
from burnish.pipeline.io.read.ordering import describe_sorting
from burnish.pipeline.io.read.stored import StoredModel, describe_contents
from burnish.pipeline.io.write.staging import Staged, stage_model
from burnish.pipeline.io.write.writer import Writer
from burnish.pipeline.limits import MAX_ROUNDS
from burnish.pipeline.options import Device, Options
from burnish.pipeline.passes import inlining
from burnish.pipeline.passes.definition import Pass
from burnish.pipeline.passes.manager import PassManager, Run
from burnish.pipeline.report import Contents, Sorting
from burnish.pipeline.timing import Stopwatch, collector_paused
from burnish.pipeline.verify.original import random_outputs


@dataclass(frozen=True)
class Attempt:
    staged: Staged
    contents: Contents
    sorting: Sorting
    run: Run
    warnings: list[str]
    elem_types: frozenset[int]
    """The element types that the source or the result computes in."""
    random_outputs: frozenset[str]


@dataclass(frozen=True)
class Converter:
    """Converts one model, as often as it takes to find a faulty pass."""

    stored: StoredModel
    options: Options
    device: Device
    stopwatch: Stopwatch

    @collector_paused()
    def attempt(self, folder: Path, passes: Sequence[Pass], max_steps: int | None = None) -> Attempt:
        options, stage = self.options, self.stopwatch.stage
        with stage("load"):
            loader = Loader(self.stored, self.device, options.outputs)
            model = loader.model
        try:
            with stage("optimize"):
                random = random_outputs(model) if options.verify else frozenset()
                run, warnings = self._rewrite(model, passes, max_steps)
                elem_types = _elem_types(model) if options.verify else frozenset()
            with stage("write"):
                writer = Writer(model, self.stored, options.order)
                wants_side_file = options.external_data or bool(self.stored.locations)
                staged = stage_model(folder, writer, external_data=wants_side_file)
                counts = writer.operator_counts()
            contents = describe_contents(staged.digest, staged.total_bytes, counts, staged.side_files)
            sorting = describe_sorting(loader.sort, writer.levels[model.graph])
            return Attempt(staged, contents, sorting, run, warnings, elem_types, random)
        finally:
            model.close()

    def _rewrite(self, model: Model, passes: Sequence[Pass], max_steps: int | None) -> tuple[Run, list[str]]:
        options = self.options
        warnings: list[str] = []
        _prepare(model, options)
        if model.header.training_info:
            passes = ()
            warnings.append(
                "the model holds training graphs, which may read any value, so it was not optimized"
            )
        elif 0 < model.opset < OLDEST_OPSET:
            warnings.append(
                f"operators of opset {model.opset} are left as they are; --opset 13 converts them"
            )

        run = PassManager(model, passes, explain=options.explain).run(len(model.nodes), max_steps)

        if max_steps is None and not run.converged:
            warnings.append(
                f"the passes were stopped while still changing the graph (at most {MAX_ROUNDS} rounds)"
            )
        if hint := interface.overridable_weights_hint(model.graph):
            warnings.append(hint)
        return run, warnings + _complete(model, options)


def _prepare(model: Model, options: Options) -> None:
    """The part of the requested conversions that comes before the passes."""
    if model.header.training_info and (
        options.fp16 or options.outputs or options.opset not in (None, model.opset)
    ):
        raise ConversionError("it holds training graphs, which --opset, --fp16 and --outputs would break")
    if options.freeze_initializers:
        interface.freeze_initializers(model)
    if options.pins_sizes:
        pinning.pin_sizes(model.graph, options.input_shapes, options.dims)
    if options.outputs:
        interface.drop_what_outputs_do_not_need(model)
    if options.fp16:
        inlining.inline_functions(model)
    if options.opset is not None:
        opset.convert_opset(model, options.opset)


def _complete(model: Model, options: Options) -> list[str]:
    """The part that needs the types which the passes derived. Returns warnings."""
    if options.outputs:
        interface.declare_outputs(model.graph)
    if options.pins_sizes:
        pinning.state_output_sizes(model.graph)
    return fp16.convert_to_fp16(model) if options.fp16 else []


def _elem_types(model: Model) -> frozenset[int]:
    computed = {value.type.elem_type for node in model.nodes for value in node.outputs}
    return frozenset(computed | {value.type.elem_type for value in model.graph.inputs})
