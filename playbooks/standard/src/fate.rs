//! What a response says of the write that it answers.

use bulwark_protocols::json::Json;
use bulwark_protocols::outcome::is_carried_out;
use bulwark_sdk::http::Head;

use crate::recovery::{is_not_connected, should_retry};
use crate::waits::is_rate_limit;

/// With "idempotency", these tell a key that is busy from one that was used for something else.
const BUSY_WORDS: [&str; 6] = ["progress", "concurrent", "in_use", "in use", "outstanding", "processing"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    Done,
    /// The service said no, and would say so again.
    Refused,
    /// This attempt did nothing, and a later one may go through.
    Later,
    /// An earlier attempt with this key is still being carried out.
    InProgress,
    /// It may have landed. A gateway gives a 502, 503 or 504 whether or not the service behind it went on.
    Unknown,
}

pub fn is_html(body: &[u8]) -> bool {
    body.trim_ascii_start().starts_with(b"<")
}

/// `is_in_doubt` says that an earlier attempt may have landed.
pub fn of(head: &Head, body: &[u8], is_in_doubt: bool) -> Fate {
    let is_busy = || {
        let text = String::from_utf8_lossy(body).to_lowercase();
        text.contains("idempoten") && BUSY_WORDS.iter().any(|word| text.contains(word))
    };
    match head.status {
        _ if is_not_connected(head) => Fate::Later,
        200..=299 if Json::is_cut_short(body) => Fate::Unknown,
        status if is_carried_out(status, body) => Fate::Done,
        409 if should_retry(head) == Some(false) => Fate::Refused,
        409 if is_busy() || (is_in_doubt && should_retry(head) == Some(true)) => Fate::InProgress,
        409 if is_in_doubt => Fate::Later,
        ..=499 if head.status == 408 || is_rate_limit(head, body) || should_retry(head) == Some(true) => {
            Fate::Later
        }
        ..=499 | 501 | 505 => Fate::Refused,
        _ => Fate::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_no_shows_that_nothing_landed() {
        for (status, body, is_in_doubt, fate) in [
            (201, "", false, Fate::Done),
            (303, "", false, Fate::Done),
            (200, r#"{"ok": false}"#, false, Fate::Refused),
            (200, r#"{"id": "re_"#, false, Fate::Unknown),
            (307, "", false, Fate::Refused),
            (402, "", false, Fate::Refused),
            (409, "the ticket is closed", false, Fate::Refused),
            (409, "", true, Fate::Later),
            (409, "idempotency_key_in_use", false, Fate::InProgress),
            (409, "This idempotency key was used with another payload.", false, Fate::Refused),
            (429, "", false, Fate::Later),
            (503, "", false, Fate::Unknown),
        ] {
            let head = Head::new(status, "application/json");
            assert_eq!(of(&head, body.as_bytes(), is_in_doubt), fate, "{status} {body}");
        }
    }
}
