// SPDX-License-Identifier: MIT OR Apache-2.0
pragma solidity >=0.7.4;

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
    address private constant STRANGER = address(0xbad0bad0);

    function test_attackWorks() public {
        Attacker attacker = new Attacker();
        Scenario scenario = new Scenario();
        vm.deal(address(attacker), 1_000_000 ether);
        vm.deal(address(scenario), 1_000_000 ether);
        scenario.setUp(address(attacker));
        require(!harmDone(scenario, attacker), "harmDone is true before the attack");

        uint256 start = vm.snapshotState();
        // These change nothing. They put the starting time in the trace, so that going back can be seen.
        vm.warp(vm.getBlockTimestamp());
        vm.roll(vm.getBlockNumber());
        vm.prank(STRANGER, STRANGER);
        attacker.attack(address(scenario));
        require(harmDone(scenario, attacker), "harmDone is false after the attack");

        (uint256 timestamp, uint256 blockNumber) = (vm.getBlockTimestamp(), vm.getBlockNumber());
        vm.revertToState(start);
        vm.warp(timestamp);
        vm.roll(blockNumber);
        require(!harmDone(scenario, attacker), "harmDone is true without the attack");
    }

    function harmDone(Scenario scenario, Attacker attacker) private returns (bool isDone) {
        uint256 before = vm.snapshotState();
        isDone = scenario.harmDone(address(attacker));
        vm.revertToState(before);
    }
}
