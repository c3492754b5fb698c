"""A Redis primary with a replica and a Sentinel, on loopback."""

from contextlib import suppress

import redis

from tests.queued.servers import PASSWORD, Redis, Server, free_port, until

SERVICE = "fleet"
SENTINEL_PASSWORD = "dummy-sentinel-password"


def start_pair(program, folder, *settings):
    settings = ("--masterauth", PASSWORD, "--repl-diskless-sync-delay", 0, *settings)
    primary, replica = (Redis(program, folder / name, *settings) for name in ("redis", "replica"))
    follow(replica, primary)
    return primary, replica


def follow(replica, primary):
    replica.client.replicaof("127.0.0.1", primary.port)
    until(lambda: replica.client.info("replication")["master_link_status"] == "up")


class Sentinel(Server):
    def __init__(self, program, folder, primary, down_after=1):
        self.port = free_port()
        self.client = redis.Redis("127.0.0.1", self.port, password=SENTINEL_PASSWORD, retry=None)
        # The first of the two Sentinels in the address is dead.
        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{self.port}"
        self.url = f"redis+sentinel://:{PASSWORD}@{hosts}/{SERVICE}/0?sentinel_password={SENTINEL_PASSWORD}"
        folder.mkdir(parents=True)
        (folder / "sentinel.conf").write_text(f"""
            bind 127.0.0.1
            port {self.port}
            requirepass {SENTINEL_PASSWORD}
            sentinel monitor {SERVICE} 127.0.0.1 {primary.port} 1
            sentinel auth-pass {SERVICE} {PASSWORD}
            sentinel down-after-milliseconds {SERVICE} {down_after * 1000}
            sentinel failover-timeout {SERVICE} 5000
        """)
        super().__init__(folder, [program, folder / "sentinel.conf", "--sentinel"])

    def answers(self):
        """Once it could fail over."""
        with suppress(redis.ConnectionError):
            return any(each["master-link-status"] == "ok" for each in self.client.sentinel_slaves(SERVICE))
        return False
