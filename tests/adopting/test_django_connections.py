"""Onceproof connects as Django does, and mends what Django's own connection runs into."""

import secrets

import pytest

from support.infrastructure import pgbouncer
from support.programs import needs


def play(sandbox, scene, url):
    env = {"ONCEPROOF_DATABASE_URL": url, "ADMIN_URL": sandbox.postgres_server.url}
    done = sandbox.run("python", "-m", "apps.django_connections", scene, env=env, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture
def owners_url(sandbox):
    role, place = f"role_{secrets.token_hex(4)}", sandbox.database_url.rpartition("@")[2]
    sandbox.sql(f"CREATE ROLE {role} LOGIN PASSWORD 'first'")
    sandbox.sql(f"ALTER DATABASE {place.rpartition('/')[2]} OWNER TO {role}")
    return f"postgresql://{role}:first@{place}"


def test_each_new_connection_has_the_latest_password(sandbox, owners_url):
    assert play(sandbox, "rotating_password", owners_url) == ["ran"]


def test_a_body_has_djangos_isolation(sandbox, owners_url):
    assert play(sandbox, "own_isolation", owners_url) == ["serializable"]


def test_a_body_waits_until_djangos_connection_can_write(sandbox, owners_url):
    assert play(sandbox, "read_only_spell", owners_url) == ["off"]


def test_one_connection_is_enough_for_django_and_for_us(sandbox, owners_url):
    said = play(sandbox, "one_connection", owners_url)
    assert sorted(said) == ["FAILURE", "failed", "ran", "succeeded"]


@needs("pgbouncer")
def test_assume_role_holds_behind_pgbouncer(sandbox):
    sandbox.sql("CREATE SCHEMA {schema} AUTHORIZATION pg_database_owner")
    with pgbouncer(sandbox) as pooled:
        assert play(sandbox, "assumed_role", pooled) == ["pg_database_owner"] * 6
    owners = "SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = %s"
    assert sandbox.sql(owners, [sandbox.schema]) == [("pg_database_owner",)]
