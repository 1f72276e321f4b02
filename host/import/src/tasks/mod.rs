//! Extracts tasks from real traffic: JSON Lines, HAR or OTLP.

mod formats;
mod list;
mod traces;

pub use self::formats::Task;
pub use self::list::{ImportedTasks, read, sample, to_lines};
