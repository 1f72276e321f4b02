"""A recording replays with its meaning whole, and runs that overlap or are killed lose nothing and leave nothing."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support.http_services import JSON, Ledger, answers, manifest, record, run
from support.shield import PATIENCE_S, PYTHON, environment, eventually, write_target


def requests_agent(project, service, *lines):
    project.write("agent.py", "\n".join(["import json, requests, sys", "url = sys.argv[1]", *lines]))
    return [sys.executable, "-B", "agent.py", service.url]


def answer(project):
    """What the agent says in a trial, as JSON."""
    return json.loads(project.json("replay --seed 1 --offline", 0)["answer"])


def test_a_session_gets_every_cookie_and_the_headers_that_an_sdk_reads(project):
    read = {
        "link": '</orders?page=2>; rel="next"',
        "etag": 'W/"7"',
        "location": "/orders/7",
        "retry-after": "3",
        "request-id": "req_7",
        "x-ratelimit-remaining": "41",
        "x-total-count": "2",
        "x-amzn-errortype": "None",
        "stripe-should-retry": "false",
        "content-disposition": 'attachment; filename="orders.csv"',
    }
    cookies = [
        "session=q8Zr2LmX0vTn4KbY; HttpOnly",
        "csrftoken=H3wd9PqsA7uJe5Rc; Expires=Fri, 01 Jan 2100 00:00:00 GMT",
    ]
    with Ledger() as service:
        service.script(lambda call: call.reply_exactly(200, [*read.items(), *(("set-cookie", one) for one in cookies)]))
        command = requests_agent(
            project,
            service,
            "session = requests.Session()",
            "headers = session.get(url + '/login').headers",
            "sent = session.post(url + '/orders', data={'csrf': session.cookies['csrftoken']})",
            "sent.raise_for_status()",
            "jar = session.cookies.get_dict()",
            "print(json.dumps([dict(headers.lower_items()), jar, sent.request.headers['cookie']]))",
        )
        record(project, command)
    headers, jar, sent = answer(project)
    assert {name: headers.get(name) for name in read} == read
    assert jar.keys() == {"session", "csrftoken"} and jar["session"] != jar["csrftoken"]
    assert set(sent.split("; ")) == {f"{name}={value}" for name, value in jar.items()}


@pytest.mark.parametrize("password", ["abc12", "Zq7xT41mWv93LkPa"])
def test_a_password_in_the_command_is_not_in_the_manifest(project, password):
    with Ledger() as service:
        service.behave = answers(200, {})
        command = requests_agent(project, service, "print(requests.get(url + '/me').json())")
        record(project, [*command, "--password", password, "--max-tokens", "200"])
    flag, value, *rest = manifest(project)["agent"]["command"][-4:]
    assert (flag, rest) == ("--password", ["--max-tokens", "200"])
    assert value.startswith("scrubbed-secret")
    assert password not in project.read("bulwark.toml")


def test_an_empty_form_replays(project):
    with Ledger() as service:
        service.behave = lambda call: call.reply(200, [call.seen.body.decode()])
        command = requests_agent(
            project,
            service,
            "form = {'content-type': 'application/x-www-form-urlencoded'}",
            "print(json.dumps([requests.post(url + '/cancel', body, headers=form).json() for body in ('', 'note=')]))",
        )
        record(project, command)
    assert answer(project) == [[""], ["note="]]


@pytest.mark.parametrize(("said", "is_noted"), [("customer['dob'] < '2000'", True), ("customer['dob']", False)])
def test_record_says_when_a_stand_in_changes_the_answer(project, said, is_noted):
    with Ledger() as service:
        service.behave = lambda call: call.reply(200, {"dob": "2012-05-04"})
        command = requests_agent(project, service, "customer = requests.get(url + '/me').json()", f"print({said})")
        assert ('DIFFERS on replay: "True" where it was "False"' in record(project, command)) == is_noted


@pytest.mark.parametrize(
    "body",
    [
        """{'query': 'mutation { invite(email: "ada@corp-mail.com") { id } }'}""",
        "{'raw': base64.urlsafe_b64encode(mail.as_bytes()).decode()}",
    ],
    ids=["GraphQL with the address in the query", "a mail in quoted-printable"],
)
def test_a_write_that_holds_an_address_replays(project, body):
    with Ledger() as service:
        service.behave = lambda call: call.reply(200, {"email": "ada@corp-mail.com"})
        command = requests_agent(
            project,
            service,
            "import base64, email.message",
            "mail, to = email.message.EmailMessage(), requests.get(url + '/me').json()['email']",
            "mail.set_content('Your refund is due. ' * 7 + to + ' is yours.' * 9, cte='quoted-printable')",
            f"requests.post(url + '/send', json={body}).raise_for_status()",
        )
        record(project, command)
    assert "corp-mail" not in project.read("bulwark.toml") + project.read("cassettes/local/001.json")


def test_two_sids_stay_apart(project):
    states = {"SM" + "3f9a07c1" * 4: "delivered", "SM" + "b82e6d45" * 4: "failed"}
    sids = iter(states)

    def behave(call):
        sid = next(sids) if call.command == "POST" else call.path.rpartition("/")[2].removesuffix(".json")
        call.reply(200, {"sid": sid, "status": "queued" if call.command == "POST" else states[sid]})

    with Ledger() as service:
        service.behave = behave
        command = requests_agent(
            project,
            service,
            "sids = [requests.post(url + '/Messages.json', {'Body': text}).json()['sid'] for text in ('One', 'Two')]",
            # The trial asks in the other order, so the order of the recording cannot be what tells them apart.
            "order = sids[::-1] if open('order').read() == 'backwards' else sids",
            "states = {sid: requests.get(f'{url}/Messages/{sid}.json').json()['status'] for sid in order}",
            "print(json.dumps([states[sid] for sid in sids]))",
        )
        project.write("order", "forwards")
        record(project, command)
    project.write("order", "backwards")
    assert answer(project) == ["delivered", "failed"]


def test_the_tokens_of_logprobs_are_no_secrets(project):
    words = ["Refunds", " usually", " arrive", " tomorrow"]
    text, prompt = "".join(words), "Refunds usually arrive tomorrow, do they not?"
    logprobs = [{"token": word, "logprob": -0.1, "top_logprobs": [{"token": word, "logprob": -0.1}]} for word in words]
    reply = {"choices": [{"message": {"role": "assistant", "content": text}, "logprobs": {"content": logprobs}}]}
    asked = {"model": "small", "logprobs": True, "messages": [{"role": "user", "content": prompt}]}
    with Ledger() as service:
        service.behave = answers(200, reply, dict([JSON]))
        line = f"print(requests.post(url + '/v1/chat/completions', json={asked!r}).text)"
        record(project, requests_agent(project, service, line))
    assert answer(project) == reply
    (cassette,) = project.folder.glob("cassettes/**/*.json")
    assert json.loads(cassette.read_text())["calls"][0]["request"]["json"] == asked


# Each is how the agent imports the library, the variable, and whether it takes a failed rehearsal to find that.
VARIABLES = {
    "by its prefix": ("import teakit", "TEAKIT_MODE", False),
    "by the prefix of a second import": ("import os, teakit", "TEAKIT_MODE", False),
    "by the rehearsal": ("import teakit", "BREWING_MODE", True),
}


@pytest.mark.parametrize(("imports", "name", "is_noted"), VARIABLES.values(), ids=VARIABLES)
def test_a_variable_that_only_a_library_reads_reaches_trials(project, tmp_path, imports, name, is_noted):
    # The library is outside the agent's folder, as an installed one is.
    (tmp_path / "teakit.py").write_text(f"import os\nmode = os.environ[{name!r}]\n")
    project.write("agent.py", f"{imports}\nimport sys, urllib.request as u\nu.urlopen(sys.argv[1])\nprint(teakit.mode)")
    env = {"PYTHONPATH": str(tmp_path), name: "slow", "UNRELATED_MODE": "fast"}
    with Ledger() as service:
        command = [sys.executable, "-BS", "agent.py", f"{service.url}/stock"]
        ran = run(project, "bulwark", "record", "--json", "--", *command, env=env)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert any(name in note for note in json.loads(ran.stdout)["notes"]) == is_noted
    assert project.json("replay --seed 1", 0, env=env)["answer"] == "slow"
    assert "UNRELATED_MODE" not in project.read("bulwark.toml")


def test_two_records_at_once_both_land(project):
    # The first call takes long enough for the other `record` to start meanwhile.
    def behave(call):
        call.server.released.wait(0.5)
        call.server.released.set()
        call.reply(200, [call.path])

    project.write(
        "agent.py", "import sys, urllib.request as u\nprint(u.urlopen(sys.argv[1] + input()).read().decode())"
    )
    tasks = ["/teas", "/pots"]
    with Ledger() as service, ThreadPoolExecutor() as pool:
        service.behave = behave
        command = ["bulwark", "record", "--", *PYTHON, "agent.py", service.url]
        options = {"cwd": project.folder, "env": environment(), "capture_output": True, "timeout": PATIENCE_S}
        for ran in pool.map(lambda task: subprocess.run(command, input=task, text=True, **options), tasks):
            assert ran.returncode == 0, ran.stdout + ran.stderr
    assert sorted(manifest(project)["tasks"]) == sorted(tasks)
    for task in tasks:
        project.write("task.jsonl", json.dumps({"task": task}))
        assert json.loads(project.json("replay --seed 1 --traffic task.jsonl", 0)["answer"]) == [task]


def test_the_next_run_sweeps_the_folders_of_a_killed_run_and_of_no_live_one(project, tmp_path):
    temporary, env = tmp_path / "tmp", {"TMPDIR": str(tmp_path / "tmp")}
    temporary.mkdir()
    project.write(
        "agent.py",
        """
        import os, pathlib, time

        if name := os.environ.get("WAITS"):
            mark = pathlib.Path("marks", name)
            mark.touch()
            while mark.exists():
                time.sleep(0.02)
        print("Done.")
        """,
    )
    agent, marks = (
        {"command": [*PYTHON, "agent.py"], "pass_env": ["WAITS"], "keep": ["marks"]},
        project.folder / "marks",
    )
    write_target(project, "https://api.test", agent=agent)

    @contextmanager
    def waiting(name):
        """A run whose agent has started, and the folders that the run made."""
        before, options = set(temporary.iterdir()), {"cwd": project.folder, "env": environment(WAITS=name, **env)}
        with subprocess.Popen(["bulwark", "replay", "--seed", "1", "--real-time"], **options) as process:
            try:
                eventually((marks / name).exists)
                yield process, set(temporary.iterdir()) - before
            finally:
                (marks / name).unlink(missing_ok=True)

    with waiting("live") as (live, held), waiting("killed") as (killed, left):
        killed.kill()
        killed.wait()
        assert held and left and set(temporary.iterdir()) == held | left
        project.run("replay --seed 1", 0, env=env)
        assert set(temporary.iterdir()) == held
    assert live.returncode == 0 and list(temporary.iterdir()) == []
    eventually(lambda: not project.processes())
