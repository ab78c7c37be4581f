"""compose.yaml is valid, and its commands work when run outside containers."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from onceproof.config.local.ports import LOOPBACK, free_port
from support.programs import needs, program
from support.waiting import eventually

ROOT = Path(__file__).parent.parent

pytestmark = needs("docker-compose")


@pytest.fixture(scope="module")
def services():
    command = [program("docker-compose"), "--file=compose.yaml", "config", "--format=json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))["services"]


def test_only_flower_is_published_and_only_on_loopback(services):
    published = {
        name: [port["host_ip"] for port in service["ports"]]
        for name, service in services.items()
        if "ports" in service
    }
    assert published == {"flower": [LOOPBACK]}


def test_services_wait_for_the_migration_and_have_health_checks(services):
    for name in ("worker", "flower"):
        condition = services[name]["depends_on"]["migrate"]["condition"]
        assert condition == "service_completed_successfully"
    assert [name for name in services if "healthcheck" not in services[name]] == ["migrate"]
    assert [volume["type"] for volume in services["postgres"]["volumes"]] == ["volume"]


def test_its_commands_run_the_example_once_and_turn_healthy(services, sandbox):
    shutil.copy(ROOT / "examples/compose/shop.py", sandbox.folder)
    for name in ("migrate", "worker", "flower"):
        assert set(services[name]["environment"]) <= set(sandbox.env)
    port = free_port()
    sandbox.env |= {"FLOWER_ADDRESS": LOOPBACK, "FLOWER_PORT": port}

    def is_healthy(name):
        kind, *words = services[name]["healthcheck"]["test"]
        words = [word.replace("$$", "$").replace(":5555", f":{port}") for word in words]
        return sandbox.run(*(["sh", "-c"] if kind == "CMD-SHELL" else []), *words).returncode == 0

    migration = sandbox.run(*services["migrate"]["command"])
    assert migration.returncode == 0, migration.stderr
    assert not is_healthy("flower")
    worker = sandbox.spawn(*services["worker"]["command"])
    sandbox.spawn(*services["flower"]["command"])
    sender = "import shop; print([shop.send_receipt.delay(7).get(timeout=60) for _ in range(2)])"
    answers = sandbox.run("python", "-c", sender).stdout
    assert answers == f"{[{'order': 7, 'sent': True}] * 2}\n"
    assert worker.output().count("Sending the receipt for order 7") == 1
    for name in ("worker", "flower"):
        eventually(lambda name=name: is_healthy(name), f"{name} to be healthy")
