"""OpenTelemetry, for an application that has set a tracer provider. It is never imported first."""

import logging
import sys
from collections.abc import Mapping
from typing import Any, Self

from .text import describe

logger = logging.getLogger("onceproof")

Headers = Mapping[str, Any]


def is_on() -> bool:
    api = sys.modules.get("opentelemetry.trace")
    # Another thread may be in the middle of importing it.
    provider = getattr(api, "get_tracer_provider", None)
    return provider is not None and type(provider()).__module__ != "opentelemetry.trace"


def with_context(headers: Headers | None, of_parent: Headers | None = None) -> dict[str, Any]:
    """With the current span's context, or else the sending task's, unless they have one."""
    from opentelemetry import propagate, trace

    carrier: dict[str, str] = {}
    is_in_span = trace.get_current_span().get_span_context().is_valid
    propagate.inject(carrier, None if is_in_span else _extracted(of_parent))
    given = dict(headers or {})
    return given | carrier if given.keys().isdisjoint(carrier.keys() - {"baggage"}) else given


class Span:
    """The current one while it lasts. A fault of the tracer's never ends the work that it shows."""

    def __init__(self, name: str, attributes: Mapping[str, Any], headers: Headers | None) -> None:
        self._start = name, attributes, headers
        self._span: Any = None
        self._token: Any = None

    def __enter__(self) -> Self:
        from opentelemetry import context, trace

        name, attributes, headers = self._start
        try:
            sender = _extracted(headers)
            ours, theirs = (trace.get_current_span(it).get_span_context() for it in (None, sender))
            # Celery's own instrumentation may have opened a span in that trace already.
            parent = sender if theirs.is_valid and theirs.trace_id != ours.trace_id else None
            kind = trace.SpanKind.CONSUMER if parent else trace.SpanKind.INTERNAL
            self._span = trace.get_tracer("onceproof").start_span(name, parent, kind, attributes)
            self._token = context.attach(trace.set_span_in_context(self._span, parent))
        except Exception as error:
            logger.warning("The span %r could not be started: %s", name, describe(error))
        return self

    def end_as(self, ending: str) -> None:
        if self._span is not None:
            self._span.set_attribute("onceproof.ending", ending)

    def fail(self, error_type: str, text: str, traceback: str | None) -> None:
        """Takes only text, since `record_exception` would export secrets."""
        from opentelemetry import trace

        if self._span is None:
            return
        self._span.set_status(trace.StatusCode.ERROR, text)
        self._span.set_attribute("error.type", error_type)
        if traceback:
            told = {"type": error_type, "message": text, "stacktrace": traceback}
            self._span.add_event("exception", {f"exception.{k}": v for k, v in told.items()})

    def __exit__(self, *_: object) -> None:
        from opentelemetry import context

        if self._token is not None:
            context.detach(self._token)
        try:
            if self._span is not None:
                self._span.end()
        except Exception as error:
            logger.warning("The span %r could not be ended: %s", self._start[0], describe(error))


def _extracted(headers: Headers | None) -> Any:
    from opentelemetry import propagate

    return propagate.extract({k: v for k, v in (headers or {}).items() if isinstance(v, str)})
