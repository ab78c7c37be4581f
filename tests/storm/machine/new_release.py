"""The tasks that a deploy changes, as they are after it."""

from celery import Celery

from onceproof import Onceproof
from storm.deploy import NEW
from storm.machine.app import changed_by_a_deploy
from storm.machine.timing import LEASE_TTL

app = Celery("machine")
once = Onceproof(app, lease_ttl=LEASE_TTL)
changed_by_a_deploy(once, NEW)
