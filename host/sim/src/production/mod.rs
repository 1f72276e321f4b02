//! A run in production: the fixes of a trial, wired as in a trial, with real time and real services behind them.

mod run;
mod state;

pub use self::run::{HaltReason, ProductionRun};
pub use self::state::{FixAction, ProductionIo, ProductionState, finish_unless_abandoned};
