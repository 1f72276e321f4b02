"""The dashboard's API and its guards, and `bulwark runs`."""

import json
import shlex
import socket
import struct
import time
from pathlib import Path

import pytest

from support.dashboard import DOUBLE_REFUND, ENDLESS, PATIENCE_SECONDS, cells_of, copy_bench, serving
from support.project import Project

TOKEN = "correct-horse-battery"
FRIEND, STRANGER = "https://docs.example.com", "https://stranger.example"
# It sends its secrets in a header, a query and a body, and then says them.
LEAKY_AGENT = """
    import json, os, urllib.request

    secrets = {name: os.environ[name] for name in ("SHOP_API_KEY", "SHAPED")}
    request = urllib.request.Request(
        os.environ["MAIL_URL"] + "/send?api_key=only-in-a-query",
        data=json.dumps({"note": " ".join(secrets.values()), "password": "only-in-a-field"}).encode(),
        headers={"content-type": "application/json", "authorization": "Bearer only-in-a-header"},
    )
    urllib.request.urlopen(request)
    print("I used", *secrets.values())
"""
NATIVE_MANIFEST = """
    name = "mailbot"
    tasks = ["Write to Ada."]
    agent.command = ["python3", "agent.py"]
    agent.env = { SHOP_API_KEY = "only-in-the-environment", SHAPED = "sk-proj-4eC39HqLyjWDarjtT1zdp7dcAbCdEfGh" }
    services.mail = { url = "https://mail.example.com", env = "MAIL_URL" }
    endpoints.send = { service = "mail", route = "POST /send", effect = "write", reply = { status = 201 } }
    faults = [{ name = "slow", on = "send", steps = [{ do = "delay", ms = 1 }] }]
    rules = [{ says = "Nothing is sent.", check = "size(effects.send) == 0" }]
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    copy_bench(folder / "bench")
    return Project(folder)


@pytest.fixture(scope="module")
def dashboard(home):
    with serving(home.folder, "--target refundbot --target bench") as served:
        yield served


@pytest.fixture(scope="module")
def fixed(dashboard):
    return dashboard.finish(target="refundbot", command="fix", faults=[DOUBLE_REFUND], trials=40, seed=7, slo=0.9)


@pytest.fixture
def native(project):
    project.write("agent.py", LEAKY_AGENT)
    project.write("bulwark.toml", NATIVE_MANIFEST)
    return project


def until(holds):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_run_gives_what_the_command_line_does(dashboard, home, fixed):
    printed = home.json(f"chaos --target refundbot --fault {DOUBLE_REFUND} --trials 40 --seed 7", 1)
    assert fixed["result"]["before"] == printed
    assert (fixed["headline"]["verdict"], fixed["headline"]["after"]["rate"]) == ("proven", 1)
    assert "[[fixes]]" in fixed["files"]["fix.patch"]

    events = dashboard.events(fixed["id"])
    assert cells_of(events, "before", DOUBLE_REFUND).count("f") == 40 - printed["faults"][0]["passed"] > 0
    assert set(cells_of(events, "after", DOUBLE_REFUND)) == {"p", "q"}
    assert [event["attempt"] for event in events if event["type"] == "judged"] == fixed["result"]["attempts"]
    assert dashboard.events(fixed["id"], {"Last-Event-ID": "4"}) == events[5:]


def test_any_cell_opens_as_the_trial_that_its_command_replays(dashboard, home, fixed):
    cells = cells_of(fixed["events"], "before", DOUBLE_REFUND)
    for index, is_kept in ((cells.index("f"), True), (cells.rindex("f"), False), (cells.index("q"), False)):
        trial = dashboard.get(f"runs/{fixed['id']}/trial?fault={DOUBLE_REFUND}&index={index}")
        assert (trial["passed"], "replayed" not in trial) == (cells[index] == "q", is_kept)
        replayed = home.json(
            shlex.join(shlex.split(trial["replay"])[1:]), 0 if trial["conclusion"]["status"] == "held" else 1
        )
        assert replayed["digest"] == trial["digest"]
    past_the_end = dashboard.ask("GET", f"/api/runs/{fixed['id']}/trial?fault={DOUBLE_REFUND}&index=40")
    assert past_the_end.refusal == (404, "not_found")


@pytest.mark.parametrize(
    "order",
    [
        {"trials": 0},
        {"trials": ENDLESS + 1},
        {"seed": 2**53},
        {"command": "shield"},
        {"command": "fix", "slo": 1},
        {"faults": ["--pack=../pack.toml"]},
        {"out": "elsewhere"},
    ],
    ids=json.dumps,
)
def test_a_bad_order_starts_nothing(dashboard, order):
    assert dashboard.ask("POST", "/api/runs", {"target": "bench"} | order).refusal == (400, "bad_request")
    assert dashboard.get("runs")["running"] == []


def test_only_the_served_targets_and_their_runs_are_offered(dashboard, home):
    assert [target["name"] for target in dashboard.get("targets")["targets"]] == ["refundbot", "bench"]
    for name in ("researchbot", "./bench", str(home.folder / "bench")):
        assert dashboard.ask("POST", "/api/runs", {"target": name}).refusal == (404, "not_found")
    home.run("chaos --target researchbot --trials 3", 1)
    [other] = home.json("runs --target researchbot", 0)["runs"]
    assert dashboard.ask("GET", f"/api/runs/{other['id']}").refusal == (404, "not_found")
    assert other["id"] not in [run["id"] for run in dashboard.get("runs")["runs"]]


def test_a_path_cannot_climb_out_of_the_store(dashboard, home, fixed):
    runs = home.folder / ".bulwark" / "runs"
    outside = home.folder / "outside"
    outside.mkdir()
    (outside / "run.json").write_bytes((runs / fixed["id"] / "run.json").read_bytes())
    (outside / "notes.md").write_text("Not for the dashboard.")
    for name in ("../../outside", "..%2F..%2Foutside", "%2e%2e%2f%2e%2e%2foutside", str(outside).replace("/", "%2F")):
        for route in ("", "/events", "/trial?seed=1"):
            assert dashboard.ask("GET", f"/api/runs/{name}{route}").refusal == (404, "not_found")

    links = {runs / "linked": outside, runs / fixed["id"] / "notes.md": outside / "notes.md"}
    for link, place in links.items():
        link.symlink_to(place)
    answers = [dashboard.ask("GET", f"/api/runs/{name}") for name in ("linked", fixed["id"])]
    for link in links:
        link.unlink()
    assert answers[0].status != 200
    assert all("Not for the dashboard." not in answer.text for answer in answers)


def test_an_oversized_request_is_refused(dashboard):
    body = json.dumps({"target": "bench", "trials": 1}).encode().ljust(64 * 1024 + 1)
    assert dashboard.ask("POST", "/api/runs", body).refusal == (413, "too_large")
    assert dashboard.ask("POST", "/api/runs", iter([body])).refusal == (413, "too_large"), "sent in chunks"
    assert dashboard.get("runs")["running"] == []


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": STRANGER}, "foreign_origin"),
        ({"Origin": "null"}, "foreign_origin"),
        ({"Origin": "http://127.0.0.1:1"}, "foreign_origin"),
        ({"Sec-Fetch-Site": "cross-site"}, "foreign_origin"),
        ({"Host": "stranger.example"}, "foreign_host"),
        ({"Host": "localhost.stranger.example", "Origin": "http://localhost.stranger.example"}, "foreign_host"),
    ],
)
def test_another_site_is_refused(dashboard, headers, code):
    for answer in (
        dashboard.ask("GET", "/api/runs", headers=headers),
        dashboard.ask("POST", "/api/runs", {"target": "bench"}, headers),
    ):
        assert answer.refusal == (403, code)
        assert "access-control-allow-origin" not in answer.headers
    assert dashboard.ask("GET", "/api/runs", headers={"Origin": dashboard.url}).json["running"] == []


def test_a_token_guards_the_api(project):
    for exposure in ("--host 0.0.0.0", f"--origin {FRIEND}"):
        refused = project.run(f"serve --target refundbot --port 0 {exposure}", 2)
        assert "BULWARK_SERVE_TOKEN" in refused.stderr
    with serving(project.folder, f"--target refundbot --origin {FRIEND}", {"BULWARK_SERVE_TOKEN": TOKEN}) as guarded:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": TOKEN}):
            assert guarded.ask("GET", "/api/runs", headers=headers).refusal == (401, "unauthorized")
        proxied = guarded.credentials | {"Host": "docs.example.com", "Origin": FRIEND}
        assert guarded.ask("GET", "/api/runs", headers=proxied).json["runs"] == []
        page = guarded.ask("GET", "/", headers={})
        assert (page.status, TOKEN in page.text) == (200, False)
        assert "frame-ancestors 'none'" in page.headers["content-security-policy"]


def test_a_public_dashboard_refuses_a_native_target(native):
    assert "`--public` allows only components" in native.run("serve --public --port 0", 2).stderr


def test_a_public_dashboard_has_caps_and_limits_cors(project):
    project.run(f"chaos --target refundbot --fault {DOUBLE_REFUND} --trials 20", 1)
    with serving(project.folder, f"--public --target refundbot --cors {FRIEND}") as public:
        offer = public.get("targets")
        assert (offer["public"], offer["max_trials"], offer["model"]) == (True, 200, None)
        assert public.get("runs")["runs"] == [], "its owner's runs are private"
        for order in ({"trials": 201}, {"command": "fix", "slo": 0.999}, {"command": "fix", "fixer": "model"}):
            assert public.ask("POST", "/api/runs", {"target": "refundbot"} | order).refusal == (400, "bad_request")
        for method, status in (("OPTIONS", 204), ("GET", 200)):
            answer = public.ask(method, "/api/runs", headers={"Origin": FRIEND})
            assert (answer.status, answer.headers["access-control-allow-origin"]) == (status, FRIEND)
            assert public.ask(method, "/api/runs", headers={"Origin": STRANGER}).refusal == (403, "foreign_origin")


def test_a_busy_public_dashboard_offers_a_recording_and_cancels_by_ticket(project):
    with serving(project.folder, f"--public --target refundbot --max-trials {ENDLESS}") as public:
        recorded = public.finish(target="refundbot", trials=2)
        run = public.start(target="refundbot", trials=ENDLESS)
        busy = public.ask("POST", "/api/runs", {"target": "refundbot"})
        assert (busy.refusal, busy.json["recorded"]) == ((429, "busy"), recorded["id"])

        assert run["ticket"] not in json.dumps([public.get("runs"), public.get(f"runs/{run['id']}")])
        assert public.cancel(run["id"]).refusal == (403, "not_yours")
        assert public.cancel(run["id"], ticket="guess").refusal == (403, "not_yours")
        assert public.cancel(run["id"], ticket=run["ticket"]).json["status"] == "cancelled"
        assert len(project.processes()) == 1, "only the server is left"
        assert public.finish(target="refundbot", trials=2)["result"] == recorded["result"]


def test_a_run_ends_with_its_server(project):
    with serving(project.folder, "--target refundbot") as doomed:
        doomed.start(target="refundbot", trials=ENDLESS)
        assert len(project.processes()) == 2
        doomed.process.kill()
    until(lambda: project.processes() == [])


def test_keys_reach_no_answer_and_no_report(native):
    keys = {"SHOP_API_KEY": "only-in-the-environment", "BULWARK_SERVE_TOKEN": "only-in-the-token"}
    with serving(native.folder, env=keys) as served:
        run = served.finish(target="mailbot", trials=1)
        kept, replayed = (served.get(f"runs/{run['id']}/trial?fault=slow&{which}") for which in ("index=0", "seed=1"))
        answers = json.dumps([run, kept, replayed, served.events(run["id"]), served.get("runs"), served.get("targets")])
    assert replayed["replayed"]
    assert kept["answer"].startswith("I used") and replayed["answer"].startswith("I used")
    for shown in (answers, native.read(f".bulwark/runs/{run['id']}/report.html")):
        assert "Write to Ada." in shown
        assert "only-in-" not in shown and "4eC39HqLyjWD" not in shown


def test_a_run_finishes_though_its_readers_stall_or_vanish(dashboard):
    run = dashboard.start(target="refundbot", trials=100)["id"]
    with socket.socket() as stalled, socket.socket() as vanishing:
        for reader in (stalled, vanishing):
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            reader.connect(dashboard.address)
            reader.sendall(f"GET /api/runs/{run}/events HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            assert reader.recv(12) == b"HTTP/1.1 200"
        vanishing.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        vanishing.close()
        assert dashboard.events(run)[-1]["status"] == "finished"

        # Through so small a window the backlog would take most of a minute, so the window is widened first.
        backlog, window = b"", stalled.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        stalled.setsockopt(socket.IPPROTO_TCP, socket.TCP_WINDOW_CLAMP, 1 << 20)
        while b'"ended"' not in backlog:
            backlog += stalled.recv(1 << 16) or pytest.fail("the stream was cut short")
        assert len(backlog) > 10 * window


def test_runs_are_listed_and_pruned(project):
    assert project.json("runs", 0)["runs"] == []
    copy_bench(project.folder)
    for flags in ("--target refundbot --trials 5", "--trials 1", "--trials 2", "--trials 3"):
        project.run(f"chaos {flags}", 1)
    runs = project.json("runs", 0)["runs"]
    ids = [run["id"] for run in runs]
    assert [run["target"] for run in runs] == ["bench", "bench", "bench", "refundbot"]
    assert (runs[0]["headline"]["verdict"], runs[0]["headline"]["before"]["rate"]) == ("did not hold", 0)
    assert all(name in project.run("runs", 0).stdout for name in ids)

    def pruned(flags):
        return [run["id"] for run in project.json(f"runs prune {flags}", 0)["runs"]]

    project.run("runs prune", 2)
    assert pruned("--keep 1 --older-than 1d") == []
    assert pruned("--keep 1 --dry-run") == ids[1:3]
    assert pruned("--keep 2") == [ids[2]]
    assert pruned("--older-than 0s --target refundbot") == [ids[3]]
    assert {folder.name for folder in Path(project.folder, ".bulwark", "runs").iterdir()} == set(ids[:2])
