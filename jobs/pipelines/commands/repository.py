"""A pipeline's repository, as one attempt at a step reaches it."""

from ....config.pipeline_file import CommandPipeline
from ..checkouts.mirror import Mirror
from ..checkouts.workspace import Workspace
from ..runner import Order


def mirror_for(spec: CommandPipeline, workspace: Workspace, order: Order) -> Mirror:
    return Mirror(
        workspace.mirror(spec.repo),
        spec.repo,
        spec.timeout,
        order.should_stop,
        order.base_commit,
        order.log,
    )
