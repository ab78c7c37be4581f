"""Inflicts faults. Each has a thread, so that none can hold up the healing of another."""

import threading
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

import redis

from storm.chaos.sender import insist

_MOST_AT_ONCE = 6
_REST_AFTER_A_PAUSE = 0.5


class Faults:
    def __init__(self, sandbox, posts):
        self.inflicted = Counter()
        self.longest_pause = 0.0
        self._sandbox, self._posts = sandbox, posts
        self._redis_busy, self._postgres_busy = threading.Lock(), threading.Lock()
        self._counting = threading.Lock()
        self._threads = ThreadPoolExecutor(_MOST_AT_ONCE + len(posts))
        self._under_way = set()
        self._ways = {
            "kill worker": partial(self._replace_worker, lambda worker: worker.kill()),
            "stop worker": partial(self._replace_worker, lambda worker: worker.stop(timeout=10)),
            "kill pool process": self._kill_pool_process,
            "freeze worker": self._freeze_worker,
            "flush Redis": partial(self._tell_redis, "FLUSHALL"),
            "drop Redis connections": partial(self._tell_redis, "CLIENT KILL TYPE normal"),
            "restart Redis": partial(self._restart, sandbox.redis_server, self._redis_busy),
            "restart Postgres": partial(
                self._restart, sandbox.postgres_server, self._postgres_busy
            ),
            "drop Postgres connections": self._drop_postgres_connections,
            "break connections in flight": self._break_connections,
            "partition from Redis": partial(self._partition, ["Redis"]),
            "partition from Postgres": partial(self._partition, ["Postgres"]),
            "partition from both": partial(self._partition, ["Redis", "Postgres"]),
        }

    def begin(self, fault):
        self._wait_until_fewer_than(_MOST_AT_ONCE)
        self._under_way.add(self._threads.submit(self._inflict, fault))

    def revive_workers(self):
        for post in self._posts:
            if not post.busy.locked() and not (post.worker and post.worker.running):
                self._under_way.add(self._threads.submit(self._revive, post))

    def wait_for_calm(self):
        self._wait_until_fewer_than(1)

    def close(self):
        self._threads.shutdown(cancel_futures=True)

    def _wait_until_fewer_than(self, most):
        while len(self._under_way) >= most:
            done, self._under_way = wait(self._under_way, return_when=FIRST_COMPLETED)
            for future in done:
                future.result()

    def _inflict(self, fault):
        self._ways[fault.name](fault)
        with self._counting:
            self.inflicted[fault.name] += 1

    def _revive(self, post):
        with post.busy:
            post.revive()

    @contextmanager
    def _victim(self, fault, suits=lambda _: True):
        posts = [post for post in self._posts if suits(post)]
        post = posts[fault.pick % len(posts)]
        with post.busy:
            post.revive()
            yield post

    @contextmanager
    def _pausing(self):
        since = time.monotonic()
        yield
        with self._counting:
            self.longest_pause = max(self.longest_pause, time.monotonic() - since)
        time.sleep(_REST_AFTER_A_PAUSE)

    def _replace_worker(self, end, fault):
        with self._victim(fault) as post:
            end(post.worker)
            post.start()

    def _kill_pool_process(self, fault):
        with self._victim(fault, lambda post: post.pool == "prefork") as post:
            post.worker.wait_until(lambda: post.kill_a_child(fault.pick))

    def _freeze_worker(self, fault):
        with self._victim(fault) as post, self._pausing():
            post.worker.freeze()
            time.sleep(fault.seconds)
            post.worker.thaw()

    def _partition(self, servers, fault):
        with (
            self._victim(fault, lambda post: post.site.can_be_cut_off) as post,
            self._pausing(),
            post.site.cut_off(servers),
        ):
            time.sleep(fault.seconds)

    def _break_connections(self, fault):
        with self._victim(fault, lambda post: post.site.can_be_cut_off) as post:
            post.site.break_connections()

    def _restart(self, server, busy, fault):
        with busy:
            server.restart(crash=fault.pick % 3 > 0)

    def _tell_redis(self, command, _fault):
        with self._redis_busy, redis.Redis.from_url(self._sandbox.redis_url) as client:
            client.execute_command(*command.split())

    def _drop_postgres_connections(self, _fault):
        drop = """
            SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE datname = current_database() AND pid <> pg_backend_pid()
        """
        with self._postgres_busy:
            insist(lambda: self._sandbox.sql(drop))
