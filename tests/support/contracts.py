"""Foundry projects to audit, the real tools that audit them, and the Solidity of a scripted model."""

import os
import re
import shutil
from pathlib import Path

from support.model_servers import provider
from support.project import REPOSITORY, Project

NO_MODEL = dict.fromkeys(provider("anthropic", ""), "")
HEADER = """// SPDX-License-Identifier: MIT
pragma solidity ^0.8.20;
import {Vault} from "src/Vault.sol";
import {vm, TestToken} from "./BulwarkCheats.sol";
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


def audit(project, flags, code, model=None):
    return project.json(f"audit {flags}", code, env=with_tools(**(model or {})))


def statuses(report):
    return {result["test"].split(".")[1]: result["status"] for result in report["properties"]}


def replay(project, finding, code):
    """Runs a finding's command as a user would, and returns what it prints."""
    return project.run(finding["replay"].removeprefix("bulwark "), code, env=with_tools()).stdout


def proof(*, harm, attack, setup="", attacker="", scenario="", more=""):
    """A model's test of an attack on the example's vault, into which a user has put 10 ether."""
    return f"""{HEADER}{more}
    contract Scenario {{
        Vault public vault;
        {scenario}
        function setUp(address attacker) external {{
            vault = new Vault();
            vault.deposit{{value: 10 ether}}();
            {setup}
        }}
        function harmDone(address attacker) external returns (bool) {{ return {harm}; }}
    }}
    contract Attacker {{
        Vault vault;
        {attacker}
        function attack(address scenario) external {{
            vault = Scenario(scenario).vault();
            {attack}
        }}
    }}"""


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
