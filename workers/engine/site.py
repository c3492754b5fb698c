"""The places that one order may touch."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish.workers.errors import StoreError
from burnish.workers.records import BatchRecord
from burnish.workers.storage.local import LocalPlace
from burnish.workers.storage.locating import locate
from burnish.workers.storage.place import Place


class Site:
    def __init__(
        self,
        batch: BatchRecord,
        local_roots: tuple[str, ...],
        scratch: Path,
        await_permission: Callable[[], None],
    ) -> None:
        self.batch = batch
        self.await_permission = await_permission
        """Returns only while this attempt is the job's current one; otherwise the engine is killed."""
        self._local_roots = local_roots
        self._scratch = scratch

    def admit(self, place: Place) -> Place:
        """A local place must lie under a root, and so must the folder in which its links start."""
        if not isinstance(place, LocalPlace):
            return place
        if not self._local_roots:
            raise StoreError(f"{place} is a local path, and this worker was started without --local-root")
        real = place.identity()
        for path in (real, os.path.join(place.parent.identity(), place.name)):  # noqa: PTH118
            if not any(Path(path).is_relative_to(root) for root in self._local_roots):
                linked = "" if path == str(place) else f" leads to {path}, which"
                raise StoreError(f"{place}{linked} is outside this worker's --local-root folders")
        return place

    def stored(self, relative: str) -> Place:
        """A place under the batch's destination."""
        return self.admit(locate(self.batch.destination) / relative)

    @contextmanager
    def workspace(self, job: str) -> Iterator[Path]:
        """An empty folder for one attempt: on a local destination's own disk, so that storing is a rename.

        The folders of the job's earlier attempts are removed, so that none of them can store any more.
        """
        staging = self.stored(f"{self.batch.staging}/{job}")
        if not isinstance(staging, LocalPlace):
            staging = LocalPlace(self._scratch / job)
        staging.remove_folder()
        staging.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=staging.path, ignore_cleanup_errors=True) as folder:
            yield Path(folder)
        try:
            staging.path.rmdir()
        except OSError:
            return  # A later attempt is at work in it.

    @contextmanager
    def downloads(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            yield Path(folder)
