"""Converting one local file into another."""

from collections.abc import Iterable
from pathlib import Path

from burnish.pipeline.driver.convert import convert
from burnish.pipeline.driver.job import Job
from burnish.pipeline.driver.publishing import publish, staging_folder
from burnish.pipeline.errors import about
from burnish.pipeline.options import Device, Options
from burnish.pipeline.passes.definition import Pass
from burnish.pipeline.report import Report


def convert_file(
    source: Path, target: Path, options: Options, *, device: Device = "auto", own_passes: Iterable[Pass] = ()
) -> Report:
    """Write the result to `target`, its side file beside it, and the report last."""
    with about(source.name), staging_folder(target) as folder:
        made = convert(Job.local(source, options, device, own_passes), folder)
        publish(made.staged, made.report, target, source)
    return made.report
