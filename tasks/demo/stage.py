"""The servers, the payment service and the worker that the tour plays on."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ...config.errors import SetupError
from ...config.local import bubblewrap
from ...config.local.child import Child
from ...config.local.stack import temporary_stack
from . import repository
from .payments import PORT_VARIABLE, PaymentService

PATIENCE = 60
LEASE_TTL = 2


class Stage:
    def __init__(self, folder: Path, payments: PaymentService, no_sandbox: str | None) -> None:
        self.folder, self.payments = folder, payments
        # Why commands run without a sandbox, if they do.
        self.no_sandbox = no_sandbox
        self.worker: Child | None = None

    def start_worker(self) -> Child:
        celery = [sys.executable, "-P", "-m", "celery", f"--app={__package__}.shop"]
        options = ["--concurrency=4", "--without-mingle", "--without-gossip"]
        log = self.folder / "worker.log"
        self.worker = Child("The worker", [*celery, "worker", *options], log=log, cwd=self.folder)
        return self.worker

    def kill_worker(self) -> None:
        if self.worker:
            self.worker.kill()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        assert self.worker
        self.worker.wait_until(condition, PATIENCE)


@contextmanager
def set_stage() -> Iterator[Stage]:
    """Points this process, and so its workers, at private servers and at nothing of the user's."""
    for name in list(os.environ):
        if name.startswith(("ONCEPROOF_", "CELERY_", "PG", "GIT_", "DJANGO_")):
            del os.environ[name]
    for name in ("BROKER_URL", "RESULT_BACKEND", "CONFIG_MODULE", "LOADER"):  # Celery's aliases.
        os.environ.pop(name, None)
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="onceproof-")))
        stack = cleanup.enter_context(temporary_stack())
        payments = cleanup.enter_context(PaymentService())
        no_sandbox = _why_no_sandbox()
        pipeline_file = repository.write_pipeline_file(folder, sandbox=not no_sandbox)
        os.environ.update(
            stack.variables,
            TMPDIR=str(folder),  # A killed worker leaves its temporary files.
            ONCEPROOF_LEASE_TTL=str(LEASE_TTL),
            ONCEPROOF_WORKSPACE=str(folder / "workspace"),
            ONCEPROOF_PIPELINE_FILE=str(pipeline_file),
        )
        os.environ[PORT_VARIABLE] = str(payments.server_address[1])
        stage = Stage(folder, payments, no_sandbox)
        cleanup.callback(stage.kill_worker)
        yield stage


def _why_no_sandbox() -> str | None:
    try:
        bubblewrap.program()
    except SetupError as error:
        return str(error)
    return None
