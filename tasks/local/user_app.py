"""Points the user's app at the local stack, and at nothing else."""

import os
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from ...config.errors import SetupError
from ...config.local.stack import Stack
from ...config.pipeline_file import load_pipeline_file
from ..cli.target import Target
from ..messages import routes
from ..patches.tasks import default_options
from ..pipelines.canvas import queue_of
from ..pipelines.from_file import DEFAULT_FILE

# The `celery` command lets these override the variables that they stand for.
_ALIASES = {"BROKER_URL": "CELERY_BROKER_URL", "RESULT_BACKEND": "CELERY_RESULT_BACKEND"}


def check_exists(target: Target, name: str | None) -> None:
    """Before anything is created. An app is not imported yet, as it may read the stack's URLs."""
    if name:
        package = name.partition(":")[0].partition(".")[0]
        if not (package and (PathFinder.find_spec(package, ["."]) or find_spec(package))):
            _ = target.app  # Fails as it does for every other command.
        return
    file = Path(os.environ.get("ONCEPROOF_PIPELINE_FILE") or DEFAULT_FILE).expanduser()
    if not file.exists():
        raise SetupError(
            f"There is no {file} here to serve. Write one, or name your Celery app: "
            "onceproof -A myapp up"
        )
    load_pipeline_file(file)


def point_at(stack: Stack, target: Target) -> None:
    os.environ.update(stack.variables)
    for alias in _ALIASES.keys() & os.environ.keys():
        os.environ[alias] = stack.variables[_ALIASES[alias]]
    settings, conf = target.services.settings, target.app.conf
    postgres, redis = stack.postgres.url, stack.redis.url
    # Half on its own servers, an app would mix real work with local work.
    for name, url, local, variable in (
        ("database_url", settings.database_url, postgres, "ONCEPROOF_DATABASE_URL"),
        ("listen_url", settings.listen_url, postgres, "ONCEPROOF_DATABASE_URL"),
        ("lease_url", settings.lease_url, redis, "CELERY_BROKER_URL"),
        ("broker_read_url", conf.broker_read_url, redis, "CELERY_BROKER_URL"),
        ("broker_write_url", conf.broker_write_url, redis, "CELERY_BROKER_URL"),
    ):
        if url not in (None, local):
            raise SetupError(
                f"The app's {name} names a server of its own, and `up` runs only on the local "
                f"ones. Leave {name} unset, or take it from the variable {variable}. "
                "To use your own servers, run `celery worker` as usual."
            )


def queues(target: Target) -> list[str]:
    """Every queue that the app's tasks and pipelines are routed to."""
    app = target.app
    names = set(app.amqp.queues)
    for name, task in target.tasks.items():
        # A router function may need a call's arguments, which nobody has yet.
        options = default_options(task)
        routed = app.amqp.router.route(options, name) if routes.are_static(app) else options
        names.add(routes.destination(app, routed)[0])
    names.update(queue_of(app, each) for each in target.runtime.pipelines.registry.all().values())
    return sorted(filter(None, names))
