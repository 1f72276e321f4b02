//! The clock of a trial whose agent is a process in virtual time.
//!
//! The runtime is paused, but it must not jump by itself, since it cannot see what the process does. So the
//! agent's driver moves it: it waits until the runtime has settled, lets the process run up to the runtime's next
//! timer, and then advances the runtime to where the process stopped. One thread runs a whole trial.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::task::{Poll, Waker};
use std::time::Duration;

use bulwark_common::seed;
use tokio::time::Instant;

/// How many times in a row the runtime must be idle. A new socket is not used until the next poll for I/O, and
/// the longest chain of those is an accept, a read, and then a write on a new connection.
const IDLE_ROUNDS: usize = 4;

struct SharedTime {
    origin: Instant,
    date: Duration,
    /// When each timer is due. Some may have been dropped, which costs only a needless stop.
    timers: BTreeSet<Instant>,
    /// The driver, while it waits for the runtime to be idle.
    driver: Option<Waker>,
}

thread_local! {
    static TIME: RefCell<Option<SharedTime>> = const { RefCell::new(None) };
}

/// Shares the time of the trial on this thread until it is dropped.
pub(crate) struct Sharing;

impl Sharing {
    /// Must be called inside the trial's runtime. The seed picks a start in the minute after `earliest`, since an
    /// agent that keys a write by the minute fails only when its retry falls in the next.
    pub fn start(earliest: Duration, seed: u64) -> Self {
        let date = earliest + Duration::from_secs(seed::derive(seed, "start", 0) % 60);
        TIME.set(Some(SharedTime { origin: Instant::now(), date, timers: BTreeSet::new(), driver: None }));
        Self
    }
}

impl Drop for Sharing {
    fn drop(&mut self) {
        TIME.set(None);
    }
}

fn with_time<T>(read: impl FnOnce(&mut SharedTime) -> T) -> Option<T> {
    TIME.with_borrow_mut(|time| time.as_mut().map(read))
}

/// Returns the time since 1970, if this thread's trial shares its time.
pub(crate) fn date() -> Option<Duration> {
    with_time(|time| time.date + time.origin.elapsed())
}

/// Notes a timer, so that the agent does not run past it. Every wait in a trial must be noted.
pub(crate) fn note_timer(wait: Duration) {
    with_time(|time| time.timers.extend(Instant::now().checked_add(wait)));
}

/// The runtime calls this when it has nothing left to do.
pub(crate) fn on_idle() {
    if let Some(driver) = with_time(|time| time.driver.take()).flatten() {
        driver.wake();
    }
}

/// Waits until the trial has done all that it can without time passing.
pub async fn settle() {
    for _ in 0..IDLE_ROUNDS {
        let mut is_waiting = false;
        let idle = |context: &mut std::task::Context| {
            let is_idle = with_time(|time| {
                let is_idle = is_waiting && time.driver.is_none();
                time.driver = (!is_idle).then(|| context.waker().clone());
                is_idle
            });
            is_waiting = true;
            if is_idle == Some(false) { Poll::Pending } else { Poll::Ready(()) }
        };
        std::future::poll_fn(idle).await;
    }
}

/// Returns the date at which the trial began, as the time since 1970.
pub fn start_date() -> Duration {
    with_time(|time| time.date).unwrap_or_default()
}

/// Returns the time since the trial began.
pub fn elapsed() -> Duration {
    with_time(|time| time.origin.elapsed()).unwrap_or_default()
}

/// Returns when the next timer is due, as the time since the trial began, in whole milliseconds.
pub fn next_timer() -> Option<Duration> {
    let due = with_time(|time| {
        time.timers.retain(|due| *due > Instant::now());
        Some(*time.timers.first()? - time.origin)
    })??;
    Some(Duration::from_millis(due.as_nanos().div_ceil(1_000_000) as u64))
}

/// Moves the runtime on to the last whole millisecond before this time, if it is not there yet.
pub async fn advance_to(since_start: Duration) {
    let step = Duration::from_millis(since_start.as_millis() as u64).saturating_sub(elapsed());
    if !step.is_zero() {
        tokio::time::advance(step).await;
    }
}
