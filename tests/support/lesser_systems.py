"""Runs a command as on a system that lacks namespaces, or Landlock too. Put one of the prefixes before it.

The launcher installs a seccomp filter on itself, which fails the named system calls with EPERM, and then execs.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

NO_NAMESPACES = [sys.executable, "-IS", __file__, "unshare"]
NO_ISOLATION = [sys.executable, "-IS", __file__, "unshare,landlock_create_ruleset"]

NUMBERS = {"x86_64": {"unshare": 272}, "aarch64": {"unshare": 97}}
LANDLOCK = {"landlock_create_ruleset": 444}
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL, ALLOW = 0x0005_0000 | errno.EPERM, 0x7FFF_0000
PR_SET_SECCOMP, SECCOMP_MODE_FILTER, PR_SET_NO_NEW_PRIVS = 22, 2, 38


def refuse(calls):
    numbers, steps = NUMBERS[platform.machine()] | LANDLOCK, [(LOAD, 0, 0, 0)]
    for call in calls:
        steps += [(JUMP_IF_EQUAL, 0, 1, numbers[call]), (RETURN, 0, 0, FAIL)]
    steps.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    if prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(
        PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(program), 0, 0
    ):
        raise OSError(ctypes.get_errno(), "cannot install the filter")


if __name__ == "__main__":
    refuse(sys.argv[1].split(","))
    os.execvp(sys.argv[2], sys.argv[2:])
