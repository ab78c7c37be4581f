"""The pipelines that this process knows."""

import logging
from collections.abc import Callable, Mapping

from ..errors import SetupError
from .pipeline import Pipeline

logger = logging.getLogger("onceproof")


class Registry:
    """Python pipelines as they are defined, and the file's as it was last read without a fault."""

    def __init__(
        self, read_file: Callable[[], Mapping[str, Pipeline]], stamp: Callable[[], object]
    ) -> None:
        """`stamp` gives something that changes whenever the file does."""
        self._read_file, self._stamp = read_file, stamp
        # One value, so that no thread sees the stamp of one reading with the result of another.
        self._read: tuple[object, Mapping[str, Pipeline], str | None] | None = None
        self.in_code: dict[str, Pipeline] = {}

    def add(self, pipeline: Pipeline) -> None:
        if pipeline.name in self.in_code:
            raise SetupError(f"The pipeline {pipeline.name!r} is defined twice. Rename one.")
        self.in_code[pipeline.name] = pipeline

    def get(self, name: str) -> Pipeline | None:
        return self.all().get(name)

    def all(self) -> dict[str, Pipeline]:
        return {**self._apart(self._in_file()), **self.in_code}

    def check_edit(self) -> None:
        """Raises `SetupError` for as long as the file has a fault, and an earlier one is used."""
        self._in_file()
        if self._read and (fault := self._read[2]):
            raise SetupError(fault)

    def _in_file(self) -> Mapping[str, Pipeline]:
        stamp, last = self._stamp(), self._read
        if last and last[0] == stamp:
            return last[1]
        try:
            pipelines, fault = self._apart(self._read_file()), None
        except Exception as error:
            if last is None:
                raise
            pipelines, fault = last[1], f"{error} The pipelines stay as they were before the edit."
            logger.error("%s", fault)
        self._read = stamp, pipelines, fault
        return pipelines

    def _apart(self, in_file: Mapping[str, Pipeline]) -> Mapping[str, Pipeline]:
        if twice := self.in_code.keys() & in_file.keys():
            raise SetupError(
                f"The pipeline {min(twice)!r} is defined in Python and in the pipeline file. "
                "Rename one."
            )
        return in_file
