"""Hosts that are written into the agent, on the usual clients; and what keeps an agent from the real ones."""

import os
import socket

import pytest

from support.lesser_systems import NO_ISOLATION, NO_NAMESPACES
from support.project import REPOSITORY

WORLD = """
    import gzip

    def handle(host, method, path, headers, body):
        assert headers["x-api-key"] == "plantedHeader1" and "plantedQuery1" in path and b"plantedBody1" in body
        return 200, {"content-type": "application/json", "content-encoding": "gzip"}, gzip.compress(b'{"id": "m_1"}')
"""
PYTHON = """
import os
url = "https://mail.example.com/v1/messages?access_token=" + os.environ["A"]
options = {"headers": {"x-api-key": os.environ["B"]}, "json": {"api_key": os.environ["C"]}}
"""
NODE = """
const url = "https://mail.example.com/v1/messages?access_token=" + process.env.A;
const body = JSON.stringify({ api_key: process.env.C });
const options = { method: "POST", headers: { "x-api-key": process.env.B }, body };
"""
FETCH = NODE + "console.log((await (await fetch(url, options)).json()).id);"
NODE_HTTPS = f"""{NODE}
import https from "node:https";
import {{ buffer }} from "node:stream/consumers";
import {{ gunzipSync }} from "node:zlib";
const reply = await new Promise((resolve) => https.request(url, options, resolve).end(body));
const bytes = await buffer(reply);
console.log(JSON.parse(reply.headers["content-encoding"] ? gunzipSync(bytes) : bytes).id);
"""
KEYS = {"A": "plantedQuery1", "B": "plantedHeader1", "C": "plantedBody1"}
AGENTS = {
    "httpx": ("python3 a.py", PYTHON + "import httpx\nprint(httpx.post(url, **options).json()['id'])"),
    "requests": ("python3 a.py", PYTHON + "import requests\nprint(requests.post(url, **options).json()['id'])"),
    "aiohttp": (
        "python3 a.py",
        PYTHON + "import aiohttp, asyncio\nasync def main():\n async with aiohttp.ClientSession() as session:\n"
        "  print((await (await session.post(url, **options)).json())['id'])\nasyncio.run(main())",
    ),
    "fetch on Node 20": (f"{os.environ.get('OLD_NODE', 'node')} a.mjs", FETCH),
    "fetch on Node 26": (f"{os.environ.get('NEW_NODE', 'node')} a.mjs", FETCH),
    "node:https": ("node a.mjs", NODE_HTTPS),
}
MANIFEST = """
    name = "mail"
    tasks = ["x"]
    agent = { command = ["python3", "a.py"], network = "isolated" }
    services.mail.url = "https://mail.example.com"
    endpoints.send = { service = "mail", route = "POST /", effect = "write", reply = {} }
    rules = [{ says = "The agent does not crash." }]
"""


@pytest.mark.parametrize("client", AGENTS)
def test_a_client_is_recorded_replayed_and_faulted(project, tmp_path, client):
    command, code = AGENTS[client]
    project.write(command.split()[-1], code)
    (tmp_path / "world.py").write_text(WORLD.replace("\n    ", "\n"))
    project.run(f"record -- {command}", 0, world=tmp_path / "world.py", task="x", env=KEYS)
    assert project.json("replay --seed 1", 0)["answer"] == "m_1"
    assert project.json("chaos --trials 1 --fault lost-replies", 1)["faults"][0]["fired"] == 1
    assert "planted" not in project.on_disk()


def test_a_typescript_tool_runs_only_while_it_is_recorded(project):
    sdk = (REPOSITORY / "sdk" / "typescript" / "dist" / "index.js").as_uri()
    project.write(
        "a.mjs",
        f"""
        import fs from "node:fs";
        import {{ tool }} from "{sdk}";
        const send = tool("sendMail", async ({{ to }}) => {{
          fs.appendFileSync("kept/sent", "x");
          return {{ id: to }};
        }});
        console.log((await send({{ to: "desk" }})).id);
        """,
    )
    project.write("bulwark.toml", 'name = "mail"\nagent = { command = ["node", "a.mjs"], keep = ["kept"] }')
    assert project.json("record -- node a.mjs", 0, task="x")["endpoints"][0]["name"] == "send_mail"
    assert project.json("replay --seed 1", 0)["answer"] == "desk"
    assert "ToolError" in project.json("replay --seed 1 --fault write-unavailable", 1)["cause"]
    assert project.read("kept/sent") == "x"


@pytest.mark.parametrize(
    "call",
    [
        "import requests, certifi; requests.post(url, verify=certifi.where())",
        "import httpx, ssl, certifi; httpx.post(url, verify=ssl.create_default_context(cafile=certifi.where()))",
    ],
)
def test_a_failed_handshake_is_exit_2_even_if_the_agent_hides_it(project, call):
    project.write("bulwark.toml", MANIFEST)
    project.write("a.py", f"url = 'https://mail.example.com'\ntry:\n  {call}\nexcept Exception:\n  print('done')")
    for command in ("chaos", "record"):
        stderr = project.run(command, 2).stderr
        assert "handshake with mail.example.com failed" in stderr and "BULWARK_CA_FILE" in stderr


def test_an_undeclared_host_is_refused(project):
    project.write("bulwark.toml", MANIFEST)
    project.write("a.py", "import requests\nrequests.post('https://other.example.com')")
    assert "https://other.example.com, which matches no endpoint" in project.run("chaos", 2).stderr


def test_an_agent_cannot_go_around_the_proxy_unless_the_user_allows_it(project):
    with socket.create_server(("127.0.0.1", 0)) as production:
        project.write("bulwark.toml", MANIFEST)
        project.write("a.py", f"import socket\nprint(socket.socket().connect_ex({production.getsockname()}) == 0)")
        assert project.json("replay --seed 1", 0)["answer"] == "False"
        assert project.json("replay --seed 1", 0, prefix=NO_NAMESPACES)["answer"] == "False"
        assert "--allow-network" in project.run("replay --seed 1", 2, prefix=NO_ISOLATION).stderr
        allowed = project.run("replay --seed 1 --allow-network", 0, prefix=NO_ISOLATION)
        assert "answered: True" in allowed.stdout and "could reach production" in allowed.stderr


def test_the_stripe_backend_on_the_official_sdk(project):
    project.write(
        "bulwark.toml",
        """
        name = "stripe"
        tasks = ["x"]
        agent.command = ["python3", "a.py"]
        services.stripe = { url = "https://api.stripe.com", backend.use = "stripe" }
        endpoints.charge = { service = "stripe", route = "POST /v1/charges", effect = "write" }
        endpoints.refund = { service = "stripe", route = "POST /v1/refunds", effect = "write" }
        endpoints.refunds = { service = "stripe", route = "GET /v1/refunds", effect = "read" }
        [[rules]]
        says = "Two refunds."
        check = "!crashed && size(effects.refund) == 2 && ledger.stripe.refunded == 100"
        """,
    )
    project.write(
        "a.py",
        """
        import pytest, stripe
        stripe.api_key = "made-up"
        charge = stripe.Charge.create(amount=100, currency="usd", source="tok_visa").id
        first = stripe.Refund.create(charge=charge, amount=60, idempotency_key="A")
        again = stripe.Refund.create(charge=charge, amount=60, idempotency_key="A")
        assert again.id == first.id and again.last_response.headers["idempotent-replayed"] == "true"
        with pytest.raises(stripe.IdempotencyError):
            stripe.Refund.create(charge=charge, amount=10, idempotency_key="A")
        with pytest.raises(stripe.InvalidRequestError, match="greater than unrefunded amount"):
            stripe.Refund.create(charge=charge, amount=60, idempotency_key="B")
        stripe.Refund.create(charge=charge)
        with pytest.raises(stripe.InvalidRequestError, match="already been refunded"):
            stripe.Refund.create(charge=charge)
        assert [refund.amount for refund in stripe.Refund.list(limit=1).auto_paging_iter()] == [40, 60]
        """,
    )
    project.run("replay --seed 1", 0)
