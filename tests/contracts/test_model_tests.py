"""With a scripted model and the real tools, all six passes run on the example and on its twin."""

import shutil
import threading

import pytest

from support.contracts import (
    HEADER,
    audit,
    claim,
    contract_model,
    proof,
    reasons_by_kind,
    replay,
    statuses,
    with_model,
    without_own_tests,
)
from support.model_servers import scripted
from support.project import Project

pytestmark = pytest.mark.slow

ACCESS = proof(harm="target.agent() == attacker", attack="target.setAgent(address(this));")
REENTRANCY = proof(
    setup="target.approvePayout{value: 1 ether}(address(0xbeef));",
    harm="address(target).balance < target.totalAssets()",
    attacker="uint256 times; receive() external payable { if (++times < 5) target.claimPayout(); }",
    attack="""target.setAgent(address(this));
        target.approvePayout{value: 1 ether}(address(this));
        target.claimPayout();""",
)
ROUNDING = proof(
    setup="target.addYield{value: 10 ether}();",
    harm="target.totalAssets() < 20 ether",
    attacker="receive() external payable {}",
    attack="target.withdraw(1);",
)
FALSE_CLAIM = proof(harm="target.owner() == attacker", attack="target.transferOwnership(address(this));")
AS_THE_OWNER = proof(
    harm="target.owner() == attacker", attack="vm.prank(target.owner()); target.transferOwnership(address(this));"
)
INVARIANTS = f"""{HEADER}
contract Handler {{
    Vault public vault = new Vault();
    function setAgent(address next) external {{ vm.prank(address(0xbad)); try vault.setAgent(next) {{}} catch {{}} }}
    function deposit(uint64 amount) external {{ vm.deal(address(this), amount); vault.deposit{{value: amount}}(); }}
}}
contract Tests {{
    Handler handler;
    function setUp() public {{ handler = new Handler(); }}
    function targetContracts() public view returns (address[] memory all) {{
        all = new address[](1);
        all[0] = address(handler);
    }}
    function invariant_p2_covered() public view {{
        assert(address(handler.vault()).balance >= handler.vault().totalAssets());
    }}
    function invariant_p3_agent() public view {{ assert(handler.vault().agent() == address(handler)); }}
}}"""
CHECKS = f"""{HEADER}
contract Tests {{
    Vault vault;
    function setUp() public {{ vault = new Vault(); }}
    function check_p3_agent(address next) public {{
        vm.prank(address(0xbad));
        try vault.setAgent(next) {{}} catch {{}}
        assert(vault.agent() == address(this));
    }}
}}"""
CLAIMS = {
    "attacker": [
        claim("Vault.claimPayout", "reentrancy", property=4),
        claim("Vault.transferOwnership", "logic"),
        claim("Vault.transferOwnership", "upgrade"),
        claim("Vault.deposit", "overflow"),
        claim("Nowhere.f", "oracle"),
    ],
    "economist": [
        claim("Vault.withdraw", "rounding", severity="low", attack=["withdraw(1)"], cost=0, gain=1),
        claim("Vault.addYield", "ordering"),
    ],
    "similar code": [claim("Vault.setAgent", "access-control", similar_to="reentrancy in Vault.claimPayout")],
}
PROOFS = {
    "reentrancy": [REENTRANCY.replace("uint256 times", "uint256 tmies"), REENTRANCY],
    "rounding": [ROUNDING],
    "access-control": [ACCESS],
    "logic": [FALSE_CLAIM],
    "upgrade": [AS_THE_OWNER],
}


def titles(report):
    return sorted(finding["title"].split(" has ")[0] for finding in report["findings"])


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("audited") / "vault")
    without_own_tests(project, "vault")
    project.write("KNOWN.md", "The owner is trusted.")
    project.write("bulwark.toml", '[contracts]\nknown_issues = ["KNOWN.md"]\nfuzzing.runs = 50\n')
    script = {"claims": CLAIMS, "proofs": PROOFS, "fuzzing": INVARIANTS, "symbolic": CHECKS, "dismissed": ["overflow"]}
    return project, *with_model(project, "", 1, **script)


THREE_BUGS_AND_A_PROPERTY = [
    'A model\'s test breaks "Only the owner changes the owner or the agent."',
    "`Vault.claimPayout`",
    "`Vault.setAgent`",
    "`Vault.withdraw`",
]


def test_all_three_bugs_are_confirmed_and_the_rest_is_discarded(audited):
    _, report, _ = audited
    assert titles(report) == THREE_BUGS_AND_A_PROPERTY
    assert [each["status"] for each in report["passes"]] == ["done"] * 6
    reasons = reasons_by_kind(report)
    expected = {
        "logic": 'it fails with "not the owner"',
        "upgrade": "the attack uses the cheat code `prank`",
        "overflow": "a false positive: A guard stops it",
        "oracle": "it names no function in scope",
        "ordering": "the economist gave no numbers",
    }
    assert reasons.keys() == expected.keys()
    assert all(expected[kind] in reason for kind, reason in reasons.items()), reasons
    assert statuses(report) == {
        "invariant_p2_covered": "held",
        "invariant_p3_agent": "violated",
        "check_p3_agent": "violated",
    }


def test_a_finding_keeps_its_disagreement_its_origin_and_its_review(audited):
    by_place = {finding["location"]: finding for finding in audited[1]["findings"]}
    reentrancy, access, rounding = (by_place[f"src/Vault.sol:{line}"] for line in (56, 24, 43))
    assert reentrancy["disputed"]
    assert reentrancy["rules"] == ["A payee gets each payout once."]
    assert access["variant_of"] == reentrancy["id"]
    assert (rounding["severity"], rounding["opinions"][0]["reason"]) == ("low", "It is so. It costs 0 and gains 1.")
    assert all(finding["review"]["upheld"] for finding in by_place.values())


def test_each_model_sees_what_it_should(audited):
    prompts = audited[2]
    analysts = [prompt for prompt in prompts if "You are a" in prompt]
    assert len(analysts) == 3
    for prompt in analysts:
        assert all(
            part in prompt for part in ("The owner is trusted.", "reentrancy-eth", "caller_checks", "4. A payee")
        )
        assert "It is so." not in prompt
    writing = [prompt for prompt in prompts if "You write a proof" in prompt]
    assert sum('"kind":"logic"' in prompt for prompt in writing) == 3
    assert sum("Undeclared identifier" in prompt for prompt in writing) == 1
    assert not any("It costs 0" in prompt for prompt in prompts if "You review" in prompt)


def test_findings_outlast_an_edit_and_a_missing_key_until_they_are_fixed(audited, tmp_path):
    project = Project(shutil.copytree(audited[0].folder, tmp_path / "vault"))
    attacks = [finding for finding in audited[1]["findings"] if finding["found_by"] == "gate"]
    assert all("[PASS] test_attackWorks" in replay(project, finding, 1) for finding in attacks)
    project.write("src/Vault.sol", project.read("src/Vault.sol") + "// An edit.\n")
    assert titles(audit(project, "", 1)) == THREE_BUGS_AND_A_PROPERTY
    without_own_tests(project, "vault-mended")
    assert all("no longer shows the bug" in replay(project, finding, 0) for finding in audited[1]["findings"])
    assert audit(project, "", 0)["findings"] == []


def test_the_same_claims_and_tests_find_nothing_in_the_twin(project):
    without_own_tests(project, "vault-mended")
    proofs = {kind: files[-1:] for kind, files in PROOFS.items()}
    claims = CLAIMS | {"attacker": CLAIMS["attacker"][:1]}
    report, _ = with_model(project, "--trials 50", 1, claims=claims, proofs=proofs, fuzzing=INVARIANTS, symbolic=CHECKS)
    assert report["findings"] == []
    assert len(report["discarded"]) == 4
    assert sorted(statuses(report).values()) == ["held", "held", "verified"]
    assert report["conclusion"]["reasons"] == [
        'Neither pass 4 nor pass 5 has a test of "No call lowers the price of a share."',
        'Neither pass 4 nor pass 5 has a test of "A payee gets each payout once."',
    ]


def test_the_analysts_work_at_once_and_a_spent_budget_leaves_the_rest_for_the_next_run(project):
    without_own_tests(project, "vault")
    project.write("bulwark.toml", '[contracts.proofs]\nmax_calls = 2\nmodel = "anthropic:other"\n')
    claims = {"attacker": [claim("Vault.setAgent", "access-control", severity="low"), CLAIMS["economist"][0]]}
    answer, all_three = contract_model(claims=claims, proofs=PROOFS), threading.Barrier(3, timeout=60)

    def together(prompt):
        if "You are a" in prompt:
            all_three.wait()
        return answer(prompt)

    with scripted(together, with_instructions=True) as (model, prompts):
        first, second = (audit(project, "--pass 1-3", 1, model) for _ in range(2))
    assert (first["passes"][2]["status"], len(first["findings"])) == ("incomplete", 1)
    assert (second["passes"][2]["status"], len(second["findings"])) == ("done", 2)
    assert len(prompts) == 3 + 2 + 2
    assert "anthropic:other" in project.run("costs --json", 0).stdout
