"""Inflicts faults. Each has a thread, so that none can hold up the healing of another."""

import threading
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial

import redis

from storm.chaos.kinds import PAUSED
from storm.chaos.pair import kill_pair
from storm.chaos.sender import insist
from storm.deploy import NEW, OLD
from support.waiting import eventually

_MOST_AT_ONCE = 6
_AIM_FOR = 0.7
_LAG = 1.0
_REST_AFTER_A_PAUSE = 0.5


class Faults:
    def __init__(self, sandbox, standby, posts, sender, diary):
        self.inflicted = Counter()
        self.longest_pause = 0.0
        self._sandbox, self._posts, self._diary = sandbox, posts, diary
        self._standby, self._sender = standby, sender
        self._deploying, self._pausing = threading.Lock(), threading.Lock()
        self._redis_busy, self._postgres_busy = threading.Lock(), threading.Lock()
        self._counting = threading.Lock()
        self._threads = ThreadPoolExecutor(_MOST_AT_ONCE + len(posts))
        self._under_way = set()
        self._ways = {
            "kill worker": self._kill_worker,
            "stop worker": self._stop_worker,
            "kill pool process": self._kill_pool_process,
            "kill pool processes in a pair": self._kill_pair,
            "deploy": self._deploy,
            "pause tasks": self._pause_tasks,
            "lagging standby": self._leave_only_a_lagging_standby,
            "read-only spell": self._refuse_writes,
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
        posts = [post for post in posts if not post.busy.locked()] or posts
        post = posts[fault.pick % len(posts)]
        with post.busy:
            post.revive()
            yield post

    @contextmanager
    def _aiming(self, post, fault):
        """Holds a job at the fault's moment, if one comes by soon, and gives its process id."""
        with self._diary.hold(f"{post.name} {fault.moment}", first=1) as gate:
            if fault.moment:
                _wait_briefly_for(gate)
            yield next(iter(gate.arrivals()), None)

    def _pause(self, fault, end):
        since = time.monotonic()
        time.sleep(fault.seconds)
        end()
        with self._counting:
            self.longest_pause = max(self.longest_pause, time.monotonic() - since)
        time.sleep(_REST_AFTER_A_PAUSE)

    def _kill_worker(self, fault):
        with self._victim(fault) as post:
            with self._aiming(post, fault):
                post.worker.kill()
            post.start()

    def _stop_worker(self, fault):
        with self._victim(fault) as post:
            post.worker.stop(timeout=10)
            post.start()

    def _kill_pool_process(self, fault):
        with (
            self._victim(fault, lambda post: post.pool == "prefork") as post,
            self._aiming(post, fault) as pid,
        ):
            eventually(
                lambda: not post.worker.running or post.kill_a_child(fault.pick, pid),
                "a pool process to kill",
            )

    def _kill_pair(self, fault):
        """It brings jobs of its own, or too few would be in the right place."""

        def hand_out():
            self._sender.send_to(post, len(post.children()))
            time.sleep(_AIM_FOR / 2)

        with (
            self._victim(fault, lambda post: post.pool == "prefork") as post,
            self._postgres_busy,  # an outage would stretch the pause of those that are stopped
            self._diary.hold(f"{post.name} before the effect", first=1) as busy,
        ):
            self._sender.send_to(post, 1)
            _wait_briefly_for(busy)
            for first in (busy.arrivals() or post.children())[:1]:
                kill_pair(post, self._diary, first, hand_out=hand_out, wait_for=_wait_briefly_for)

    def _deploy(self, fault):
        """One worker goes forward or back. Each release keeps a worker, so that every call fits."""

        def can_be_spared(post):
            return sum(other.release == post.release for other in self._posts) > 1

        with self._deploying, self._victim(fault, can_be_spared) as post:
            post.worker.stop(timeout=10)
            post.release = NEW if post.release == OLD else OLD
            post.start()

    def _pause_tasks(self, fault):
        with self._pausing:
            self._sender.pause(PAUSED, fault.seconds / 2)

    def _leave_only_a_lagging_standby(self, fault):
        primary = self._sandbox.postgres_server
        with self._postgres_busy:
            self._standby.pause()
            time.sleep(_LAG)
            primary.stop(crash=fault.pick % 2 > 0)
            time.sleep(fault.seconds / 2)
            primary.start()
            self._standby.resume()

    def _refuse_writes(self, fault):
        """Connections that are open turn read-only too."""
        with self._postgres_busy:
            self._reconfigure("SET default_transaction_read_only = on")
            time.sleep(fault.seconds / 2)
            self._reconfigure("RESET default_transaction_read_only")

    def _reconfigure(self, change):
        for statement in (f"ALTER SYSTEM {change}", "SELECT pg_reload_conf()"):
            insist(partial(self._sandbox.sql, statement))

    def _freeze_worker(self, fault):
        with self._victim(fault) as post:
            with self._aiming(post, fault):
                post.worker.freeze()
            self._pause(fault, post.worker.thaw)

    def _partition(self, servers, fault):
        with self._victim(fault, _can_be_cut_off) as post, ExitStack() as partition:
            with self._aiming(post, fault):
                partition.enter_context(post.site.cut_off(servers))
            self._pause(fault, partition.close)

    def _break_connections(self, fault):
        with self._victim(fault, _can_be_cut_off) as post, self._aiming(post, fault):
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


def _wait_briefly_for(gate):
    give_up_at = time.monotonic() + _AIM_FOR
    while not gate.arrivals() and time.monotonic() < give_up_at:
        time.sleep(0.01)


def _can_be_cut_off(post):
    return post.site.can_be_cut_off
