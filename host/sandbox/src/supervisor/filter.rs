//! The seccomp filter that goes with Landlock. It refuses some calls, and hands others to the gatekeeper.

use std::ffi::c_long;
use std::os::fd::{FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

use super::gatekeeper::METADATA_CALLS;

/// The kernel's `AUDIT_ARCH` number for this processor.
const ARCHITECTURE: u32 = if cfg!(target_arch = "aarch64") { 0xc000_00b7 } else { 0xc000_003e };
/// Numbers from here are those of x86's 32-bit calls, which would slip past the rest of the filter.
const FIRST_X32_CALL: u32 = 0x4000_0000;
/// Calls that could do what the filter forbids without passing through it.
const MISSING: [c_long; 4] =
    [libc::SYS_io_uring_setup, libc::SYS_ptrace, libc::SYS_process_vm_writev, libc::SYS_pidfd_getfd];
/// The calls that can open a connection by TCP Fast Open, with the index of their flags.
const SENDS: [(c_long, u32); 3] = [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)];
const SOCKET_TYPE_BITS: u32 = 0xf;

const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const ASK: u32 = libc::SECCOMP_RET_USER_NOTIF;
const NOT_THERE: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;
const NO_NETWORK: u32 = libc::SECCOMP_RET_ERRNO | libc::ENETUNREACH as u32;

type Code = Vec<sock_filter>;

fn step(code: u32, k: u32) -> Code {
    vec![sock_filter { code: code as u16, jt: 0, jf: 0, k }]
}

fn give(action: u32) -> Code {
    step(BPF_RET, action)
}

fn load(offset: u32) -> Code {
    step(BPF_LD | BPF_W | BPF_ABS, offset)
}

/// Loads these bits of a call's argument.
fn argument(index: u32, bits: u32) -> Code {
    [load(16 + 8 * index), step(BPF_ALU | BPF_AND, bits)].concat()
}

/// Runs `then`, which must end by giving an action, if the loaded value passes the test.
fn when(test: u32, value: u32, then: Code) -> Code {
    [vec![sock_filter { code: (BPF_JMP | test) as u16, jt: 0, jf: then.len() as u8, k: value }], then]
        .concat()
}

fn on(value: impl TryInto<u32>, then: Code) -> Code {
    when(BPF_JEQ, value.try_into().unwrap_or(u32::MAX), then)
}

/// Allows only sockets that must call `connect` before they send, and the one that lists the network's devices.
fn network_rules() -> Code {
    let has_connections = [
        argument(1, SOCKET_TYPE_BITS),
        on(libc::SOCK_STREAM, give(ALLOW)),
        on(libc::SOCK_SEQPACKET, give(ALLOW)),
        give(NO_NETWORK),
    ];
    let families =
        [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6].map(|one| on(one, has_connections.concat()));
    let sockets =
        [argument(0, u32::MAX), families.concat(), on(libc::AF_NETLINK, give(ALLOW)), give(NO_NETWORK)];
    let no_fast_open =
        |flags| [argument(flags, libc::MSG_FASTOPEN as u32), on(0, give(ALLOW)), give(NO_NETWORK)];
    let sends = SENDS.map(|(call, flags)| on(call, no_fast_open(flags).concat()));
    let asked = [libc::SYS_connect, libc::SYS_bind].map(|call| on(call, give(ASK)));
    let pairs = on(libc::SYS_socketpair, has_connections.concat());
    [on(libc::SYS_socket, sockets.concat()), pairs, sends.concat(), asked.concat()].concat()
}

/// Puts the filter on the calling thread, and returns the descriptor on which the gatekeeper is asked.
#[expect(unsafe_code, reason = "the crates for seccomp either need a C library or cannot hand calls on")]
pub fn install(is_network_open: bool) -> std::io::Result<OwnedFd> {
    let mut code = [load(4), step(BPF_JMP | BPF_JEQ, ARCHITECTURE), give(NOT_THERE), load(0)].concat();
    // The right architecture skips the refusal.
    code[1].jt = 1;
    code.extend(when(BPF_JGE, FIRST_X32_CALL, give(NOT_THERE)));
    code.extend(MISSING.iter().flat_map(|call| on(*call, give(NOT_THERE))));
    code.extend(METADATA_CALLS.iter().flat_map(|(call, _)| on(*call, give(ASK))));
    if !is_network_open {
        code.extend(network_rules());
    }
    code.extend(give(ALLOW));
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: `program` outlives the call, which returns a new descriptor.
    match unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    } {
        ..0 => Err(std::io::Error::last_os_error()),
        listener => Ok(unsafe { OwnedFd::from_raw_fd(listener as i32) }),
    }
}
