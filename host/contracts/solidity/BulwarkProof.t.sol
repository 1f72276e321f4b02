// SPDX-License-Identifier: MIT OR Apache-2.0
pragma solidity >=0.7.4;

import {ATTACKER_ACCOUNT} from "./BulwarkCheats.sol";
import {Attacker, Scenario} from "./BulwarkModel.sol";

interface BulwarkProofVm {
    function deal(address account, uint256 balance) external;
    function getBlockNumber() external view returns (uint256);
    function getBlockTimestamp() external view returns (uint256);
    function prank(address sender, address origin) external;
    function revertToState(uint256 snapshot) external returns (bool);
    function roll(uint256 blockNumber) external;
    function snapshotState() external returns (uint256);
    function warp(uint256 timestamp) external;
}

/// Passes if the attack, and nothing else, does the harm that the scenario looks for.
contract BulwarkProof {
    BulwarkProofVm private constant vm = BulwarkProofVm(0x7109709ECfa91a80626fF3989D68f67F5b1DD12D);

    function test_attackWorks() public {
        Attacker attacker = new Attacker();
        Scenario scenario = new Scenario();
        vm.deal(address(attacker), 1_000_000 ether);
        vm.deal(address(scenario), 1_000_000 ether);
        vm.deal(ATTACKER_ACCOUNT, 1_000_000 ether);
        scenario.setUp(address(attacker));
        require(!harmDone(scenario, attacker), "harmDone is true before the attack");

        uint256 start = vm.snapshotState();
        actAsTheAttacker();
        attacker.attack(address(scenario));
        uint256[2] memory afterAttack = getClocks();
        scenario.usersAct(address(attacker));
        actAsTheAttacker();
        attacker.finish(address(scenario));
        uint256[2] memory atEnd = getClocks();
        require(harmDone(scenario, attacker), "harmDone is false after the attack");

        vm.revertToState(start);
        setClocks(afterAttack);
        scenario.usersAct(address(attacker));
        setClocks(atEnd);
        require(!harmDone(scenario, attacker), "harmDone is true without the attack");
    }

    function actAsTheAttacker() private {
        // This puts the time in the trace, so that going back from it can be seen.
        setClocks(getClocks());
        vm.prank(ATTACKER_ACCOUNT, ATTACKER_ACCOUNT);
    }

    function getClocks() private view returns (uint256[2] memory) {
        return [vm.getBlockTimestamp(), vm.getBlockNumber()];
    }

    function setClocks(uint256[2] memory clocks) private {
        vm.warp(clocks[0]);
        vm.roll(clocks[1]);
    }

    function harmDone(Scenario scenario, Attacker attacker) private returns (bool isDone) {
        uint256 before = vm.snapshotState();
        isDone = scenario.harmDone(address(attacker));
        vm.revertToState(before);
    }
}
