"""Tasks whose signatures a deploy changes. For one key, both releases make the same call."""

OLD, NEW = RELEASES = ("old", "new")
# What each release's callers pass by name. A worker of the other release may not take it.
KEYWORDS = {
    "new_parameter": {OLD: {}, NEW: {"note": ""}},
    "changed_default": {OLD: {}, NEW: {}},
    "renamed_parameter": {OLD: {"cents": 7}, NEW: {"amount": 7}},
}


def bodies(release, work):
    """By the task's name. Each calls `work(key, *details)`."""
    if release == OLD:

        def new_parameter(key, details):
            return work(key, *details)

        def changed_default(key, details, currency="usd"):
            return work(key, *details)

        def renamed_parameter(key, details, cents):
            return work(key, *details)

    else:

        def new_parameter(key, details, note=""):
            return work(key, *details)

        def changed_default(key, details, currency="eur"):
            return work(key, *details)

        def renamed_parameter(key, details, amount):
            return work(key, *details)

    return {body.__name__: body for body in (new_parameter, changed_default, renamed_parameter)}


def signature(app, release, task, key, *details):
    """`app` is that release's."""
    if task in KEYWORDS:
        return app.tasks[task].s(key, list(details), **KEYWORDS[task][release])
    return app.tasks[task].s(key, *details)
