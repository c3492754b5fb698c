"""Copies local sources to a remote destination, where workers on other hosts can read them."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event

from burnish.pipeline.errors import BurnishError
from burnish.workers.errors import StoreError
from burnish.workers.records import BatchRecord, JobRecord
from burnish.workers.storage.local import LocalPlace
from burnish.workers.storage.locating import locate
from burnish.workers.storage.place import Place
from burnish.workers.submit.sources import Source, sample_inputs

_PARALLEL_UPLOADS = 8


def with_uploaded_inputs(batch: BatchRecord) -> BatchRecord:
    inputs = batch.options.verify_inputs and locate(batch.options.verify_inputs[0])
    if not isinstance(inputs, LocalPlace):
        return batch
    copy = locate(batch.destination) / batch.upload_folder("inputs") / inputs.name
    copy.receive(inputs.path)
    return batch.model_copy(update={"inputs": str(copy)})


@contextmanager
def uploader(batch: BatchRecord) -> Iterator[Callable[[Iterable[int], Iterable[Source]], list[JobRecord]]]:
    """Yields a function of indexes and sources. Leaving, as on Ctrl-C, stops the uploads under way."""
    stop = Event()
    with ThreadPoolExecutor(_PARALLEL_UPLOADS) as pool:
        try:
            yield lambda indexes, sources: list(pool.map(partial(_upload, batch, stop), indexes, sources))
        finally:
            stop.set()


def _upload(batch: BatchRecord, stop: Event, index: int, source: Source) -> JobRecord:
    """A source that cannot be read fails its own job; a store that cannot be written fails the submission."""
    job = JobRecord(name=source.name, source=str(source.place))
    if not isinstance(source.place, LocalPlace):
        return job
    from burnish.pipeline.driver.sources import source_digest

    try:
        digest = source_digest(source.place.path)
        _copy(batch, source.place, locate(batch.destination) / batch.upload_folder(index), stop)
    except StoreError:
        raise
    except BurnishError as error:
        return job.model_copy(update={"problem": str(error)})
    except OSError as error:
        return job.model_copy(update={"problem": f"{error.filename}: {error.strerror}"})
    return job.model_copy(update={"uploaded": True, "digest": digest})


def _copy(batch: BatchRecord, model: LocalPlace, folder: Place, stop: Event) -> None:
    companions: list[str] = []
    if model.name.lower().endswith(".onnx"):
        from burnish.pipeline.driver.sources import side_files

        companions += side_files(model.path)
        if batch.kind == "convert" and batch.options.verify and not batch.options.verify_inputs:
            companions.append(sample_inputs(model).name)
    (folder / model.name).receive(model.path, stop)
    for name in companions:
        with suppress(FileNotFoundError):
            (folder / name).receive(model.path.parent / name, stop)
