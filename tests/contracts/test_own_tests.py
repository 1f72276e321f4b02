"""With no model, the audit runs what a project has: the real Slither, its invariants and its Halmos checks."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from support.contracts import CHEATS, audit, example, replay, statuses, tools_folder, with_tools
from support.lesser_systems import NO_ISOLATION, NO_NAMESPACES
from support.project import Project

pytestmark = pytest.mark.slow

FEW = "--trials 200"
TEST_HEADER = f"""pragma solidity ^0.8.20;
import {{Vault}} from "../src/Vault.sol";
interface Cheats {{
    function assume(bool) external pure;
    function prank(address) external;
    function startPrank(address) external;
    function stopPrank() external;
    function assertEq(uint256, uint256, string calldata) external pure;
    function ffi(string[] calldata) external returns (bytes memory);
    function envOr(string calldata, uint256) external returns (uint256);
}}
Cheats constant vm = Cheats({CHEATS});
"""


def with_only_this_test(project, solidity):
    example(project.folder, "vault-mended")
    shutil.rmtree(project.folder / "test")
    (project.folder / "test").mkdir()
    project.write("test/Own.t.sol", TEST_HEADER + solidity)


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    project = example(tmp_path_factory.mktemp("audited") / "my vault")
    return project, audit(project, FEW, 1)


def test_the_vault_s_own_tests_confirm_two_bugs_and_slither_s_is_unconfirmed(audited):
    project, report = audited
    assert [(found["rules"], found["severity"]) for found in report["findings"]] == [
        (["VaultInvariants.invariant_sharePriceNeverFalls"], "high"),
        (["VaultChecks.check_onlyTheOwnerSetsTheAgent"], "high"),
    ]
    calls = [step.split("(")[0] for step in report["findings"][0]["test"]["steps"]]
    assert calls == ["Depositor.deposit", "Depositor.addYield", "Depositor.withdraw"]
    assert statuses(report) == {
        "invariant_etherCoversTheAssets": "held",
        "invariant_sharePriceNeverFalls": "violated",
        "check_onlyTheOwnerGivesAwayTheVault": "verified",
        "check_onlyTheOwnerSetsTheAgent": "violated",
    }
    first = report["unconfirmed"][0]
    assert (first["check"], first["impact"], first["location"]) == ("reentrancy-eth", "High", "src/Vault.sol:56")
    assert sorted(os.listdir(project.folder)) == [".bulwark", "PROPERTIES.md", "foundry.toml", "src", "test"]


def test_reconnaissance_lists_access_storage_and_arithmetic(audited):
    found = audited[1]["reconnaissance"]
    checks = {point["function"]: point["caller_checks"] for point in found["entry_points"]}
    assert len(checks) == 7
    assert checks["transferOwnership(address)"] == ["msg.sender == owner"]
    assert checks["approvePayout(address)"] == ["msg.sender == agent"]
    assert checks["setAgent(address)"] == []
    assert found["contracts"][0]["storage"][2] == {"slot": "2", "offset": 0, "name": "totalAssets", "type": "uint256"}
    assert [place["location"] for place in found["arithmetic"]] == ["src/Vault.sol:30", "src/Vault.sol:44"]


def test_the_stored_audit_has_each_view_and_goes_stale(audited, tmp_path):
    project = Project(shutil.copytree(audited[0].folder, tmp_path / "my vault"))
    assert "5 symbolic" in project.run("audit status", 0).stdout
    assert "Call 3: `Depositor.withdraw(" in project.run("audit findings --severity high --format markdown", 0).stdout
    results = json.loads(project.run("audit report --format sarif", 0).stdout)["runs"][0]["results"]
    places = [result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] for result in results]
    assert places == ["test/Invariants.t.sol", "test/Checks.t.sol"]
    risks = [f'[[accepted]]\nid = "{found["id"]}"\nreason = "Known."\n' for found in audited[1]["findings"]]
    project.write("audit.toml", "".join(risks))
    assert len(audit(project, FEW, 0)["accepted"]) == 2
    project.write("src/Vault.sol", project.read("src/Vault.sol") + "\n")
    assert "STALE" in project.run("audit status", 1).stdout


def test_a_finding_s_command_fails_until_the_bug_is_fixed(audited, tmp_path):
    project = Project(shutil.copytree(audited[0].folder, tmp_path / "my vault"))
    for finding in audited[1]["findings"]:
        assert "[FAIL: panic: assertion failed" in replay(project, finding, 1)
    example(project.folder, "vault-mended")
    for finding in audited[1]["findings"]:
        assert "no longer shows the bug" in replay(project, finding, 0)


def test_a_replay_that_an_edit_has_led_astray_does_not_say_that_the_bug_is_gone(audited, tmp_path):
    project = Project(shutil.copytree(audited[0].folder, tmp_path / "my vault"))
    moved = project.read("test/Invariants.t.sol").replace("vault = new Vault();", "new Vault(); vault = new Vault();")
    project.write("test/Invariants.t.sol", moved)
    project.write("test/Checks.t.sol", project.read("test/Checks.t.sol").replace("SetsTheAgent", "Renamed"))
    for finding in audited[1]["findings"]:
        assert "no longer runs" in project.run(f"audit --replay {finding['id']}", 2, env=with_tools()).stderr


def test_another_profile_and_a_hidden_variable_give_no_wrong_verdict(project):
    with_only_this_test(
        project, 'contract Own { function testFuzz_cap(bool) public { assert(vm.envOr("CAP", 0) == 9); } }'
    )
    (project.folder / "deep").mkdir()
    project.write("deep/Deep.t.sol", "contract Deep { function testFuzz_deep(bool b) public pure { assert(b); } }")
    project.write("foundry.toml", '[profile.default]\n[profile.ci]\ntest = "deep"\n')
    project.write(".env", "CAP=9\n")
    assert "reads the variable CAP" in audit(project, "--pass 4 --trials 20", 1)["properties"][0]["detail"]
    project.write("bulwark.toml", '[contracts]\nenv = { CAP = "9" }\n')
    assert statuses(audit(project, "--pass 4 --trials 20", 1)) == {"testFuzz_cap": "held"}
    in_ci = project.json("audit --pass 4 --trials 20", 1, env=with_tools(FOUNDRY_PROFILE="ci"))
    assert statuses(in_ci) == {"testFuzz_deep": "violated"}


def test_tests_of_one_name_are_told_apart(project):
    failing = "function testFuzz_a(bool b) public pure { assert(b); }"
    with_only_this_test(project, f"contract Own {{ {failing} function testFuzz_a(uint8) public {{}} }}")
    project.write("src/Inline.sol", f"contract Own {{ {failing} }}")
    report = audit(project, "--pass 4 --trials 20", 1)
    assert sorted(finding["rules"][0] for finding in report["findings"]) == [
        "src/Inline.sol:Own.testFuzz_a",
        "test/Own.t.sol:Own.testFuzz_a(bool)",
    ]


def test_the_mended_twin_passes_at_the_default_of_ten_thousand_runs(project):
    example(project.folder, "vault-mended")
    report = audit(project, "", 0)
    assert report["findings"] == []
    assert sorted(statuses(report).values()) == ["held", "held", "verified", "verified"]
    assert report["properties"][0]["detail"].startswith("10256 runs")


def test_a_killed_audit_goes_on_from_its_last_pass(project):
    example(project.folder)
    command, env = ["bulwark", "audit"], os.environ | with_tools()
    with subprocess.Popen(command, cwd=project.folder, env=env, stderr=subprocess.PIPE, text=True) as running:
        next(line for line in running.stderr if "fuzzing VaultInvariants" in line)
        running.send_signal(signal.SIGKILL)
    passes = project.json("audit status", 1)["passes"]
    assert [each["status"] for each in passes] == ["done", "skipped", "done", "pending", "pending", "pending"]
    resumed = project.run("audit", 1, env=with_tools())
    assert "pass 1:" not in resumed.stderr
    assert "2 findings (2 high" in resumed.stdout


def test_a_missing_tool_is_named_and_never_passes(project):
    example(project.folder, "vault-mended")
    env = with_tools()
    without = env | {"PATH": env["PATH"].rpartition(os.pathsep)[0]}
    missing = {check["name"]: check["mend"] for check in project.json("doctor", 1, env=without)["checks"]}
    assert (missing["forge"], missing["halmos"]) == (None, "pipx install halmos")
    report = project.json(f"audit {FEW}", 1, env=without)
    assert report["conclusion"]["status"] == "inconclusive"
    assert [each["number"] for each in report["passes"] if each["status"] == "incomplete"] == [1, 5]
    assert "pass 4:" not in project.run(f"audit {FEW}", 0, env=env).stderr


def test_a_project_with_no_test_does_not_pass(project):
    with_only_this_test(project, "")
    assert audit(project, "", 1)["conclusion"]["reasons"] == [
        "Passes 4 and 5 had no test to run, so nothing is known to hold."
    ]


def test_each_kind_of_check_gets_its_true_status(project):
    with_only_this_test(
        project,
        """
        interface Symbolic {
            function createUint256(string memory) external pure returns (uint256);
            function createInt(uint256, string memory) external pure returns (int256);
            function createBytes(uint256, string memory) external pure returns (bytes memory);
            function createBytes4(string memory) external pure returns (bytes4);
            function createBool(string memory) external pure returns (bool);
            function createCalldata(address) external pure returns (bytes memory);
        }
        Symbolic constant svm = Symbolic(0xF3993A62377BCd56AE39D773740A5390411E8BC9);
        contract Own {
            struct Payment { address to; uint96 amount; }
            Vault vault;
            function setUp() public { vault = new Vault(); }
            function countTo(uint256 n) private pure returns (uint256 sum) { while (sum < n) sum++; }
            function check_noLivePath(uint256 x) public { vm.assume(x > 5); require(x < 3); assert(false); }
            function check_bugAtTheFifthTurn(uint8 n) public pure { assert(countTo(n) != 5); }
            function check_endlessLoop(uint256 n) public pure { assert(countTo(n) != 99); }
            function check_structures(Payment[] memory list, bytes memory note, int8 _small_one) public pure {
                vm.assume(list.length == 2 && list[1].amount == 77 && note.length > 3 && note[2] == 0x42);
                assert(_small_one != -3);
            }
            function check_anAddressOfTheTest(address who) public view { assert(who != address(vault)); }
            function check_requestedValues() public pure {
                svm.createBool("unused");
                vm.assume(svm.createUint256("an amount") == 1 && svm.createUint256("an amount") == 2);
                vm.assume(svm.createInt(16, "i") == -5 && svm.createBytes4("s") == 0x01020304);
                assert(svm.createBytes(40, "b")[35] != 0x42);
            }
            function prove_anyCall() public {
                (bool ok,) = address(vault).call(svm.createCalldata(address(vault)));
                assert(!ok || vault.owner() != address(7));
            }
            function check_onlyInHalmos() public view { assert(uint160(address(vault)) > type(uint32).max); }
            function check_hard(uint256 a, uint256 b, uint256 c) public {
                vm.assume(c != 0);
                unchecked { assert(a * b / c * c + a * b % c == b * a); }
            }
        }""",
    )
    report = audit(project, "--pass 5 --timeout 40", 1)
    assert statuses(report) == {
        "check_noLivePath": "unverified",
        "check_bugAtTheFifthTurn": "violated",
        "check_endlessLoop": "unverified",
        "check_structures": "violated",
        "check_anAddressOfTheTest": "violated",
        "check_requestedValues": "violated",
        "prove_anyCall": "violated",
        "check_onlyInHalmos": "unverified",
        "check_hard": "timeout",
    }
    assert len(report["findings"]) == 5
    assert "the call is Vault.transferOwnership(next = 0x0000" in report["findings"][-1]["test"]["steps"][0]


def test_a_check_that_cannot_fail_is_not_verified(project):
    with_only_this_test(
        project,
        """
        abstract contract Base {
            function expect(uint8 x) internal pure virtual;
            function check_inAnOverride(uint8 x) public pure { expect(x); }
        }
        contract Derived is Base { function expect(uint8 x) internal pure override { assert(x < 256); } }
        contract Own { function check_onlyRequires(uint256 x) public pure { require(x != 3); } }""",
    )
    project.write(
        "test/Panics.t.sol",
        """pragma solidity ^0.8.20;
        /// @custom:halmos --panic-error-codes *
        contract Panics { function check_overflow(uint8 x) public pure returns (uint8) { return x + 1; } }""",
    )
    assert statuses(audit(project, "--pass 5", 1)) == {
        "check_inAnOverride": "verified",
        "check_onlyRequires": "unverified",
        "check_overflow": "violated",
    }


def test_before_solidity_0_8_a_failure_replays_and_an_assert_is_not_verified(project):
    shim = (tools_folder() / "solc.cjs").read_text()
    project.write("solc.cjs", shim.replace('"solc"', json.dumps(str(tools_folder() / "node_modules/solc-0.7"))))
    (project.folder / "solc.cjs").chmod(0o755)
    project.write("foundry.toml", '[profile.default]\ntest = "src"\nevm_version = "istanbul"\n')
    (project.folder / "src").mkdir()
    project.write(
        "src/Old.sol",
        "pragma solidity ^0.7.0; contract Old { uint8 public x; function set(uint8 to) public { x = to; } }",
    )
    project.write(
        "src/Old.t.sol",
        """pragma solidity ^0.7.0;
        import "./Old.sol";
        contract Own {
            Old old;
            function setUp() public { old = new Old(); }
            function invariant_small() public view { assert(old.x() < 9); }
            function check_small(uint8 to) public { old.set(to); assert(old.x() < 9); }
        }""",
    )
    report = project.json(f"audit --pass 4,5 {FEW}", 1, env=with_tools(FOUNDRY_SOLC=str(project.folder / "solc.cjs")))
    assert statuses(report) == {"invariant_small": "violated", "check_small": "unverified"}


def test_each_kind_of_fuzz_test_gets_its_true_status(project):
    with_only_this_test(
        project,
        """
        contract Stuck { function act() external { revert(); x = 1; } uint256 x; }
        contract Slow { uint256 public count; function act() external { count++; } }
        contract AllRevert { function setUp() public { new Stuck(); } function invariant_vacuous() public {} }
        contract NoSetup { function setUp() public { revert("no fork"); } function invariant_unrun() public {} }
        contract Handler {
            Slow public slow = new Slow();
            mapping(address => bool) seen;
            uint256 public callers;
            function act() external {
                vm.startPrank(msg.sender); slow.act(); vm.stopPrank();
                vm.prank(msg.sender); slow.act();
                if (!seen[msg.sender] && msg.sender.code.length == 0) callers++;
                seen[msg.sender] = true;
            }
        }
        contract Pranks {
            Handler handler;
            function setUp() public { handler = new Handler(); }
            function invariant_fewCallers() public view { assert(handler.callers() < 3); }
        }
        contract Strict {
            function setUp() public { new Stuck(); }
            /// forge-config: default.invariant.fail-on-revert = true
            function invariant_noRevert() public {}
        }
        contract AtOnce {
            Slow slow;
            function setUp() public { slow = new Slow(); }
            function invariant_falseFromTheStart() public view { assert(slow.count() > 0); }
        }
        contract Asserting {
            uint256 count;
            function act() external { vm.assertEq(++count / 3, 0, "with a message"); }
        }
        contract Inner { function setUp() public { new Asserting(); } function invariant_handlerAsserts() public {} }
        contract Armed {
            bool armed;
            bool public fired;
            function arm() external { armed = true; assembly { tstore(0, 1) } }
            function fire() external { bool same; assembly { same := tload(0) } fired = armed && !same; }
        }
        contract Transient {
            Armed armed;
            function setUp() public { armed = new Armed(); }
            function invariant_twoTransactions() public view { assert(!armed.fired()); }
        }
        contract NoTarget { function invariant_nothingToCall() public {} }
        contract Deep {
            Slow slow;
            function setUp() public { slow = new Slow(); }
            function invariant_deep() public view { assert(slow.count() < 120); }
            function testFuzz_small(uint256 x) public pure { assert(x < 1e30); }
            function test_plainFailureIsNotOurs() public pure { assert(false); }
        }""",
    )
    project.write("foundry.toml", '[profile.default]\nno_match_test = "invariant"\n')
    assert statuses(audit(project, f"--pass 4 {FEW}", 1)) == {
        "invariant_vacuous": "unverified",
        "invariant_unrun": "unverified",
        "invariant_fewCallers": "violated",
        "invariant_noRevert": "violated",
        "invariant_handlerAsserts": "violated",
        "invariant_twoTransactions": "violated",
        "invariant_falseFromTheStart": "violated",
        "invariant_nothingToCall": "unverified",
        "invariant_deep": "violated",
        "testFuzz_small": "violated",
    }


def test_a_project_s_ffi_needs_the_flag_and_no_test_sees_a_key(project):
    with_only_this_test(
        project,
        """
        contract Own {
            function run() private { string[] memory words = new string[](1); words[0] = "date"; vm.ffi(words); }
            function testFuzz_runs(bool) public { run(); }
            /// @custom:halmos --ffi
            function check_runs(uint8 x) public { run(); assert(x < 256); }
            function testFuzz_seesNoKey(bool) public { assert(vm.envOr("DEPLOYER", 0) == 0); }
        }""",
    )
    project.write("foundry.toml", "[profile.default]\nffi = true\n")
    project.write("halmos.toml", "[global]\nffi = true\n")
    project.write(".env", "DEPLOYER=1\n")
    ran = project.json("audit --pass 4,5 --trials 3", 1, env=with_tools(DEPLOYER="2"))
    assert statuses(ran) == {"testFuzz_runs": "unverified", "check_runs": "unverified", "testFuzz_seesNoKey": "held"}
    assert ran["findings"] == []
    allowed = statuses(audit(project, "--pass 4,5 --trials 3 --allow-ffi", 1))
    assert (allowed["testFuzz_runs"], allowed["check_runs"]) == ("held", "verified")


def test_a_system_without_namespaces_audits_and_one_without_isolation_needs_consent(project):
    example(project.folder)
    assert len(project.json("audit --pass 5", 1, env=with_tools(), prefix=NO_NAMESPACES)["findings"]) == 1
    assert "--allow-network" in project.run("audit", 2, env=with_tools(), prefix=NO_ISOLATION).stderr
    flags = "audit --pass 5 --fresh --allow-network"
    assert len(project.json(flags, 1, env=with_tools(), prefix=NO_ISOLATION)["findings"]) == 1


def test_a_library_beside_the_project_is_found(project):
    app = example(project.folder / "app")
    (project.folder / "shared").mkdir()
    project.write(
        "shared/Base.sol", "pragma solidity ^0.8.20; contract Base { uint256 x; function set() public { x = 1; } }"
    )
    app.write("remappings.txt", "shared/=../shared/\n")
    app.write("src/Child.sol", 'pragma solidity ^0.8.20; import "shared/Base.sol"; contract Child is Base {}')
    report = project.json("audit --target app --pass 1,5", 1, env=with_tools())
    assert report["reconnaissance"]["contracts"][0]["inherits"] == ["Base"]
    assert report["passes"][0]["status"] == "done"
    assert "[FAIL: panic" in replay(project, report["findings"][0], 1)


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("src/Bad.sol", "contract Bad { oops }", "src/Bad.sol:1"),
        ("bulwark.toml", "[contracts]\nscoop = []", "unknown field `scoop`"),
        ("bulwark.toml", "[contracts]\ncore = ['Valt']", "did you mean `Vault`"),
        ("bulwark.toml", "[contracts]\nscope = ['src', 'nowhere']", "`nowhere`, and there is no such file"),
        ("bulwark.toml", "[contracts]\nknown_issues = ['KNOWN.md']", "cannot read KNOWN.md"),
    ],
)
def test_bad_input_is_refused_with_its_cause(project, file, text, said):
    example(project.folder).write(file, text)
    assert said in project.run("audit --pass 1", 2, env=with_tools()).stderr


def test_reconnaissance_runs_on_openzeppelin_s_contracts(project):
    shutil.copytree(tools_folder() / "node_modules/@openzeppelin/contracts", project.folder / "src")
    project.write("foundry.toml", "[profile.default]\noptimizer = true\n")
    report = audit(project, "--pass 1", 1)
    assert report["passes"][0]["status"] == "done"
    found = report["reconnaissance"]
    points = {(point["contract"], point["function"]): point for point in found["entry_points"]}
    assert points["Ownable", "transferOwnership(address)"]["caller_checks"] == ["owner() == _msgSender()"]
    assert points["Ownable2Step", "acceptOwnership()"]["caller_checks"] == ["pendingOwner() == sender"]
    assert points["ERC20", "approve(address, uint256)"]["caller_checks"] == []
    assert points["AccessControl", "grantRole(bytes32, address)"]["modifiers"] == ["onlyRole(getRoleAdmin(role))"]
    assert ("ERC4626", "transfer(address, uint256)") in points
    assert {"contract": "ERC1967Proxy", "signs": ["delegatecall"]} in found["proxies"]
    impacts = [result["impact"] for result in report["unconfirmed"]]
    assert impacts == sorted(impacts, key=["High", "Medium", "Low", "Informational", "Optimization"].index)
    assert impacts[0] == "High"
    assert report["findings"] == []
