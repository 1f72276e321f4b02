//! A trial's clock. It uses tokio's time, which on a paused runtime moves only when every task is waiting.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime::{Builder, Runtime};
use tokio::time::Instant;

/// The date at which every trial in virtual time starts: 2026-01-01T00:00:00Z.
const VIRTUAL_EPOCH: Duration = Duration::from_secs(1_767_225_600);

/// Builds the runtime for one trial. A paused one jumps to its next timer whenever every task is waiting.
pub fn runtime(paused: bool) -> Result<Runtime> {
    let mut builder = Builder::new_current_thread();
    let builder = if paused { builder.enable_time().start_paused(true) } else { builder.enable_all() };
    builder.build().context("cannot start a trial's runtime")
}

#[derive(Clone, Default)]
pub struct TrialClock(Arc<OnceLock<ClockStart>>);

struct ClockStart {
    instant: Instant,
    date: Duration,
}

impl TrialClock {
    /// Starts the clock, unless it is running. Returns whether it was started now.
    pub fn start(&self, is_virtual: bool) -> bool {
        let date = || if is_virtual { VIRTUAL_EPOCH } else { real_date() };
        self.0.get().is_none() && self.0.set(ClockStart { instant: Instant::now(), date: date() }).is_ok()
    }

    pub fn started_at(&self) -> Option<Instant> {
        self.0.get().map(|start| start.instant)
    }

    fn elapsed(&self) -> Duration {
        self.started_at().map_or(Duration::ZERO, |instant| instant.elapsed())
    }

    pub fn now_ms(&self) -> u64 {
        self.elapsed().as_millis() as u64
    }

    pub fn date(&self) -> Duration {
        self.0.get().map_or(VIRTUAL_EPOCH, |start| start.date) + self.elapsed()
    }
}

#[expect(clippy::disallowed_methods, reason = "a native agent compares dates with its own real clock")]
pub fn real_date() -> Duration {
    std::time::SystemTime::now().duration_since(std::time::UNIX_EPOCH).unwrap_or_default()
}

pub async fn sleep_ms(ms: u64) {
    if ms > 0 {
        tokio::time::sleep(Duration::from_millis(ms)).await;
    }
}

impl wasmtime_wasi::HostMonotonicClock for TrialClock {
    fn resolution(&self) -> u64 {
        1_000_000
    }

    fn now(&self) -> u64 {
        // Go refuses to start on a clock that reads zero.
        self.elapsed().as_nanos() as u64 + 1
    }
}

impl wasmtime_wasi::HostWallClock for TrialClock {
    fn resolution(&self) -> Duration {
        Duration::from_millis(1)
    }

    fn now(&self) -> Duration {
        self.date()
    }
}
