"""What each state claims about the outside world, held against what happened there."""

NOTHING_APPLIED = ("cancelled", "expired", "denied", "awaiting_review")


def untruth(state, maybe_applied, effect, applied):
    """Why the record is untrue, or None.

    `applied` says for each of the operation's effects whether it happened. `effect` is the task's,
    or "repeatable" for an idempotent one without a key window.
    """
    if state == "succeeded":
        return None if all(applied) else "it is succeeded, and an effect is missing"
    if not any(applied) or state == "running":
        return None
    if state in NOTHING_APPLIED or effect == "transactional":
        return f"it is {state}, and was applied"
    if effect == "steps" and state in ("pending", "aborted"):
        return None  # it waits, or has ended early, and its steps say what was applied
    if not maybe_applied:
        return f"it is {state} and was applied, but maybe_applied is false"
    # Both states say that running it again is safe.
    unsafe = {"pending": ["at_most_once"], "failed": ["at_most_once", "idempotent"]}
    if effect in unsafe.get(state, ()):
        return f"it is {state} and was applied, so another run would apply it twice"
    return None
