"""Settings and states of a Redis server that put jobs at risk, as its INFO shows them."""

from collections.abc import Iterator, Mapping
from typing import Any

_NEARLY_FULL = 0.9


def memory_problems(info: Mapping[str, Any]) -> Iterator[str]:
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        # Only ended batches have a time to live.
        loss = "ended batches early" if policy.startswith("volatile") else "jobs"
        yield f"Redis evicts keys ({policy}) and may drop {loss}: set `maxmemory-policy noeviction`"
    limit, used = info.get("maxmemory", 0), info.get("used_memory", 0)
    if limit and used >= _NEARLY_FULL * limit:
        yield (
            f"Redis is {'full' if used >= limit else 'nearly full'} ({used / 2**20:,.0f} of "
            f"{limit / 2**20:,.0f} MiB): raise `maxmemory`, or lower BURNISH_KEEP_SECONDS"
        )


def problems(info: Mapping[str, Any]) -> Iterator[str]:
    if int(str(version := info.get("redis_version", 6)).partition(".")[0]) < 6:
        yield f"Redis {version} is too old: burnish needs Redis 6 or later, or Valkey"
    if info.get("cluster_enabled"):
        yield "Redis Cluster is not supported: use a single primary, with Sentinel for failover"
    if info.get("role") == "slave":
        yield "this server is a read-only replica: name the primary, or its Sentinels with redis+sentinel://"
    if info.get("aof_enabled") == 0:
        yield "a restart of Redis loses jobs: set `appendonly yes`"
    yield from memory_problems(info)
