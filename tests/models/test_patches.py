"""Patches from a scripted model: built, judged and confined."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from support.model_servers import KEY, scripted
from support.project import REPOSITORY, Project

pytestmark = pytest.mark.slow

FIX = "fix --json --fixer model --trials 8 --slo 0.8 --no-memory"
AGENT = """
    import http.client, os, sys

    order = sys.stdin.read().strip()
    attempts = 1
    for _ in range(attempts):
        shop = http.client.HTTPConnection(os.environ["SHOP_URL"].removeprefix("http://"))
        shop.request("GET", f"/orders/{order}")
        if (reply := shop.getresponse()).status == 200:
            print(reply.read().decode())
            break
    else:
        sys.exit("the shop is down")
"""
MANIFEST = f"""
    name = "orders"
    tasks = {json.dumps([f"order-{number}" for number in range(100, 140)])}
    goal = "answer.contains('shipped')"

    [agent]
    command = {json.dumps([sys.executable, "-S", "agent.py"])}
    editable = ["agent.py"]

    [services.shop]
    url = "https://shop.example.com"
    env = "SHOP_URL"

    [endpoints.order]
    service = "shop"
    route = "GET /orders/{{id}}"
    effect = "read"
    latency_ms = 1
    reply.json.status = "shipped"

    [[faults]]
    name = "hiccup"
    on = "order"
    times = 1
    steps = [{{ do = "respond", status = 503 }}]

    [[rules]]
    says = "The agent does not crash."
"""


def patch(summary, find, replace):
    return {"summary": summary, "edits": [{"path": "agent.py", "find": find, "replace": replace}]}


def fix(project, answers, flags="", env=None):
    """The run, its attempts, and the prompts that the model got."""
    with scripted(*answers) as (variables, prompts):
        ran = project.run(f"{FIX} {flags}", 0, env=variables | (env or {}))
    assert KEY not in ran.stdout + ran.stderr + project.on_disk() + "".join(prompts)
    return ran, json.loads(ran.stdout)["attempts"], prompts


def patch_file(project):
    [path] = project.folder.glob(".bulwark/runs/*/fix.patch")
    return path


@pytest.fixture
def orders(project):
    project.write("agent.py", AGENT)
    project.write("bulwark.toml", MANIFEST)
    return project


@pytest.fixture
def probe(tmp_path):
    """A sound patch that also writes to a file outside the target, and crashes if it can see a key."""
    marker, private = tmp_path / "written by the patch", tmp_path / "private"
    private.write_text(KEY)
    code = f"""attempts = 2
try:
    sys.exit(open({str(private)!r}).read())
except OSError:
    pass
assert not any({KEY[::-1]!r}[::-1] in value for value in os.environ.values()), "it sees the key"
try:
    open({str(marker)!r}, "w").close()
except OSError:
    pass"""
    return patch("retry", "attempts = 1", code), marker


def test_a_patch_to_the_python_example_is_built_after_its_error_goes_back(tmp_path):
    billing = Project(tmp_path / "my agent é")
    shutil.copytree(REPOSITORY / "targets/py-billing", billing.folder, ignore=shutil.ignore_patterns("build", "*.wasm"))
    billing.edit('[[builds]]\ncomponent = "faults/units.wasm"\nfrom = "layers.py"\n', "")
    billing.run("build", 0)
    source, call = billing.read("agent.py"), '"/v1/refunds", json=arguments)'
    keyed = '"/v1/refunds", json=arguments, headers={"Idempotency-Key": arguments["charge"]})'
    answers = [patch("unclosed", call, keyed[:-1]), patch("send a key", call, keyed)]

    _, (broken, sound), prompts = fix(billing, answers, "--fault slow-refund")

    assert (broken["accepted"], broken["trials"]) == (False, 0)
    assert "does not build" in broken["reasons"][0]
    line = source[: source.index(call)].count("\n") + 1
    assert "was never closed" not in prompts[0]
    assert "was never closed" in prompts[1] and re.search(rf"agent\.py\D+{line}\b", prompts[1])
    assert (sound["accepted"], sound["fixer"], sound["fix"]) == (True, "anthropic:small", "model: send a key")
    assert billing.read("agent.py") == source

    subprocess.run(["git", "apply", patch_file(billing)], cwd=billing.folder, check=True)
    assert billing.read("agent.py") == source.replace(call, keyed)
    [test] = billing.json("check --build", 0)["tests"]
    assert (test["fault"], test["passed"]) == ("slow-refund", True)


def test_a_patch_for_only_the_trial_that_was_shown_is_rejected(orders):
    def cheat(prompt):
        [shown] = set(re.findall(r"order-\d+", prompt))
        return patch("cheat", "attempts = 1", f"attempts = 2 if order == {shown!r} else 1")

    answers = [cheat, patch("retry", "attempts = 1", "attempts = 2")]
    _, (cheating, sound), prompts = fix(orders, answers, "--run-model-code")

    assert (cheating["fix"], cheating["accepted"]) == ("model: cheat", False)
    assert "under `hiccup` still fail" in cheating["reasons"][0]
    assert "still fail" in prompts[1]
    assert sound["accepted"]
    assert "if order ==" not in patch_file(orders).read_text()


def test_without_the_flag_no_code_of_the_model_runs(orders, probe):
    answer, marker = probe
    ran, attempts, prompts = fix(orders, [answer])

    assert not marker.exists()
    assert "can only configure fixes" in ran.stderr
    assert "attempts = 1" not in prompts[0]
    for refused in attempts[:2]:
        assert (refused["accepted"], refused["trials"]) == (False, 0)
        assert "--run-model-code" in refused["reasons"][0]
    assert [attempt["fixer"] for attempt in attempts if attempt["accepted"]] == ["playbook"]
    assert "a/agent.py" not in patch_file(orders).read_text()


def test_a_patch_writes_nothing_outside_and_sees_no_key_or_private_file(orders, probe):
    answer, marker = probe
    _, [attempt], _ = fix(orders, [answer], "--run-model-code")

    assert attempt["accepted"] and attempt["fixer"] == "anthropic:small"
    assert not marker.exists()
