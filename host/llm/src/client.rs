//! The client that asks a model for JSON, over its provider's API.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use bulwark_common::http::{Headers, Request, TimedResponse};
use bulwark_common::limits::{MAX_MODEL_TOKENS, UPSTREAM_WAIT_MS};
use bulwark_common::text::excerpt;
use bulwark_common::{InputError, env};
use bulwark_http::client::HttpClient;
use bulwark_http::retry_with_pause;
use bulwark_protocols::model::{Completion, Question, Stop};
use bulwark_redact::{without_known_secrets, without_secrets};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::json::find_object;
use crate::model::{ModelConfig, ModelRole};
use crate::prompt::ModelPrompt;
use crate::retry_policy::{CallError, EXCERPT_CHARS, REQUEST_ERRORS, is_retryable, retry_delay};
use crate::spend_ledger::{Account, SpendLedger};
use crate::transport::{Transport, key_field};

const RETRIES: u32 = 4;
/// The client gives up after this many calls with a lost answer. Each costs a timeout, and maybe money.
const MAX_LOST_CALLS: u32 = 2;
const DEFAULT_TIMEOUT_SECONDS: u64 = 300;
const DEFAULT_MAX_TOKENS: u64 = 8_192;
/// The token limit's name for OpenAI's reasoning models. Many other servers know only `max_tokens`.
const NEWER_LIMIT_FIELD: &str = "max_completion_tokens";

/// Why a model gave no usable answer.
#[derive(Debug, Clone)]
pub enum AskError {
    /// The model answered, but not in the form that was asked for.
    InvalidAnswer(String),
    /// The model cannot be used: it is down, it refuses the request, or the spend cap is reached.
    Unavailable(InputError),
}

impl fmt::Display for AskError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::InvalidAnswer(problem) => f.write_str(problem),
            Self::Unavailable(error @ InputError { hint: Some(hint), .. }) => write!(f, "{error} ({hint})"),
            Self::Unavailable(error) => write!(f, "{error}"),
        }
    }
}

/// A callback that reports each failure after which the client tries again.
type OnRetry<'a> = &'a dyn Fn(&str);

pub struct ModelClient {
    model: ModelConfig,
    account: Account,
    ledger: Arc<SpendLedger>,
    transport: Arc<dyn Transport>,
    timeout: Duration,
    max_tokens: u64,
    uses_newer_limit: AtomicBool,
    /// The error that showed the model to be down. Once it is set, no more calls are made in this run.
    outage: Mutex<Option<InputError>>,
}

fn env_number(name: &str, default: u64, most: u64) -> Result<u64, InputError> {
    let number = env::var(name).map_or(Some(default), |text| text.parse().ok());
    number
        .filter(|number| (1..=most).contains(number))
        .ok_or_else(|| InputError::new(format!("{name} is a whole number from 1 to {most}")))
}

/// Shortens a server's words for an error message, and redacts them, since it may echo secrets.
fn quote(text: &str) -> String {
    excerpt(&without_secrets(text), EXCERPT_CHARS)
}

impl ModelClient {
    pub fn new(model: ModelConfig, role: ModelRole, ledger: Arc<SpendLedger>) -> Result<Self> {
        let seconds = env_number("BULWARK_MODEL_TIMEOUT", DEFAULT_TIMEOUT_SECONDS, UPSTREAM_WAIT_MS / 1000)?;
        Ok(Self {
            timeout: Duration::from_secs(seconds),
            max_tokens: env_number("BULWARK_MODEL_MAX_TOKENS", DEFAULT_MAX_TOKENS, MAX_MODEL_TOKENS)?,
            ..Self::with_transport(Arc::new(HttpClient::new()?), model, role, ledger)
        })
    }

    pub fn with_transport(
        transport: Arc<dyn Transport>,
        model: ModelConfig,
        role: ModelRole,
        ledger: Arc<SpendLedger>,
    ) -> Self {
        let host = model.url.host_str().unwrap_or_default();
        let is_openai = host.ends_with(".openai.com") || host.ends_with(".openai.azure.com");
        Self {
            uses_newer_limit: is_openai.into(),
            account: Account { role: role.name(), model: model.label(), price: model.price },
            timeout: Duration::from_secs(DEFAULT_TIMEOUT_SECONDS),
            max_tokens: DEFAULT_MAX_TOKENS,
            outage: Mutex::default(),
            model,
            ledger,
            transport,
        }
    }

    pub fn label(&self) -> &str {
        &self.account.model
    }

    /// Asks the model for a JSON value. If the answer is invalid, asks once more and says what was wrong.
    pub fn ask<T: DeserializeOwned>(&self, prompt: &ModelPrompt, on_retry: OnRetry) -> Result<T, AskError> {
        let problem = match self.ask_once(&prompt.system, &prompt.user, on_retry) {
            Err(AskError::InvalidAnswer(problem)) => problem,
            settled => return settled,
        };
        on_retry(&format!("{problem}; asking again"));
        let user = format!("{}\nA first try failed: {problem}. Give only the JSON object.", prompt.user);
        self.ask_once(&prompt.system, &user, on_retry)
    }

    fn ask_once<T: DeserializeOwned>(
        &self,
        system: &str,
        user: &str,
        on_retry: OnRetry,
    ) -> Result<T, AskError> {
        let call = || self.send_with_retries(&self.request(system, &without_known_secrets(user))?, on_retry);
        let used_newer_limit = self.uses_newer_limit.load(Relaxed);
        let mut response = call();
        // The refusal may have shown that the server wants the limit's other name.
        if response.is_err() && self.uses_newer_limit.load(Relaxed) != used_newer_limit {
            response = call();
        }
        let response = response.map_err(AskError::Unavailable)?;
        let reply: Value = serde_json::from_slice(&response.body).unwrap_or_default();
        let completion = Completion::read(&response.body).map(|(read, _)| read).unwrap_or_default();
        find_object(&without_known_secrets(&completion.text)).map_err(|error| {
            let problem = if completion.stop == Stop::TokenLimit {
                format!("was cut off at {} tokens (BULWARK_MODEL_MAX_TOKENS)", self.max_tokens)
            } else if !reply.is_object() {
                "is no completion".into()
            } else if reply["error"].is_object() {
                format!("is an error: {}", quote(&reply["error"].to_string()))
            } else {
                quote(&error.to_string())
            };
            AskError::InvalidAnswer(format!("the answer of {} {problem}", self.label()))
        })
    }

    fn request(&self, system: &str, user: &str) -> Result<Request, InputError> {
        let ModelConfig { api, name, url, key_env, is_bearer, .. } = &self.model;
        let mut headers = vec![("content-type".to_owned(), "application/json".to_owned())];
        if let Some(key) = key_env.as_deref().and_then(env::var) {
            headers.push(key_field(api.key_header.filter(|_| !is_bearer).unwrap_or("authorization"), key));
        }
        headers.extend(api.headers.iter().map(|&(name, value)| (name.into(), value.into())));
        let headers = Headers::new(headers)
            .map_err(|_| InputError::new(format!("the key of {} is not valid in HTTP", self.label())))?;
        let limit_field = if self.uses_newer_limit.load(Relaxed) { NEWER_LIMIT_FIELD } else { "max_tokens" };
        let question = Question { model: name, system, user, limit_field, max_tokens: self.max_tokens };
        let body = api.request.expect("a provider's API has requests")(&question).to_string().into();
        let path = format!("{}{}", url.path().trim_end_matches('/'), api.path);
        Ok(Request { method: "POST".into(), path, headers, body })
    }

    fn send_with_retries(&self, request: &Request, on_retry: OnRetry) -> Result<TimedResponse, InputError> {
        self.outage.lock().clone().map_or(Ok(()), Err)?;
        let mut lost_calls = 0;
        let attempt = |retries| self.send_once(request, retries, &mut lost_calls);
        let pause = |error: &CallError<_>, wait: Duration| {
            if let CallError::Unanswered { cause, .. } = error {
                on_retry(&format!("{cause}; calling again in {:.1} s", wait.as_secs_f64()));
            }
            self.transport.wait(wait);
        };
        retry_with_pause(RETRIES, attempt, |error, _| error.wait(), pause).map_err(|error| match error {
            CallError::Unanswered { cause, .. } => self.outage.lock().insert(InputError::new(cause)).clone(),
            CallError::Fatal(error) => error,
        })
    }

    fn send_once(
        &self,
        request: &Request,
        retries: u32,
        lost_calls: &mut u32,
    ) -> Result<TimedResponse, CallError<InputError>> {
        let (label, origin) = (self.label(), self.model.url.origin().ascii_serialization());
        let reservation = self.ledger.reserve(&self.account, &request.body, self.max_tokens)?;
        let outcome = self.transport.send(&origin, request, self.timeout);
        reservation.settle(&outcome);
        let response = outcome.map_err(|error| {
            *lost_calls += u32::from(error.may_have_arrived);
            let cause = format!("{label} at {origin} gave no answer: {}", quote(&error.cause));
            let wait = retry_delay(None, retries).filter(|_| *lost_calls < MAX_LOST_CALLS);
            CallError::<InputError>::Unanswered { cause, wait }
        })?;
        if response.head.is_success() {
            return Ok(response);
        }
        let cause = format!("{label} answered {} {}", response.head.status, quote(&response.text()));
        if REQUEST_ERRORS.contains(&response.head.status) {
            // A gateway to OpenAI has another host, so look for the name in the error.
            self.uses_newer_limit.fetch_or(response.text().contains(NEWER_LIMIT_FIELD), Relaxed);
            return Err(InputError::new(cause).into());
        }
        let wait = retry_delay(Some(&response), retries).filter(|_| is_retryable(&response));
        Err(CallError::Unanswered { cause, wait })
    }
}

#[cfg(test)]
mod tests {
    use bulwark_protocols::model::Api;
    use serde_json::json;

    use super::*;
    use crate::faulted_transport::FaultedTransport;
    use crate::transport::{CallResult, json_reply};

    /// Gives its outcomes in turn, and keeps what it was sent and how long it was told to wait.
    #[derive(Default)]
    struct Server {
        outcomes: Mutex<Vec<CallResult>>,
        requests: Mutex<Vec<Request>>,
        waits_ms: Mutex<Vec<u128>>,
    }

    impl Transport for Server {
        fn send(&self, _: &str, request: &Request, _: Duration) -> CallResult {
            self.requests.lock().push(request.clone());
            self.outcomes.lock().remove(0)
        }

        fn wait(&self, time: Duration) {
            self.waits_ms.lock().push(time.as_millis());
        }
    }

    fn answered(status: u16, body: Value) -> CallResult {
        let mut response = json_reply(&body);
        response.head.status = status;
        Ok(response)
    }

    fn says_ok() -> CallResult {
        answered(200, json!({"content": [{"text": r#"{"ok": true}"#}]}))
    }

    /// Asks one client `times` times. Returns the last answer or error as text, and the server.
    fn ask(api: Api, times: usize, outcomes: Vec<CallResult>) -> (String, Arc<Server>) {
        let out = tempfile::tempdir().unwrap();
        let server = Arc::new(Server { outcomes: outcomes.into(), ..Server::default() });
        let ledger = Arc::new(SpendLedger::new(out.path(), 0.0));
        let client = ModelClient::with_transport(
            server.clone(),
            FaultedTransport::model(api),
            ModelRole::Blue,
            ledger,
        );
        let prompt = ModelPrompt { system: "S".into(), user: "U".into() };
        let mut answers: Vec<_> = (0..times).map(|_| client.ask::<Value>(&prompt, &|_| ())).collect();
        (answers.pop().unwrap().map_or_else(|error| error.to_string(), |answer| answer.to_string()), server)
    }

    #[test]
    fn a_request_has_the_shape_of_its_api() {
        let (answer, server) = ask(Api::Messages, 1, vec![says_ok()]);
        let sent = server.requests.lock().remove(0);
        let user = json!({"role": "user", "content": "U"});
        let body = json!({"model": "model", "system": "S", "messages": [user], "max_tokens": 8192});
        assert_eq!((&*answer, &*sent.path, sent.json()), (r#"{"ok":true}"#, "/v1/messages", Some(body)));
        assert_eq!(sent.headers.get("anthropic-version"), Some("2023-06-01"));
    }

    #[test]
    fn a_refusal_teaches_the_other_name_of_the_limit() {
        let refusal = answered(400, json!("use max_completion_tokens"));
        let (_, server) = ask(Api::ChatCompletions, 1, vec![refusal, says_ok()]);
        let sent = server.requests.lock().remove(1).json().unwrap();
        assert_eq!((sent.get("max_tokens"), &sent["max_completion_tokens"]), (None, &json!(8192)));
    }

    #[test]
    fn a_model_that_stays_down_is_not_called_again() {
        let (error, server) = ask(Api::Messages, 2, (0..5).map(|_| answered(503, json!("down"))).collect());
        assert_eq!(error, r#"scripted:model answered 503 "down""#);
        assert_eq!(*server.waits_ms.lock(), [500, 1_000, 2_000, 4_000]);
    }

    #[test]
    fn the_second_lost_answer_ends_the_retries() {
        let (error, _) = ask(Api::Messages, 1, vec![Err("first".into()), Err("second".into()), says_ok()]);
        assert_eq!(error, "scripted:model at https://model.invalid gave no answer: second");
    }
}
