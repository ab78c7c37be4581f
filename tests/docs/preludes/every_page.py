"""What a page may use without showing it. A prelude named after the page runs next."""

import os as _os

import celery as _celery
import sqlalchemy as _sqlalchemy
from sqlalchemy import orm as _orm

import onceproof as _onceproof


class _StandIn(str):
    """Takes any call, and is text so that it can be a receipt. `Capitalised` names are errors."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        made = type(name, (Exception,), {}) if name[0].isupper() else _StandIn(f"{self}.{name}")
        return vars(self).setdefault(name, made)

    def __call__(self, *args, **kwargs):
        return self


class _Base(_orm.DeclarativeBase):
    pass


class Order(_Base):
    __tablename__ = "orders"
    id: _orm.Mapped[int] = _orm.mapped_column(primary_key=True)
    cents: _orm.Mapped[int] = _orm.mapped_column(default=1200)


payments, mail, carrier, github = map(_StandIn, ["payments", "mail", "carrier", "github"])
app = _celery.Celery("shop")
once = _onceproof.Onceproof(app)
once.migrate()
_url = _sqlalchemy.make_url(_os.environ["ONCEPROOF_DATABASE_URL"])
engine = _sqlalchemy.create_engine(_url.set(drivername="postgresql+psycopg"))
_Base.metadata.create_all(engine)
