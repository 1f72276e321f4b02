use bulwark_protocols::json::{Json, segments};
use bulwark_sdk::ConfigError;
use bulwark_sdk::http::{Effect, Head};
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Setup, next};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::body::{Read, Reader};
use crate::check_pointers;
use crate::recovery::{Attempt, Attempts, Then, backoff_ms, default_base_ms, refusal, retry};
use crate::schema::{Flaw, Schema};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// JSON Pointers to fields that must be present and not null.
    #[serde(default)]
    require: Vec<String>,
    /// A JSON Schema that the body must fit.
    schema: Option<Schema>,
    /// A write is never tried again, whatever this says.
    #[serde(default)]
    attempts: Attempts,
    #[serde(default)]
    then: Then,
}

pub struct ValidateBody {
    config: Config,
    reader: Reader,
}

/// The first value that `path` stands for, and that is absent or null.
fn missing(value: Option<Json>, path: &[String]) -> Option<Flaw> {
    match path.split_first() {
        None => value.is_none_or(Json::is_null).then(Flaw::missing),
        Some((step, rest)) if step == "*" => value?
            .children()
            .into_iter()
            .find_map(|(key, child)| Some(missing(Some(child), rest)?.under(&key))),
        Some((step, rest)) => Some(missing(value.and_then(|value| value.get(step)), rest)?.under(step)),
    }
}

/// Whether JSON is due. A proxy's page in its place is HTML or plain text, while CSV or a PDF was asked for.
fn should_be_json(exchange: &Exchange, head: &Head) -> bool {
    let kind = head.header("content-type").unwrap_or("text/plain").to_ascii_lowercase();
    let accepted = exchange.request.header("accept").unwrap_or_default().to_ascii_lowercase();
    let stands_in =
        |other: &&str| kind.starts_with(other) && (!accepted.contains(other) || accepted.contains("json"));
    matches!(head.status, 200..=203)
        && exchange.request.method != "HEAD"
        && (kind.contains("json") || ["text/html", "text/plain"].iter().any(stands_in))
}

impl ValidateBody {
    fn flaw(&self, head: &Head, body: &[u8]) -> Option<String> {
        let promises_json =
            head.status == 200 && head.header("content-type").is_some_and(|kind| kind.contains("json"));
        if body.is_empty() && !promises_json {
            return None;
        }
        // Only the structure is checked, and that is the same in UTF-8 and in Latin-1.
        let text = String::from_utf8_lossy(body);
        let Some(json) = Json::parse(text.as_bytes()) else {
            return Some("the body is not valid JSON".into());
        };
        let absent = self.config.require.iter().find_map(|path| missing(Some(json), &segments(path)));
        absent.or_else(|| self.config.schema.as_ref()?.flaw(json)).map(|flaw| flaw.to_string())
    }

    async fn attempt(&self, exchange: &Exchange, number: u32) -> Attempt {
        let response = match next(&exchange.request).await {
            Ok(response) if should_be_json(exchange, &response.head) => response,
            other => return Attempt::Final(other),
        };
        let read = self.reader.read(response).await;
        let flaw = match &read {
            Err(_) => Some("the body was cut".into()),
            Ok(Read::Unread(_)) => None,
            Ok(Read::Whole(head, body)) => self.flaw(head, body),
        };
        let Some(why) = flaw else { return Attempt::Final(read.map(Read::into_response)) };
        // A write may have landed, and an error in place of its reply would make the agent send it again.
        if exchange.route.effect == Effect::Write {
            self.config.then.give_up(exchange, &why);
            return Attempt::Final(read.map(Read::into_response));
        }
        let answer = Ok(refusal(502, "invalid_response", &why));
        Attempt::Failed { why, wait_ms: backoff_ms(default_base_ms(), number), answer }
    }
}

impl Layer for ValidateBody {
    const ABOUT: About = About::fix(
        "validate-body",
        "Treats a 2xx whose JSON is broken or incomplete as a failed call.",
    )
    .advice(
        "Parse and validate every response before using it, whatever its status. Treat a body that does not \
             parse, or lacks a field that you need, as a failed call: retry a read, and report a write.",
    );
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self, ConfigError> {
        check_pointers(&config.require, "/require").map(|()| Self { config, reader: Reader::of(setup) })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let Config { attempts, then, .. } = self.config;
        retry(exchange, attempts, then, async |number| self.attempt(exchange, number).await).await
    }
}
