//! What the retrying fixes share: the loop, and what happens when it runs out.

use bulwark_protocols::{NOT_CONNECTED, is_idempotency_header};
use bulwark_sdk::http::{Effect, Head};
use bulwark_sdk::layer::{Answer, Exchange, Failure, Response, sleep_ms, stop, unless};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

/// Begins each key that `idempotency` makes.
pub const KEY_PREFIX: &str = "bulwark-";
const MAX_ATTEMPTS: u32 = 20;
const MAX_BACKOFF_MS: u64 = 8_000;

/// How many times a request is tried in all, from 1 to 20.
#[derive(Deserialize, JsonSchema, Clone, Copy)]
#[serde(try_from = "u32")]
pub struct Attempts(pub u32);

impl Default for Attempts {
    fn default() -> Self {
        Self(3)
    }
}

impl TryFrom<u32> for Attempts {
    type Error = String;

    fn try_from(attempts: u32) -> Result<Self, String> {
        let allowed = (1..=MAX_ATTEMPTS).contains(&attempts);
        allowed.then_some(Self(attempts)).ok_or_else(|| format!("`attempts` is from 1 to {MAX_ATTEMPTS}"))
    }
}

/// What a fix does when it cannot recover.
#[derive(Deserialize, JsonSchema, Clone, Copy, Default)]
#[serde(rename_all = "kebab-case")]
pub enum Then {
    /// Lets the agent see the failure.
    #[default]
    Fail,
    /// Stops the agent, so that `hand-off` can take over.
    Stop,
}

impl Then {
    pub fn give_up(self, exchange: &Exchange, why: &str) {
        exchange.acted(&format!("gave up: {why}"));
        if let Self::Stop = self {
            stop(&format!("{}: {why}", exchange.route.endpoint));
        }
    }
}

/// The result of one attempt.
pub enum Attempt {
    Final(Answer),
    /// Worth another try. `answer` is what the caller gets if there is none left.
    Failed {
        why: String,
        wait_ms: u64,
        answer: Answer,
    },
}

/// Repeats `attempt`, which is told its number from 1, while the caller is still waiting.
pub async fn retry(
    exchange: &Exchange,
    attempts: Attempts,
    then: Then,
    attempt: impl AsyncFn(u32) -> Attempt,
) -> Answer {
    let mut number = 1;
    loop {
        match attempt(number).await {
            Attempt::Final(answer) => return answer,
            Attempt::Failed { why, answer, .. } if number == attempts.0 => {
                then.give_up(exchange, &format!("{why} on attempt {number} of {number}"));
                return answer;
            }
            Attempt::Failed { why, answer, .. } if !may_resend(exchange, &answer) => {
                then.give_up(exchange, &format!("{why}, and a write with no key is never sent twice"));
                return answer;
            }
            Attempt::Failed { why, wait_ms, answer } => {
                drop(answer);
                exchange.acted(&format!("{why}; trying again in {wait_ms} ms"));
                unless(exchange.abandoned(), sleep_ms(wait_ms)).await.ok_or(Failure::Disconnected)?;
            }
        }
        number += 1;
    }
}

/// Whether the request can go out again with no risk that it is carried out twice. A key that `idempotency` made does
/// not show that, since only that fix knows whether the service honours it.
fn may_resend(exchange: &Exchange, answer: &Answer) -> bool {
    exchange.route.effect != Effect::Write
        || exchange
            .request
            .headers
            .iter()
            .any(|(name, key)| is_idempotency_header(name) && !key.starts_with(KEY_PREFIX))
        || answer.as_ref().is_ok_and(|response| is_not_connected(&response.head))
}

/// Whether this stands for a connection that was never made.
pub fn is_not_connected(head: &Head) -> bool {
    head.header(NOT_CONNECTED).is_some()
}

/// The wait after the given attempt: `base_ms`, doubled each time.
pub fn backoff_ms(base_ms: u64, attempt: u32) -> u64 {
    base_ms.saturating_mul(2u64.saturating_pow(attempt - 1)).min(MAX_BACKOFF_MS.max(base_ms))
}

pub fn default_base_ms() -> u64 {
    100
}

/// Why an answer may go better next time, if it may.
pub fn transient(answer: &Answer) -> Option<String> {
    match answer {
        Err(_) => Some("the connection broke".into()),
        Ok(response) if is_not_connected(&response.head) => Some("no connection was made".into()),
        Ok(response) => is_transient(&response.head).then(|| format!("status {}", response.head.status)),
    }
}

pub fn is_transient(head: &Head) -> bool {
    should_retry(head).unwrap_or(matches!(head.status, 408 | 429 | 500 | 502..=599))
}

/// What an error says of trying again, in the header of Stripe or in that of OpenAI and Anthropic.
pub fn should_retry(head: &Head) -> Option<bool> {
    let advice = head.header("stripe-should-retry").or_else(|| head.header("x-should-retry"))?;
    advice.trim().parse().ok().filter(|_| head.status >= 400)
}

/// A response of the fix's own. The headers stop the usual SDKs from retrying it.
pub fn refusal(status: u16, code: &str, message: &str) -> Response {
    let mut response = Response::json(status, &json!({"error": {"code": code, "message": message}}));
    response.head.set_header("x-should-retry", "false");
    response.head.set_header("stripe-should-retry", "false");
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_a_cap() {
        assert_eq!([1, 2, 3, 20].map(|attempt| backoff_ms(100, attempt)), [100, 200, 400, 8_000]);
        assert_eq!(backoff_ms(u64::MAX, 20), u64::MAX);
    }
}
