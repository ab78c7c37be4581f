"""A real `celery flower` process, with a client that fills in its forms."""

import base64
import re

import httpx
from prometheus_client.parser import text_string_to_metric_families

from onceproof.config.local.ports import free_port
from support.waiting import PATIENCE, eventually

USER, PASSWORD = "on-call", "s3same-0pen"
AUTHORIZATION = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


class Flower:
    def __init__(self, sandbox, *options, app="apps.backoffice", login=True, prefix="", env=None):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}{prefix}"
        self.process = sandbox.spawn(
            *("celery", "-A", app, "flower", "--address=127.0.0.1", f"--port={port}", *options),
            *([f"--basic-auth={USER}:{PASSWORD}"] if login else []),
            *([f"--url-prefix={prefix}"] if prefix else []),
            env=env,
        )
        # Without kept connections there is nothing to close.
        self.client = httpx.Client(
            base_url=self.url,
            headers={"Authorization": AUTHORIZATION} if login else {},
            timeout=PATIENCE,
            trust_env=False,
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def wait_ready(self):
        def answers():
            try:
                return self.client.get("/healthcheck").is_success
            except httpx.TransportError:
                return False

        self.process.wait_until(answers)
        return self

    def get(self, path="", **query):
        return self.client.get(f"/onceproof{path}", params=query)

    def post(self, path, query, headers=None, **fields):
        if "_xsrf" not in self.client.cookies:
            self.get("/reviews")
        fields = {"_xsrf": self.client.cookies["_xsrf"], **fields}
        return self.client.post(f"/onceproof{path}", params=query, data=fields, headers=headers)

    def row(self, task_id):
        """As Flower's own list has it."""
        answer = self.client.get(f"/api/task/info/{task_id}")
        return answer.json() if answer.is_success else {}

    def metrics(self):
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(self.client.get("/metrics").text)
            for sample in family.samples
        }


def reaches(shop, key, state):
    def has_state():
        operation = shop.once.operations.get(key)
        return operation and operation.state == state and operation

    return eventually(has_state, f"{key} to be {state}")


def words(response):
    return " ".join(re.sub(r"<[^>]*>", " ", response.text).split())
