"""Foundry projects to audit, the real tools that audit them, and the Solidity of a scripted model."""

import os
import re
import shutil
from pathlib import Path

from support.model_servers import provider, scripted
from support.project import REPOSITORY, Project

NO_MODEL = dict.fromkeys(provider("anthropic", ""), "")
HEADER = """// SPDX-License-Identifier: MIT
pragma solidity ^0.8.20;
import {Vault} from "src/Vault.sol";
import {vm, TestToken, ATTACKER_ACCOUNT, ATTACKER_KEY} from "./BulwarkCheats.sol";
"""
CHEATS = "0x7109709ECfa91a80626fF3989D68f67F5b1DD12D"


def tools_folder():
    return Path(os.environ["CONTRACT_TOOLS"])


def with_tools(**more):
    """The variables of a machine that has the three tools, and no model."""
    tools = tools_folder()
    path = os.pathsep.join([os.environ["PATH"], str(tools / "node_modules/.bin"), str(tools / "bin")])
    return NO_MODEL | {"PATH": path, "FOUNDRY_SOLC": str(tools / "solc.cjs"), "FOUNDRY_OFFLINE": "true"} | more


def example(folder, name="vault"):
    shutil.copytree(REPOSITORY / "targets" / name, folder, dirs_exist_ok=True)
    return Project(folder)


def without_own_tests(project, name):
    example(project.folder, name)
    shutil.rmtree(project.folder / "test")


def audit(project, flags, code, model=None):
    return project.json(f"audit {flags}", code, env=with_tools(**(model or {})))


def statuses(report):
    return {result["test"].split(".")[1]: result["status"] for result in report["properties"]}


def replay(project, finding, code):
    """Runs a finding's command as a user would, and returns what it prints."""
    return project.run(finding["replay"].removeprefix("bulwark "), code, env=with_tools()).stdout


def attack_test(*, harm, attack, setup="", users="", finish="", attacker="", scenario="", more="", kind="Vault"):
    """A model's test of an attack on `target`, a contract of this kind, which `setup` must deploy."""
    return f"""{HEADER}{more}
    contract Scenario {{
        {kind} public target;
        {scenario}
        function setUp(address attacker) external {{ {setup} }}
        function usersAct(address attacker) external {{ {users} }}
        function harmDone(address attacker) external returns (bool) {{ return {harm}; }}
    }}
    contract Attacker {{
        {kind} target;
        {attacker}
        function attack(address scenario) external {{
            target = Scenario(payable(scenario)).target();
            {attack}
        }}
        function finish(address scenario) external {{ {finish} }}
    }}"""


def proof(*, setup="", **parts):
    """A model's test of an attack on the example's vault, into which a user has put 10 ether."""
    return attack_test(setup=f"target = new Vault(); target.deposit{{value: 10 ether}}(); {setup}", **parts)


def claim(function, kind, **more):
    return {"breaks": True, "function": function, "kind": kind, "severity": "high", "reason": "It is so."} | more


def contract_model(*, claims=None, proofs=None, fuzzing=None, symbolic=None, dismissed=()):
    """Answers each role's prompt. `claims` is by role, and `proofs` holds each attempt's file by kind of bug."""
    attempts = {kind: list(files) for kind, files in (proofs or {}).items()}
    holds = [{"breaks": False, "property": number, "reason": "It holds."} for number in range(1, 5)]

    def answer(prompt):
        suspected = re.search(r'name="suspected bug">.*?"kind":"([^"]+)"', prompt, re.DOTALL)
        if role := re.search(r"You (?:are an? |search )(attacker|verifier|economist|similar code)", prompt):
            return {"claims": (claims or {}).get(role[1], holds if role[1] == "verifier" else [])}
        if "for a false positive" in prompt:
            return {"false_positive": suspected[1] in dismissed, "reason": "A guard stops it."}
        if "You write a proof" in prompt:
            left = attempts[suspected[1]]
            return {"solidity": left.pop(0) if len(left) > 1 else left[0]}
        if "You review" in prompt:
            ids = re.findall(r'"id":"(\w+)"', prompt)
            return {"reviews": [{"id": found, "upheld": True, "reason": "It is real."} for found in ids]}
        return {"solidity": fuzzing if "Foundry invariant tests" in prompt else symbolic}

    return answer


def with_model(project, flags, code, **script):
    """Audits with a `contract_model`, and returns the report and the prompts."""
    with scripted(contract_model(**script), with_instructions=True) as (model, prompts):
        return audit(project, flags, code, model), prompts


def reasons_by_kind(report):
    return {discarded["claim"].split('"')[1]: discarded["reason"] for discarded in report["discarded"]}
