"""One model in, one model and its report out."""

from collections.abc import Iterable
from pathlib import Path

from burnish.pipeline.conversions.opset import require_known_opset
from burnish.pipeline.conversions.opset_functions import with_converted_functions
from burnish.pipeline.driver.attempt import Converter
from burnish.pipeline.errors import about
from burnish.pipeline.io.read.stored import StoredModel
from burnish.pipeline.io.write.staging import Staged, publish, staging_folder
from burnish.pipeline.options import Device, Options
from burnish.pipeline.passes.catalog import select_passes
from burnish.pipeline.passes.definition import Pass
from burnish.pipeline.report import Report, Verification
from burnish.pipeline.timing import Stopwatch


def convert_file(
    source: Path,
    target: Path,
    options: Options,
    *,
    device: Device = "auto",
    inputs: Path | None = None,
    own_passes: Iterable[Pass] = (),
) -> Report:
    """Write the result to `target`, its side file beside it, and the report last.

    `inputs` is a local file of inputs to verify with, in place of `options.verify_inputs`.
    """
    with about(source.name), staging_folder(target) as folder:
        staged, report = convert(source, folder, options, device=device, inputs=inputs, own_passes=own_passes)
        publish(staged, report, target, source)
    return report


def convert(
    source: Path,
    folder: Path,
    options: Options,
    *,
    device: Device,
    inputs: Path | None = None,
    own_passes: Iterable[Pass] = (),
) -> tuple[Staged, Report]:
    """Leave the result somewhere within `folder`."""
    passes, stopwatch = select_passes(options, own_passes), Stopwatch()
    if options.opset is not None:
        require_known_opset(options.opset)
    with stopwatch.stage("load"):
        original = stored = StoredModel.open(source)
        if options.opset is not None:
            stored = with_converted_functions(original, options.opset, folder)
    with original.describing() as describe_source:
        converter = Converter(stored, options, device, stopwatch)
        if options.verify:
            from burnish.pipeline.driver.checking import convert_verified

            inputs = inputs or (Path(options.verify_inputs) if options.verify_inputs else None)
            attempt, verification = convert_verified(original, converter, passes, folder, inputs)
        else:
            attempt = converter.attempt(folder, passes)
            verification = Verification(status="unverified", reason="verification was turned off")
        with stopwatch.stage("write"):
            contents = describe_source()
    return attempt.staged, Report(
        kind="convert",
        options=options,
        source=contents,
        result=attempt.contents,
        changed=attempt.run.changed or options.asks_for_a_change,
        rewrites=dict(attempt.run.rewrites.most_common()),
        verification=verification,
        sort=attempt.sorting,
        seconds=stopwatch.seconds(),
        warnings=tuple(attempt.warnings),
        explanation=tuple(attempt.run.explanation),
    )
