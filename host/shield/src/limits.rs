//! The limits that only this crate enforces. `docs/reference/limits.md` lists them for users.

/// The most runs that one shield holds open.
pub const MAX_SHIELD_RUNS: u32 = 10_000;
pub const MAX_SHIELD_CONNECTIONS: usize = 20_000;
/// How much traffic shield buffers for the watchdog, of one body and then in all.
pub const MAX_TAP_BODY_BYTES: usize = 1 << 20;
pub const MAX_TAP_TOTAL_BYTES: usize = 64 << 20;
/// The most pauses, and the most quarantined runs, in one shield.
pub const MAX_HOLDS: usize = 100_000;
/// The most guards that the watchdog can add to one shield.
pub const MAX_GUARDS: usize = 32;
/// The size of a message from a tool's wrapper, and how long one attempt at a tool may take.
pub const MAX_TOOL_MESSAGE_BYTES: u64 = 256 << 20;
pub const MAX_TOOL_WAIT: std::time::Duration = std::time::Duration::from_secs(60 * 60);
