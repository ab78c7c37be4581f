"""What every request to the tab goes through: who asks, whether they may, and off the loop."""

import asyncio
from base64 import b64decode
from collections.abc import Callable
from concurrent.futures import Executor
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlencode

from flower.views import BaseHandler
from tornado import web

from ...jobs.base.redaction import redact
from ...jobs.errors import NotFound, OnceproofError, SetupError, StaleDecision, Unavailable
from . import wording

if TYPE_CHECKING:
    from ..runtime import Runtime
    from ..services import Services

T = TypeVar("T")

_PROBLEMS = {
    NotFound: (404, "Not found"),
    StaleDecision: (409, "That has changed"),
    SetupError: (503, "Onceproof is not set up"),
    Unavailable: (503, "Postgres is not available"),
    OnceproofError: (400, "That cannot be done"),
}


def problem_of(error: OnceproofError) -> tuple[int, str]:
    """The status and the title of its page."""
    return next(page for kind, page in _PROBLEMS.items() if isinstance(error, kind))


class TabHandler(BaseHandler):
    section = ""

    def initialize(self, services: "Services", root: str, threads: Executor) -> None:
        self.services, self._root, self._threads = services, root, threads

    def set_default_headers(self) -> None:
        super().set_default_headers()
        # Flower's open API lets any site read a page, which would give away the form's token.
        self.clear_header("Access-Control-Allow-Origin")
        self.set_header("Cache-Control", "no-store")
        self.set_header(
            "Content-Security-Policy",
            "script-src 'self'; object-src 'none'; base-uri 'none'; frame-ancestors 'self'",
        )

    @web.authenticated
    def prepare(self) -> None:
        if self.request.method not in ("GET", "HEAD", "OPTIONS"):
            # Flower asks for the token under some kinds of authentication only.
            if self.request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
                raise web.HTTPError(403, "Changes are taken from Flower's own pages only.")
            web.RequestHandler.check_xsrf_cookie(self)
            if refusal := self.why_changes_are_off():
                self.show_problem(403, "Changes are off", refusal)

    def why_changes_are_off(self) -> str | None:
        options = self.application.options
        if getattr(options, "read_only", False):
            return "Flower is in read-only mode."
        if options.auth or options.basic_auth or self._allows_anyone():
            return None
        return (
            "Flower has no authentication. To decide from here, start it with --basic-auth or "
            "--auth, or set ONCEPROOF_FLOWER_UNAUTHENTICATED_CHANGES=true."
        )

    @property
    def person(self) -> str:
        if isinstance(self.current_user, str):
            return self.current_user
        if self.application.options.basic_auth:
            credentials = b64decode(self.request.headers["Authorization"].split()[1]).decode()
            name, colon, _ = credentials.partition(":")
            if colon and name.strip():
                return name
        return f"someone at {self.request.remote_ip}"

    def query(self, name: str) -> str:
        """As it was sent: Flower's `get_argument` would escape it."""
        return str(self.get_query_argument(name, "", strip=False))

    def link(self, path: str = "", **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value})
        return f"{self._root}{path}{'?' * bool(given)}{given}"

    async def off_the_loop(self, work: Callable[["Runtime"], T]) -> T:
        """Ends the request with a page that says why, if Onceproof refuses."""
        try:
            return await asyncio.wrap_future(
                self._threads.submit(lambda: work(self.services.runtime))
            )
        except OnceproofError as error:
            self.show_problem(*problem_of(error), redact(str(error)))
            raise web.Finish from None

    def show(self, template: str, **values: Any) -> None:
        self.render(f"onceproof/{template}.html", **values)

    def show_problem(self, status: int, title: str, message: str) -> None:
        self.set_status(status)
        self.show("problem", title=title, message=message, back=self.way_back())

    def way_back(self) -> str:
        return self.link()

    def get_template_namespace(self) -> dict[str, Any]:
        return {
            **super().get_template_namespace(),
            "say": wording,
            "link": self.link,
            "query": self.query,
            "clock": self.clock,
            "changes_are_off": self.why_changes_are_off(),
        }

    def clock(self, moment: datetime) -> str:
        return f"{moment.astimezone(self.services.app.timezone):%Y-%m-%d %H:%M:%S %Z}"

    def _allows_anyone(self) -> bool:
        try:
            return self.services.settings.flower_unauthenticated_changes
        except SetupError:
            return False
