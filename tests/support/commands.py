"""Runs the command line in this process, against an app that a sandbox has loaded."""

import json
import shlex
import sys

from click.testing import CliRunner

from onceproof.tasks.cli.entry import main


class Commands:
    def __init__(self, module):
        self._module = module

    def __call__(self, *words, status=0, answer=None):
        """A single word with spaces is a whole command line."""
        words = shlex.split(words[0]) if len(words) == 1 else map(str, words)
        name = self._module.__name__
        sys.modules[name] = self._module  # another sandbox may have loaded its copy since
        result = CliRunner().invoke(main, ["-A", name, *words], input=answer)
        assert "ONCEPROOF_TRACEBACK" not in result.output, result.output
        assert result.exit_code == status, result.output
        return result

    def json(self, *words, status=0):
        words = shlex.split(words[0]) if len(words) == 1 else words
        return json.loads(self(*words, "--json", status=status).stdout)

    def paste(self, line, **options):
        """Runs a line that a command has printed."""
        return self(*shlex.split(line)[3:], **options)
