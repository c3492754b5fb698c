"""Each job's state, kept in Redis by Lua scripts. Celery only delivers the jobs' ids."""
