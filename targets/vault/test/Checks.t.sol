// SPDX-License-Identifier: MIT OR Apache-2.0
pragma solidity ^0.8.20;

import {Vault} from "../src/Vault.sol";
import {vm} from "./Vm.sol";

/// Halmos runs each `check_` function for every value of its arguments.
contract VaultChecks {
    Vault private vault;

    function setUp() public {
        vault = new Vault();
    }

    function check_onlyTheOwnerSetsTheAgent(address caller, address next) public {
        vm.assume(caller != vault.owner());
        address before = vault.agent();
        vm.prank(caller);
        try vault.setAgent(next) {} catch {}
        assert(vault.agent() == before);
    }

    function check_onlyTheOwnerGivesAwayTheVault(address caller, address next) public {
        address before = vault.owner();
        vm.assume(caller != before);
        vm.prank(caller);
        try vault.transferOwnership(next) {} catch {}
        assert(vault.owner() == before);
    }
}
