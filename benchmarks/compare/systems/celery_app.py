"""What bare Celery and Onceproof share, so that only the guard differs."""

from celery import Celery

from . import PAUSE, REDIS_URL, SETTINGS


def new_app():
    backend = REDIS_URL if SETTINGS.get("backend", True) else None
    app = Celery("bench", broker=REDIS_URL, backend=backend)
    if SETTINGS.get("defaults"):
        return app
    app.conf.task_acks_late = True
    app.conf.task_ignore_result = not SETTINGS.get("results")
    app.conf.worker_prefetch_multiplier = SETTINGS.get("prefetch", 4)
    if PAUSE:
        # Else a killed worker's messages would come back only after an hour.
        app.conf.broker_transport_options = {
            "visibility_timeout": 5,
            "unacked_restore_interval": 1,
            "unacked_restore_throttle": 1,
        }
    return app


def run_worker(app, name):
    if SETTINGS.get("defaults"):
        app.worker_main(["worker", f"--hostname={name}", "--concurrency=2"])
        return
    app.worker_main(
        [
            *("worker", f"--hostname={name}", "--loglevel=WARNING"),
            *(
                f"--pool={SETTINGS.get('pool', 'solo')}",
                f"--concurrency={SETTINGS.get('slots', 1)}",
            ),
            *("--without-gossip", "--without-mingle", "--without-heartbeat"),
        ]
    )
