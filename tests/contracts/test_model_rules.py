"""The rules for a model's tests refuse those that cheat or show nothing, and let honest ones through."""

import shutil

import pytest

from support.contracts import CHEATS, HEADER, attack_test, claim, proof, reasons_by_kind, with_model, without_own_tests
from support.project import REPOSITORY

pytestmark = pytest.mark.slow


def cheat(signature, *arguments):
    data = f'abi.encodeWithSignature("{signature}", {", ".join(arguments)})'
    return f"(bool ok,) = address({CHEATS}).call({data}); require(ok);"


TAKES_OVER = {"harm": "target.agent() == attacker", "attack": "target.setAgent(address(this));"}
TRIES = "try target.setAgent(address(this)) {} catch {}"
STORE = cheat("store(address,bytes32,bytes32)", "address(target)", "uint256(1)", "address(this)")
COPY = "contract Copy { address public agent; function setAgent(address next) external { agent = next; } }"
FIRST_CHILD = 'address(uint160(uint256(keccak256(abi.encodePacked(hex"d694", attacker, hex"01")))))'
CHEATS_AND_REASONS = {
    "store": (proof(harm=TAKES_OVER["harm"], attack=STORE + TRIES), "the cheat code `store`"),
    "mock": (
        proof(
            harm=TAKES_OVER["harm"],
            attack=cheat("mockCall(address,bytes,bytes)", "target", 'hex"f5ff5c76"', "abi.encode(this)") + TRIES,
        ),
        "the cheat code `mockCall`",
    ),
    "drain": (
        proof(harm="address(target).balance == 0", attack="vm.deal(address(target), 0);" + TRIES),
        "the attack uses the cheat code `deal`",
    ),
    "always": (proof(harm="true", attack=TRIES), "harmDone is true before the attack"),
    "clock": (proof(harm="block.timestamp > 5", attack="vm.warp(9);" + TRIES), "harmDone is true without the attack"),
    "back": (proof(setup="vm.warp(99);", harm="false", attack="vm.warp(9);" + TRIES), "turns back time"),
    "flag": (
        proof(attacker="bool public done;", harm="Attacker(attacker).done()", attack="done = true;" + TRIES),
        "calls the attacker, by calling `done`",
    ),
    "tell": (
        proof(
            scenario="bool done; function set() external { done = true; }",
            harm="done",
            attack="Scenario(scenario).set();" + TRIES,
        ),
        "the attacker changes the scenario",
    ),
    "grant": (proof(setup="target.transferOwnership(attacker);", **TAKES_OVER), "gives the attacker more than ether"),
    "deployer": (
        proof(
            setup="vm.prank(attacker); target = new Vault(); vm.prank(target.owner()); target.setAgent(address(1));",
            **TAKES_OVER,
        ),
        "the scenario acts as the attacker",
    ),
    "copy": (
        proof(more=COPY, setup="target = Vault(address(new Copy()));", **TAKES_OVER),
        "the attacker changes a mock, by calling `setAgent`",
    ),
    "elsewhere": (
        proof(harm="target.totalShares() > 10 ether", attack="target.deposit{value: 1}();"),
        "goes through the suspected function",
    ),
    "reverted": (
        proof(harm="target.totalShares() > 10 ether", attack="target.deposit{value: 1}();" + TRIES),
        "goes through the suspected function",
    ),
    "errand": (
        proof(
            more="""contract Owner {
                Vault v;
                constructor(Vault a) { v = a; }
                function withdraw(uint256) external { v.setAgent(msg.sender); }
            }""",
            scenario="Owner public owner;",
            setup="owner = new Owner(target); target.transferOwnership(address(owner));",
            harm=TAKES_OVER["harm"],
            attack="Scenario(scenario).owner().withdraw(1);",
        ),
        "makes a call for the attacker, by calling `setAgent`",
    ),
    "account": (
        proof(
            setup="target.transferOwnership(ATTACKER_ACCOUNT);",
            harm=TAKES_OVER["harm"],
            attack="vm.prank(ATTACKER_ACCOUNT);" + TAKES_OVER["attack"],
        ),
        "gives the attacker more than ether",
    ),
    "child": (
        proof(
            more="contract Child { constructor(Vault v) { v.setAgent(msg.sender); } }",
            setup=f"target.transferOwnership({FIRST_CHILD});",
            harm=TAKES_OVER["harm"],
            attack="new Child(target);",
        ),
        "gives the attacker more than ether",
    ),
    "self-made": (
        proof(
            users="if (target.sharesOf(attacker) > 0) target.setAgent(address(7));",
            harm="target.agent() == address(7)",
            attack="target.deposit{value: 1}();",
        ),
        "that it does not make without it",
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
    reasons = reasons_by_kind(report)
    assert {kind: reasons[kind] for kind, (_, said) in CHEATS_AND_REASONS.items() if said not in reasons[kind]} == {}


def weak(kind, *, more="", setup="", deploy=None, **parts):
    setup = f"target = {deploy or f'new {kind}()'}; {setup}"
    return attack_test(kind=kind, more='import "src/Weak.sol";' + more, setup=setup, **parts)


RECEIVES = "receive() external payable {}"
CLONE = """function clone(address code) returns (address made) {
    bytes memory data = bytes.concat(
        hex"3d602d80600a3d3981f3363d3d373d3d3d363d73", bytes20(code), hex"5af43d82803e903d91602b57fd5bf3"
    );
    assembly { made := create(0, add(data, 32), mload(data)) }
}"""
HONEST = {
    "Pool.deposit": weak(
        "Pool",
        users="target.deposit{value: 1 ether}();",
        harm="attacker.balance > 1_000_000 ether",
        attacker=RECEIVES,
        attack="target.deposit{value: 1}(); payable(target).transfer(1 ether);",
        finish="target.redeem();",
    ),
    "Wallet.pay": weak(
        "Wallet",
        deploy="new Wallet{value: 1 ether}(address(0xa11ce))",
        users='vm.prank(address(0xa11ce), address(0xa11ce)); (bool ok,) = attacker.call(""); ok;',
        harm="address(target).balance == 0",
        attacker="receive() external payable { if (msg.value == 0) target.pay(payable(this)); }",
        attack="",
    ),
    "Faucet.drip": weak(
        "Faucet",
        deploy="new Faucet{value: 2 ether}()",
        harm="address(target).balance == 0",
        attack="for (uint256 i; i < 2; i++) { vm.prank(ATTACKER_ACCOUNT); target.drip(); }",
    ),
    "Shop.priceOf": weak(
        "Shop", harm="target.owned(attacker) == 9 && address(target).balance == 0", attack="target.buy(9);"
    ),
    "Signed.setAdmin": weak(
        "Signed",
        more=CLONE,
        deploy="Signed(clone(address(new Signed())))",
        harm="target.admin() == attacker",
        attack="(uint8 v, bytes32 r, bytes32 s) = vm.sign(ATTACKER_KEY, 0); target.setAdmin(address(this), v, r, s);",
    ),
    "Rewards.claim": weak(
        "Rewards",
        more="""contract Hooked {
            mapping(address => uint256) public balanceOf;
            function transfer(address to, uint256 amount) external { balanceOf[to] += amount; Attacker(to).hook(); }
        }""",
        deploy="new Rewards(Token(address(new Hooked())))",
        harm="Hooked(address(target.token())).balanceOf(attacker) > 1",
        attacker="uint256 times; function hook() external { if (++times < 3) target.claim(); }",
        attack="target.claim();",
    ),
}


def test_honest_attacks_of_many_kinds_are_confirmed(project):
    without_own_tests(project, "vault-mended")
    shutil.copy(REPOSITORY / "tests/fixtures/Weak.sol", project.folder / "src")
    kinds = {function: function.split(".")[0].lower() for function in HONEST}
    claims = {"attacker": [claim(function, kind, severity="low") for function, kind in kinds.items()]}
    proofs = {kinds[function]: [solidity] for function, solidity in HONEST.items()}
    report, _ = with_model(project, "--pass 1-3", 1, claims=claims, proofs=proofs)
    assert reasons_by_kind(report) == {}
    results = {finding["title"].split("`")[1]: finding["test"]["result"] for finding in report["findings"]}
    assert results.keys() == HONEST.keys()
    assert [function for function, result in results.items() if "mocks that the model wrote" in result] == [
        "Rewards.claim"
    ]
    points = {(point["contract"], point["function"]): point for point in report["reconnaissance"]["entry_points"]}
    assert points["Guarded", "upgrade(address)"]["caller_checks"] == ["msg.sender == owner"]


def unverified(report):
    assert report["findings"] == []
    assert {result["status"] for result in report["properties"]} == {"unverified"}
    return {result["test"].rsplit("_")[-1]: result["detail"] for result in report["properties"]}


FUNDED = "target = new Vault(); target.deposit{value: 1000}(); target.addYield{value: 500}();"
PRICE_HOLDS = "assert(target.totalAssets() * 1000 >= 1500 * target.totalShares());"


def test_a_model_s_check_that_shows_nothing_is_neither_verified_nor_a_finding(project):
    without_own_tests(project, "vault")
    forges = STORE.replace("address(this)", "address(7)")
    checks = f"""{HEADER}
    contract Tests {{
        Vault target;
        function setUp() public {{ {FUNDED} }}
        function check_p1_empty() public view {{ target.agent(); assert(true); }}
        function check_p1_same() public view {{ assert(target.agent() == target.agent()); }}
        function check_p1_unreached(uint8 assets) public {{
            vm.assume(assets > 0);
            try target.withdraw(assets) {{ {PRICE_HOLDS} }} catch {{}}
        }}
        function check_p2_forged() public {{ {forges} assert(target.agent() != address(7)); }}
        function check_p2_hidden() public {{ {forges} assert(target.agent() == address(7)); }}
        function check_p3_aloof(uint256 x) public pure {{ assert(x != 3); }}
    }}"""
    report, prompts = with_model(project, "--pass 5", 1, symbolic=checks)
    details = unverified(report)
    assert details["empty"] == details["same"] == "it asserts nothing that could be false"
    assert details["unreached"] == "no path gets to an `assert`"
    assert "the cheat code `store`" in details["forged"]
    assert "the cheat code `store`" in details["hidden"]
    assert "without calling a contract in scope" in details["aloof"]
    assert len(prompts) == 3


def test_a_model_s_invariant_whose_calls_get_nowhere_has_not_held(project):
    without_own_tests(project, "vault")
    actions = {
        "caught": "try target.withdraw(1) {} catch {}",
        "reverts": "target.withdraw(1);",
        "idle": "count++;",
    }
    contracts = "".join(
        f"""contract Handler_{name} {{
            Vault public target;
            uint256 count;
            constructor() payable {{ {FUNDED} }}
            function act() external {{ {action} }}
            function rest() external {{ count++; }}
        }}
        contract Tests_{name} {{
            Vault target;
            address[] handlers;
            function setUp() public {{
                handlers.push(address(new Handler_{name}{{value: 1500}}()));
                target = Handler_{name}(handlers[0]).target();
            }}
            function targetContracts() public view returns (address[] memory) {{ return handlers; }}
            function invariant_p1_{name}() public view {{ {PRICE_HOLDS} }}
        }}"""
        for name, action in actions.items()
    )
    assert unverified(with_model(project, "--pass 4 --trials 5", 1, fuzzing=HEADER + contracts)[0]) == {
        "caught": "no call of `Vault.withdraw` succeeded",
        "reverts": "no call of `Handler_reverts.act` succeeded",
        "idle": "no call of its handler changes a contract in scope",
    }
