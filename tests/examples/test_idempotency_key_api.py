"""The endpoint answers a repeated Idempotency-Key as the IETF draft says, for each tenant apart."""

from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import psycopg
import pytest
from fastapi.testclient import TestClient

from support.waiting import PATIENCE


@pytest.fixture(scope="module")
def bank(copy_example):
    sandbox = copy_example("idempotency_key_api.py")
    sandbox.sql("CREATE TABLE accounts (tenant text, token_sha256 text, cents bigint)")
    bank = sandbox.load("idempotency_key_api")
    bank.SECONDS_TO_WAIT = PATIENCE
    sandbox.worker("idempotency_key_api:app")
    yield bank
    bank.engine.dispose()


@pytest.fixture
def open_account(bank, module_sandbox):
    class Account:
        def __init__(self, tenant):
            self.tenant = tenant
            token = sha256(f"token-{tenant}".encode()).hexdigest()
            module_sandbox.sql("INSERT INTO accounts VALUES (%s, %s, 1000)", [tenant, token])

        def withdraw(self, key, cents):
            headers = {"Authorization": f"Bearer token-{self.tenant}"}
            headers |= {} if key is None else {"Idempotency-Key": key}
            return TestClient(bank.api).post("/withdrawals", json={"cents": cents}, headers=headers)

        def balance(self):
            query = "SELECT cents FROM accounts WHERE tenant = %s"
            return module_sandbox.sql(query, [self.tenant])[0][0]

    return Account


def test_a_repeat_gets_the_stored_result_and_another_payload_422(open_account):
    account = open_account("repeats")
    replies = [account.withdraw(key, 300) for key in ("k1", '"k1"')]
    assert [(r.status_code, r.json()) for r in replies] == [
        (201, {"withdrawn": 300, "left": 700})
    ] * 2
    other = account.withdraw("k1", 301)
    assert (other.status_code, other.headers["Content-Type"]) == (422, "application/problem+json")
    assert account.balance() == 700


def test_tenants_that_use_the_same_key_never_meet(open_account):
    one, other = open_account("a"), open_account("a:b")
    assert one.withdraw("b:k", 100).json()["left"] == 900
    assert other.withdraw("b:k", 200).json()["left"] == 800
    assert other.withdraw("k", 100).json()["left"] == 700


def test_a_repeat_gets_409_while_the_first_is_in_progress(
    bank, open_account, module_sandbox, monkeypatch
):
    account = open_account("slow")
    with psycopg.connect(module_sandbox.database_url) as blocker, monkeypatch.context() as patch:
        blocker.execute("SELECT FROM accounts WHERE tenant = 'slow' FOR UPDATE")
        patch.setattr(bank, "SECONDS_TO_WAIT", 0)
        assert [account.withdraw("k", cents).status_code for cents in (5, 5, 6)] == [202, 409, 422]
    bank.once.operations.wait(f"withdrawal:slow:{bank.digest('k')}", PATIENCE)
    assert account.withdraw("k", 5).json() == {"withdrawn": 5, "left": 995}


def test_requests_that_race_withdraw_once(open_account):
    account = open_account("racer")
    with ThreadPoolExecutor(8) as pool:
        statuses = set(pool.map(lambda _: account.withdraw("k", 10).status_code, range(8)))
    assert statuses - {409} == {201}
    assert account.balance() == 990


def test_a_refusal_is_stored_too(open_account, module_sandbox):
    account = open_account("poor")
    assert account.withdraw("k", 5000).status_code == 402
    module_sandbox.sql("UPDATE accounts SET cents = 9000 WHERE tenant = 'poor'")
    assert (account.withdraw("k", 5000).status_code, account.balance()) == (402, 9000)


def test_a_key_may_be_long_but_not_missing_and_a_stranger_is_refused(open_account):
    account = open_account("odd")
    assert [account.withdraw(key, 1).status_code for key in (None, '""', "k" * 999)] == [
        400,
        400,
        201,
    ]
    account.tenant = "stranger"
    assert account.withdraw("k", 1).status_code == 401
