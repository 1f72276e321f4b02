//! The watchdog: reads agents' traces, pauses an agent that breaks its policy, and proves a fix.
//!
//! It knows an agent only by its traces. No dependency can run a backend, so it cannot read a ledger.

mod assemble;
pub mod bench;
pub mod case;
mod clock;
mod context;
mod database;
mod detect;
mod dispatch;
mod episode;
mod examine;
pub mod incident;
pub mod input;
pub mod learn;
mod limits;
pub mod orders;
mod patch;
pub mod policy;
mod python_repr;
pub mod review;
#[cfg(test)]
mod tests;
mod transitions;
mod watchdog;

pub use self::context::WatchOptions;
pub use self::database::{WatchDatabase, scratch_folder};
pub use self::watchdog::{SpanSources, watch};
