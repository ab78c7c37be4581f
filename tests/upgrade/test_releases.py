"""A release's processes run its code and nothing else, or the other tests would prove nothing."""

import json
import sys

from upgrade.releases import APP, CURRENT

ENTRY_POINTS = """
import json
from importlib.metadata import entry_points
found = [each for each in entry_points(group="celery.commands") if each.name == "onceproof"]
print(json.dumps([str(each.dist.locate_file("")) for each in found]))
"""


def test_celery_finds_only_the_entry_point_of_the_release(site, release):
    ended = site.run(sys.executable, "-P", "-c", ENTRY_POINTS, env=release.environment())
    assert json.loads(ended.stdout) == [str(release.package.parent)]


def test_process_that_has_other_code_than_it_should_is_noticed(site, release):
    env = CURRENT.environment({"CODE_FOLDER": release.package})
    ended = site.run(sys.executable, "-P", "-c", f"import {APP}; {APP}.code_name()", env=env)
    assert f"should run only {release.package}" in ended.stderr
