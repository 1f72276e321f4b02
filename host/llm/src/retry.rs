//! Decides when to retry a model call, in the same way as the providers' own SDKs.

use std::time::Duration;

use bulwark_common::http::TimedResponse;
use bulwark_http::client::retry_after;

const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(120);

/// Whether an error response is worth retrying. An exhausted quota is not.
pub fn is_retryable(response: &TimedResponse) -> bool {
    match response.head.headers.get("x-should-retry") {
        Some(advice @ ("true" | "false")) => advice == "true",
        _ => {
            matches!(response.head.status, 408 | 409 | 429 | 500..)
                && !String::from_utf8_lossy(&response.body).contains("insufficient_quota")
        }
    }
}

/// Returns how long to wait after this many retries, or `None` if the server asks for too long a wait.
pub fn retry_delay(response: Option<&TimedResponse>, retries: u32) -> Option<Duration> {
    let asked = response.and_then(|response| retry_after(&response.head.headers));
    Some(asked.unwrap_or_default().max(if asked.is_some() {
        FIRST_WAIT / 10
    } else {
        FIRST_WAIT * (1 << retries)
    }))
    .filter(|wait| *wait <= LONGEST_WAIT)
}
