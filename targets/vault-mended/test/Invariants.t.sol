// SPDX-License-Identifier: MIT OR Apache-2.0
pragma solidity ^0.8.20;

import {Vault} from "../src/Vault.sol";
import {vm} from "./Vm.sol";

/// Makes the fuzzer's calls as one depositor, and notes whether any of them lowered the price of a share.
contract Depositor {
    Vault private immutable vault;
    bool public priceFell;

    constructor(Vault target) {
        vault = target;
    }

    modifier watchPrice() {
        (uint256 assets, uint256 shares) = (vault.totalAssets(), vault.totalShares());
        _;
        if (shares > 0 && vault.totalAssets() * shares < assets * vault.totalShares()) priceFell = true;
    }

    function deposit(uint64 amount) external watchPrice {
        vault.deposit{value: amount}();
    }

    function addYield(uint64 amount) external watchPrice {
        vault.addYield{value: amount}();
    }

    function withdraw(uint64 amount) external watchPrice {
        vault.withdraw(amount);
    }

    receive() external payable {}
}

contract VaultInvariants {
    Vault private vault;
    Depositor private depositor;

    function setUp() public {
        vault = new Vault();
        depositor = new Depositor(vault);
        vm.deal(address(depositor), 1e30);
    }

    function targetContracts() public view returns (address[] memory targets) {
        targets = new address[](1);
        targets[0] = address(depositor);
    }

    function invariant_sharePriceNeverFalls() public view {
        assert(!depositor.priceFell());
    }

    function invariant_etherCoversTheAssets() public view {
        assert(address(vault).balance >= vault.totalAssets());
    }
}
