from onceproof.jobs.admin import event_counter
from onceproof.models import events


def test_each_event_is_counted_once_and_a_made_up_task_gets_no_label(sandbox, monkeypatch):
    runtime = sandbox.load("apps.shop").once._runtime
    monkeypatch.setattr(event_counter, "_READ_AT_ONCE", 2)
    counted = event_counter.EventCounter(["charge"])

    def happen(*entries):
        for type_, data in entries:
            events.append(runtime.database, type_, "key", data)
        runtime.events.number()
        counted.catch_up(runtime.database)

    replay = "operation.replayed", {"task": "charge"}
    happen(replay)
    assert not counted.by_type_and_task
    happen(replay, replay, replay, ("operation.replayed", {"task": "made up"}))
    happen(*[("run.validator", {"ok": ok}) for ok in (True, False, False)])
    happen()
    assert counted.by_type_and_task == {
        ("operation.replayed", "charge"): 3,
        ("operation.replayed", "other"): 1,
        ("run.validator", "other"): 3,
    }
    assert counted.verdicts == {True: 1, False: 2}
