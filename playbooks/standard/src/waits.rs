//! Rate limits, and the waits that they ask for.

use std::time::UNIX_EPOCH;

use bulwark_sdk::http::Head;

use crate::recovery::should_retry;

/// A reset header above the first is a date in seconds since 1970, and above the second one in milliseconds.
const EARLIEST_UNIX_SECONDS: f64 = 1e9;
const EARLIEST_UNIX_MS: f64 = 1e12;
/// What GitHub's docs ask for after a secondary rate limit that names no wait.
const GITHUB_WAIT_MS: f64 = 60_000.0;

pub fn default_max_wait_ms() -> u64 {
    60_000
}

fn number(head: &Head, name: &str) -> Option<f64> {
    head.header(name)?.trim().parse().ok().filter(|number| *number >= 0.0)
}

fn quota_left(head: &Head) -> Option<f64> {
    number(head, "x-ratelimit-remaining").or_else(|| number(head, "ratelimit-remaining"))
}

fn is_secondary_limit(head: &Head, body: &[u8]) -> bool {
    matches!(head.status, 403 | 429) && String::from_utf8_lossy(body).contains("secondary rate limit")
}

/// Whether the request was turned away for now. GitHub does that with a 403 too.
pub fn is_rate_limit(head: &Head, body: &[u8]) -> bool {
    let says_so = || {
        head.header("retry-after").is_some()
            || quota_left(head) == Some(0.0)
            || is_secondary_limit(head, body)
    };
    should_retry(head) != Some(false) && (head.status == 429 || (head.status == 403 && says_so()))
}

/// The wait that a response asks for, trying its headers in the order that the usual SDKs do.
pub fn asked_wait_ms(head: &Head, body: &[u8], unix_ms: u64) -> Option<u64> {
    let date_ms = || {
        let date = httpdate::parse_http_date(head.header("retry-after")?.trim()).ok()?;
        Some(date.duration_since(UNIX_EPOCH).ok()?.as_millis() as f64 - unix_ms as f64)
    };
    // Every response carries the time at which the quota is renewed, and it matters only when none is left.
    let is_out_of_quota = quota_left(head).map_or(head.status == 429, |left| left == 0.0);
    let reset_ms = || {
        let reset = number(head, "x-ratelimit-reset").or_else(|| number(head, "ratelimit-reset"));
        Some(match reset.filter(|_| is_out_of_quota)? {
            ms if ms > EARLIEST_UNIX_MS => ms - unix_ms as f64,
            seconds if seconds > EARLIEST_UNIX_SECONDS => seconds * 1e3 - unix_ms as f64,
            seconds => seconds * 1e3,
        })
    };
    let wait_ms = number(head, "retry-after-ms")
        .or_else(|| Some(number(head, "retry-after")? * 1e3))
        .or_else(date_ms)
        .or_else(reset_ms)
        .or_else(|| is_secondary_limit(head, body).then_some(GITHUB_WAIT_MS));
    wait_ms.map(|wait_ms| wait_ms.ceil() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn head(status: u16, headers: &[(&str, &str)]) -> Head {
        Head {
            status,
            headers: headers.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect(),
        }
    }

    #[test]
    fn reads_every_form_of_wait() {
        let now_ms = 1_445_412_477_000;
        for (status, headers, expected) in [
            (429, vec![("retry-after", "2")], Some(2_000)),
            (429, vec![("retry-after", "2"), ("retry-after-ms", "150.5")], Some(151)),
            (503, vec![("retry-after", "Wed, 21 Oct 2015 07:28:00 GMT")], Some(3_000)),
            (429, vec![("retry-after", "Wed, 21 Oct 2015 07:00:00 GMT")], Some(0)),
            (429, vec![("x-ratelimit-reset", "1.5")], Some(1_500)),
            (429, vec![("x-ratelimit-reset", "1445412481")], Some(4_000)),
            (429, vec![("x-ratelimit-reset", "1445412477250")], Some(250)),
            (403, vec![("x-ratelimit-reset", "1445412481"), ("x-ratelimit-remaining", "0")], Some(4_000)),
            (502, vec![("x-ratelimit-reset", "1445412481"), ("x-ratelimit-remaining", "4990")], None),
            (502, vec![("x-ratelimit-reset", "1445412481")], None),
            (429, vec![("retry-after", "-1")], None),
            (429, vec![("retry-after", "soon")], None),
        ] {
            assert_eq!(asked_wait_ms(&head(status, &headers), b"", now_ms), expected, "{headers:?}");
        }
    }

    #[test]
    fn a_403_is_a_rate_limit_only_if_it_says_so() {
        let (with_quota, secondary) =
            (head(403, &[("x-ratelimit-remaining", "12")]), b"You have exceeded a secondary rate limit.");
        assert!(!is_rate_limit(&with_quota, b"Resource not accessible"));
        assert!(is_rate_limit(&with_quota, secondary));
        assert_eq!(asked_wait_ms(&with_quota, secondary, 0), Some(60_000));
        assert!(is_rate_limit(&head(403, &[("x-ratelimit-remaining", "0")]), b""));
        assert!(!is_rate_limit(&head(429, &[("stripe-should-retry", "false")]), b""));
    }
}
