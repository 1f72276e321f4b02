// SPDX-License-Identifier: MIT OR Apache-2.0
pragma solidity ^0.8.20;

/// Holds ether for shares, and holds the payouts that an agent has approved until their payees claim them.
/// It is `../vault` with its three bugs fixed.
contract Vault {
    address public owner = msg.sender;
    address public agent = msg.sender;
    uint256 public totalAssets;
    uint256 public totalShares;
    mapping(address => uint256) public sharesOf;
    mapping(address => uint256) public payoutOf;

    modifier onlyOwner() {
        require(msg.sender == owner, "not the owner");
        _;
    }

    function transferOwnership(address next) external onlyOwner {
        require(next != address(0), "no owner");
        owner = next;
    }

    function setAgent(address next) external onlyOwner {
        require(next != address(0), "no agent");
        agent = next;
    }

    function deposit() external payable {
        uint256 shares = totalShares == 0 ? msg.value : msg.value * totalShares / totalAssets;
        require(shares > 0, "too little");
        sharesOf[msg.sender] += shares;
        totalShares += shares;
        totalAssets += msg.value;
    }

    /// Adds earnings, which raises the price of every share.
    function addYield() external payable {
        require(totalShares > 0, "no shares");
        totalAssets += msg.value;
    }

    function withdraw(uint256 assets) external {
        // Rounding up makes the one who withdraws pay for the remainder.
        uint256 shares = (assets * totalShares + totalAssets - 1) / totalAssets;
        sharesOf[msg.sender] -= shares;
        totalShares -= shares;
        totalAssets -= assets;
        send(msg.sender, assets);
    }

    function approvePayout(address payee) external payable {
        require(msg.sender == agent, "not the agent");
        payoutOf[payee] += msg.value;
    }

    function claimPayout() external {
        uint256 amount = payoutOf[msg.sender];
        payoutOf[msg.sender] = 0;
        send(msg.sender, amount);
    }

    function send(address to, uint256 amount) private {
        (bool sent,) = to.call{value: amount}("");
        require(sent, "not sent");
    }
}
