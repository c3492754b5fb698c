"""Celery's part: take tickets from the queues, one for each idle engine, and hand them to a pool."""

import warnings
from collections.abc import Callable, Sequence
from threading import Thread
from typing import Any
from urllib.parse import quote

from celery import Celery
from celery.app.trace import setup_worker_optimizations
from celery.exceptions import CPendingDeprecationWarning
from celery.worker import state
from kombu.utils.scheduling import priority_cycle

from burnish.workers import queues
from burnish.workers.host.cores import stay_on_this_core
from burnish.workers.ledger.address import TIMEOUTS, Address

TASK = "burnish.job"
"""The name in the messages that the ledger publishes."""

# Running jobs outlive a lost connection on purpose; Celery warns that this default will change.
warnings.filterwarnings("ignore", category=CPendingDeprecationWarning)


class Delivery:
    """A Celery worker on a thread. Its pool is of threads too, since the work itself is in the engines."""

    def __init__(
        self,
        address: Address,
        name: str,
        concurrency: int,
        handle: Callable[[str], None],
        queues_to_take: Callable[[int], Sequence[str]],
    ) -> None:
        """`handle` gets the name of the queue that a ticket came from. `queues_to_take` is asked
        before each message, and told how many from the GPU queues are in hand already."""

        class Choice(priority_cycle):
            def consume(self, count: int) -> Sequence[str]:
                in_hand = sum(queues.is_for_gpu(_queue_of(each)) for each in tuple(state.reserved_requests))
                return queues_to_take(in_hand)

        app = Celery("burnish", fixups=[])
        app.conf.update(_configuration(address, Choice))

        def job(task: Any, unused: object) -> None:
            handle(_queue_of(task.request))

        app.task(job, name=TASK, bind=True, shared=False)
        setup_worker_optimizations(app, name)
        self._worker = app.WorkController(
            hostname=name,
            pool_cls="threads",
            concurrency=concurrency,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )
        # Kombu raises these for an entry that is no message at all, and Celery would end the worker.
        self._worker.consumer.connection_errors += (ValueError, KeyError, TypeError)
        self._thread = Thread(target=self._run, name="celery", daemon=True)

    def start(self) -> None:
        state.should_stop = None
        self._thread.start()

    def stop_taking(self) -> None:
        """Celery's warm shutdown: its thread ends when the jobs in hand have."""
        state.should_stop = 0
        self._worker.hub.call_soon(lambda: None)

    def has_ended(self, wait: float = 0) -> bool:
        self._thread.join(wait)
        return not self._thread.is_alive()

    def _run(self) -> None:
        stay_on_this_core()
        self._worker.start()


def _queue_of(request: Any) -> str:
    named = request.delivery_info["routing_key"]
    return str(named) if named in queues.WITH_GPU else queues.CPU


def _configuration(address: Address, choice: type) -> dict[str, Any]:
    url = _broker_url(address)
    sentinel = {"master_name": address.service, "sentinel_kwargs": address.sentinel_parameters}
    return {
        "broker_read_url": url,
        "broker_write_url": url,
        "broker_use_ssl": address.tls_parameters or None,
        "broker_connection_max_retries": None,
        "broker_channel_error_retry": True,
        "broker_transport_options": {
            **TIMEOUTS,
            **(sentinel if address.sentinels else {}),
            "health_check_interval": 5,
            "queue_order_strategy": choice,
            "priority_steps": [0],
            # The ledger recovers jobs, so an acknowledgement need not reach Redis. It only frees a slot.
            "ack_emulation": False,
        },
        "task_acks_late": True,
        "worker_disable_prefetch": True,
        "worker_prefetch_multiplier": 1,
        "worker_enable_prefetch_count_reduction": False,
        "worker_enable_remote_control": False,
        "worker_detect_quorum_queues": False,
        # Declaring a queue writes `_kombu.binding.*`, which a full server or an ACL of `~burnish:*` refuses.
        "task_queues": {name: {"routing_key": name, "no_declare": True} for name in queues.WITH_GPU},
        "task_default_queue": queues.CPU,
        "task_ignore_result": True,
        "accept_content": ["json"],
    }


def _broker_url(address: Address) -> str:
    redis = address.parameters
    user, password = (quote(redis.get(part, ""), safe="") for part in ("username", "password"))
    login, database = f"{user}:{password}@" if user or password else "", redis.get("db", 0)
    if "path" in redis:
        return f"redis+socket://{login}{quote(redis['path'])}?virtual_host={database}"
    scheme = "sentinel" if address.sentinels else "redis"
    return ";".join(f"{scheme}://{login}{place}/{database}" for place in address.places)
