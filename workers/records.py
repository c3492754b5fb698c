"""What the ledger holds and tells. Stored records have a format, and are validated when they are read."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, field_validator

from burnish.pipeline.options import Options
from burnish.workers.figures import Entry, Figures

Kind = Literal["convert", "sort"]

BATCHES_FOLDER = "_batches"
SUMMARY_FILE = "summary.json"
PAGE_FILE = "report.html"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class BatchRecord(Record):
    """What all the jobs of a batch have in common."""

    format: Literal[1] = 1
    id: str
    kind: Kind
    destination: str
    options: Options
    inputs: str | None = None
    """Where workers find the file of `options.verify_inputs`."""
    force: bool = False
    urgent: bool = False
    created: datetime

    @field_validator("id")
    @classmethod
    def _is_one_folder(cls, batch_id: str) -> str:
        if not batch_id.replace("-", "").isalnum():
            raise ValueError("must be letters, digits and dashes")
        return batch_id

    @property
    def folder(self) -> str:
        """Where the batch keeps its own files, under the destination."""
        return f"{BATCHES_FOLDER}/{self.id}"

    @property
    def staging(self) -> str:
        return f"{self.folder}/tmp"

    @property
    def uploads(self) -> str:
        return f"{self.folder}/sources"

    def upload_folder(self, index: int | Literal["inputs"]) -> str:
        return f"{self.uploads}/{index}"


class JobRecord(Record):
    """One source, by reference, and where its result goes."""

    format: Literal[1] = 1
    name: str
    """The result's path under the destination."""
    source: str
    uploaded: bool = False
    """The source is a file on the producer's host; workers read its copy in the batch's folder."""
    digest: str | None = None
    """That of an uploaded source, which identifies its result once the copy is gone."""
    problem: str | None = None
    """Why the producer could not upload it. The job fails with this cause."""

    @field_validator("name")
    @classmethod
    def _stays_under_the_destination(cls, name: str) -> str:
        if {"", ".", ".."} & set(name.split("/")):
            raise ValueError("must be a relative path without . or ..")
        return name


class Outcome(Record):
    """How a job ended."""

    format: Literal[1] = 1
    state: Literal["done", "failed", "cancelled"]
    skipped: bool = False
    cause: str | None = None
    figures: Figures | None = None

    def entry(self, name: str, source: str, attempts: int) -> Entry:
        return Entry(
            name=name,
            source=source,
            attempts=attempts,
            state=self.state,
            skipped=self.skipped,
            cause=self.cause,
            figures=self.figures,
        )
