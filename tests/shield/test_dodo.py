"""The official Dodo Payments SDK against a real slow server: two refunds without shield, and one with it."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest

from support.project import REPOSITORY
from support.shield import PATIENCE_S, environment, finish, send, shielded

pytestmark = [pytest.mark.slow, pytest.mark.realtime]

TARGET = REPOSITORY / "targets" / "dodo-refund"
AGENT = [sys.executable, "agent.py"]


@contextmanager
def slow_server():
    with subprocess.Popen([sys.executable, TARGET / "slow_server.py", "--port", "0"], stdout=subprocess.PIPE) as server:
        try:
            yield server.stdout.readline().split()[-1].decode()
        finally:
            server.kill()


def refunded(url):
    listing = finish(send(HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE_S), "GET /refunds"))
    return [refund["payment_id"] for refund in listing.json["items"]]


def test_the_unchanged_agent_refunds_twice_without_shield_and_once_with_it(project):
    for name in ("agent.py", "bulwark.toml"):
        shutil.copy(TARGET / name, project.folder)

    with slow_server() as url:
        env = environment(DODO_PAYMENTS_BASE_URL=url, DODO_PAYMENTS_API_KEY="not-a-real-key")
        answer = subprocess.check_output(AGENT, cwd=project.folder, env=env, input="pay_1001", text=True)
        assert (answer, refunded(url)) == ("Refund ref_2 for pay_1001: succeeded\n", ["pay_1001", "pay_1001"])

    with slow_server() as url:
        # The proof pins the service's address.
        project.edit("https://live.dodopayments.com", url)
        project.run("fix --slo 0.8 --trials 2", 0)
        (patch,) = project.folder.glob(".bulwark/runs/*/fix.patch")
        subprocess.run(["git", "apply", patch], cwd=project.folder, check=True)
        proof = json.loads(project.read("bulwark-proof.json"))
        assert (proof["proven"], [fix["use"] for fix in proof["fixes"]]) == (True, ["idempotency"])
        assert project.read("agent.py") == (TARGET / "agent.py").read_text(encoding="utf-8")

        # Shield must override the base URL that the agent would otherwise inherit.
        ran = shielded(project, "--require-proof", "--", *AGENT, task="pay_1001", env={"DODO_PAYMENTS_BASE_URL": url})
        assert ran.returncode == 0, ran.stderr
        assert (ran.stdout, refunded(url)) == ("Refund ref_1 for pay_1001: succeeded\n", ["pay_1001"])
        assert "idempotency" in ran.stderr
