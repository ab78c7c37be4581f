import pytest

from support.commands import Commands

ODD = "-it's \u202e odd"


@pytest.fixture(scope="module")
def run(module_sandbox):
    tasks = module_sandbox.load("apps.batches")
    calls = [("a", None), ("b", "refused"), ("c", "timeout"), ("outsider", "refused")]
    for call in calls:
        tasks.send.apply(call)
    members = [tasks.send.s(*call) for call in calls[:3]]
    tasks.once.enqueue_many(members[:1], group="over", then=tasks.report.s("over"))
    tasks.once.enqueue_many(members[1:2], group=ODD)
    tasks.once.enqueue_many([*members, tasks.send.s("d")], group="may", then=tasks.report.s("may"))
    tasks.once._runtime.new_firing().run_once()
    tasks.once.enqueue_many([tasks.send.s("e")], group="unfolded")
    return Commands(tasks)


def keys(found):
    return [each["key"] for each in found]


def test_list_pages_newest_first(run):
    assert keys(run.json("groups list")) == ["unfolded", "may", ODD, "over"]
    assert keys(run.json("groups list --unfinished")) == ["unfolded", "may"]
    assert keys(run.json("groups list --unfinished --after unfolded")) == ["may"]
    assert "--after=may" in run("groups list --limit 2").stderr
    assert keys(run.json("groups list --after may")) == [ODD, "over"]
    assert "\u202e" not in run("groups list").output


def test_show_leads_to_the_members_that_need_a_person(run):
    shown = run("groups show may").stdout
    assert "[##########..........] 2 of 4" in shown
    assert "the address is unknown" in shown
    lines = [line for line in shown.splitlines() if " ops " in line]
    listed = [run.paste(line).stdout for line in lines]
    assert ["send:c" in listed[0], "send:b" in listed[1], "send:b" in listed[2]] == [True] * 3
    assert "outsider" not in "".join([shown, *listed])
    assert keys(run.json("ops list --group may")) == ["send:d", "send:c", "send:b", "send:a"]
    assert "then:over (pending)" in run("groups show over").stdout


def test_json_has_every_state(run):
    group = run.json("groups show may")
    assert group.keys() == {"key", "counts", "total", "ended", "closed", "then_key", "created_at"}
    assert (group["counts"]["failed"], group["counts"]["denied"], group["ended"]) == (1, 0, 2)


def test_status_shows_unfinished_groups(run):
    assert keys(run.json("status")["groups"]["unfinished"]) == ["unfolded", "may"]
    shown = run("status").stdout
    assert "2 of 4" in shown.partition("Unfinished groups")[2]
    assert "may" in run.paste(next(it for it in shown.splitlines() if " groups list" in it)).stdout


def test_a_group_that_does_not_exist_selects_nothing(run):
    for line in ("groups show june", "groups list --after june", "ops retry --group june --yes"):
        assert "No group has the key 'june'" in run(line, status=1).stderr
    assert "--group is empty" in run("ops", "cancel", "--group", "", status=2).stderr
