"""A real streaming standby, which can be made to lag."""

import psycopg

from onceproof.config.local.ports import LOOPBACK
from onceproof.config.local.postgres import LocalPostgres
from onceproof.config.local.programs import postgres_folder
from support.waiting import eventually


class Standby(LocalPostgres):
    """Follows a running `LocalPostgres`, for the length of a `with` block."""

    def __init__(self, primary):
        # Replay refuses to start with lower limits than the primary's.
        super().__init__(settings=primary.settings)
        self.primary, self.password = primary, primary.password

    def in_place_of_primary(self, url):
        """The same database on this server alone."""
        return self._with_ports(url, self.port)

    def before_primary(self, url):
        """A URL with two hosts, of which libpq tries this one first."""
        return self._with_ports(url, self.port, self.primary.port)

    def after_primary(self, url):
        return self._with_ports(url, self.primary.port, self.port)

    def catch_up(self):
        """Until it shows all that the primary has committed."""
        written = _ask(self.primary, "SELECT pg_current_wal_flush_lsn()::text")
        replayed = f"SELECT pg_last_wal_replay_lsn() >= '{written}'"
        eventually(lambda: _ask(self, replayed), "the standby to catch up")

    def pause(self):
        """From now on it shows the primary as it is at this moment. The log still arrives."""
        self.catch_up()
        _ask(self, "SELECT pg_wal_replay_pause()")
        paused = "SELECT pg_get_wal_replay_pause_state() = 'paused'"
        eventually(lambda: _ask(self, paused), "replay to pause")

    def resume(self):
        _ask(self, "SELECT pg_wal_replay_resume()")

    def _with_ports(self, url, *ports):
        hosts = ",".join(f"{LOOPBACK}:{port}" for port in ports)
        return url.replace(f"@{LOOPBACK}:{self.primary.port}/", f"@{hosts}/")

    def _initialise(self, data, account):
        copy = [postgres_folder() / "pg_basebackup", "-d", self.primary.url, "-D", data]
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        done = account.run([*copy, *options], env={"LC_ALL": "C"})
        assert done.returncode == 0, done.stderr


def _ask(server, query):
    with psycopg.connect(server.url, autocommit=True) as connection:
        return connection.execute(query).fetchone()[0]
