"""A network link on loopback that can be slow, break, answer in the store's place, or lead elsewhere."""

import socket
import time
from contextlib import suppress
from threading import Lock, Thread

_PIECE = 16 * 1024


class Link:
    """Relays TCP to a port. Its attributes may be changed at any time."""

    def __init__(self, target, bits_per_second=None):
        self.target = target
        """Where new connections go; open ones stay where they are, as when a DNS name moves."""
        self.bits_per_second = bits_per_second
        """Shared by all connections and both directions."""
        self.status = None
        """An HTTP status with which every request is answered."""
        self.breaks_after = None
        """How many bytes a connection brings back before it is cut."""
        self.bytes_returned = self.refusals = self.cuts = 0
        self._free_at, self._lock = 0, Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        Thread(target=self._accept, daemon=True).start()

    def close(self):
        _hang_up(self._listener)

    def _accept(self):
        with suppress(OSError):
            while True:
                Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            Thread(target=self._bring_back, args=(server, client), daemon=True).start()
            try:
                while piece := client.recv(_PIECE):
                    if status := self.status:
                        self._refuse(client, status)
                        return
                    self._await_turn(piece)
                    server.sendall(piece)
            finally:
                _hang_up(server)

    def _bring_back(self, server, client):
        returned = 0
        with suppress(OSError):
            while piece := server.recv(_PIECE):
                if self.breaks_after and returned > self.breaks_after:
                    self.cuts += 1
                    break
                self._await_turn(piece)
                client.sendall(piece)
                returned += len(piece)
                self.bytes_returned += len(piece)
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    def _refuse(self, client, status):
        self.refusals += 1
        client.sendall(f"HTTP/1.1 {status} No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())
        while client.recv(_PIECE):  # Closing on unread bytes would reset the connection, answer and all.
            pass

    def _await_turn(self, piece):
        if rate := self.bits_per_second:
            with self._lock:
                self._free_at = due = max(self._free_at, time.monotonic()) + 8 * len(piece) / rate
            time.sleep(max(due - time.monotonic(), 0))


def _hang_up(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
