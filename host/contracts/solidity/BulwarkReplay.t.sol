// SPDX-License-Identifier: MIT OR Apache-2.0
pragma solidity >=0.6.2;
pragma experimental ABIEncoderV2;

import {Original} from "Original.sol";

interface BulwarkReplayVm {
    function etch(address account, bytes calldata code) external;
    function mockCalls(address callee, bytes calldata data, bytes[] calldata answers) external;
    function prank(address sender, address origin) external;
    function roll(uint256 blockNumber) external;
    function warp(uint256 timestamp) external;
}

/// Makes one call from the address that it is put at, after giving that address its own code back.
contract BulwarkRelay {
    function relay(BulwarkReplayVm cheats, bytes memory code, address target, bytes memory data)
        public
        returns (bool, bytes memory)
    {
        cheats.etch(address(this), code);
        return target.call(data);
    }
}

/// Repeats a counterexample of the test that it inherits from. It fails for as long as the bug is there.
contract BulwarkReplay is Original {
    BulwarkReplayVm private constant bulwarkVm = BulwarkReplayVm(0x7109709ECfa91a80626fF3989D68f67F5b1DD12D);

    bool private bulwarkIsReady = bulwarkBeforeSetup();

    function bulwarkBeforeSetup() private returns (bool) {
        /* before the setup */
        return true;
    }

    /// forge-config: default.isolate = IS_ISOLATED
    function test_bulwarkReplay() public {
        /* the calls */
    }

    /// Answers a request for a symbolic value. `joined` holds the answers, which are all of one size, in turn.
    function bulwarkAnswer(address halmos, bytes memory request, bytes memory joined, uint256 count) private {
        bytes[] memory answers = new bytes[](count);
        uint256 size = joined.length / count;
        for (uint256 at = 0; at < joined.length; at++) {
            if (at % size == 0) answers[at / size] = new bytes(size);
            answers[at / size][at % size] = joined[at];
        }
        bulwarkVm.mockCalls(halmos, request, answers);
    }

    function bulwarkCall(address sender, address target, bytes memory data, bool mayRevert) private {
        bulwarkVm.prank(sender, sender);
        (bool succeeded, bytes memory output) = target.call(data);
        bulwarkCheck(succeeded || mayRevert, output);
    }

    /// Calls a handler without a prank, since Forge would refuse the handler's own pranks during one.
    function bulwarkCallHandler(address sender, address target, bytes memory data, bool mayRevert) private {
        // A precompile cannot be given code, so another address stands in for it.
        if (sender != address(0) && uint160(sender) <= 0x100) sender = address(uint160(sender) << 128);
        bytes memory code = bulwarkCodeOf(sender);
        bulwarkVm.etch(sender, type(BulwarkRelay).runtimeCode);
        (bool succeeded, bytes memory output) = BulwarkRelay(sender).relay(bulwarkVm, code, target, data);
        bulwarkCheck(succeeded || mayRevert, output);
    }

    function bulwarkCodeOf(address account) private view returns (bytes memory code) {
        uint256 size;
        /// @solidity memory-safe-assembly
        assembly {
            size := extcodesize(account)
        }
        code = new bytes(size);
        /// @solidity memory-safe-assembly
        assembly {
            extcodecopy(account, add(code, 32), 0, size)
        }
    }

    function bulwarkCallTest(bytes memory data) private {
        (bool succeeded, bytes memory output) = address(this).delegatecall(data);
        bulwarkCheck(succeeded, output);
    }

    function bulwarkCheck(bool succeeded, bytes memory output) private pure {
        if (succeeded) return;
        /// @solidity memory-safe-assembly
        assembly {
            revert(add(output, 32), mload(output))
        }
    }
}
