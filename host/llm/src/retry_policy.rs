//! Decides when to retry a model call, in the same way as the providers' own SDKs.

use std::time::Duration;

use bulwark_common::InputError;
use bulwark_common::http::TimedResponse;
use bulwark_http::retry_after;

const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// Statuses that are about one request, such as its size. It would always get them, and the model is not down.
pub const REQUEST_ERRORS: [u16; 3] = [400, 413, 422];
/// How much of an error's body a message shows.
pub const EXCERPT_CHARS: usize = 200;

pub enum CallError<E> {
    /// The model gave no answer. `wait` is `None` if another try is no use.
    Unanswered {
        cause: String,
        wait: Option<Duration>,
    },
    Fatal(E),
}

impl<E> CallError<E> {
    pub fn wait(&self) -> Option<Duration> {
        if let Self::Unanswered { wait, .. } = self { *wait } else { None }
    }
}

impl<E: From<InputError>> From<InputError> for CallError<E> {
    fn from(error: InputError) -> Self {
        Self::Fatal(error.into())
    }
}

/// Whether an error response is worth retrying. An exhausted quota is not.
pub fn is_retryable(response: &TimedResponse) -> bool {
    match response.head.headers.get("x-should-retry") {
        Some(advice @ ("true" | "false")) => advice == "true",
        _ => {
            matches!(response.head.status, 408 | 409 | 429 | 500..)
                && !response.text().contains("insufficient_quota")
        }
    }
}

/// Returns how long to wait after this many retries, or `None` if the server asks for too long a wait.
pub fn retry_delay(response: Option<&TimedResponse>, retries: u32) -> Option<Duration> {
    let asked = response.and_then(|response| retry_after(&response.head.headers));
    let wait = asked.map_or(FIRST_WAIT * (1 << retries), |asked| asked.max(FIRST_WAIT / 10));
    (wait <= LONGEST_WAIT).then_some(wait)
}

#[cfg(test)]
mod tests {
    use bulwark_common::http::{Head, Headers};

    use super::*;

    fn response(status: u16, (name, value): (&str, &str), body: &'static str) -> TimedResponse {
        let headers = Headers::new(vec![(name.to_owned(), value.to_owned())]).unwrap();
        TimedResponse { head: Head { status, headers }, body: body.into(), latency_ms: 0, body_ms: 0 }
    }

    #[test]
    fn the_servers_advice_wins_over_its_status() {
        let responses = [
            response(429, ("a", "b"), ""),
            response(429, ("a", "b"), "insufficient_quota"),
            response(503, ("x-should-retry", "false"), ""),
            response(401, ("x-should-retry", "true"), ""),
        ];
        assert_eq!(responses.each_ref().map(is_retryable), [true, false, false, true]);
    }

    #[test]
    fn the_wait_doubles_unless_the_server_names_one() {
        let asked = |seconds| retry_delay(Some(&response(429, ("retry-after", seconds), "")), 2);
        let waits = [retry_delay(None, 0), retry_delay(None, 2), asked("7"), asked("0"), asked("121")];
        let expected = [Some(500), Some(2_000), Some(7_000), Some(50), None];
        assert_eq!(waits, expected.map(|ms| ms.map(Duration::from_millis)));
    }
}
