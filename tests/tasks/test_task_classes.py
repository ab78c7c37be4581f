"""Guarded tasks that are classes, or have a base class of the user's."""

import pytest
from celery import Celery, Task
from sqlalchemy import text

from onceproof import Applied, Onceproof, OnceTask, SetupError, current_operation


@pytest.fixture(scope="module")
def shop(module_sandbox):
    module_sandbox.sql("CREATE TABLE credits (id text)")
    return module_sandbox.load("apps.shop")


class InContext(Task):
    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)


def test_a_base_whose_call_would_skip_the_guard_is_refused():
    once = Onceproof(Celery("classes", set_as_current=False))
    for bases, members in [
        ((InContext, OnceTask), {}),
        ((OnceTask,), {"__call__": InContext.__call__}),
    ]:
        with pytest.raises(SetupError, match=r"super\(\).__call__"):
            once.task(base=type("Base", bases, members), key="a:{order}")(lambda order: order)


def test_a_call_that_goes_through_super_keeps_the_guard(shop):
    class Base(OnceTask):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs)

    runs = []

    @shop.once.task(base=Base, key="wrapped:{order}")
    def wrapped(order):
        runs.append(order)

    wrapped(1)
    wrapped(1)
    assert runs == [1]


def test_key_and_reconcile_may_be_methods(shop):
    class Pay(OnceTask):
        name = "pay_by_class"

        def key(self, order):
            return f"{self.name}:{order}"

        def reconcile(self, order):
            return Applied({"asked about": order})

        def run(self, order, cents):
            raise TimeoutError

    assert shop.app.register_task(Pay())(7, 1200) == {"asked about": 7}
    assert shop.once.operations.get("pay_by_class:7").state == "succeeded"


def test_a_class_without_a_name_replays_a_call_that_was_sent_by_name(shop, module_sandbox):
    class Unnamed(OnceTask):
        key = "unnamed:{order}"

        def run(self, order):
            return order

    name = shop.app.gen_task_name("Unnamed", Unnamed.__module__)
    shop.once.enqueue(shop.app.signature(name, (7,)), key="unnamed:7")
    assert shop.app.register_task(Unnamed())(7) == 7


@pytest.mark.parametrize("how", ["with", "close", "caught"])
def test_closing_the_session_loses_no_write_of_a_transactional_body(shop, module_sandbox, how):
    @shop.once.task(name=f"closes_{how}", key="closes:{how}", effect="transactional")
    def credit(how):
        insert = text("INSERT INTO credits VALUES (:how)").bindparams(how=how)
        session = current_operation().session
        if how == "close":
            session.execute(insert)
            session.close()
            return
        try:
            with session:
                session.execute(insert)
                if how == "caught":
                    raise ValueError
        except ValueError:
            pass

    credit(how)
    rows = module_sandbox.sql("SELECT id FROM credits WHERE id = %s", [how])
    assert rows == ([] if how == "caught" else [(how,)])
