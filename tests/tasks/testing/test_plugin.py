"""The pytest plug-in, as a project meets it."""

from textwrap import dedent

OTHERS_OFF = ("-p", "no:hypothesispytest", "-p", "no:django", "-p", "no:anyio")


def run_pytest(sandbox, source):
    (sandbox.folder / "test_project.py").write_text(dedent(source))
    unnamed = dict.fromkeys(sandbox.env)
    done = sandbox.run("pytest", "-q", "-Werror", *OTHERS_OFF, env=unnamed)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def test_a_project_that_does_not_use_it_loads_nothing(sandbox):
    source = """
        import sys

        def test_light(request):
            assert request.config.pluginmanager.has_plugin("onceproof")
            assert not {"sqlalchemy", "celery", "pydantic", "psycopg"} & sys.modules.keys()
            assert request.fixturenames == ["request"]
    """
    assert "1 passed" in run_pytest(sandbox, source)


def test_an_app_that_names_no_server_gets_private_ones_and_a_schema_for_each_test(sandbox):
    source = """
        import pytest
        from celery import Celery
        from onceproof import Onceproof
        from onceproof.testing import drain

        once = Onceproof(Celery("shop"))

        @once.task(key="charge:{order}")
        def charge(order, cents):
            return cents

        @pytest.mark.parametrize("cents", [100, 200])
        def test_same_key(onceproof_isolation, cents):
            charge.delay(7, cents)
            assert [operation.result for operation in drain()] == [cents]
    """
    assert "2 passed" in run_pytest(sandbox, source)
