//! Real time, which the watchdog keeps since it runs in production.

use jiff::Timestamp;

pub fn now_ms() -> i64 {
    Timestamp::now().as_millisecond()
}

pub fn now_as_text() -> String {
    format!("{:.0}", Timestamp::now())
}
