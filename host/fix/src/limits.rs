//! The limits that only this crate enforces. `docs/reference/limits.md` lists them for users.

/// The most trials that the Judge spends on showing that a rare fault has improved.
pub const MAX_SIGNIFICANCE_TRIALS: u64 = 50_000;
pub const MAX_NATIVE_SIGNIFICANCE_TRIALS: u64 = 1_000;
/// The most trials that it spends on showing that a fix does the rare harm which a last run met.
pub const MAX_LATE_HARM_TRIALS: u64 = 6_000;
pub const MAX_NATIVE_LATE_HARM_TRIALS: u64 = 1_000;
pub const MAX_ATTEMPTS_PER_FAULT: usize = 40;
pub const MAX_LAST_RUNS: u32 = 10;
/// How long a program that is the fixer may take for one try.
pub const MAX_FIXER_MINUTES: u32 = 30;
/// The most edits in one patch by a model, and then the size of each file that it edits.
pub const MAX_PATCH_EDITS: usize = 100;
pub const MAX_PATCH_BYTES: usize = 1 << 20;
