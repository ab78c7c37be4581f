"""A storm on one host. Half of its workers reach the servers through proxies that can fail."""

from contextlib import contextmanager

from storm.chaos.fleet import Post


class Loopback:
    fault_shares = {  # noqa: RUF012
        "kill worker": 13,
        "kill pool process": 14,
        "stop worker": 2,
        "freeze worker": 16,
        "flush Redis": 10,
        "restart Redis": 4,
        "restart Postgres": 4,
        "drop Redis connections": 8,
        "drop Postgres connections": 14,
        "break connections in flight": 9,
        "partition from Redis": 2,
        "partition from Postgres": 2,
        "partition from both": 2,
    }

    def postgres_settings(self, _folder):
        return {}

    def redis_settings(self):
        return {}

    def posts(self, sandbox):
        return [
            Post(sandbox, "prefork", _Direct()),
            Post(sandbox, "gevent", _Direct()),
            Post(sandbox, "threads", _Proxied(sandbox)),
            Post(sandbox, "solo", _Proxied(sandbox)),
        ]

    def remarks(self, _diary):
        return []


class _Direct:
    prefix = ()
    can_be_cut_off = False

    def env(self):
        return {}


class _Proxied:
    prefix = ()
    can_be_cut_off = True

    def __init__(self, sandbox):
        self._proxies = {
            "Postgres": sandbox.proxy(sandbox.database_url),
            "Redis": sandbox.proxy(sandbox.redis_url),
        }

    def env(self):
        return server_urls(self._proxies["Postgres"].url, self._proxies["Redis"].url)

    def break_connections(self):
        for proxy in self._proxies.values():
            proxy.drop_connections()

    @contextmanager
    def cut_off(self, servers):
        for server in servers:
            self._proxies[server].stall()
        try:
            yield
        finally:
            for server in servers:
                self._proxies[server].heal()


def server_urls(postgres, redis):
    return {
        "ONCEPROOF_DATABASE_URL": postgres,
        "CELERY_BROKER_URL": redis,
        "CELERY_RESULT_BACKEND": redis,
    }
