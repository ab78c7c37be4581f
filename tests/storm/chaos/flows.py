"""Canvases and groups: how each shape is sent, and the names that its followers write down."""

from typing import NamedTuple

from celery import chain, chord

# For each shape, how many jobs it has.
SHAPES = {"lone": 0, "chain": 1, "link": 1, "replace": 1, "chord": 3, "group": 4}
# Neither kind of follower can end unknown, and each operation of either counts as an effect.
FOLLOWER_EFFECTS = ("transactional", "idempotent")


class Flow(NamedTuple):
    shape: str
    key: str
    members: tuple  # jobs
    effect: str  # of its followers, which have no key
    is_published: bool  # a canvas goes through `once.publish`, and not `apply_async`

    @property
    def followers(self):
        """In their order. The first follows the members."""
        count = 2 if self.shape in ("chain", "replace") else 1
        return [f"{self.key}/{place}" for place in ("first", "second")[:count]]

    @property
    def errback(self):
        return f"{self.key}/errback"

    @property
    def awaited(self):
        """The name in the receipt that its caller gets. A link's result is not the caller's."""
        if self.shape == "link":
            return self.members[0].key
        return self.followers[-1 if self.shape == "chain" else 0]


def follower(app, flow, place=0):
    after = [job.key for job in flow.members] if place == 0 else [flow.followers[place - 1]]
    return app.tasks[f"follow_{flow.effect}"].s(name=flow.followers[place], after=after)


def canvas(app, flow, members):
    """`members` are their signatures."""
    first, errback = follower(app, flow), app.tasks["errback"].s(name=flow.errback)
    if flow.shape == "chain":
        return chain(members[0], first, follower(app, flow, 1), app=app).on_error(errback)
    if flow.shape == "link":
        return members[0].set(link=[first], link_error=[errback])
    if flow.shape == "chord":
        return chord(members, first.on_error(errback), app=app)
    replaced = app.tasks[f"hand_on_{flow.effect}"].s(flow.key, [members[0], first])
    return replaced.set(link=[follower(app, flow, 1)], link_error=[errback])
