//! Finds and proves fixes, and ships them.

mod fixers;
mod run;
mod ship;

pub use self::fixers::FixerChoice;
pub use self::run::FixRun;
pub use self::ship::Shipper;
