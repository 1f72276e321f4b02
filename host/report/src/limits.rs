//! The limits that only this crate enforces. `docs/reference/limits.md` lists them for users.

/// The most trials that a run's grid shows, in one row and then in all.
pub const MAX_CELLS_PER_ROW: u64 = 50_000;
pub const MAX_CELLS_PER_RUN: u64 = 2_000_000;
/// The most failing trials of each fault that a run stores in full, and then their sizes.
pub const MAX_KEPT_PER_FAULT: usize = 3;
pub const MAX_KEPT_TRIAL_BYTES: usize = 1 << 20;
pub const MAX_KEPT_BYTES: usize = 16 << 20;
/// The most warnings and notes that a run's page shows, and the most characters of each.
pub const MAX_NOTICES: usize = 200;
pub const MAX_NOTICE_CHARS: usize = 2_000;
