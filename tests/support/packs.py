"""For tests that send packs to real workers."""

import itertools

from support.waiting import eventually


def send(site, task, prefix, scripts):
    calls = [task.s(f"{prefix}{n}", script) for n, script in enumerate(scripts)]
    return site.once.enqueue_many([call.set(headers={"tenant": "t7"}) for call in calls])


def ended(site, made):
    return [site.once.operations.wait(one.key, 60) for one in made]


def until_it_happens(run, what):
    """A slow machine may hand a pack back before its second member. `run` takes a new prefix."""
    rounds = itertools.count()
    eventually(lambda: run(f"{next(rounds)}-"), what)
