"""Names that the parts of the Celery layer agree on."""

PACK_TASK = "onceproof.batch"
# Where an app keeps its Onceproof, so that a shared task can find it.
APP_ATTRIBUTE = "_onceproof"
# Where the worker's main process leaves notes for the one that runs the task.
NOTES_PROPERTY = "onceproof"
