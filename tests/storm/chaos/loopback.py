"""A storm on one host. Half of its workers reach the servers through proxies that can fail."""

from contextlib import contextmanager

from storm.chaos.fleet import Post
from storm.deploy import NEW, OLD


class Loopback:
    fault_shares = {  # noqa: RUF012
        "kill worker": 13,
        "kill pool process": 14,
        "kill pool processes in a pair": 8,
        "stop worker": 2,
        "deploy": 3,
        "pause tasks": 4,
        "freeze worker": 16,
        "flush Redis": 10,
        "restart Redis": 4,
        "restart Postgres": 4,
        "lagging standby": 2,
        "read-only spell": 3,
        "drop Redis connections": 8,
        "drop Postgres connections": 14,
        "break connections in flight": 9,
        "partition from Redis": 2,
        "partition from Postgres": 2,
        "partition from both": 2,
    }

    def __init__(self, *, all_stock=False):
        """With `all_stock`, every worker is on Celery's default pool, with its default options."""
        self._all_stock = all_stock

    def postgres_settings(self, _folder):
        # So that the standby finds its way back after each restart.
        return {"wal_keep_size": "256MB", "wal_retrieve_retry_interval": "200ms"}

    def redis_settings(self):
        return {}

    def posts(self, sandbox, standby):
        url = sandbox.database_url
        posts = [
            ("prefork", _Direct(standby.after_primary(url) if standby else url), OLD),
            ("gevent", _Direct(standby.before_primary(url) if standby else url), NEW),
            ("threads", _Proxied(sandbox), OLD),
            ("solo", _Proxied(sandbox), NEW),
        ]
        if self._all_stock:
            posts = [("prefork", *rest) for _, *rest in posts]
        return [Post(sandbox, pool, *rest, is_stock=pool == "prefork") for pool, *rest in posts]

    def remarks(self, _diary):
        return []


class _Direct:
    prefix = ()
    can_be_cut_off = False

    def __init__(self, database_url):
        self._database_url = database_url

    def env(self):
        return {"ONCEPROOF_DATABASE_URL": self._database_url}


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
