use std::time::UNIX_EPOCH;

use bulwark_sdk::ConfigError;
use bulwark_sdk::http::Head;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Setup, next, unix_ms};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::recovery::{Attempt, Attempts, Then, backoff_ms, default_base_ms, retry, transient};

/// A reset header above this is a date in seconds since 1970, not a wait.
const EARLIEST_UNIX_SECONDS: f64 = 1e9;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RetryAfter {
    #[serde(default)]
    attempts: Attempts,
    /// If the server asks for a longer wait than this, the fix gives up at once.
    #[serde(default = "default_max_wait_ms")]
    max_wait_ms: u64,
    /// The first wait when the server names none. Each later one is twice as long.
    #[serde(default = "default_base_ms")]
    base_ms: u64,
    #[serde(default)]
    then: Then,
}

pub fn default_max_wait_ms() -> u64 {
    60_000
}

/// The wait that a response asks for, trying its headers in the order that the usual SDKs do.
pub fn asked_wait_ms(head: &Head, unix_ms: u64) -> Option<u64> {
    let number = |name| head.header(name)?.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    let date_ms = || {
        let date = httpdate::parse_http_date(head.header("retry-after")?.trim()).ok()?;
        Some(date.duration_since(UNIX_EPOCH).ok()?.as_millis() as f64 - unix_ms as f64)
    };
    let reset_ms = || {
        let seconds = number("x-ratelimit-reset").or_else(|| number("ratelimit-reset"))?;
        Some(seconds * 1e3 - if seconds > EARLIEST_UNIX_SECONDS { unix_ms as f64 } else { 0.0 })
    };
    let wait_ms = number("retry-after-ms")
        .or_else(|| Some(number("retry-after")? * 1e3))
        .or_else(date_ms)
        .or_else(reset_ms);
    wait_ms.map(|wait_ms| wait_ms.ceil() as u64)
}

impl Layer for RetryAfter {
    const ABOUT: About =
        About::fix("retry-after", "Retries a refused call after the wait that the server asked for.").advice(
            "On a 429 or 503, read `retry-after-ms`, then `Retry-After` (seconds or a date), then \
             `x-ratelimit-reset`, and wait that long before the next attempt. Cap the attempts and the wait.",
        );
    type Config = Self;

    fn new(config: Self, _: &Setup) -> Result<Self, ConfigError> {
        Ok(config)
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        retry(exchange, self.attempts, self.then, async |attempt| {
            let answer = next(&exchange.request).await;
            let Some(why) = transient(&answer) else { return Attempt::Final(answer) };
            match answer.as_ref().ok().and_then(|response| asked_wait_ms(&response.head, unix_ms())) {
                Some(wait_ms) if wait_ms > self.max_wait_ms => {
                    self.then.give_up(exchange, &format!("{why} asks for a wait of {wait_ms} ms"));
                    Attempt::Final(answer)
                }
                asked => Attempt::Failed {
                    why,
                    wait_ms: asked.unwrap_or(backoff_ms(self.base_ms, attempt)),
                    answer,
                },
            }
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_form_of_wait() {
        let now_ms = 1_445_412_477_000;
        for (headers, expected) in [
            (vec![("retry-after", "2")], Some(2_000)),
            (vec![("retry-after", "2"), ("retry-after-ms", "150.5")], Some(151)),
            (vec![("retry-after", "Wed, 21 Oct 2015 07:28:00 GMT")], Some(3_000)),
            (vec![("retry-after", "Wed, 21 Oct 2015 07:00:00 GMT")], Some(0)),
            (vec![("x-ratelimit-reset", "1.5")], Some(1_500)),
            (vec![("x-ratelimit-reset", "1445412481")], Some(4_000)),
            (vec![("retry-after", "-1")], None),
            (vec![("retry-after", "soon")], None),
        ] {
            let headers = headers.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
            assert_eq!(asked_wait_ms(&Head { status: 429, headers }, now_ms), expected);
        }
    }
}
