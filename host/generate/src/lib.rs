//! Has a model write faults and checks, and keeps only those that trials confirm.

pub mod checks;
pub mod faults;
mod outline;
pub mod spec;
