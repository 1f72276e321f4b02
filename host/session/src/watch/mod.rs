//! Connects the watchdog to the other crates, and works on its policy and its cases.

mod adapters;
mod cases;
mod policy;

pub use self::adapters::{neatlogs_feed, replayer, reviewers, shields, webhook};
pub use self::cases::{release, retry, show_cases};
pub use self::policy::{bench, learn, read_policy};
