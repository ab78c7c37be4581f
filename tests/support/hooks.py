"""How the suite is collected, skipped and reported."""

import os

import pytest

from onceproof.config.local.interrupts import termination_as_interrupt
from support.programs import missing
from support.sandbox import Sandbox

LOG_LINES_SHOWN = 150


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*programs, root=False): skipped without them")
    # These could point a test at the developer's real servers.
    for name in list(os.environ):
        if name.startswith(("ONCEPROOF_", "CELERY_", "FLOWER_", "PG")):
            del os.environ[name]


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    with termination_as_interrupt():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path, parent):
    # The root holds an __init__.py, and pytest would import it under the clone's folder name.
    if path == parent.config.rootpath:
        return pytest.Dir.from_parent(parent, path=path)
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        for mark in list(item.iter_markers("needs")):
            if absent := missing(*mark.args, **mark.kwargs):
                item.add_marker(pytest.mark.skip(reason=f"needs {', '.join(absent)}"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    _refuse_skip(report, collector.config)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    _refuse_skip(report, item.config)
    if report.failed:
        for child in (child for sandbox in Sandbox.open for child in sandbox.children):
            tail = child.output().splitlines()[-LOG_LINES_SHOWN:]
            report.sections.append((f"log of {child.name} (pid {child.pid})", "\n".join(tail)))
    return report


def _refuse_skip(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"--no-skips allows none: {report.longrepr[-1]}"
