"""One job: fetch the source, convert or sort it unless that is done already, and store the result."""

import os
import time
from contextlib import suppress
from pathlib import Path

from burnish.kernels import DeviceError
from burnish.kernels.devices import check_gpu, cuda_faulted
from burnish.pipeline.driver.convert import convert as convert_model
from burnish.pipeline.driver.job import Job
from burnish.pipeline.driver.publishing import publish, staging_folder
from burnish.pipeline.driver.sorting import sort_file
from burnish.pipeline.driver.sources import side_files, source_digest
from burnish.pipeline.errors import BadInputError, about
from burnish.pipeline.options import Device
from burnish.pipeline.report import Report
from burnish.pipeline.version import VERSION
from burnish.workers.engine import results
from burnish.workers.engine.protocol import Convert, Reply
from burnish.workers.engine.site import Site
from burnish.workers.figures import Figures
from burnish.workers.records import BatchRecord
from burnish.workers.storage.local import LocalPlace
from burnish.workers.storage.locating import locate
from burnish.workers.storage.place import Place
from burnish.workers.submit.sources import sample_inputs


def convert(task: Convert, site: Site) -> Reply:
    batch, job = site.batch, task.job
    if job.problem:
        raise BadInputError(job.problem)
    source = locate(job.source)
    source = site.stored(f"{batch.upload_folder(task.index)}/{source.name}") if job.uploaded else source
    site.admit(source)
    result = site.stored(job.name)
    site.admit(results.report_place(result))

    with site.downloads() as downloads:
        started = time.perf_counter()
        try:
            model = _fetch_with_side_files(source, downloads / "source")
        except FileNotFoundError:
            # Success removes an upload, and Redis may have lost its last writes, that outcome among them.
            earlier = _earlier_report(result, batch) if job.uploaded else None
            if earlier and earlier.source.digest == job.digest:
                return Reply(verdict="done", figures=Figures.of(earlier))
            raise
        earlier = None if batch.force else _earlier_report(result, batch)
        if earlier and earlier.source.digest == source_digest(model):
            return Reply(verdict="done", skipped=True, figures=Figures.of(earlier))
        inputs = _fetch_inputs(source, site, downloads / "inputs")
        fetching = time.perf_counter() - started

        with site.workspace(str(task.index)) as workspace:
            made = workspace / result.name
            report = _make(model, made, inputs, batch, task.device)
            site.await_permission()
            started = time.perf_counter()
            results.store(made, report, result)
    seconds = {"fetch": fetching, **report.seconds, "store": time.perf_counter() - started}
    return Reply(verdict="done", figures=Figures.of(report), seconds=seconds)


def _fetch_with_side_files(source: Place, folder: Path) -> Path:
    model = source.fetch(folder)
    if not isinstance(source, LocalPlace) and model.suffix.lower() == ".onnx":
        for name in side_files(model):
            # The pipeline has the words for a side file that is missing.
            with suppress(FileNotFoundError):
                (source.parent / name).fetch(folder, name)
    return model


def _earlier_report(result: Place, batch: BatchRecord) -> Report | None:
    """That of a whole result which this release has made with the batch's options."""
    report = results.read_report(result)
    wanted = (VERSION, batch.kind, batch.options)
    if report is None or (report.version, report.kind, report.options) != wanted:
        return None
    return report if results.is_whole(result, report) else None


def _fetch_inputs(source: Place, site: Site, folder: Path) -> Path | None:
    if site.batch.kind == "sort" or not site.batch.options.verify:
        return None
    # The pipeline would read this option as a path of its own, past the worker's roots.
    if given := site.batch.inputs or next(iter(site.batch.options.verify_inputs), None):
        return site.admit(locate(given)).fetch(folder)
    with suppress(FileNotFoundError):
        return site.admit(sample_inputs(source)).fetch(folder)
    return None


def _make(model: Path, made: Path, inputs: Path | None, batch: BatchRecord, device: Device) -> Report:
    if batch.kind == "sort" and device == "auto" and os.environ.get("CUDA_VISIBLE_DEVICES"):
        # An engine outlives its jobs, so starting CUDA pays even where one job alone would not.
        with suppress(DeviceError):
            check_gpu()
    try:
        if batch.kind == "sort":
            return sort_file(model, made, batch.options, device=device)
        with about(model.name), staging_folder(made) as folder:
            result = convert_model(
                Job(model, batch.options, (inputs,) if inputs else (), device=device), folder
            )
            publish(result.staged, result.report, made)
        return result.report
    except Exception:
        if device == "cpu" or not cuda_faulted():
            raise
        return _make(model, made, inputs, batch, "cpu")
