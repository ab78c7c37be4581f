"""Who may see and change what, and what Flower does when a part of Onceproof cannot work."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from onceproof import OutcomeUnknown
from onceproof.tasks.flower import bulk, changes, pages, seen
from support.flower import PASSWORD, Flower, words
from support.waiting import eventually

FORMS = [*changes.ROUTES, *bulk.ROUTES]
ANYONE = {"ONCEPROOF_FLOWER_UNAUTHENTICATED_CHANGES": "true"}
OPEN_API = {"FLOWER_UNAUTHENTICATED_API": "true"}
LATER_FLOWER = """
import flower.views
del flower.views.BaseHandler
from apps.backoffice import app
"""


@pytest.fixture(scope="module")
def shop(module_sandbox):
    return module_sandbox.load("apps.backoffice")


@pytest.fixture(scope="module")
def proxy(module_sandbox):
    return module_sandbox.proxy(module_sandbox.database_url)


@pytest.fixture(scope="module")
def flowers(module_sandbox, shop, proxy):
    (module_sandbox.folder / "later_flower.py").write_text(LATER_FLOWER)
    started = {
        "login": Flower(module_sandbox, env={"ONCEPROOF_DATABASE_URL": proxy.url}),
        "no login": Flower(module_sandbox, login=False, env=OPEN_API),
        "anyone": Flower(module_sandbox, login=False, env=ANYONE),
        "read-only": Flower(module_sandbox, "--read-only", env=ANYONE),
        "later": Flower(module_sandbox, app="later_flower"),
    }
    return {name: flower.wait_ready() for name, flower in started.items()}


@pytest.fixture
def unknown(shop, request):
    order = f"{hash(request.node.name):x}"
    with pytest.raises(OutcomeUnknown):
        shop.charge(order, "no reply")
    return shop.once.operations.get(f"charge:{order}")


def settle(flower, operation, headers=None, **fields):
    fields = {"action": "applied", "seen": seen.dump([operation]), **fields}
    return flower.post("/operation/change", {"key": operation.key}, headers, **fields)


def is_untouched(shop, operation):
    return shop.once.operations.get(operation.key) == operation


def test_every_page_and_change_needs_flowers_login(flowers):
    flower, stranger = flowers["login"], {"Authorization": ""}
    for path in pages.ROUTES:
        assert flower.client.get(f"/onceproof{path}", headers=stranger).status_code == 401
    for path in FORMS:
        assert flower.post(path, {}, stranger).status_code == 401


@pytest.mark.parametrize(
    ("name", "reason"), [("no login", "has no authentication"), ("read-only", "read-only mode")]
)
def test_changes_are_off_and_the_page_says_why(flowers, shop, unknown, name, reason):
    flower = flowers[name]
    page = flower.get("/operation", key=unknown.key)
    assert reason in words(page)
    assert '<button class="btn' not in page.text
    assert "access-control-allow-origin" not in page.headers
    assert reason in words(settle(flower, unknown))
    assert {flower.post(path, {}).status_code for path in FORMS} == {403}
    assert is_untouched(shop, unknown)


def test_operator_can_turn_changes_on_without_authentication(flowers, shop, unknown):
    assert settle(flowers["anyone"], unknown).status_code == 303
    last = shop.once.events.list(key=unknown.key)[-1]
    assert (last.type, last.data["by"]) == ("operation.succeeded", "someone at 127.0.0.1")


@pytest.mark.parametrize("name", ["login", "anyone"])
def test_change_needs_a_post_from_flowers_own_form(flowers, shop, unknown, name):
    flower = flowers[name]
    assert settle(flower, unknown, _xsrf="").status_code == 403
    assert settle(flower, unknown, _xsrf="0" * 32).status_code == 403
    assert settle(flower, unknown, {"Sec-Fetch-Site": "same-site"}).status_code == 403
    assert {flower.get(path, action="applied").status_code for path in FORMS} == {405}
    assert is_untouched(shop, unknown)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"action": "forget"}, "Choose one of"),
        ({"seen": "[[1, 2, 3]]"}, "The form is damaged"),
        ({"seen": "7"}, "The form is damaged"),
        ({"seen": "[]"}, "Tick from 1"),
        ({"result": "{id: 7}"}, "must be JSON"),
        ({"action": "run_again", "result": "7"}, "takes a result"),
    ],
)
def test_bad_form_gets_its_cause_and_changes_nothing(flowers, shop, unknown, fields, said):
    answer = settle(flowers["login"], unknown, **fields)
    assert (answer.status_code, said in words(answer)) == (400, True)
    assert is_untouched(shop, unknown)


@pytest.mark.parametrize(
    "text", ["", "\0", "x" * 5000, "%_\\", "\U0010ffff"], ids=lambda t: ascii(t[:3])
)
def test_no_address_breaks_a_page(flowers, text):
    for path in pages.ROUTES:
        for names in (["key"], ["q", "prefix", "task", "error"], ["state"], ["after"]):
            assert flowers["login"].get(path, **dict.fromkeys(names, text)).status_code < 500


def test_tab_warns_when_no_worker_runs_the_relay(flowers):
    assert "No worker is running the relay" in words(flowers["login"].get())


def test_flower_starts_with_a_warning_when_the_tab_no_longer_fits(flowers):
    flower = flowers["later"]
    assert flower.client.get("/tasks").is_success
    assert flower.get().status_code == 404
    assert "without Onceproof's tab" in flower.process.output()
    assert "BaseHandler" in flower.process.output()
    assert flower.metrics()["onceproof_up",] == 1


def test_tab_says_what_it_does_not_know_while_postgres_is_frozen_or_away(
    flowers, proxy, module_sandbox, unknown
):
    flower = flowers["login"]
    assert flower.get("/operation", key=unknown.key).is_success
    proxy.stall()
    try:
        with ThreadPoolExecutor(len(pages.ROUTES) + 2) as threads:
            change = threads.submit(settle, flower, unknown, result='"ch_typed"')
            listed = {"action": "applied", "seen": seen.dump([unknown])}
            in_bulk = threads.submit(flower.post, "/operations/change", {}, **listed)
            read = threads.map(lambda path: flower.get(path, key="7", q="7"), pages.ROUTES)
            assert flower.metrics()["onceproof_up",] == 0
            assert flower.client.get("/tasks").is_success
        for page in read:
            assert page.status_code == 503
            assert re.search(r"has not answered for \d+ s.*nothing is known of", words(page))
        told = "has not answered.*(is not known whether|Nothing was changed).*ch_typed"
        assert re.search(told, words(change.result()))
        assert re.search("changed 0 of 1.*has not answered", words(in_bulk.result()))
        proxy.refuse()
        proxy.drop_connections()
        page = flower.get()
        assert "Postgres is not available" in words(page)
        for secret in (PASSWORD, httpx.URL(module_sandbox.database_url).password):
            assert secret not in page.text + flower.process.output()
    finally:
        proxy.heal()
    eventually(lambda: flower.get().is_success, "the tab to come back")
    eventually(lambda: flower.metrics()["onceproof_up",], "the metrics to come back")


def test_other_commands_load_none_of_the_tab(module_sandbox):
    code = "import sys, flower.command, apps.backoffice; print(*sys.modules)"
    loaded = module_sandbox.run("python", "-c", code).stdout.split()
    assert "onceproof.tasks.plugins" in loaded
    heavy = ("onceproof.tasks.flower", "onceproof.tasks.sending.beat", "sqlalchemy")
    assert not [name for name in loaded if name.startswith(heavy)]
