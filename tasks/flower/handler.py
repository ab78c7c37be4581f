"""What every request to the tab goes through: who asks, whether they may, and off the loop."""

import secrets
from base64 import b64decode
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlencode

from flower.views import BaseHandler
from tornado import web

from ...jobs.base.redaction import redact
from ...jobs.errors import NotFound, OnceproofError, SetupError, StaleDecision, Unavailable
from . import seen, wording
from .desk import Desk

if TYPE_CHECKING:
    from ..runtime import Runtime
    from ..services import Services

T = TypeVar("T")

_LONGEST_READ = 30.0
# The fields into which a person writes.
_WRITTEN = ("reason", "result", "keys", "name", "data", "may_break")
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
    subject = "this page"  # what is not known while Postgres is away

    def initialize(self, services: "Services", root: str, desk: Desk) -> None:
        self.services, self._root, self.desk = services, root, desk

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

    def field(self, name: str) -> str:
        """Of the form that was sent, if any."""
        return str(self.get_body_argument(name, "")).replace("\r\n", "\n")

    def link(self, path: str = "", **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value})
        return f"{self._root}{path}{'?' * bool(given)}{given}"

    async def off_the_loop(self, work: Callable[["Runtime"], T]) -> T:
        """Ends the request with a page that says why, if Onceproof refuses."""
        try:
            return await self.fetch(work)
        except OnceproofError as error:
            message = redact(str(error))
            if isinstance(error, Unavailable):
                message += (
                    f"\nSo nothing is known of {self.subject}: neither that all is well, nor that "
                    "work is lost. Flower's own pages do not need Postgres."
                )
            self.show_problem(*problem_of(error), message)
            raise web.Finish from None

    async def fetch(self, work: Callable[["Runtime"], T]) -> T:
        return await self.desk.result(self.desk.start(work), _LONGEST_READ)

    def show(self, template: str, **values: Any) -> None:
        self.render(f"onceproof/{template}.html", **values)

    def show_problem(self, status: int, title: str, message: str) -> None:
        self.set_status(status)
        self.show("problem", title=title, message=message, back=self.way_back())

    def way_back(self) -> str:
        return self.link()

    def written(self) -> list[str]:
        return [text for name in _WRITTEN if (text := self.field(name))]

    def get_template_namespace(self) -> dict[str, Any]:
        return {
            **super().get_template_namespace(),
            "say": wording,
            "link": self.link,
            "query": self.query,
            "typed": self.field,
            "clock": self.clock,
            "dump_seen": seen.dump,
            "new_form_id": secrets.token_hex,
            "refusal": None,
            "live": None,
            "changes_are_off": self.why_changes_are_off(),
        }

    def clock(self, moment: datetime) -> str:
        return f"{moment.astimezone(self.services.app.timezone):%Y-%m-%d %H:%M:%S %Z}"

    def _allows_anyone(self) -> bool:
        try:
            return self.services.settings.flower_unauthenticated_changes
        except SetupError:
            return False
