"""The parts of Celery and Kombu that safety rests on, and that no release note would mention."""

from importlib import import_module
from importlib.metadata import version

from ...jobs.errors import SetupError

_REQUEST = "celery.worker.request:Request"
_CONSUMER = "celery.worker.consumer:Consumer"
_QOS = "kombu.transport.redis:QoS"

# Most would go missing in silence: an override of a method that was renamed is never called.
NEEDED = {
    f"{_REQUEST}._announce_revoked": "a revoked call would run",
    f"{_REQUEST}._announce_cancelled": "a cancelled attempt would be reported as a retry",
    f"{_REQUEST}._terminate_on_ack": "a revoked call would be killed in its claim",
    f"{_REQUEST}._context": "a refused call would get no answer",
    f"{_REQUEST}.execute_using_pool": "an operation could run without its guard",
    f"{_CONSUMER}.on_unknown_task": "a call would fail during a rolling deploy",
    f"{_CONSUMER}.on_decode_error": "a message that cannot be read would go round in silence",
    f"{_CONSUMER}.on_invalid_task": "a message that cannot be read would go round in silence",
    "celery.backends.base:Backend.mark_as_failure": "an applied effect could be reported as failed",
    "celery.app.task:Task._get_exec_options": "calls would lose their queue and options",
    "celery.app.utils:HIDDEN_SETTINGS": "passwords could be shown",
    "kombu.transport.redis:Channel._do_restore_message": "a message could not be given back",
    "kombu.transport.redis:MultiChannelPoller._register": "a worker could hang with its messages",
    f"{_QOS}.restore_by_tag": "a message could not be given back",
    f"{_QOS}.pipe_or_acquire": "a message could not be given back",
    f"{_QOS}.restore_unacked": "a worker could exit when Redis restarts",
}


def check(*names: str) -> None:
    """All of them, if none is named."""
    for name in names or NEEDED:
        module, _, path = name.partition(":")
        try:
            found = import_module(module)
            for part in path.split("."):
                found = getattr(found, part)
        except (ImportError, AttributeError):
            library = module.partition(".")[0]
            raise SetupError(
                f"{library.title()} {version(library)} has no {module}.{path}, without which "
                f"{NEEDED[name]}. Upgrade Onceproof, or go back to a version of {library.title()} "
                "that it requires."
            ) from None
