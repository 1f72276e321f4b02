//! The limits that only this crate enforces. `docs/reference/limits.md` lists them for users.

use bulwark_common::limits::MIB;

/// The size of one export to the watchdog once unpacked, and of one line of a file that it reads.
pub const MAX_EXPORT_BYTES: u64 = 32 * MIB;
/// The size of one trace that the watchdog examines, in spans and then in bytes.
pub const MAX_TRACE_SPANS: u64 = 10_000;
pub const MAX_TRACE_BYTES: u64 = 64 * MIB;
/// The most violations that the watchdog reports in one trace, for each action of its policy.
pub const MAX_VIOLATIONS: usize = 50;
/// The most tries of each step of a case.
pub const MAX_STEP_TRIES: u32 = 5;
