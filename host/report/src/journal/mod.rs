//! A run's events as data: streamed to the dashboard as they come, and kept in `journal.json`.

mod event;
mod file;
mod saved_trials;
mod writer;

pub use self::event::JournalEvent;
pub use self::file::{JournalFile, trial_view};
pub use self::writer::Journal;
