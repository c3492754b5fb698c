"""One attempt at a conversion: load a stored model, rewrite it, and write the result to a folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from burnish.pipeline.graph.model import Model
from burnish.pipeline.graph.operator import OLDEST_OPSET
from burnish.pipeline.io.loader import Loader
from burnish.pipeline.io.ordering import describe_sorting
from burnish.pipeline.io.staging import Staged, stage_model
from burnish.pipeline.io.stored import StoredModel, describe_contents
from burnish.pipeline.io.writer import Writer
from burnish.pipeline.limits import MAX_ROUNDS
from burnish.pipeline.options import Device, Options
from burnish.pipeline.original import random_outputs
from burnish.pipeline.passes.definition import Pass
from burnish.pipeline.passes.manager import PassManager, Run
from burnish.pipeline.report import Contents, Sorting
from burnish.pipeline.requests import fp16, inlining, interface, opset, pinning
from burnish.pipeline.timing import Stopwatch, collector_paused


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

    def attempt(self, folder: Path, passes: Sequence[Pass], max_steps: int | None = None) -> Attempt:
        options, stage = self.options, self.stopwatch.stage
        with collector_paused():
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
        options, graph = self.options, model.graph
        warnings: list[str] = []
        if options.freeze_initializers:
            interface.freeze_initializers(model)
        if pinned := bool(options.input_shapes or options.dims):
            pinning.pin_sizes(graph, options.input_shapes, options.dims)
        if options.outputs:
            interface.drop_what_outputs_do_not_need(model)
        if options.fp16:
            inlining.inline_functions(model)
        if options.opset is not None:
            opset.convert_opset(model, options.opset)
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
        if hint := interface.overridable_weights_hint(graph):
            warnings.append(hint)
        if options.outputs:
            interface.declare_outputs(graph)
        if pinned:
            pinning.state_output_sizes(graph)
        if options.fp16:
            warnings += fp16.convert_to_fp16(model)
        return run, warnings


def _elem_types(model: Model) -> frozenset[int]:
    computed = {value.type.elem_type for node in model.nodes for value in node.outputs}
    return frozenset(computed | {value.type.elem_type for value in model.graph.inputs})
