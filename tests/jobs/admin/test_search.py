"""One search finds an operation by what a person has at hand, whatever the sweeper has reached."""

import pytest

from onceproof import NotApplied
from onceproof.jobs.admin.overview import Criteria
from onceproof.jobs.admin.summarising import summarise
from onceproof.models.admin import key_index
from support.commands import Commands

KEYS = ["tax:58213", "tax:582130", "Mail:ann@example.com:58213", "ord_77-a", "größe:9", "a%b\\c"]
FILLER = """INSERT INTO {schema}.operations (key, task, task_id, state)
    SELECT 'filler:x' || n, 'filler', gen_random_uuid(), 'succeeded'
    FROM generate_series(1, 900) n"""
AS_MIGRATED = """UPDATE {schema}.summary_cursor
    SET unindexed_blocks = (SELECT max(id) / 256 + 1 FROM {schema}.operations)"""


def catch_up(once):
    once._runtime.events.latest_cursor()
    while summarise(once._runtime.database):
        pass


def found(once, text):
    return [each.key for each in once._runtime.overview.find(Criteria(text=text))]


def rows_read(once, text):
    spans = key_index.spans_to_read(once._runtime.database, text)
    return sum(last - first + 1 for first, last in spans)


@pytest.fixture(scope="module", params=["unread", "indexed", "stored before the upgrade"])
def once(request, open_sandbox):
    with open_sandbox() as sandbox:
        shop = sandbox.load("apps.shop")
        for key in KEYS:
            shop.once.enqueue(shop.keyless.s(key), key=key)
        sandbox.sql(FILLER)
        if request.param == "indexed":
            catch_up(shop.once)
        elif request.param != "unread":
            sandbox.sql("DELETE FROM {schema}.events")
            sandbox.sql(AS_MIGRATED)
        yield shop.once


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("58213", [KEYS[2], KEYS[0]]),
        (" 58213\n", [KEYS[2], KEYS[0]]),
        ("#58213", [KEYS[2], KEYS[0]]),
        ("tax:58213", [KEYS[0]]),
        ("TAX", [KEYS[1], KEYS[0]]),
        ("tax:", [KEYS[1], KEYS[0]]),
        ("ann@example.com", [KEYS[2]]),
        ("77", [KEYS[3]]),
        ("größe", [KEYS[4]]),
        ("a%b\\c", [KEYS[5]]),
        *((text, []) for text in ("8213", "58213:tax", "t.x", "%", "_", "(", "\\", "'; --", " ")),
        *((text, []) for text in ("\0", "\ud800", "x" * 50_000, "a " * 5_000, "***=tax", ":x")),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_whole_part_of_a_key_finds_it_and_any_text_is_text(once, text, keys):
    assert found(once, text) == keys


def test_a_provider_key_or_a_celery_id_finds_it(once):
    it = once.operations.get("tax:58213")
    assert found(once, it.idempotency_key) == found(once, it.task_id) == [it.key]
    assert found(once, "op1_" + "0" * 40) == []


def test_the_search_box_gives_the_exact_key_first_and_longer_ones_last(once):
    assert [it.key for it in once._runtime.overview.search("tax:58213")] == KEYS[:2]


def test_once_indexed_a_search_reads_only_the_block_that_matches(sandbox):
    once = sandbox.load("apps.shop").once
    sandbox.sql(FILLER)
    sandbox.sql(AS_MIGRATED)
    assert rows_read(once, "x700") > 900
    catch_up(once)
    assert (rows_read(once, "x700"), found(once, "x700")) == (key_index.BLOCK, ["filler:x700"])
    pages = once._runtime.overview.find(Criteria(text="filler"), 3, after="filler:x257")
    assert [it.key for it in pages] == ["filler:x256", "filler:x255", "filler:x254"]


def test_what_commits_late_or_is_pruned_unread_is_still_found(sandbox):
    shop = sandbox.load("apps.shop")
    once = shop.once
    with once._runtime.database.engine.begin() as connection:
        once.enqueue(shop.charge.s("slow"), session=connection)
        shop.charge("quick")
        catch_up(once)
    catch_up(once)
    assert found(once, "slow") == ["charge:slow"]
    shop.charge("pruned")
    Commands(shop)("prune --older-than 0s --yes")
    assert found(once, "pruned") == ["charge:pruned"]
    catch_up(once)
    assert (found(once, "pruned"), rows_read(once, "absent")) == (["charge:pruned"], 0)


def test_a_duplicates_id_and_both_provider_keys_of_a_retried_operation_find_it(sandbox):
    shop = sandbox.load("apps.shop")
    once = shop.once
    with pytest.raises(NotApplied):
        shop.mail(1, ["refused"])
    catch_up(once)
    before = once.operations.get("mail:1")
    after = once.operations.retry(before)
    duplicate = shop.mail.delay(1, ["refused"])
    catch_up(once)
    assert before.idempotency_key != after.idempotency_key
    for text in (before.idempotency_key, after.idempotency_key, duplicate.id):
        assert found(once, text) == ["mail:1"]
