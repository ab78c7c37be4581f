import pytest

from support.hosts import Host


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path.resolve())
    monkeypatch.setenv("HOME", str(host.home))
    monkeypatch.setenv("PATH", "/usr/local/bin:/usr/bin:/bin")
    monkeypatch.chdir(host.app)
    return host
