"""Warm workers, on a server small enough to start in no time."""

import pytest

# A trial has two seconds here, and a server has five to start.
pytestmark = pytest.mark.realtime

SERVER = """
    import json, os, sys, time, urllib.request
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    seen = []

    class Agent(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            if self.path == "/reset":
                seen.clear()
            else:
                seen.append(body["text"])
                if urllib.request.urlopen("https://api.example.com/mood").read() == b"die":
                    os._exit(7)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"said": "+".join(seen)}).encode())

    with open("starts", "a") as starts:
        starts.write("x")
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Agent).serve_forever()
"""
MANIFEST = """
    name = "server"
    tasks = [["a", "b"]]
    limits = { deadline_ms = 2000, startup_ms = 5000 }
    services.api.url = "https://api.example.com"
    endpoints.mood = { service = "api", route = "GET /mood", effect = "read", reply.body = "fine" }
    rules = [{ says = "It remembers this conversation alone.", check = "answers == ['a', 'a+b']" }]
    faults = [
      { name = "die", on = "mood", steps = [{ do = "respond", status = 200, body = "die" }] },
      { name = "hang", on = "mood", steps = [{ do = "delay", ms = 600000 }] },
      { name = "slow", on = "mood", steps = [{ do = "delay", ms = 50 }] },
    ]

    [agent]
    command = ["python3", "server.py", "{port}"]
    server = { request = { route = "POST /chat", json.text.expr = "task" }, answer = "/said", reset = "POST /reset" }
"""


@pytest.fixture
def server(project):
    project.write("server.py", SERVER)
    project.write("bulwark.toml", MANIFEST)
    return project


def test_each_worker_starts_once_and_is_reset(server):
    server.run("chaos --fault slow --trials 12 --jobs 3", 0)
    assert len(server.read("starts")) <= 3
    server.edit(', reset = "POST /reset"', "")
    assert server.json("chaos --fault slow --trials 3 --jobs 1", 1)["baseline"]["passed"] == 1


def test_a_worker_is_replaced_after_a_crash_or_a_deadline(server):
    die, hang, slow = server.json("chaos --trials 2 --jobs 1", 1)["faults"]
    assert [failure["cause"].split(":")[0] for failure in die["failures"]] == ["the agent exited with code 7"] * 2
    assert [failure["outcome"] for failure in hang["failures"]] == ["deadline"] * 2
    assert (slow["passed"], server.read("starts")) == (2, "x" * 5)


def test_workers_with_one_fixed_port_do_not_meet(server):
    server.edit('"{port}"', '"8000"')
    server.edit("server = {", "server = { port = 8000,")
    server.run("chaos --fault slow --trials 8 --jobs 4", 0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"{port}"', '"oops"', "never became ready: the agent exited with code 1: ValueError"),
        ('"{port}"', '"8000"', "not ready in 5000 ms"),
        ('"POST /reset"', '"GET /reset"', "cannot be reset: it answered 501"),
    ],
)
def test_a_server_that_is_wrongly_described_is_exit_2(server, old, new, cause):
    server.edit(old, new)
    assert cause in server.run("chaos --jobs 1", 2).stderr


def test_a_server_that_passes_a_limit_while_it_starts_is_exit_2(server):
    server.edit("limits = {", "limits = { requests = 2,")
    eager = "seen = []\n    for _ in range(3): urllib.request.urlopen('https://api.example.com/mood')"
    server.write("server.py", SERVER.replace("seen = []", eager))
    assert "before its first task, the agent sent more than 2 requests" in server.run("chaos --jobs 1", 2).stderr
