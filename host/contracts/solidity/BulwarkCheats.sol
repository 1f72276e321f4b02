// SPDX-License-Identifier: MIT OR Apache-2.0
pragma solidity >=0.7.4;

/// The cheat codes that a model's test may use. None of them can change a contract's code or storage.
interface BulwarkVm {
    function addr(uint256 privateKey) external pure returns (address);
    function assume(bool condition) external pure;
    function deal(address account, uint256 balance) external;
    function label(address account, string calldata name) external;
    function prank(address sender) external;
    function prank(address sender, address origin) external;
    function roll(uint256 blockNumber) external;
    function sign(uint256 privateKey, bytes32 digest) external pure returns (uint8 v, bytes32 r, bytes32 s);
    function startPrank(address sender) external;
    function startPrank(address sender, address origin) external;
    function stopPrank() external;
    function warp(uint256 timestamp) external;
}

BulwarkVm constant vm = BulwarkVm(0x7109709ECfa91a80626fF3989D68f67F5b1DD12D);

// The attacker's own account, which has no code, and its private key.
address constant ATTACKER_ACCOUNT = 0x63f98F6e9Cc0cA72E9e88d559A1fe7070d03A869;
uint256 constant ATTACKER_KEY = 0xbad;

/// A plain ERC-20 token, which only its deployer can mint.
contract TestToken {
    string public constant name = "Test";
    string public constant symbol = "TEST";
    uint8 public constant decimals = 18;
    address private immutable minter = msg.sender;
    uint256 public totalSupply;
    mapping(address => uint256) public balanceOf;
    mapping(address => mapping(address => uint256)) public allowance;

    function mint(address to, uint256 amount) external {
        require(msg.sender == minter, "only the deployer mints");
        totalSupply += amount;
        balanceOf[to] += amount;
    }

    function approve(address spender, uint256 amount) external returns (bool) {
        allowance[msg.sender][spender] = amount;
        return true;
    }

    function transfer(address to, uint256 amount) external returns (bool) {
        return move(msg.sender, to, amount);
    }

    function transferFrom(address from, address to, uint256 amount) external returns (bool) {
        require(allowance[from][msg.sender] >= amount, "the allowance is too low");
        allowance[from][msg.sender] -= amount;
        return move(from, to, amount);
    }

    function move(address from, address to, uint256 amount) private returns (bool) {
        require(balanceOf[from] >= amount, "the balance is too low");
        balanceOf[from] -= amount;
        balanceOf[to] += amount;
        return true;
    }
}
