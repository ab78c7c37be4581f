"""Tasks that are given secrets, and that are careless with them."""

import logging

from celery import Celery

from onceproof import Onceproof, current_operation

app = Celery("logins")
once = Onceproof(app)

URL = "https://bob:LEAK-url1@pay.test"


@once.task(key="login:{n}")
def login(n, password, options=None):
    return {"user": n, "token": "LEAK-result"}


@once.task(key="pay:{n}", review=True)
def pay(n, note, api_key, options, account, cents):
    pass


def fail(password):
    try:
        raise OSError("redis://:LEAK-source1@cache")
    except OSError as cause:
        logging.getLogger("shop").exception("Could not reach %s", URL)
        error = TimeoutError(f"{URL} refused {password}", {"password": "LEAK-field"})
        error.add_note(URL)
        raise error from cause


@once.task(key="failed:{n}", effect="transactional")
def failed(n, password):
    fail(password)


@once.task(key="unknown:{n}")
def unknown(n, password):
    fail(password)


@once.task(
    key="retried:{n}",
    effect="transactional",
    autoretry_for=[OSError],
    max_retries=1,
    default_retry_delay=0,
)
def retried(n, password):
    fail(password)


@once.task(key="packed:{n}", effect="transactional", batch=10)
def packed(n, password):
    fail(password)


@once.task(key=lambda n, password: int(f"{URL} {password}"))
def keyless(n, password):
    pass


@once.task(key="echo:{n}", effect="steps")
def echo(n, password, padding=""):
    return {"echo": current_operation().step("say", lambda step: f"said {password}")}
