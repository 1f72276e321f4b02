//! The terminal. Results go to stdout and progress to stderr. Colour never carries meaning alone,
//! and is off under `NO_COLOR` or in a pipe. Text from agents passes through `one_line`.

mod explore;
mod imported;
mod listing;
mod output;
mod page;
mod parts;
mod progress;
mod results;
mod scorecard;
mod setup;
mod table;
mod trial;

pub use self::explore::explore;
pub use self::imported::imported;
pub use self::listing::{faults, patterns, rules};
pub use self::output::{hint, note, print, print_stderr, shield_line, status, warn, watch_line};
pub use self::progress::TerminalProgress;
pub use self::results::{check, fix, reruns, spent};
pub use self::scorecard::{scorecard, shard};
pub use self::setup::{built, doctor, scaffolded};
pub use self::trial::{diff, replay};
