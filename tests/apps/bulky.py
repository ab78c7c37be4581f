"""Tasks with large arguments and results."""

from celery import Celery

from onceproof import Onceproof, current_operation

app = Celery("bulky")
app.conf.task_ignore_result = True
once = Onceproof(app)


@once.task(key="store:{number}")
def store(number, blob, when=None): ...


@once.task(key="ordered:{number}", concurrency_key="tenant:{tenant}")
def ordered(number, tenant="one", blob=""): ...


@once.task(key="book:{number}", effect="steps")
def book(number, pages, size):
    for page in range(pages):
        current_operation().step(f"page{page}", lambda _: "." * size)


@once.task(key="sign:{number}", review=True)
def sign(number, blob): ...


once.pipeline("noop", workers=[lambda assignment: None], verifier=lambda assignment, work: [])
