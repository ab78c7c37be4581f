"""A small payment provider on loopback. It keeps its own count, and believes nobody's."""

import json
import os
import threading
from collections import Counter
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any, Self

from ...config.local.ports import LOOPBACK

PORT_VARIABLE = "DEMO_PAYMENTS_PORT"


def charge(order: int, idempotency_key: str | None = None) -> Any:
    return _call("POST", {"order": order, "idempotency_key": idempotency_key})


def statement() -> Any:
    """Every charge so far."""
    return _call("GET")


def _call(method: str, body: object = None) -> Any:
    connection = HTTPConnection(LOOPBACK, int(os.environ[PORT_VARIABLE]), timeout=120)
    try:
        connection.request(method, "/charges", json.dumps(body) if body else None)
        return json.load(connection.getresponse())
    finally:
        connection.close()


class PaymentService(ThreadingHTTPServer):
    """While `answering` is clear, it takes the money and keeps the caller waiting."""

    def __init__(self) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.charges: list[dict[str, Any]] = []
        self.requests: Counter[int] = Counter()
        self.answering = threading.Event()
        self._by_key: dict[str, dict[str, Any]] = {}
        self._lock = threading.Lock()

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own also asks DNS for a name, which can hang.

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.answering.set()
        self.shutdown()
        self.server_close()

    def charges_for(self, order: int) -> list[dict[str, Any]]:
        return [each for each in self.charges if each["order"] == order]

    def take(self, order: int, idempotency_key: str | None) -> dict[str, Any]:
        with self._lock:
            self.requests[order] += 1
            if idempotency_key in self._by_key:
                return self._by_key[idempotency_key]
            receipt = {"id": f"ch_{len(self.charges) + 1}", "order": order}
            self.charges.append(receipt)
            if idempotency_key:
                self._by_key[idempotency_key] = receipt
            return receipt


class _Handler(BaseHTTPRequestHandler):
    server: PaymentService

    def do_GET(self) -> None:
        self._reply(self.server.charges)

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        receipt = self.server.take(request["order"], request["idempotency_key"])
        self.server.answering.wait()
        self._reply(receipt)

    def log_message(self, *_: object) -> None:
        pass

    def _reply(self, body: object) -> None:
        try:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())
        except ConnectionError:
            pass  # The caller was killed, which is the point.
