"""The application after a deploy, as far as a sender needs it. No worker runs this."""

from celery import Celery

from onceproof import Onceproof
from storm.chaos import witnesses
from storm.chaos.app import define_tasks, outside
from storm.deploy import NEW

app = Celery("storm")
witnesses.watch(app, outside.diary)
once = Onceproof(app)
define_tasks(once, NEW)
