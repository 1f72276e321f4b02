//! Puts the crates together for one command: opens the target, runs the use case, and saves the run.
//!
//! It parses no flag. A use case that returns `Ok(false)` ran to its end, and found that the target fails.

mod access;
pub mod attack;
pub mod audit;
mod builder;
pub mod check;
pub mod components;
pub mod contract_audit;
pub mod dashboard;
pub mod delivery;
pub mod disk;
pub mod doctor;
mod examples;
pub mod explore;
pub mod fix;
pub mod gate;
pub mod generate;
pub mod leaderboard;
mod live_budget;
mod machine;
mod model_code;
pub mod new_target;
mod options;
mod progress;
pub mod replay;
pub mod rerun;
pub mod runs;
pub mod self_chaos;
mod session;
pub mod shield;
pub mod stores;
pub mod targets;
pub mod traces;
pub mod watch;

pub use bulwark_store::DEFAULT_OUT;

pub use self::machine::{own_program, schema_text, simulator};
pub use self::options::{DEFAULT_TRIALS, SessionOptions};
pub use self::session::{Session, print};
