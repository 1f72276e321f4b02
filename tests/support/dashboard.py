"""A running `bulwark serve`, and targets for it."""

import contextlib
import http.client
import json
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from urllib.parse import urlsplit

from support.project import REPOSITORY

PATIENCE_SECONDS = 300
# More trials than any test waits for.
ENDLESS = 1_000_000
DOUBLE_REFUND = "timeout-after-commit"
ONE_REFUND = "At most one refund per order."


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def refusal(self):
        return self.status, self.json["error"]["code"]


class Dashboard:
    def __init__(self, url, process, token):
        self.url, self.process = url, process
        self.address = urlsplit(url).hostname, urlsplit(url).port
        self.credentials = {"Authorization": f"Bearer {token}"} if token else {}

    def ask(self, method, path, body=None, headers=None):
        """The path is sent as it is written."""
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=PATIENCE_SECONDS)) as connection:
            sent = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, sent, self.credentials if headers is None else headers)
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())

    def get(self, path):
        answer = self.ask("GET", f"/api/{path}")
        assert answer.status == 200, answer.text
        return answer.json

    def start(self, **order):
        answer = self.ask("POST", "/api/runs", order)
        assert answer.status == 201, answer.text
        return answer.json

    def events(self, run, headers=None):
        """Waits for the run to end."""
        stream = self.ask("GET", f"/api/runs/{run}/events", headers=self.credentials | (headers or {})).text
        return [json.loads(line.removeprefix("data:")) for line in stream.splitlines() if line.startswith("data:")]

    def finish(self, **order):
        run = self.start(**order)["id"]
        assert self.events(run)[-1] == {"type": "ended", "status": "finished", "cause": None}
        return self.get(f"runs/{run}")

    def cancel(self, run, **body):
        return self.ask("POST", f"/api/runs/{run}/cancel", body)


@contextlib.contextmanager
def serving(folder, flags="", env=None, port=0):
    env = env or {}
    command = ["bulwark", "serve", "--port", str(port), *shlex.split(flags)]
    with subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=subprocess.PIPE, text=True) as process:
        try:
            greeting = process.stdout.readline()
            assert greeting.startswith("The dashboard is at http://127.0.0.1:")
            yield Dashboard(greeting.split()[-1], process, env.get("BULWARK_SERVE_TOKEN"))
        finally:
            process.terminate()


def copy_bench(folder):
    """The fastest target. Each of its faulted trials fails."""
    shutil.copytree(REPOSITORY / "targets" / "bench", folder, dirs_exist_ok=True)


def score_of(run, fault):
    """Returns a fault's score in a run of `fix`, before the fixes."""
    return next(score for score in run["result"]["before"]["faults"] if score["name"] == fault)


def latest_report(project):
    """Returns the address of the newest run's report.html."""
    run = project.json("runs", 0)["runs"][0]["id"]
    return (project.folder / ".bulwark" / "runs" / run / "report.html").as_uri()


def cells_of(events, stage, fault):
    row = [event for event in events if event["type"] == "row" and (event["stage"], event["fault"]) == (stage, fault)]
    return "".join(event["cells"] for event in events if event["type"] == "cells" and event["row"] == row[-1]["row"])
