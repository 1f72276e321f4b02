//! A timeout that starts afresh whenever there is progress, so that a long call is not taken for a stuck one.

use std::cell::Cell;

use bulwark_sdk::layer::{now_ms, sleep_ms, unless};

/// A body that brings less than this within the timeout is trickling, and not just large.
pub const PROGRESS_BYTES: usize = 1_024;

/// When progress was last made.
pub struct Progress(Cell<u64>);

impl Progress {
    pub fn start() -> Self {
        Self(Cell::new(now_ms()))
    }

    pub fn note(&self) {
        self.0.set(now_ms());
    }

    /// Runs `work`, and gives it up once it has made no progress for `limit_ms`.
    pub async fn unless_stalled<T>(&self, limit_ms: u64, work: impl Future<Output = T>) -> Option<T> {
        let stall = async {
            while let left_ms @ 1.. = self.0.get().saturating_add(limit_ms).saturating_sub(now_ms()) {
                sleep_ms(left_ms).await;
            }
        };
        unless(stall, work).await
    }
}
