"""Stand-ins for outside services, on loopback. Each can apply a request and then hang up."""

import json
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from aiosmtpd.controller import Controller

from onceproof.config.local.ports import LOOPBACK, free_port
from support.waiting import PATIENCE

HANG_UP = None


@contextmanager
def serving(provider):
    """Gives `provider.url`. Its `answer` returns (status, JSON[, headers]), or HANG_UP."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            answer = provider.answer(self.command, urlsplit(self.path), self.headers, body)
            if answer is not HANG_UP:
                self.send_response(answer[0])
                self.send_header("Content-Type", "application/json")
                for name, value in dict(*answer[2:]).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(answer[1]).encode())

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        provider.url = f"http://{LOOPBACK}:{server.server_port}"
        yield provider
        server.shutdown()


class Stripe:
    """The payment method says how it behaves."""

    def __init__(self):
        self.requests = defaultdict(int)
        self.payments = {}

    def answer(self, method, url, headers, body):
        if method == "GET":
            return 200, self._as_it_is_now(url.path.removeprefix("/v1/payment_intents/"))
        assert url.path == "/v1/payment_intents"
        form = dict(parse_qsl(body))
        card = form["payment_method"]
        self.requests[card] += 1
        is_first = self.requests[card] == 1
        if form.get("customer") != f"owner_of_{card}":
            return 400, {"error": {"type": "invalid_request_error", "param": "payment_method"}}
        if card == "pm_throttled" and is_first:
            return 429, {"error": {"code": "rate_limit"}}, {"Retry-After": "0"}
        if card.startswith("pm_declined"):
            reply = 402, {"error": {"type": "card_error", "message": "Your card was declined."}}
        else:
            status = "processing" if card.startswith("pm_processing") else "succeeded"
            new = {"id": f"pi_{card}_{self.requests[card]}", "status": status, **form}
            new["object"] = "payment_intent"
            reply = 200, self.payments.setdefault(headers["Idempotency-Key"], new)
        return HANG_UP if is_first and card in ("pm_lost_reply", "pm_declined_unheard") else reply

    def _as_it_is_now(self, id_):
        """One that was processing has been settled by the time its request is repeated."""
        [payment] = [payment for payment in [*self.payments.values()] if payment["id"] == id_]
        card = payment["payment_method"]
        settled = {"status": card.removeprefix("pm_processing_")}
        return payment | settled if self.requests[card] > 1 else payment

    def charged(self, card):
        return [payment for payment in self.payments.values() if payment["payment_method"] == card]


class GitHub:
    """A pull request's title says how it behaves. It would open a second one from the same head."""

    def __init__(self):
        self.requests = defaultdict(int)
        self.pulls = []

    def answer(self, method, url, headers, body):
        assert url.path == "/repos/acme/shop/pulls"
        if method == "GET":
            head = dict(parse_qsl(url.query))["head"]
            return 200, [pull for pull in self.pulls if f"acme:{pull['head']}" == head]
        pull = {**json.loads(body), "html_url": f"/acme/shop/pull/{len(self.pulls) + 1}"}
        title = pull["title"]
        self.requests[title] += 1
        if title == "Lost request" and self.requests[title] == 1:
            return HANG_UP
        self.pulls.append(pull)
        return HANG_UP if title == "Lost reply" else (201, pull)

    def opened(self, title):
        return [pull for pull in self.pulls if pull["title"] == title]


class Mailbox:
    """A real SMTP server. The recipient's name says how it behaves."""

    def __init__(self):
        self.accepted = defaultdict(int)
        self.port = free_port()
        self._has_deferred = False
        self._server = Controller(self, LOOPBACK, self.port, ready_timeout=PATIENCE)

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop()

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        name = envelope.rcpt_tos[0].partition("@")[0]
        if name == "busy" and not self._has_deferred:
            self._has_deferred = True
            return "451 Try again later"
        self.accepted[name] += 1
        if name == "no-goodbye":
            await server.push("250 OK")
        if name in ("no-answer", "no-goodbye"):
            server.transport.close()
        return "250 OK"
