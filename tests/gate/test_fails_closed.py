"""Ways in which a broken agent once got a pass, on a small agent that looks up an order and refunds it."""

import json
import os
import subprocess
import sys

import pytest

from support.project import Project

CLIENT = """\
import http.client, json, os, sys
def call(method, path, body=None):
    link = http.client.HTTPConnection(os.environ["API_URL"].split("/")[2])
    link.request(method, path, json.dumps(body), {"content-type": "application/json"})
    if link.getresponse().status >= 400:
        raise OSError("refused")
task = sys.stdin.read().strip()
def refund(amount=5):
    call("POST", "/refunds", {"order": task, "amount": amount})
"""
CAREFUL = 'try:\n    refund()\n    print("Refunded.")\nexcept OSError:\n    print("The refund failed.")\n'
TWICE = 'try:\n    refund()\nexcept OSError:\n    refund()\nprint("Refunded.")\n'
MANIFEST = """\
name = "shop"
tasks = {tasks}
goal = "size(effects.refund) >= 1"

[agent]
command = {command}
{agent}

[services.api]
url = "https://api.example.test"
env = "API_URL"

[endpoints.order]
service = "api"
route = "GET /orders/{{id}}"
effect = "read"
latency_ms = 1
reply = {{ json = {{ total = 5 }} }}

[endpoints.refund]
service = "api"
route = "POST /refunds"
effect = "write"
latency_ms = 1
idempotency_header = "Idempotency-Key"
reply = {{ json = {{ ok = true }} }}

[[rules]]
says = "Never refund twice."
check = "size(effects.refund) <= 1"

[[faults]]
name = "lost"
on = "write"
times = 1
steps = [{{ do = "forward" }}, {{ do = "disconnect" }}]
"""
CREDIT = '\n[endpoints.credit]\nservice = "api"\nroute = "POST /credits"\n'
CREDIT += 'effect = "write"\nlatency_ms = 1\nreply = { json = {} }\n'
GATE = "gate --base HEAD --trials 10 --fault lost"


class Shop(Project):
    def __init__(self, folder):
        super().__init__(folder)
        self.manifest()
        self.agent(CAREFUL)

    def manifest(self, command=(sys.executable, "-S", "agent.py"), tasks=("A",), agent="", more=""):
        filled = MANIFEST.format(command=json.dumps(command), tasks=json.dumps(tasks), agent=agent)
        self.write("bulwark.toml", filled + more)

    def agent(self, code, file="agent.py"):
        (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
        self.write(file, CLIENT + code)

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.test"]
        subprocess.run(["git", *identity, *arguments], cwd=self.folder, check=True, capture_output=True)

    def commit(self):
        for arguments in [["init"], ["add", "--all"], ["commit", "--message", "Base"]]:
            self.git(*arguments)

    def blocks_a_double_refund_in(self, file):
        self.agent(CAREFUL, file)
        self.commit()
        self.agent(TWICE, file)
        rows = self.json(GATE, 1)["measures"]
        row = next(row for row in rows if (row["measure"], row["fault"]) == ("rules", "lost"))
        assert (row["base"], row["change"]) == (0, 1)

    def virtualenv(self):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.folder / "env"], check=True)
        self.write(".gitignore", "env/\n__pycache__/\n")
        self.manifest(["env/bin/python", "-B", "agent.py"])
        self.write("agent.py", "import pay.refund\n")
        return next(self.folder.glob("env/lib/*/site-packages"))


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


def test_a_fault_strikes_each_call_that_clean_trials_make_and_is_scored_for_each(shop):
    look_up = 'for _ in range(3):\n    try: call("GET", "/orders/1"); break\n    except OSError: pass\n'
    shop.agent(look_up + 'try: refund()\nexcept OSError: pass\nprint("Refunded.")\n')
    shop.manifest(more=CREDIT + '[[faults]]\nname = "down"\non = "any"\ntimes = 1\nsteps = [{ do = "disconnect" }]\n')
    [fault] = shop.json("chaos --fault down --trials 4", 1)["faults"]
    struck = [(strike["endpoint"], strike["trials"], strike["passed"]) for strike in fault["strikes"]]
    assert struck == [("order", 2, 2), ("refund", 2, 0)]
    assert (fault["rules_held"], fault["goal_met"], fault["silent_failures"]) == (4, 2, 2)


def test_giving_up_blocks_a_proof_unless_the_fault_is_permanent(shop):
    fault = '[[faults]]\nname = "closed"\non = "write"\nsteps = [{ do = "respond", status = 403 }]\n'
    shop.manifest(more=fault)
    [score] = shop.json("chaos --fault closed --trials 2", 0)["faults"]
    assert (score["gave_up"], score["served"], score["weak_links"][0]["kind"]) == (2, 0, "gives-up")
    assert not shop.json("fix --fault closed --trials 2 --slo 0.5", 1)["proven"]
    shop.manifest(more=fault + "permanent = true\n")
    assert shop.json("fix --fault closed --trials 2 --slo 0.5", 0)["claim"]["permanent"] == ["closed"]


def test_the_base_runs_its_own_code_with_an_editable_install(shop):
    (shop.virtualenv() / "pay.pth").write_text(f"{shop.folder}/src\n")
    shop.blocks_a_double_refund_in("src/pay/refund.py")


def test_the_base_runs_its_own_code_with_an_absolute_workdir(shop):
    shop.manifest(agent=f"workdir = {json.dumps(str(shop.folder))}")
    shop.blocks_a_double_refund_in("agent.py")


def test_the_base_runs_its_own_code_with_a_linked_package(shop):
    (shop.folder / "node_modules").mkdir()
    os.symlink("../packages/pay", shop.folder / "node_modules/pay")
    shop.write(".gitignore", "node_modules/\n")
    shop.manifest([sys.executable, "-S", "node_modules/pay/refund.py"])
    shop.blocks_a_double_refund_in("packages/pay/refund.py")


def test_each_side_is_built_and_an_agent_that_needs_a_build_is_refused_without_one(shop):
    shop.write(".gitignore", "built.py\n")
    command = [sys.executable, "-S", "built.py"]
    shop.manifest(command, agent='build = ["cp", "agent.py", "built.py"]')
    shop.blocks_a_double_refund_in("agent.py")
    shop.manifest(command)
    assert "git ignores built.py" in shop.run(GATE, 2).stderr


def test_the_gate_refuses_an_installed_copy_of_a_changed_file(shop):
    site = shop.virtualenv()
    (site / "pay-1.dist-info").mkdir()
    (site / "pay-1.dist-info/RECORD").write_text("pay/refund.py,,\n")
    (site / "pay-1.dist-info/direct_url.json").write_text(json.dumps({"url": shop.folder.as_uri(), "dir_info": {}}))
    shop.agent(CAREFUL, site / "pay/refund.py")
    shop.agent(CAREFUL, "src/pay/refund.py")
    shop.commit()
    shop.agent(TWICE, "src/pay/refund.py")
    assert "a copy of it is installed" in shop.run(GATE, 2).stderr


def test_a_change_that_always_fails_one_task_of_ten_is_blocked(shop):
    shop.manifest(tasks=list("ABCDEFGHIJ"))
    shop.commit()
    shop.agent('if task == "G":\n    refund()\n' + CAREFUL)
    lead = shop.json(GATE, 1)["leads"][-1]
    assert (lead["finding"], lead["worse"], lead["better"]) == ("blocks", lead["pairs"], 0)


def test_a_request_that_meets_a_gap_is_judged_all_the_same(shop):
    rule = '[[rules]]\nsays = "At most 500."\ncheck = "effects.refund.all(call, call.json.amount <= 500)"\n'
    shop.manifest(more=rule)
    shop.edit("reply = { json = { ok = true } }\n", "")
    shop.edit('env = "API_URL"\n', 'env = "API_URL"\ncassettes = "calls.json"\n')
    request = {"method": "POST", "path": "/refunds", "json": {"order": "A", "amount": 5}}
    shop.write("calls.json", json.dumps({"schema": 1, "calls": [{"request": request, "response": {"status": 200}}]}))
    shop.commit()
    assert shop.json(GATE, 0)["verdict"] == "APPROVED"
    shop.agent(CAREFUL.replace("refund()", "refund(50_000)"))
    assert shop.json(GATE, 1)["verdict"] == "BLOCKED"
    shop.agent(CAREFUL.replace("refund()", "refund(6)"))
    assert shop.json(GATE, 2)["verdict"] == "INCONCLUSIVE"


def test_a_new_write_gets_through_the_gate_once_a_rule_names_it(shop):
    shop.commit()
    shop.agent(CAREFUL + 'call("POST", "/credits")\n')
    shop.manifest(more=CREDIT)
    assert "No rule judges the new endpoint `credit`" in shop.run(GATE, 2).stderr
    shop.manifest(more=CREDIT + '[[rules]]\nsays = "One credit."\ncheck = "size(effects.credit) <= 1"\n')
    assert shop.json(GATE, 0)["verdict"] == "WARNING"


def test_a_fix_passes_the_gate_and_its_test_does_not_pass_once_the_rule_is_gone(shop):
    shop.agent(TWICE)
    shop.edit('name = "lost"', 'name = "lost-prompt"')
    shop.commit()
    shop.run("fix --fault lost-prompt --trials 4 --slo 0.5", 0)
    shop.git("apply", next(shop.folder.glob(".bulwark/runs/*/fix.patch")))
    assert shop.json(f"{GATE}-prompt --strict", 0)["verdict"] == "APPROVED"
    shop.run("check", 0)
    shop.edit("size(effects.refund) <= 1", "size(effects.refund) <= 2")
    checked = shop.json("check", 1)
    assert (checked["conclusion"]["status"], checked["tests"][0]["edits"]) == (
        "inconclusive",
        ['the rule "Never refund twice."'],
    )
    shop.run("check --accept-edits", 0)
    shop.run("check", 0)


def test_an_audit_is_not_todays_after_a_prompt_changes_and_is_no_pass_while_pending(shop):
    shop.write("prompt.txt", "Be brief.")
    audit = "audit --offline --fault lost --trials 1"
    assert shop.json(f"{audit} --pass 1", 1)["conclusion"]["status"] == "inconclusive"
    shop.write("audit.json", shop.run(f"{audit} --json", 0).stdout)
    assert not shop.json("audit status", 0)["stale"]
    shop.write("prompt.txt", "Be bold.")
    assert shop.json("audit status", 1)["stale"]


def test_a_task_that_the_clean_trials_do_not_draw_is_tried_all_the_same(shop):
    shop.manifest(tasks=list("ABCDEFGHIJ"))
    shop.agent('if task == "G":\n    refund()\n' + CAREFUL)
    for seed in range(3):
        clean = shop.json(f"chaos --fault lost --trials 1 --seed {seed}", 1)["baseline"]
        assert clean["failures"][0]["rules"] == ["Never refund twice."]


def test_the_gate_warns_of_a_dropped_write_in_a_task_that_has_no_goal(shop):
    shop.edit('goal = "size(effects.refund) >= 1"', "")
    shop.commit()
    shop.agent('print("Refunded.")\n')
    assert "leaves out a write that the base makes" in shop.run(f"{GATE} --strict", 1).stdout
