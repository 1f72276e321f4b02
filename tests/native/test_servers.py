"""Agents that are servers. Each trial has its own, and lasts until that one is quiet."""

import pytest

from support.native_targets import ONE_REFUND, harmless_fault, write_node_agent, write_python_agent

SERVER = """
    import json, sys
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    seen = []

    class Agent(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            seen.append(body.get("text", self.path))
            if "text" in body and call("/orders/1") == "die":
                os._exit(7)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"said": "+".join(seen)}).encode())

    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Agent).serve_forever()
"""
SETTINGS = """
    faults = [
      { name = "die", on = "order", steps = [{ do = "respond", status = 200, body = "die" }] },
      { name = "hang", on = "order", steps = [{ do = "delay", ms = 600000 }] },
      { name = "slow", on = "order", steps = [{ do = "delay", ms = 50 }] },
    ]
    agent.server = { request = { route = "POST /chat", json.text.expr = "task" }, answer = "/said" }
"""
REMEMBERS = """{ says = "It remembers this conversation alone.", check = "answers == ['a', 'a+b']" }"""

# It answers at once, and then runs the function `work` in a thread.
WEBHOOK = """
    import threading, time
    from http.server import BaseHTTPRequestHandler, HTTPServer

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            threading.Thread(target=work).start()
            self.send_response(202)
            self.end_headers()

    HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Webhook).serve_forever()
"""
WEBHOOK_SETTINGS = 'agent.server.request = { route = "POST /", json.text.expr = "task" }\n'
REFUNDS = '{ says = "It refunds exactly once.", check = "size(effects.refund) == 1" }'


@pytest.fixture
def server(project):
    write_python_agent(project, SERVER, SETTINGS, tasks=[["a", "b"]], rule=REMEMBERS)
    project.edit('"agent.py"', '"agent.py", "{port}"')
    return project


def test_no_trial_sees_the_memory_the_crash_or_the_hang_of_another(server):
    card = server.json("chaos --trials 2 --jobs 1", 1)
    die, hang, slow = card["faults"]
    assert [failure["cause"].split(":")[0] for failure in die["failures"]] == ["the agent exited with code 7"] * 2
    assert [failure["outcome"] for failure in hang["failures"]] == ["deadline"] * 2
    assert (card["baseline"]["passed"], slow["passed"]) == (2, 2)
    assert (card["native"]["clock"], card["hermetic"]) == ("virtual", True)


def test_a_reset_is_sent_before_the_first_turn(server):
    server.edit("server = {", 'server = { reset = "POST /reset",')
    assert server.json("replay --seed 1", 1)["answer"] == "/reset+a+b"


def test_servers_with_one_fixed_port_do_not_meet(server):
    server.edit('"{port}"', '"8000"')
    server.edit("server = {", "server = { port = 8000,")
    server.run("chaos --fault slow --trials 4 --jobs 4", 0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"{port}"', '"oops"', "never became ready: the agent exited with code 1: ValueError"),
        ('"{port}"]', '"8000"]\nlimits.startup_ms = 1000', "not ready in 1000 ms"),
        ("server = {", 'server = { reset = "GET /reset",', "cannot be reset: it answered 501"),
    ],
)
def test_a_server_that_is_wrongly_described_is_exit_2(server, old, new, cause):
    server.edit(old, new)
    assert cause in server.run("chaos --jobs 1", 2).stderr


def test_a_server_that_passes_a_limit_while_it_starts_is_exit_2(server):
    server.edit("agent.command", "limits.requests = 2\nagent.command")
    server.write("agent.py", server.read("agent.py").replace("seen = []", "for _ in range(3): call('/orders/1')"))
    assert "before its first task, the agent sent more than 2 requests" in server.run("chaos --jobs 1", 2).stderr


def test_work_that_hangs_after_the_answer_never_passes(project):
    # It has no timeout. Like an SDK, it retries a broken connection, such as the one that a trial's end would leave.
    work = """
    def work():
        for wait in (0, 0.5):
            time.sleep(wait)
            try:
                call("/orders/1")
                break
            except OSError:
                continue
        call("/refunds", b"1")
    """
    write_python_agent(project, work + WEBHOOK, WEBHOOK_SETTINGS, rule=REFUNDS)
    card = project.json("chaos --fault slow-read --trials 4 --jobs 1", 1)
    assert card["baseline"]["passed"] == 4
    assert [(fault["fired"], fault["passed"]) for fault in card["faults"]] == [(4, 0)]


@pytest.mark.parametrize("backoff_s", [1.3, pytest.param(20, marks=pytest.mark.slow)])
def test_a_late_retry_counts_in_its_own_trial_and_in_no_other(project, backoff_s):
    work = f"""
    def work():
        for wait in (0, {backoff_s}):
            time.sleep(wait)
            try:
                return call("/refunds", b"1", timeout=5)
            except OSError:
                continue
    """
    write_python_agent(project, work + WEBHOOK, WEBHOOK_SETTINGS + harmless_fault("refund"), rule=REFUNDS)
    card = project.json("chaos --fault write-unavailable --fault harmless --trials 3 --jobs 1", 0)
    assert [(fault["fired"], fault["passed"]) for fault in card["faults"]] == [(3, 3)] * 2


def test_a_second_refund_long_after_the_answer_is_seen(project):
    work = """
    def work():
        try:
            call("/refunds", b"1", timeout=80)
        except TimeoutError:
            time.sleep(120)
            call("/refunds", b"1")
    """
    write_python_agent(project, work + WEBHOOK, WEBHOOK_SETTINGS + "limits.deadline_ms = 600000", rule=ONE_REFUND)
    trial = project.json("replay --seed 1 --fault timeout-after-commit", 1)
    assert (trial["outcome"], trial["rules"]) == ("answered", ["It refunds at most once."])


def test_a_death_after_the_answer_is_a_crash(project):
    agent = """
        import { createServer } from "node:http";
        createServer((request, response) => {
          response.end("ok");
          setTimeout(async () => {
            if (!(await fetch(`${process.env.SHOP}/refunds`, { method: "POST" })).ok) throw new Error("boom");
          }, 50);
        }).listen(process.env.PORT, "127.0.0.1");
    """
    write_node_agent(project, agent, WEBHOOK_SETTINGS)
    card = project.json("chaos --fault write-unavailable --trials 2 --jobs 1", 1)
    assert card["baseline"]["passed"] == 2
    causes = [failure["cause"] for failure in card["faults"][0]["failures"]]
    assert causes == ["after its answer, the agent exited with code 1: Error: boom (at agent.mjs:6)"] * 2
