"""A result that cannot be stored at once is stored later, and no failure is reported meanwhile."""


def test_success_is_not_called_a_failure_when_the_backend_drops_it(sandbox):
    shop = sandbox.load("apps.shop")
    backend = sandbox.proxy(sandbox.redis_url)
    sandbox.worker("apps.shop", env={"CELERY_RESULT_BACKEND": backend.url})
    # Celery retries the write, but not the read that comes before it.
    trap = backend.swallow_request(b"GET", b"celery-task-meta-")

    result = shop.charge.apply_async((7,), link_error=shop.on_error.s())

    assert result.get(timeout=60) == {"order": 7, "cents": 100}
    assert trap.sprung.is_set()
    assert shop.ledger.counts() == {"charge:7": 1}
