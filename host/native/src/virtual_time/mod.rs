//! Bulwark's side of a native agent's virtual clock. `host/clock` explains how threads take turns.
//!
//! The order of turns is fixed because the kernel's order is not. If threads raced, their calls would arrive
//! in any order and draw different random bytes, and one seed would give many traces.
//!
//! `driver` keeps the agent's clock and the trial's runtime together. It waits until the runtime is idle, and
//! lets the agent run until it sends something or reaches the runtime's next timer. Then it advances the
//! runtime to that point. So every wait in a trial must be noted in `sim::shared_time`, as `sleep_ms` does,
//! or the agent could run past it.
//!
//! Loopback may drop a segment and send it again on a real timer. So after any traffic the clock does not
//! jump until the supervisor finds, from the kernel's counts, that no byte is in flight.
//!
//! The preloaded library cannot report that a thread has died, or has blocked in a call that bypasses glibc.
//! When a thread keeps the turn and makes no call, `watch` reads its state from `/proc`, and takes the turn
//! from it if need be. It watches statically linked helpers in the same way. A wait that it cannot simulate
//! stops the trial.

mod driver;
mod processes;
mod shared;
mod watch;

pub use driver::VirtualTime;
pub use watch::Stop;
