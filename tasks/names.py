"""Names that the parts of the Celery layer agree on."""

# A worker of 0.1.0 knows only the second name, and would run such a pack without Celery's tracer.
PACK_TASK = "onceproof.pack"
PACK_TASKS = (PACK_TASK, "onceproof.batch")
# No app has this task. A worker reports the arrival of its message, and drops it.
MARKER_TASK = "onceproof.marker"
# No app has this one either. Its signature says where a task stands in a chord.
PLACE_TASK = "onceproof.place"
RESULT_TASK = "onceproof.chord_result"
FAIL_TASK = "onceproof.report_failure"
ERRBACK_TASK = "onceproof.errback"
REPLACEMENT_TASK = "onceproof.await_replacement"
# Where an app keeps what its Onceproof is made of, so that a shared task can find it.
APP_ATTRIBUTE = "_onceproof"


def step_task_name(role: str, effect: str | None = None) -> str:
    """An effect is fixed when a task is defined, so Python workers have a task for each."""
    return f"onceproof.{role}" if effect is None else f"onceproof.{role}.{effect}"
