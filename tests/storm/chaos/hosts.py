"""A storm on three hosts with wrong clocks.

This process first leaves the machine's network and mount namespaces. The bridge, the hosts and
their rules exist only in its own, and go when its processes do, however they end.
"""

import ctypes
import itertools
import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from storm.chaos.fleet import Post
from storm.chaos.loopback import server_urls
from storm.deploy import RELEASES
from support.programs import missing, program
from support.sandbox import TESTS

PROGRAMS = ("ip", "nft", "faketime", "mount")
_CLONE_NEWNS, _CLONE_NEWNET = 0x00020000, 0x40000000
_UNDER_FAKETIME = Path(__file__).with_name("under_faketime")
_NETWORK = "192.0.2"  # reserved for documentation
_HUB = f"{_NETWORK}.1"
# For each host's pool, by how many seconds its clock is wrong. It jumps at each restart.
_CLOCK_ERRORS = {"prefork": (10_800, -45), "threads": (-172_800, 600), "gevent": (40, -7_200)}


class Hosts:
    fault_shares = {  # noqa: RUF012
        "partition from Redis": 20,
        "partition from Postgres": 20,
        "partition from both": 25,
        "kill worker": 12,
        "kill pool process": 6,
        "freeze worker": 7,
        "flush Redis": 5,
        "restart Redis": 2,
        "restart Postgres": 3,
    }

    def __init__(self):
        if absent := missing(*PROGRAMS, root=True):
            raise SystemExit(f"A storm on three hosts needs {', '.join(absent)}.")
        _enter_own_namespaces()
        _ip("link set lo up", "link add hub type bridge", f"addr add {_HUB}/24 dev hub")
        _ip("link set hub up")
        self._hosts = []

    def postgres_settings(self, folder):
        access = folder / "pg_hba.conf"
        networks = ("127.0.0.1/32", f"{_NETWORK}.0/24")
        access.write_text("".join(f"host all all {net} scram-sha-256\n" for net in networks))
        access.chmod(0o644)
        return {"listen_addresses": f"127.0.0.1,{_HUB}", "hba_file": access}

    def redis_settings(self):
        return {"bind": f"127.0.0.1 {_HUB}"}

    def posts(self, sandbox, _standby):
        posts = []
        for number, (pool, clock_errors) in enumerate(_CLOCK_ERRORS.items(), 1):
            self._hosts.append(_Host(sandbox, number, clock_errors))
            posts.append(Post(sandbox, pool, self._hosts[-1], RELEASES[number % 2]))
        return posts

    def remarks(self, diary):
        """Measured, to show that the partitions and the wrong clocks were real."""
        stamps = [entry["at"] for entry in diary]
        dropped = sum(host.dropped_packets for host in self._hosts)
        spread = (max(stamps) - min(stamps)) / 3600 if stamps else 0
        return [f"{dropped:,} packets dropped; the hosts' clocks were {spread:.0f} hours apart"]


class _Host:
    can_be_cut_off = True

    def __init__(self, sandbox, number, clock_errors):
        name = f"host{number}"
        self.prefix = (program("ip"), "netns", "exec", name)
        self.dropped_packets = 0
        self._sandbox = sandbox
        self._clock_errors = itertools.cycle(clock_errors)
        self._ports = {"Postgres": sandbox.postgres_server.port, "Redis": sandbox.redis_server.port}
        # The `faketime` program would stand between the storm and its worker.
        self._preload = _run(program("faketime"), "-m", "now", "printenv", "LD_PRELOAD").strip()
        _ip(
            f"netns add {name}",
            f"link add to-{name} type veth peer name eth0 netns {name}",
            f"link set to-{name} master hub up",
            f"-n {name} addr add {_NETWORK}.{10 + number}/24 dev eth0",
            f"-n {name} link set eth0 up",
            f"-n {name} link set lo up",
        )

    def env(self):
        urls = self._sandbox.database_url, self._sandbox.redis_url
        return {
            **server_urls(*(url.replace("@127.0.0.1:", f"@{_HUB}:") for url in urls)),
            "LD_PRELOAD": self._preload,
            "FAKETIME": f"{next(self._clock_errors):+d}",
            # As on a real host, only the time of day is wrong.
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "PYTHONPATH": os.pathsep.join([str(_UNDER_FAKETIME), str(TESTS)]),
        }

    @contextmanager
    def cut_off(self, servers):
        ports = ", ".join(str(self._ports[server]) for server in servers)
        self._nft(
            "table inet storm { counter lost {}; "
            f"chain in {{ type filter hook input priority 0; "
            f"tcp sport {{ {ports} }} counter name lost drop; }}; "
            f"chain out {{ type filter hook postrouting priority 0; "
            f"tcp dport {{ {ports} }} counter name lost drop; }}; }}"
        )
        try:
            yield
            listing = json.loads(self._nft("--json", "list counter inet storm lost"))
            self.dropped_packets += listing["nftables"][-1]["counter"]["packets"]
        finally:
            self._nft("delete table inet storm")

    def _nft(self, *arguments):
        return _run(*self.prefix, program("nft"), *arguments)


def _enter_own_namespaces():
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS | _CLONE_NEWNET) != 0:
        raise SystemExit(f"Cannot make a network namespace: {os.strerror(ctypes.get_errno())}.")
    _run(program("mount"), "--make-rprivate", "/")
    # The hosts' names live in the first. In the second, a killed faketime leaves its files.
    for folder in ("/run/netns", "/dev/shm"):
        Path(folder).mkdir(exist_ok=True)
        _run(program("mount"), "-t", "tmpfs", "storm", folder)


def _ip(*commands):
    for command in commands:
        _run(program("ip"), *command.split())


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed: {done.stderr.strip()}")
    return done.stdout
