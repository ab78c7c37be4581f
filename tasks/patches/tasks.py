"""What Celery works out about a task, and keeps to itself."""

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_CELERYS_SENDERS = (
    "celery.app.amqp",
    "celery.app.builtins",
    "celery.app.task",
    "celery.app.trace",
    "celery.backends.",
    "django_celery_results.",
)


def default_options(task: Any) -> dict[str, Any]:
    """The options that `apply_async` takes from the task, where it has them."""
    return {name: value for name, value in task._get_exec_options().items() if value is not None}


def registered(app: Any, name: str) -> Any:
    """Finalises the app only if that is allowed. A sender may have made no task yet."""
    return (app.tasks if app.autofinalize else app._tasks).get(name)


def check_arguments(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises the `TypeError` that `apply_async` would."""
    if task.typing and hasattr(task, "__header__"):
        task.__header__(*args, **kwargs)


def with_models_dumped(
    task: Any, args: Sequence[Any], kwargs: Mapping[str, Any], serializer: str
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """What `apply_async` does to the arguments of a `pydantic=True` task."""
    dump_models = getattr(task, "_dump_pydantic_arguments", None)
    return dump_models(args, kwargs) if dump_models and serializer != "pickle" else (args, kwargs)


def is_refusal_by_pydantic(task: Any, error: Exception) -> bool:
    """Whether `pydantic=True` refused the arguments, which it does before the body starts."""
    if type(error).__module__.partition(".")[0] not in ("pydantic", "pydantic_core"):
        return False
    body = getattr(inspect.unwrap(type(task).run), "__code__", None)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    raised_in_celery = any(f.f_globals.get("__name__") == "celery.app.base" for f in frames[-2:])
    return raised_in_celery and all(frame.f_code is not body for frame in frames)


def wrap_inside_pydantic(run: Any, wrap: Callable[[Any], Any]) -> None:
    """`pydantic=True` dumps the model that the function returns, so it must get no coroutine."""
    function = getattr(run, "__func__", run)
    if inspect.isfunction(function) and function.__globals__["__name__"] == "celery.app.base":
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells["task_fun"].cell_contents = wrap(cells["task_fun"].cell_contents)


def is_on_celerys_behalf(*, is_in_a_signature: bool = False) -> bool:
    """Whether Celery is sending a link, an errback, a chord's body or a replacement.

    No option says so. Only the stack does, by who has asked the signature to send itself.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module == "celery.canvas":
            if frame.f_code.co_name in ("__call__", "apply"):  # runs a task in place
                return False
            is_in_a_signature = True
        elif is_in_a_signature and not module.startswith(("onceproof.", "contextlib")):
            return bool(module.startswith(_CELERYS_SENDERS))
    return False


def run_without_autoretry(task: Any) -> Any:
    return getattr(task, "_orig_run", task.run)
