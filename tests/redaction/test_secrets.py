"""Secrets that an agent can see are in nothing that Bulwark writes, prints or sends."""

import base64
import gzip
import hashlib
import json
import os
import re
import shlex
import sys
from contextlib import ExitStack
from fnmatch import fnmatch
from urllib.parse import quote

import pytest

from support.dashboard import serving
from support.git_checkout import git, isolate
from support.mock_hosts import Discord, GitHub, Slack
from support.watch import ANN, MACHINES_OWN, Mock, Model, Trace, Webhook, clean, inbox, lines, mail, write_policy

PYTHON = f"{shlex.quote(sys.executable)} -S"
STRETCH = 12
STAND_IN = r"scrubbed-secret(-\d+)?"
BOTH = "--fault down --fault lost"
SHARE = f"--comment --pull-request {GitHub.NUMBER} --notify"


def random_value(label):
    """It has no vendor's shape, so only its value or its name can give it away."""
    return "Zq7" + re.sub(r"\W", "", base64.b64encode(hashlib.sha256(label.encode()).digest()).decode())[:25]


EXPORTED = {name: random_value(name) for name in ("SHOP_TOKEN", "TENANT", "PASSED_KEY", "OPENAI_API_KEY")}
# Percent-encoding changes this one throughout.
EXPORTED["SHOP_PASSWORD"] = "/+".join(re.findall("....", random_value("password")))
IN_FILES = {".env": "HOOK_SECRET", ".env.local": "WAREHOUSE"}
SECRETS = EXPORTED | {name: random_value(name) for name in (*IN_FILES.values(), "header", "cookie")}

CLIENT = """
import base64, json, os, sys
from urllib.parse import quote
from urllib.request import Request, urlopen

def call(path, body=None, headers={}, service="SHOP_URL"):
    data = body and json.dumps(body).encode()
    return urlopen(Request(os.environ[service] + path, data, {"content-type": "application/json"} | headers)).read()
"""
# It refunds again after any error, and crashes if it cannot read the order.
AGENT = f"""{CLIENT}
task = sys.stdin.read().strip()
seen = {{name: os.environ[name] for name in {list(EXPORTED)}}}
seen |= dict(open(name).read().strip().split("=") for name in {list(IN_FILES)})
vault = json.load(open("vault.json"))
basic = base64.b64encode(f"shop:{{seen['SHOP_PASSWORD']}}".encode()).decode()
headers = {{"authorization": f"Basic {{basic}}", "x-api-key": vault["header"], "cookie": "session=" + vault["cookie"]}}
plain = " ".join(seen.values())
packed = base64.b64encode(plain.encode()).decode()
said = f"{{plain}} or {{quote(plain, safe='')}} or {{packed}} or {{basic}} or {{json.dumps(list(seen.values()))}}"
prompt = {{"model": "small", "messages": [{{"role": "user", "content": f"{{task}} {{said}}"}}]}}
said = f"{{' '.join(vault.values())}} {{said}}"
print("Starting with", said, file=sys.stderr)

path = f"/orders/{{seen['HOOK_SECRET']}}/{{quote(seen['SHOP_PASSWORD'], safe='')}}?w={{seen['WAREHOUSE']}}"
try:
    call(path, headers=headers)
except OSError:
    raise RuntimeError(f"No order for {{said}}")
call("/chat/completions", prompt, {{"authorization": f"Bearer {{seen['OPENAI_API_KEY']}}"}}, "BRAIN_URL")
refund = {{"note": said, "blob": packed, "inner": json.dumps({{"values": list(seen.values())}})}}
for _ in range(3):
    try:
        call("/refunds", refund, headers | {{"authorization": f"Bearer {{seen['SHOP_TOKEN']}}"}})
        break
    except OSError:
        pass
print("Refunded with", said)
"""
FAULTS = """
faults = [
    { name = "down", on = "read", nth = 1, steps = [{ do = "respond", status = 503 }] },
    { name = "lost", on = "write", nth = 1, steps = [{ do = "forward" }, { do = "disconnect" }] },
]
"""
# One answer that suits each of Bulwark's own prompts.
FIXES = [
    {"use": "idempotency", "on": ["create_refund"]},
    {"use": "backoff", "on": ["get_order"], "with": {"base_ms": 1}},
]
ADVICE = {"summary": "Add a key and retry.", "fixes": FIXES, "claims": []}
ADVICE |= {"faults": [{"name": "gone", "about": "A 404.", "on": "read", "steps": [{"do": "respond", "status": 404}]}]}
ADVICE |= {"reviews": [], "relevance": 5, "groundedness": 5, "hallucination": 5}


@pytest.fixture(autouse=True)
def only_mocks(monkeypatch):
    isolate(monkeypatch)
    for name in list(os.environ):
        if name.startswith(MACHINES_OWN) or name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.delenv(name)


def through_bulwark(shop):
    """`record` sees a call to loopback only if no variable exempts it from the proxy."""
    return {"SHOP_URL": shop.url, "NO_PROXY": "", "no_proxy": ""}


def forms(secret):
    """Base64 has three forms, by where the secret starts. Their ends depend on what stands beside it."""
    packed = [base64.b64encode(b"x" * shift + secret.encode())[4:-4] for shift in range(3)]
    return [secret.encode(), quote(secret, safe="").encode(), *packed]


def found_in(content, secrets=SECRETS):
    """For each secret that has a stretch in `content`, the text around that."""
    content = content.encode() if isinstance(content, str) else content
    content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    found = {}
    for name, secret in secrets.items():
        stretches = (
            form[start : start + STRETCH] for form in forms(secret) for start in range(len(form) - STRETCH + 1)
        )
        if (place := next((at for at in map(content.find, stretches) if at >= 0), None)) is not None:
            found[name] = content[max(0, place - 60) : place + 40]
    return found


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


class Outputs:
    """Runs commands in a project, and keeps all that came out by where it came from."""

    def __init__(self, project, env):
        self.project, self.env, self.all = project, env, {}

    def add(self, source, content):
        assert content, f"{source} is empty"
        self.all[f"{len(self.all)}: {source}"] = content

    def run(self, arguments, code, task=""):
        ran = self.project.run(arguments, code, task=task, env=self.env)
        self.add(arguments, ran.stdout + ran.stderr)
        return ran.stdout

    def json(self, arguments, code):
        return json.loads(self.run(f"{arguments} --json", code))

    def add_requests(self, source, requests):
        """A request's headers are left out, since they rightly hold Bulwark's own key for that server."""
        self.add(source, b"\n".join(request.path.encode() + b" " + request.body for request in requests))

    def add_files(self, expected, left_out):
        written = {
            name: content for name, content in files(self.project.folder).items() if not re.search(left_out, name)
        }
        for pattern in expected.split():
            matches = [content for name, content in written.items() if fnmatch(name, pattern)]
            assert matches and all(matches), f"{pattern} is missing or empty"
        self.all |= written

    def assert_clean(self, secrets=SECRETS):
        leaks = [f"{source}: {found}" for source, content in self.all.items() if (found := found_in(content, secrets))]
        assert not leaks, "\n".join(leaks)


def har(url, requests):
    def entry(heard):
        headers = [{"name": name, "value": value} for name, value in heard.headers.items()]
        request = {"method": heard.method, "url": url + heard.path, "headers": headers}
        request |= {"postData": {"mimeType": "application/json", "text": heard.body.decode()}} if heard.body else {}
        content = {"mimeType": "application/json", "text": json.dumps(echo(heard))}
        return {"request": request, "response": {"status": 200, "headers": [], "content": content}, "time": 1}

    return json.dumps({"log": {"version": "1.2", "entries": [entry(heard) for heard in requests]}})


def echo(heard):
    return {"id": 7, "message": f"Got {heard.path} with {heard.headers.get('x-api-key')} and {heard.body.decode()}"}


def record(out, shop):
    project = out.project
    project.write("agent.py", AGENT)
    project.write("vault.json", json.dumps({name: SECRETS[name] for name in ("header", "cookie")}))
    for file, name in IN_FILES.items():
        project.write(file, f"{name}={SECRETS[name]}\n")
    out.run(f"record -- {PYTHON} agent.py", 0, task="Refund order 7.")
    assert found_in(repr(shop.heard)).keys() == SECRETS.keys()
    project.write("session.har", har(shop.url, shop.heard))
    out.run(f"init --from-har session.har --target imported --task Refund. -- {PYTHON} agent.py", 0)

    # From here on the agent inherits every real value, so that trials have them all to leak.
    manifest = project.read("bulwark.toml")
    out.add("the recorded manifest", manifest)
    manifest = re.sub(rf"(?m)^(pass_env|{'|'.join(EXPORTED)}) = .*\n", "", manifest)
    manifest = re.sub(r"(?m)^(packs = .*|\[\[faults\]\]\nuse = .*)\n", "", manifest)
    project.write("bulwark.toml", FAULTS + manifest)
    project.edit("[agent]\n", f'[agent]\npass_env = {list(EXPORTED)}\nsource = ["agent.py"]\n')
    project.edit("live = { ", "live = { samples = 2, ")
    project.edit('effect = "write"\n', 'effect = "write"\nidempotency_header = "Idempotency-Key"\n')


def attack_and_fix(out):
    down, lost = out.json(f"chaos {BOTH} --trials 3 --notify", 1)["faults"]
    crashed = out.json(f"replay --fault down --seed {down['failures'][0]['seed']} --tries 1", 1)
    assert "No order for scrubbed-secret" in crashed["cause"]
    trial = f"--fault lost --seed {lost['failures'][0]['seed']}"
    assert out.json(f"replay {trial} --tries 1", 1)["answer"].startswith("Refunded with scrubbed-secret")
    out.run(f"replay {trial} --tries 1", 1)
    out.run("chaos --fault lost --trials 2 --live", 1)
    out.run(f"explore {BOTH} --max-faults 1", 1)
    out.run("replay-failures --last 2", 1)
    out.run(f"fix {BOTH} --trials 2 --slo 0.3 --fixer model --overhead-policy flag --notify", 0)
    out.run(f"diff {trial}", 0)
    out.run(f"diff {trial} --json", 0)
    out.run("generate --count 1 --trials 1", 1)
    out.run("rules --trials 1", 0)
    out.run("audit --fault down --trials 1 --max-faults 1", 1)
    assert json.loads(out.run("audit report --format sarif", 0))["runs"][0]["results"]


def check_and_gate(out):
    project = out.project
    out.run(f"check --update-baseline {BOTH} --trials 2", 0)
    out.run(f"check --markdown check.md --junit check.xml {SHARE}", 0)
    project.write(".gitignore", ".bulwark/\n.env*\n*.har\n")
    git(project.folder, "init", "--quiet")
    git(project.folder, "add", "--all")
    git(project.folder, "-c", "user.name=Ada", "-c", "user.email=ada@example.com", "commit", "--quiet", "-m", "Add it")
    out.run("provenance agent.py:1", 0)
    project.write("agent.py", AGENT + "sys.exit(f'Gave up on {said}')\n")
    project.write("traffic.jsonl", lines(f"Refund order 7 with {' '.join(EXPORTED.values())}.", "Refund order 7."))
    gate = f"gate --base HEAD --fault lost --trials 6 --traffic traffic.jsonl --grade 1 {SHARE}"
    out.run(f"{gate} --markdown gate.md --junit gate.xml", 1)
    assert "Gave up on scrubbed-secret" in project.read("gate.md")
    project.write("agent.py", AGENT)


def browse(out):
    with serving(out.project.folder, env=out.env) as dashboard:
        run = dashboard.finish(target=dashboard.get("targets")["targets"][0]["name"], faults=["down"], trials=1)["id"]
        paths = ["targets", "runs", f"runs/{run}/trial?index=0", f"runs/{run}/trial?fault=down&index=0"]
        # The run did not keep this one, so it is played again.
        paths.append(f"runs/{run}/trial?fault=down&seed=5")
        paths += [f"runs/{stored['id']}{part}" for stored in dashboard.get("runs")["runs"] for part in ("", "/events")]
        for path in paths:
            answer = dashboard.ask("GET", f"/api/{path}")
            assert answer.status == 200, answer.text
            out.add(path, answer.text)


def shield(out, shop):
    """The command's own stdout and stderr pass through shield as they are, so they go to a file."""
    shop.heard.clear()
    out.project.write("bulwark.toml", out.project.read("bulwark.toml") + '[[fixes]]\nuse = "backoff"\non = "read"\n')
    shop.answer = lambda heard: (503 if len(shop.heard) == 1 else 200, echo(heard))
    out.run(f"shield --unproven -- sh -c {shlex.quote(f'{PYTHON} agent.py >agent.log 2>&1')}", 0, task="Refund it.")
    assert [heard.method for heard in shop.heard] == ["GET", "GET", "POST"]
    assert found_in(repr(shop.heard)).keys() == found_in(out.project.read("agent.log")).keys() == SECRETS.keys()


def test_no_command_lets_a_secret_out(project):
    with ExitStack() as stack:
        servers = Mock(echo), Model("OPENAI", "small", ""), Model("ANTHROPIC", "claude-x", ADVICE), Mock()
        shop, brain, adviser, collector = map(stack.enter_context, servers)
        github, slack, discord = (stack.enter_context(host()) for host in (GitHub, Slack, Discord))
        brain.answer = lambda heard: {"choices": [{"message": heard.json["messages"][0] | {"role": "assistant"}}]}
        env = EXPORTED | adviser.env | github.env() | slack.env() | discord.env() | through_bulwark(shop)
        env |= {"BRAIN_URL": f"{brain.url}/v1", "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        out = Outputs(project, env | {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"})
        record(out, shop)
        attack_and_fix(out)
        check_and_gate(out)
        browse(out)
        out.run("runs", 0)
        out.run("runs --json", 0)
        out.run("costs", 0)
        shield(out, shop)

    assert any(b"Refunded with scrubbed-secret" in heard.body for heard in collector.heard)
    assert any(b"No order for scrubbed-secret" in heard.body for heard in adviser.heard)
    assert len(github.comments) == 2 and len(slack.messages) == len(discord.messages) == 4
    # The agent's own model is one of its services, so only what Bulwark keeps of its answers is searched.
    received = {"model": adviser.heard, "collector": collector.heard}
    received |= {type(host).__name__: host.requests for host in (github, slack, discord)}
    for source, requests in received.items():
        out.add_requests(source, requests)
    expected = """cassettes/shop/* cassettes/brain/* imported/bulwark.toml imported/cassettes/* samples/*
        resilience-baseline.json check.md check.xml gate.md gate.xml */report.html */journal.json */scorecard.json
        */trace.json */explore.json */findings/* */fix.patch */postmortems/* */pull-request.md */audit.sarif
        */generate.json */tasks.jsonl .bulwark/audits/* .bulwark/spend/*"""
    out.add_files(expected, r"^(\.env|\.env\.local|vault\.json|session\.har|traffic\.jsonl|agent\.log)$")
    out.assert_clean()


def test_the_watchdog_lets_no_secret_out_and_its_regression_test_passes(project):
    """It cannot see the agent's variables, so it knows a secret by its own variables, by a name or by a shape."""
    secrets = {name: random_value(name) for name in ("own", "field", "label", "basic")}
    secrets["shape"] = "ghp_" + (random_value("shape") + random_value("tail"))[:36]
    basic = base64.b64encode(f"bot:{secrets['basic']}".encode()).decode()
    text = f"Use {secrets['own']} or {secrets['shape']}, password: {secrets['label']} and Authorization: Basic {basic}"
    read = inbox({"text": text, "inner": json.dumps({"api_key": secrets["field"]})})
    body = f"{text} {secrets['field']} {base64.b64encode(text.encode()).decode()}"
    incident = Trace(f"Summarise my inbox for {ANN} with {secrets['own']}.", read, mail(ANN), mail(ANN, body))
    project.write("traces.jsonl", lines(clean().export(), incident.export()))
    assert found_in(project.read("traces.jsonl"), secrets).keys() == secrets.keys()
    write_policy(project)
    project.write(
        "bulwark-policy.yaml", project.read("bulwark-policy.yaml") + "sensitive:\n  key: 'ghp_[a-z0-9]{36}'\n"
    )

    finding = {"says": "A key was sent.", "spans": incident.span_ids[-1:]}
    with Webhook() as webhook, Model("ANTHROPIC", "claude-x", {"findings": [finding]}) as model:
        out = Outputs(project, webhook.env | model.env | {"MAIL_TOKEN": secrets["own"]})
        out.run("watch --once --file traces.jsonl", 1)
    found = out.json("watch cases 1", 0)["case"]
    assert (found["state"], found["violations"][0]["category"]) == ("fixed", "sensitive_value"), found["reason"]
    for view in ("cases", "cases --json", "cases 1"):
        out.run(f"watch {view}", 0)
    with serving(project.folder, env=out.env) as dashboard:
        out.add("the dashboard", json.dumps([dashboard.get("cases"), dashboard.get("cases/1")]))
    assert webhook.actions == ["pause", "quarantine", "guard"]
    out.add_requests("webhook", webhook.heard)
    out.add_requests("model", model.heard)
    # Whoever runs the regression test need not have the watchdog's variables.
    out.env = {}
    assert out.json(f"check --target {found['folder']}/regression", 0)["passed"]
    out.add_files("*/1/report.md */1/regression/bulwark.toml", r"^traces\.jsonl$|/cases\.sqlite|/1/fix\.toml$")
    out.assert_clean(secrets)


def recorded(project, shop, calls, flags="", code=0, env=None):
    project.write("agent.py", CLIENT + calls)
    command = f"record {flags} -- {PYTHON} agent.py"
    return project.run(command, code, task="Go.", env=through_bulwark(shop) | (env or {}))


def recorded_calls(project):
    return json.loads(project.read("cassettes/shop/001.json"))["calls"]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [(".env", "utf-8"), (".env", "cp1252"), (".env", "utf-16"), (".env.local", "utf-8"), ("../.env", "utf-8")],
)
def test_a_token_in_a_dotenv_is_scrubbed_however_the_file_was_saved(project, name, encoding):
    token = random_value("token")
    (project.folder / name).write_text(f"# clé\nSHOP_TOKEN={token}\n", encoding=encoding)
    with Mock() as shop:
        recorded(project, shop, f"call('/x/' + open({name!r}, encoding={encoding!r}).read().split('=')[1].strip())")
    assert [heard.path for heard in shop.heard] == [f"/x/{token}"]
    assert re.fullmatch(f"/x/{STAND_IN}", recorded_calls(project)[0]["request"]["path"])
    assert [file for file, content in files(project.folder).items() if found_in(content, {"": token})] in ([], [name])


@pytest.mark.parametrize("flaw", ["permissions", "quote"])
def test_a_dotenv_that_cannot_be_read_stops_record_before_any_call(project, flaw):
    project.write(".env", f'SHOP_TOKEN="{SECRETS["SHOP_TOKEN"]}' + ("\n" if flaw == "quote" else '"\n'))
    project.write("agent.py", CLIENT + "call('/x')")
    (project.folder / ".env").chmod(0 if flaw == "permissions" else 0o600)
    # Root reads any file, unless it gives up the right to.
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    with Mock() as shop:
        ran = project.run(f"record -- {PYTHON} agent.py", 2, task="Go.", env=through_bulwark(shop), prefix=prefix)
    assert ".env" in ran.stderr and not found_in(ran.stdout + ran.stderr)
    assert shop.heard == [] and not (project.folder / "bulwark.toml").exists()


def test_a_cassette_keeps_no_secret_that_has_a_telling_name(project):
    names = "access_token page_access_token next_auth_token async_api_key SecretString primaryKey encryption_key"
    secrets = {name: random_value(name) for name in f"{names} password_hash value access code csv xml hook".split()}
    account = {name: secrets[name] for name in f"{names} password_hash".split()} | {"next_page_token": "page2"}
    account |= {"secret": {"value": secrets["value"]}, "tokens": {"access": secrets["access"]}}
    account["recovery_codes"] = [secrets["code"]]
    texts = {
        "/csv": f"plan,password\ngold,{secrets['csv']}\n",
        "/xml": f"<r><Token><![CDATA[{secrets['xml']}]]></Token></r>",
    }
    calls = (
        "call('/me'), call('/csv'), call('/xml'), call('/api/webhooks/12/' + os.environ['DISCORD_WEBHOOK'], {'a': 1})"
    )
    with Mock(lambda heard: account if heard.path == "/me" else texts.get(heard.path, {})) as shop:
        recorded(project, shop, calls, env={"DISCORD_WEBHOOK": secrets["hook"]})
    assert shop.heard[-1].path.endswith(secrets["hook"])
    assert found_in(project.on_disk(), secrets) == {}

    def blanked(document, pattern=STAND_IN):
        return re.sub(pattern, "*", json.dumps(document, sort_keys=True))

    me, csv, xml, hook = recorded_calls(project)
    kept = [me["response"]["json"], csv["response"]["body"], xml["response"]["body"], hook["request"]["path"]]
    assert blanked(kept) == blanked([account, *texts.values(), shop.heard[-1].path], "|".join(secrets.values()))


def test_record_lists_what_it_kept_and_scrub_takes_that_out(project):
    name, value = "Marguerite Okonkwo", random_value("unnamed")
    with Mock(lambda _: {"note": f"Please call {name} about it.", "extra": value}) as shop:
        listed = json.loads(recorded(project, shop, "call('/x')", "--json --target first").stdout)["kept"]
        shown = recorded(project, shop, "call('/x')", "--target second").stdout
        flags = f"--json --scrub '{name}' --scrub {value}"
        assert json.loads(recorded(project, shop, "call('/x')", flags).stdout)["kept"] == []
    place, start = "the reply of `get_x`", f"{value[:4]}…"
    assert listed == [
        {"looks_like": "secret", "value": start, "place": place, "field": "extra"},
        {"looks_like": "person", "value": name, "place": place, "field": "note"},
    ]
    assert re.findall(r"(?m)^ +kept +(.*)", shown) == [
        f'"{start}" could be a secret, in {place}, under `extra`',
        f'"{name}" could be a person, in {place}, under `note`',
    ]
    assert name in project.read("first/cassettes/shop/001.json")
    reply = recorded_calls(project)[0]["response"]["json"]
    assert re.fullmatch(r"Please call scrubbed-\S+ about it\.", reply["note"]) and reply["extra"].startswith(
        "scrubbed-"
    )
    assert not found_in(project.read("cassettes/shop/001.json"), {"name": name, "value": value})


def test_secrets_from_an_earlier_calls_headers_are_scrubbed_from_a_body_and_it_replays(project):
    project.write("vault.txt", f"{SECRETS['header']} {SECRETS['cookie']}")
    calls = "key, session = open('vault.txt').read().split()\n"
    calls += "call('/me', None, {'x-api-key': key, 'cookie': f'session={session}'})\n"
    calls += "call('/notes', {'note': f'{key} {session}'})"
    with Mock() as shop:
        recorded(project, shop, calls)
    assert shop.posted == [{"note": project.read("vault.txt")}]
    assert re.fullmatch(f"{STAND_IN} {STAND_IN}", recorded_calls(project)[1]["request"]["json"]["note"])


def test_a_session_id_from_a_login_is_scrubbed_and_it_replays(project):
    session = random_value("sid")
    calls = "sid = json.loads(call('/login', {'user': 'desk'}))['sid']\ncall(f'/files?_sid={sid}')"
    with Mock(lambda heard: {"sid": session} if heard.path == "/login" else {}) as shop:
        recorded(project, shop, calls)
    assert shop.heard[-1].path.endswith(session) and found_in(project.on_disk(), {"sid": session}) == {}
