"""Why a report cannot be believed."""


class BadReport(Exception):
    """The message is a phrase that follows "the report": "is cut short"."""


class NotAReport(BadReport):
    """A file of another kind, such as the summaries that Maven writes beside its reports."""
