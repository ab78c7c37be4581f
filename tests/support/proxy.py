"""A TCP proxy on loopback that breaks connections on request."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from onceproof.config.local.ports import LOOPBACK, free_port
from support.waiting import PATIENCE


class Trap:
    """Springs once, on the first request that holds all of its byte strings."""

    def __init__(self, needles, deliver):
        self.needles, self.deliver = needles, deliver
        self.sprung = threading.Event()

    def wait(self, timeout=PATIENCE):
        assert self.sprung.wait(timeout), f"no request held {self.needles}"


class Proxy:
    def __init__(self, url):
        parts = urlsplit(url)
        assert parts.hostname == LOOPBACK
        self._server = (LOOPBACK, parts.port)
        self.port = free_port()
        self.url = url.replace(f"{LOOPBACK}:{parts.port}", f"{LOOPBACK}:{self.port}")
        self._listener = None
        self._links = set()
        self._traps = []
        self._lock = threading.Lock()
        self._flowing = threading.Event()

    def __enter__(self):
        self.heal()
        return self

    def __exit__(self, *_):
        self.refuse()
        self._flowing.set()

    def drop_connections(self):
        """Break the connections that are open. New ones work."""
        for link in list(self._links):
            link.cut()

    def refuse(self):
        """As a server that is down, until `heal`."""
        listener, self._listener = self._listener, None
        if listener:
            _hang_up(listener)
        self.drop_connections()

    def stall(self):
        """As a partition: nothing passes and nothing fails, until `heal`."""
        self._flowing.clear()

    def heal(self):
        self._flowing.set()
        if not self._listener:
            self._listener = socket.create_server((LOOPBACK, self.port))
            _in_background(self._accept, self._listener)

    def swallow_reply(self, *needles):
        """The server carries the request out, and the client sees only a broken connection."""
        return self._set(Trap(needles, deliver=True))

    def swallow_request(self, *needles):
        """The same broken connection, but the server never gets the request."""
        return self._set(Trap(needles, deliver=False))

    def _set(self, trap):
        with self._lock:
            self._traps.append(trap)
        return trap

    def _take_trap(self, request):
        with self._lock:
            for trap in self._traps:
                if all(needle in request for needle in trap.needles):
                    self._traps.remove(trap)
                    return trap
        return None

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                try:
                    link = _Link(client, socket.create_connection(self._server))
                except OSError:
                    _hang_up(client)
                    continue
                self._links.add(link)
                if listener is not self._listener:
                    link.cut()
                _in_background(self._carry, link, self._carry_requests)
                _in_background(self._carry, link, self._carry_replies)

    def _carry(self, link, direction):
        with suppress(OSError):
            direction(link)
        link.cut()
        self._links.discard(link)
        if link.trap:
            link.trap.sprung.set()

    def _carry_requests(self, link):
        for request in self._chunks(link.client):
            link.trap = link.trap or self._take_trap(request)
            if link.trap and not link.trap.deliver:
                return
            link.server.sendall(request)

    def _carry_replies(self, link):
        for reply in self._chunks(link.server):
            if link.trap:
                return
            link.client.sendall(reply)

    def _chunks(self, source):
        while True:
            chunk = source.recv(1 << 16)
            self._flowing.wait()
            if not chunk:
                return
            yield chunk


class _Link:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.trap = None
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def cut(self):
        _hang_up(self.client)
        _hang_up(self.server)


def _hang_up(connection):
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
