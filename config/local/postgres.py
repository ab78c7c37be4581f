"""A private Postgres."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import psycopg

from ..errors import SetupError
from .account import Account
from .child import Child
from .ports import LOOPBACK
from .private_file import write_private
from .programs import postgres_folder
from .server import LocalServer

# The user's locale and PG* variables describe some other server.
_ENVIRONMENT = {"LC_ALL": "C", "PATH": os.defpath}
_NOT_DURABLE = {"fsync": "off", "full_page_writes": "off"}


class LocalPostgres(LocalServer):
    _clean_stop = signal.SIGINT
    _abrupt_stop = signal.SIGQUIT

    @property
    def url(self) -> str:
        return f"postgresql://postgres:{self.password}@{LOOPBACK}:{self.port}/postgres"

    @property
    def _cluster(self) -> Path:
        return (self.folder / "cluster").resolve()

    def _launch(self) -> Child:
        account = Account.unprivileged()
        if not self._cluster.exists():
            self._make_cluster_folder(account)
        data = self._cluster / "data"
        if not data.exists():
            self._initialise(data, account)
        settings = {
            "listen_addresses": LOOPBACK,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 300,
            **({} if self.durable else _NOT_DURABLE),
            **self.settings,
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        return Child(
            "Postgres",
            [postgres_folder() / "postgres", "-D", data, *options],
            log=self.log_file,
            cwd=data,
            env=_ENVIRONMENT,
            account=account,
            when_orphaned=self._clean_stop,
        )

    def _make_cluster_folder(self, account: Account) -> None:
        place = self.folder / "cluster"
        if place.is_symlink():
            raise SetupError(
                f"The database's files were in {self._cluster}, which is gone. "
                f"Restore it, or remove {self.folder} to start again with no data."
            )
        if account.is_borrowed:
            self.folder.chmod(0o711)
        if account.can_enter(self.folder):
            place.mkdir(mode=0o700)
        else:
            # Root's home is closed to the account, and is not ours to open.
            outside = Path("/tmp" if self._temporary else "/var/lib")
            place.symlink_to(tempfile.mkdtemp(prefix="onceproof-", dir=outside))
        account.own(self._cluster)

    def _initialise(self, data: Path, account: Account) -> None:
        # Renamed into place at the end, so that an interruption leaves no half-made database.
        draft = data.with_name("draft")
        shutil.rmtree(draft, ignore_errors=True)
        password_file = data.with_name("password")
        write_private(password_file, self.password)
        account.own(password_file)
        options = ["--username=postgres", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        if not self.durable:
            options.append("--no-sync")
        try:
            done = account.run(
                [postgres_folder() / "initdb", f"--pwfile={password_file}", *options, draft],
                env=_ENVIRONMENT,
            )
        finally:
            password_file.unlink()
        if done.returncode != 0:
            raise SetupError(f"Postgres could not create its files:\n{done.stderr.strip()}")
        draft.rename(data)

    def _answers(self) -> bool:
        try:
            psycopg.connect(self.url, connect_timeout=5, sslmode="prefer").close()
        except psycopg.OperationalError:
            return False
        return True

    def _erase(self) -> None:
        shutil.rmtree(self._cluster, ignore_errors=True)
        super()._erase()
