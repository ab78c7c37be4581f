"""The clock of a test's schema, which every rule about time reads."""

from ...models.postgres.database import Database
from ...models.postgres.statement import Statement


class Clock:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.ahead = 0.0

    def advance(self, seconds: float) -> None:
        if seconds > 0:
            self.ahead += seconds
            self._database.run(
                Statement(f"""
                    CREATE OR REPLACE FUNCTION {{schema}}.clock() RETURNS timestamptz
                    LANGUAGE sql STABLE
                    AS 'SELECT statement_timestamp() + make_interval(secs => {self.ahead:f})'
                """)
            )
