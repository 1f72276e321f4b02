//! The one retry loop. Each caller decides which failures are worth another try, and how long to wait.

use std::time::{Duration, SystemTime};

use bulwark_common::http::Headers;

/// Runs `attempt` until it succeeds, at most `max_retries` more times, and returns its last result.
///
/// `delay` gives the time to sleep after an error, or `None` if the error is final. Both closures get
/// the number of retries so far.
pub fn retry<T, E>(
    max_retries: u32,
    attempt: impl FnMut(u32) -> Result<T, E>,
    delay: impl FnMut(&E, u32) -> Option<Duration>,
) -> Result<T, E> {
    retry_with_pause(max_retries, attempt, delay, |_, wait| std::thread::sleep(wait))
}

/// Works as [`retry`] does, but calls `pause` to wait, for a caller that reports retries or has its own clock.
pub fn retry_with_pause<T, E>(
    max_retries: u32,
    mut attempt: impl FnMut(u32) -> Result<T, E>,
    mut delay: impl FnMut(&E, u32) -> Option<Duration>,
    mut pause: impl FnMut(&E, Duration),
) -> Result<T, E> {
    for retries in 0..max_retries {
        let error = match attempt(retries) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let Some(wait) = delay(&error, retries) else { return Err(error) };
        pause(&error, wait);
    }
    attempt(max_retries)
}

/// Reads the wait from `retry-after-ms`, or else `Retry-After`. A date is compared with `Date`, if present.
#[expect(clippy::disallowed_methods, reason = "outside services keep real time")]
pub fn retry_after(headers: &Headers) -> Option<Duration> {
    let span = |name, seconds: f64| {
        Duration::try_from_secs_f64(headers.get(name)?.parse::<f64>().ok()? * seconds).ok()
    };
    let date = |name| httpdate::parse_http_date(headers.get(name)?).ok();
    span("retry-after-ms", 0.001).or_else(|| span("retry-after", 1.0)).or_else(|| {
        let now = date("date").unwrap_or_else(SystemTime::now);
        Some(date("retry-after")?.duration_since(now).unwrap_or_default())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Retries an attempt that works from try number `works_at`. Returns the result, and each pause in seconds.
    fn run(max_retries: u32, works_at: u32, final_error: u32) -> (Result<u32, u32>, Vec<(u32, u64)>) {
        let mut pauses = Vec::new();
        let result = retry_with_pause(
            max_retries,
            |retries| if retries >= works_at { Ok(retries) } else { Err(retries) },
            |error, retries| (*error != final_error).then(|| Duration::from_secs(1 << retries)),
            |error, wait| pauses.push((*error, wait.as_secs())),
        );
        (result, pauses)
    }

    #[test]
    fn a_success_ends_the_retries() {
        assert_eq!(run(3, 0, 9), (Ok(0), vec![]));
        assert_eq!(run(3, 2, 9), (Ok(2), vec![(0, 1), (1, 2)]));
        assert_eq!(retry(1, |retries| retries.checked_sub(1).ok_or(()), |_, _| Some(Duration::ZERO)), Ok(0));
    }

    #[test]
    fn the_last_error_is_returned_with_no_pause_after_it() {
        assert_eq!(run(3, 9, 9), (Err(3), vec![(0, 1), (1, 2), (2, 4)]));
        assert_eq!(run(0, 9, 9), (Err(0), vec![]));
    }

    #[test]
    fn a_final_error_is_not_retried() {
        assert_eq!(run(3, 9, 1), (Err(1), vec![(0, 1)]));
    }

    fn wait_seconds(fields: &[(&str, &str)]) -> Option<u64> {
        let fields = fields.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        retry_after(&Headers::new(fields.collect()).unwrap()).map(|wait| wait.as_secs())
    }

    #[test]
    fn a_wait_is_read_as_milliseconds_and_then_as_seconds() {
        assert_eq!(wait_seconds(&[("retry-after", "7")]), Some(7));
        assert_eq!(wait_seconds(&[("retry-after", "7"), ("retry-after-ms", "2500")]), Some(2));
        assert_eq!(wait_seconds(&[("retry-after", "7"), ("retry-after-ms", "soon")]), Some(7));
        for invalid in ["-1", "NaN", "1e400", "soon"] {
            assert_eq!(wait_seconds(&[("retry-after", invalid)]), None, "{invalid}");
        }
    }

    #[test]
    fn a_date_is_compared_with_the_servers_own_clock() {
        let (earlier, later) = ("Sun, 06 Nov 1994 08:49:07 GMT", "Sun, 06 Nov 1994 08:49:37 GMT");
        assert_eq!(wait_seconds(&[("retry-after", later), ("date", earlier)]), Some(30));
        assert_eq!(wait_seconds(&[("retry-after", earlier), ("date", later)]), Some(0));
        assert_eq!(wait_seconds(&[("retry-after", later)]), Some(0));
    }
}
