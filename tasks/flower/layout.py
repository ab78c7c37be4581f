"""Loads the tab's templates beside Flower's, and adds the links that lead to it."""

import re
from pathlib import Path
from urllib.parse import urlencode

from tornado.escape import xhtml_escape
from tornado.template import Loader, Template

from ...jobs.base.escaping import paragraphs
from .misfits import warn_of_misfit
from .task_rows import key_of

_OURS = "onceproof/"
_FOLDER = Path(__file__).with_name("templates")

# For each of Flower's templates: what goes in, and the place that it goes after.
_ADDITIONS = {
    "navbar.html": ("in_navbar.html", r"reverse_url\('broker'\).*?</li>"),
    "task.html": ("in_task.html", r'<dl class="detail-list">'),
    "tasks.html": ("in_tasks.html", r'data-task-state="RETRY".*?</button>'),
}


class Templates(Loader):
    def __init__(self, flowers_folder: str, root: str) -> None:
        def link_to(key: str) -> str:
            return f"{root}/operation?{urlencode({'key': key})}"

        shared = {"onceproof_root": root, "onceproof_key": key_of, "onceproof_link": link_to}
        super().__init__(flowers_folder, namespace={**shared, "as_text": _as_text})

    def check(self) -> None:
        """Compiles all now, so that a misfit is a warning at the start and not a broken page."""
        for name in (*(f"{_OURS}{path.name}" for path in _FOLDER.glob("*.html")), *_ADDITIONS):
            self.load(name)
        if not re.search(r"block\s+container", Path(self.root, "base.html").read_text("utf-8")):
            raise LookupError("base.html has no block named container")

    def resolve_path(self, name: str, parent_path: str | None = None) -> str:
        is_ours = parent_path is not None and parent_path.startswith(_OURS)
        return name if is_ours else super().resolve_path(name, parent_path)

    def _create_template(self, name: str) -> Template:
        if name.startswith(_OURS):
            source = (_FOLDER / name.removeprefix(_OURS)).read_text("utf-8")
            return Template(f"{{% autoescape as_text %}}{source}", name, self)
        if name not in _ADDITIONS:
            return super()._create_template(name)
        addition, place = _ADDITIONS[name]
        source, found = re.subn(
            f"(?s){place}",
            rf"\g<0>{{% include {_OURS}{addition} %}}",
            Path(self.root, name).read_text("utf-8"),
            count=1,
        )
        # The others are conveniences, for which older Flowers have no place either.
        if not found and name == "navbar.html":
            warn_of_misfit("link to the tab", LookupError(f"{name} has no place for it"))
        return Template(source, name, self)


def _as_text(value: bytes) -> str:
    """No markup, and no character that hides or reorders what a person is about to approve."""
    return xhtml_escape(paragraphs(value.decode(errors="replace")))
