"""The same promises across a network, with partitions and wrong clocks."""

import re
import subprocess
import sys

import pytest

from storm.chaos.hosts import PROGRAMS, Hosts
from support.programs import needs
from support.sandbox import TESTS


@needs(*PROGRAMS, root=True)
@pytest.mark.timeout(600)  # a starved machine stretches a storm
def test_every_promise_holds_on_three_hosts():
    size = ["--operations=600", f"--faults={len(Hosts.fault_shares)}", "--seconds=10"]
    command = [sys.executable, "-m", "storm", "hosts", *size]
    storm = subprocess.run(command, cwd=TESTS, capture_output=True, text=True, check=False)
    assert storm.returncode == 0, storm.stdout + storm.stderr
    assert all(f"1 {fault}" in storm.stdout for fault in Hosts.fault_shares)
    assert re.search(r"[1-9][\d,]* packets dropped; .* were [1-9]\d* hours apart", storm.stdout)
