import pytest

from upgrade.releases import LEASE_TTL, RELEASES, lacking, unpack


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    commit = RELEASES[request.param]
    if absent := lacking(commit):
        pytest.skip(f"needs {absent}")
    return unpack(commit, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def site(release, open_sandbox):
    """A sandbox for one module and one release, with none of Onceproof's tables yet."""
    with open_sandbox(env={"ONCEPROOF_LEASE_TTL": str(LEASE_TTL)}) as sandbox:
        sandbox.sql("CREATE TABLE credits (name text)")
        yield sandbox
