//! The watchdog's SQLite database: spans, cases, and how far each source has been read.

mod cases;
mod connection;
mod traces;

pub(crate) use self::connection::watch_folder;
pub use self::connection::{WatchDatabase, scratch_folder};
pub(crate) use self::traces::StoredTrace;
