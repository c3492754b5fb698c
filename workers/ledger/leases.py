"""The ledger as a worker sees it: it holds each job on a lease, which a token proves."""

import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from burnish.workers import queues
from burnish.workers.ledger.connection import Connection
from burnish.workers.records import Outcome
from burnish.workers.setbacks import Retry, Setbacks
from burnish.workers.status import WorkerStatus


@dataclass(frozen=True)
class Claim:
    """A job that this worker holds, with its records as they are stored."""

    job_id: str
    token: str
    batch: str
    job: str | None
    """None for the job that writes the summary."""
    setbacks: Setbacks


@dataclass(frozen=True)
class Beat:
    lost: list[str]
    """The tokens of jobs that were cancelled or have passed to another worker."""
    backlog: dict[str, int]
    gpu_workers: int


def new_token() -> str:
    return secrets.token_hex(8)


class Leases:
    def __init__(self, connection: Connection, worker: WorkerStatus, seconds: float) -> None:
        self._call = connection.call_often
        self._worker = worker
        self._seconds = seconds

    def claim(self, job_id: str, token: str) -> Claim | None:
        found = self._call("claim", job=job_id, token=token, worker=self._worker.name, lease=self._seconds)
        if not found:
            return None
        setbacks = Setbacks(found["crashes"], found["outages"])
        return Claim(job_id, token, found["batch"], found["job"], setbacks)

    def renew(self, claim: Claim) -> bool:
        return bool(self._call("renew", job=claim.job_id, token=claim.token, lease=self._seconds))

    def finish(self, claim: Claim, outcome: Outcome) -> bool:
        """Whether this became the job's outcome."""
        record = outcome.model_dump_json(exclude_none=True)
        return bool(self._call("finish", job=claim.job_id, token=claim.token, outcome=record))

    def give_back(self, claim: Claim, retry: Retry) -> None:
        setbacks = asdict(retry.setbacks)
        self._call("give_back", job=claim.job_id, token=claim.token, delay=retry.delay, **setbacks)

    def beat(self, held: Mapping[str, str], takes_gpu_work: bool) -> Beat:
        """Renew the worker's own lease and those of the jobs in `held`, which maps tokens to ids."""
        answer = self._call(
            "beat",
            worker=self._worker.name,
            description=self._worker.model_dump_json(),
            takes_gpu_work=takes_gpu_work,
            held=held,
            lease=self._seconds,
            queues=queues.WITH_GPU,
        )
        return Beat(list(answer["lost"]), answer["backlog"], answer["gpu_workers"])

    def reap(self, trust_leases: bool, most_outages: int) -> list[str]:
        """Publish the jobs that are due or whose message is lost; return those taken from lost hosts."""
        recovered = self._call(
            "reap",
            trust_leases=trust_leases,
            lease=self._seconds,
            most_outages=most_outages,
            queues=queues.WITH_GPU,
        )
        return list(recovered)

    def leave(self) -> None:
        self._call("leave", worker=self._worker.name)
