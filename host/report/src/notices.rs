//! The warnings and notes that this process has printed, so that a run's page can show each one too.
//!
//! They are kept for the whole process, since some are printed before there is a run to keep them in.

use bulwark_common::text::excerpt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_NOTICE_CHARS, MAX_NOTICES};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NoticeLevel {
    Warning,
    Note,
    Hint,
}

static NOTICES: Mutex<Vec<(NoticeLevel, String)>> = Mutex::new(Vec::new());

/// Keeps a notice, unless it is kept already. It prints nothing.
pub fn keep(level: NoticeLevel, text: &str) {
    let (mut all, notice) = (NOTICES.lock(), (level, excerpt(text, MAX_NOTICE_CHARS)));
    if all.len() < MAX_NOTICES && !all.contains(&notice) {
        all.push(notice);
    }
}

/// Returns the notices after the first `seen`, oldest first.
pub(crate) fn after(seen: usize) -> Vec<(NoticeLevel, String)> {
    NOTICES.lock()[seen..].to_vec()
}
