//! A trial's clock. It uses tokio's time, which on a paused runtime moves only when every task is waiting.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime::{Builder, Runtime};
use tokio::time::Instant;

use crate::shared_time;

/// The date at which virtual time starts, unless the manifest names another: 2026-01-01T00:00:00Z.
pub const VIRTUAL_EPOCH: Duration = Duration::from_secs(1_767_225_600);

/// How time passes for an agent. A process's trial starts its own clock at the first request.
#[derive(Clone, Copy, PartialEq)]
pub enum AgentTime {
    /// The agent runs inside the trial's paused runtime.
    Simulated,
    /// The agent is a process that moves the clock through [`shared_time`](crate::shared_time), from this date.
    Shared {
        date: Duration,
    },
    Real,
}

/// Builds the runtime for one trial. A paused one jumps to its next timer whenever every task is waiting.
pub fn runtime(time: AgentTime) -> Result<Runtime> {
    let mut builder = Builder::new_current_thread();
    let builder = match time {
        AgentTime::Simulated => builder.enable_time().start_paused(true),
        AgentTime::Shared { .. } => {
            builder.enable_all().start_paused(true).on_thread_park(shared_time::on_idle)
        }
        AgentTime::Real => builder.enable_all(),
    };
    builder.build().context("cannot start a trial's runtime")
}

#[derive(Clone, Default)]
pub struct TrialClock(Arc<OnceLock<ClockStart>>);

struct ClockStart {
    instant: Instant,
    date: Duration,
    /// The time that does not count, since a server had finished its work and was only being watched.
    skipped_ms: AtomicU64,
}

impl TrialClock {
    /// Starts the clock, unless it is running. Returns whether it was started now.
    pub fn start(&self, is_simulated: bool) -> bool {
        let date = || if is_simulated { VIRTUAL_EPOCH } else { agents_date() };
        let start = || ClockStart { instant: Instant::now(), date: date(), skipped_ms: AtomicU64::new(0) };
        self.0.get().is_none() && self.0.set(start()).is_ok()
    }

    pub fn started_at(&self) -> Option<Instant> {
        self.0.get().map(|start| start.instant + Duration::from_millis(start.skipped_ms.load(Relaxed)))
    }

    /// Sets the clock back, so that the time since `at_ms` does not count. The date stays as it is.
    pub fn set_back(&self, at_ms: u64) {
        if let Some(start) = self.0.get() {
            start.skipped_ms.fetch_add(self.now_ms().saturating_sub(at_ms), Relaxed);
        }
    }

    fn elapsed(&self) -> Duration {
        self.started_at().map_or(Duration::ZERO, |instant| instant.elapsed())
    }

    pub fn now_ms(&self) -> u64 {
        self.elapsed().as_millis() as u64
    }

    pub fn date(&self) -> Duration {
        self.0.get().map_or(VIRTUAL_EPOCH, |start| start.date + start.instant.elapsed())
    }
}

/// Returns the time since 1970, as a native agent's own clock has it.
#[expect(clippy::disallowed_methods, reason = "an agent in real time compares dates with the real clock")]
pub fn agents_date() -> Duration {
    let real = || std::time::SystemTime::now().duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    shared_time::date().unwrap_or_else(real)
}

/// Sleeps on the trial's clock.
pub async fn sleep_ms(ms: u64) {
    if ms > 0 {
        shared_time::note_timer(Duration::from_millis(ms));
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
