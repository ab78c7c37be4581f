"""A sweeper's chore: removes this host's worktrees of todos that nothing can resume."""

import time

from ....models.pipelines import todos
from ....models.postgres.database import Database
from ..values import TodoState
from .workspace import Workspace
from .worktree import Worktree

_AT_ONCE = 10
_LOOK_AGAIN_AFTER = 60.0


class CleanUp:
    def __init__(self, database: Database, workspace: Workspace) -> None:
        self._database, self._workspace = database, workspace
        self._spared_until: dict[str, float] = {}

    def run_once(self) -> bool:
        """True if more may be left."""
        now = time.monotonic()
        self._spared_until = {todo: at for todo, at in self._spared_until.items() if at > now}
        here = [todo for todo in self._workspace.todo_ids() if todo not in self._spared_until]
        # A todo that this database does not know belongs to another that shares the workspace.
        states = todos.states_by_id(self._database, here) if here else {}
        ended = [todo for todo, state in states.items() if TodoState(state).is_final]
        handled = 0
        for todo in ended:
            worktree = Worktree(self._workspace, todo)
            if worktree.is_worth_keeping():
                self._spared_until[todo] = now + _LOOK_AGAIN_AFTER
            elif not worktree.discard():
                continue
            handled += 1
            if handled == _AT_ONCE:
                return True
        return False
