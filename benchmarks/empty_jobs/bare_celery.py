"""Celery with its default pool and prefetching, and a task that does nothing."""

import os

from celery import Celery

app = Celery("bare", broker=os.environ["BURNISH_REDIS_URL"])
app.conf.task_ignore_result = True


@app.task(name="nothing")
def nothing(job_id: str) -> None:
    pass
