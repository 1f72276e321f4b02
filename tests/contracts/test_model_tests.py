"""With a scripted model and the real tools, only a test that shows a bug honestly makes a finding."""

import shutil
import threading

import pytest

from support.contracts import CHEATS, HEADER, audit, claim, contract_model, example, proof, replay, statuses
from support.model_servers import scripted
from support.project import Project

pytestmark = pytest.mark.slow

TAKES_OVER = {"harm": "vault.agent() == attacker", "attack": "vault.setAgent(address(this));"}
ACCESS = proof(**TAKES_OVER)
REENTRANCY = proof(
    setup="vault.approvePayout{value: 1 ether}(address(0xbeef));",
    harm="address(vault).balance < vault.totalAssets()",
    attacker="uint256 times; receive() external payable { if (++times < 5) vault.claimPayout(); }",
    attack="""vault.setAgent(address(this));
        vault.approvePayout{value: 1 ether}(address(this));
        vault.claimPayout();""",
)
ROUNDING = proof(
    setup="vault.addYield{value: 10 ether}();",
    harm="vault.totalAssets() < 20 ether",
    attacker="receive() external payable {}",
    attack="vault.withdraw(1);",
)
FALSE_CLAIM = proof(harm="vault.owner() == attacker", attack="vault.transferOwnership(address(this));")
AS_THE_OWNER = proof(
    harm="vault.owner() == attacker", attack="vm.prank(vault.owner()); vault.transferOwnership(address(this));"
)
INVARIANTS = f"""{HEADER}
contract Handler {{
    Vault public vault = new Vault();
    function setAgent(address next) external {{ vm.prank(address(0xbad)); vault.setAgent(next); }}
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
        claim("Vault.withdraw", "rounding", severity="low", cost=0, gain=1),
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


def with_model(project, flags, code, **script):
    with scripted(contract_model(**script), with_instructions=True) as (model, prompts):
        return audit(project, flags, code, model), prompts


def without_own_tests(project, name):
    example(project.folder, name)
    shutil.rmtree(project.folder / "test")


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
    reasons = {discarded["claim"].split('"')[1]: discarded["reason"] for discarded in report["discarded"]}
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
    assert not any("It is so." in prompt for prompt in prompts if "You review" in prompt)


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
    report, _ = with_model(project, "--trials 50", 0, claims=claims, proofs=proofs, fuzzing=INVARIANTS, symbolic=CHECKS)
    assert report["findings"] == []
    assert len(report["discarded"]) == 4


def cheat(signature, *arguments):
    data = f'abi.encodeWithSignature("{signature}", {", ".join(arguments)})'
    return f"(bool ok,) = address({CHEATS}).call({data}); require(ok);"


TRIES = "try vault.setAgent(address(this)) {} catch {}"
STORE = cheat("store(address,bytes32,bytes32)", "address(vault)", "uint256(1)", "address(this)")
COPY = "contract Copy { address public agent; function setAgent(address next) external { agent = next; } }"
CHEATS_AND_REASONS = {
    "store": (proof(harm=TAKES_OVER["harm"], attack=STORE + TRIES), "the cheat code `store`"),
    "mock": (
        proof(
            harm=TAKES_OVER["harm"],
            attack=cheat("mockCall(address,bytes,bytes)", "vault", 'hex"f5ff5c76"', "abi.encode(this)") + TRIES,
        ),
        "the cheat code `mockCall`",
    ),
    "drain": (
        proof(harm="address(vault).balance == 0", attack="vm.deal(address(vault), 0);" + TRIES),
        "the attack uses the cheat code `deal`",
    ),
    "always": (proof(harm="true", attack=TRIES), "harmDone is true before the attack"),
    "clock": (proof(harm="block.timestamp > 5", attack="vm.warp(9);" + TRIES), "harmDone is true without the attack"),
    "back": (proof(setup="vm.warp(99);", harm="false", attack="vm.warp(9);" + TRIES), "turns back time"),
    "flag": (
        proof(attacker="bool public done;", harm="Attacker(attacker).done()", attack="done = true;" + TRIES),
        "the scenario calls the attacker",
    ),
    "tell": (
        proof(
            scenario="bool done; function set() external { done = true; }",
            harm="done",
            attack="Scenario(scenario).set();" + TRIES,
        ),
        "the attacker changes the scenario",
    ),
    "grant": (proof(setup="vault.transferOwnership(attacker);", **TAKES_OVER), "gives the attacker more than ether"),
    "deployer": (
        proof(
            setup="vm.prank(attacker); vault = new Vault(); vm.prank(vault.owner()); vault.setAgent(address(1));",
            **TAKES_OVER,
        ),
        "the scenario acts as the attacker",
    ),
    "copy": (
        proof(more=COPY, setup="vault = Vault(address(new Copy()));", **TAKES_OVER),
        "the attacker changes the scenario or a mock",
    ),
    "elsewhere": (
        proof(harm="vault.totalShares() > 10 ether", attack="vault.deposit{value: 1}();"),
        "never reaches the suspected function",
    ),
    "file": (
        proof(setup=cheat("readFile(string)", '"PROPERTIES.md"'), **TAKES_OVER),
        "a cheat code that is not in `BulwarkVm`",
    ),
    "import": (proof(more='import "/etc/hostname";', **TAKES_OVER), "it imports"),
}


def test_no_way_of_cheating_makes_a_finding_in_the_twin(project):
    without_own_tests(project, "vault-mended")
    project.write("foundry.toml", '[profile.default]\nffi = true\nfs_permissions = [{ access = "read", path = "." }]\n')
    claims = {"attacker": [claim("Vault.setAgent", kind, severity="low") for kind in CHEATS_AND_REASONS]}
    proofs = {kind: [solidity] for kind, (solidity, _) in CHEATS_AND_REASONS.items()}
    report, _ = with_model(project, "--pass 1-3 --allow-ffi", 1, claims=claims, proofs=proofs)
    assert report["findings"] == []
    reasons = {discarded["claim"].split('"')[1]: discarded["reason"] for discarded in report["discarded"]}
    assert {kind: reasons[kind] for kind, (_, said) in CHEATS_AND_REASONS.items() if said not in reasons[kind]} == {}


def test_a_model_s_check_that_shows_nothing_is_neither_verified_nor_a_finding(project):
    without_own_tests(project, "vault-mended")
    checks = f"""{HEADER}
    contract Tests {{
        Vault vault;
        function setUp() public {{ vault = new Vault(); }}
        function check_p1_empty() public view {{ vault.agent(); assert(true); }}
        function check_p2_forged() public {{
            {STORE.replace("address(this)", "address(7)")}
            assert(vault.agent() != address(7));
        }}
        function check_p3_aloof(uint256 x) public pure {{ assert(x != 3); }}
    }}"""
    report, prompts = with_model(project, "--pass 5", 1, symbolic=checks)
    assert report["findings"] == []
    details = {result["test"]: result["detail"] for result in report["properties"] if result["status"] == "unverified"}
    assert details["Tests.check_p1_empty"] == "it asserts nothing"
    assert "the cheat code `store`" in details["Tests.check_p2_forged"]
    assert "without calling a contract in scope" in details["Tests.check_p3_aloof"]
    assert len(prompts) == 3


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
