"""Converting one local file into another."""

from collections.abc import Iterable
from pathlib import Path

from burnish.pipeline.driver.convert import convert, derive_variants
from burnish.pipeline.driver.job import Job, Made
from burnish.pipeline.driver.publishing import publish, staging_folder
from burnish.pipeline.errors import ConversionError, about
from burnish.pipeline.file_names import variant_name
from burnish.pipeline.options import Device, Options
from burnish.pipeline.passes.definition import Pass
from burnish.pipeline.report import Report


def convert_file(
    source: Path, target: Path, options: Options, *, device: Device = "auto", own_passes: Iterable[Pass] = ()
) -> Report:
    """Write the result to `target`, its side file beside it, and the report last."""
    with about(source.name), staging_folder(target) as folder:
        job = Job.local(source, options, device, own_passes)
        made = convert(job, folder)
        variants = dict(derive_variants(job, made, options.variants, folder))
        publish(made.staged, made.report, target, source)
        for variant, each in variants.items():
            if isinstance(each, Made):
                publish(each.staged, each.report, Path(variant_name(str(target), variant)), source)
        if failures := [str(each) for each in variants.values() if not isinstance(each, Made)]:
            raise ConversionError("; ".join(failures))
    return made.report
