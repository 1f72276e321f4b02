//! The client that asks a model for JSON, over the Messages or Chat Completions API.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::http::{Headers, Request, TimedResponse};
use bulwark_common::limits::{MAX_MODEL_TOKENS, UPSTREAM_WAIT_MS};
use bulwark_common::text::{clip, one_line};
use bulwark_http::client::HttpClient;
use bulwark_redact::{without_known_secrets, without_secrets};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::spend_ledger::Account;
use crate::{
    ModelConfig, ModelPrompt, ModelProtocol, ModelRole, SpendLedger, Transport, env_var, json, retry,
};

const RETRIES: u32 = 4;
/// The client gives up after this many calls with a lost answer. Each costs a timeout, and maybe money.
const MAX_LOST_CALLS: u32 = 2;
const DEFAULT_TIMEOUT_SECONDS: u64 = 300;
const DEFAULT_MAX_TOKENS: u64 = 8_192;
/// The token limit's name for OpenAI's reasoning models. Many other servers know only `max_tokens`.
const MAX_COMPLETION_TOKENS_KEY: &str = "max_completion_tokens";
const EXCERPT_CHARS: usize = 200;

/// Why a model gave no usable answer.
#[derive(Clone)]
pub enum AskError {
    /// The model answered, but not in the form that was asked for.
    InvalidAnswer(String),
    /// The model cannot be used: it is down, it refuses the request, or the spend cap is reached.
    Unavailable(InputError),
}

impl std::fmt::Display for AskError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::InvalidAnswer(problem) => f.write_str(problem),
            Self::Unavailable(error) => {
                error.hint.iter().try_fold(write!(f, "{error}")?, |(), hint| write!(f, " ({hint})"))
            }
        }
    }
}

/// A callback that reports each failure after which the client tries again.
pub type OnRetry<'a> = &'a dyn Fn(&str);

pub struct ModelClient {
    model: ModelConfig,
    account: Account,
    ledger: Arc<SpendLedger>,
    transport: Arc<dyn Transport>,
    timeout: Duration,
    max_tokens: u64,
    uses_max_completion_tokens: AtomicBool,
    /// The error that showed the model to be down. Once it is set, no more calls are made in this run.
    outage: Mutex<Option<InputError>>,
}

fn env_number(name: &str, default: u64, most: u64) -> Result<u64, InputError> {
    let number = env_var(name).map_or(Some(default), |text| text.parse().ok());
    number
        .filter(|number| (1..=most).contains(number))
        .ok_or_else(|| InputError::new(format!("{name} is a whole number from 1 to {most}")))
}

/// Shortens a response body for an error message, and redacts it, since a server may echo secrets.
fn excerpt(body: &[u8]) -> String {
    clip(&one_line(&without_secrets(&String::from_utf8_lossy(body))), EXCERPT_CHARS)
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
        let is_openai = model
            .url
            .host_str()
            .is_some_and(|host| host.ends_with(".openai.com") || host.ends_with(".openai.azure.com"));
        Self {
            uses_max_completion_tokens: is_openai.into(),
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
        let mut problem = match self.ask_once(prompt, &prompt.user, on_retry) {
            Err(AskError::InvalidAnswer(problem)) => problem,
            settled => return settled,
        };
        on_retry(&format!("{problem}; asking again"));
        problem = format!("{}\nA first try failed: {problem}. Give only the JSON object.", prompt.user);
        self.ask_once(prompt, &problem, on_retry)
    }

    fn ask_once<T: DeserializeOwned>(
        &self,
        prompt: &ModelPrompt,
        user: &str,
        on_retry: OnRetry,
    ) -> Result<T, AskError> {
        let call =
            || self.send_with_retries(&self.request(&prompt.system, &without_known_secrets(user))?, on_retry);
        let used_max_completion_tokens = self.uses_max_completion_tokens.load(Relaxed);
        let response = match call() {
            Err(_) if self.uses_max_completion_tokens.load(Relaxed) != used_max_completion_tokens => call(),
            response => response,
        };
        let reply: Value =
            serde_json::from_slice(&response.map_err(AskError::Unavailable)?.body).unwrap_or_default();
        let content = reply.pointer("/choices/0/message/content").unwrap_or(&reply["content"]);
        let blocks = content.as_array().into_iter().flatten().filter_map(|block| block["text"].as_str());
        let text: String = content.as_str().into_iter().chain(blocks).collect();
        json::find_object(&without_known_secrets(&text)).map_err(|problem| {
            let stop = reply.pointer("/choices/0/finish_reason").unwrap_or(&reply["stop_reason"]);
            let problem = match stop.as_str() {
                Some("length" | "max_tokens") => {
                    format!("was cut off at {} tokens (BULWARK_MODEL_MAX_TOKENS)", self.max_tokens)
                }
                _ if !reply.is_object() => "is no completion".into(),
                _ if reply["error"].is_object() => {
                    format!("is an error: {}", excerpt(reply["error"].to_string().as_bytes()))
                }
                _ => excerpt(problem.as_bytes()),
            };
            AskError::InvalidAnswer(format!("the answer of {} {problem}", self.label()))
        })
    }

    fn key(&self) -> Option<String> {
        env_var(self.model.key_env.as_ref()?)
    }

    fn request(&self, system: &str, user: &str) -> Result<Request, InputError> {
        let (model, user) = (&self.model, json!({"role": "user", "content": user}));
        let mut headers = vec![("content-type".to_owned(), "application/json".to_owned())];
        headers.extend(self.key().map(|key| match model.is_bearer {
            true => ("authorization".into(), format!("Bearer {key}")),
            false => ("x-api-key".into(), key),
        }));
        let (path, mut body) = match model.protocol {
            ModelProtocol::Messages => {
                headers.push(("anthropic-version".into(), "2023-06-01".into()));
                ("messages", json!({"system": system, "messages": [user]}))
            }
            ModelProtocol::ChatCompletions => {
                ("chat/completions", json!({"messages": [{"role": "system", "content": system}, user]}))
            }
        };
        body[if self.uses_max_completion_tokens.load(Relaxed) {
            MAX_COMPLETION_TOKENS_KEY
        } else {
            "max_tokens"
        }] = self.max_tokens.into();
        body["model"] = model.name.as_str().into();
        Ok(Request {
            service: 0,
            method: "POST".into(),
            path: format!("{}/{path}", model.url.path().trim_end_matches('/')),
            headers: Headers::new(headers)
                .map_err(|_| InputError::new(format!("the key of {} is not valid in HTTP", self.label())))?,
            body: body.to_string().into(),
        })
    }

    fn send_with_retries(&self, request: &Request, on_retry: OnRetry) -> Result<TimedResponse, InputError> {
        let outage = || self.outage.lock().expect("no holder panics");
        let (origin, mut retries, mut lost) = (self.model.url.origin().ascii_serialization(), 0, 0);
        outage().clone().map_or(Ok(()), Err)?;
        loop {
            let reservation = self.ledger.reserve(&self.account, &request.body, self.max_tokens)?;
            let outcome = self.transport.send(&origin, request, self.timeout);
            reservation.settle(&outcome);
            let (cause, wait) = match outcome {
                Ok(response) if response.head.is_success() => return Ok(response),
                Ok(response) => {
                    let cause = format!(
                        "{} answered {} {}",
                        self.label(),
                        response.head.status,
                        excerpt(&response.body)
                    );
                    // These errors are about this one request, such as its size, so the model is not down.
                    if matches!(response.head.status, 400 | 413 | 422) {
                        // A gateway to OpenAI has another host, so look for the name in the error.
                        let names_it =
                            String::from_utf8_lossy(&response.body).contains(MAX_COMPLETION_TOKENS_KEY);
                        self.uses_max_completion_tokens.fetch_or(names_it, Relaxed);
                        return Err(InputError::new(cause));
                    }
                    (
                        cause,
                        retry::retry_delay(Some(&response), retries)
                            .filter(|_| retry::is_retryable(&response)),
                    )
                }
                Err(transport_error) => {
                    lost += u32::from(transport_error.may_have_arrived);
                    let cause = format!(
                        "{} at {origin} gave no answer: {}",
                        self.label(),
                        excerpt(transport_error.cause.as_bytes())
                    );
                    (cause, retry::retry_delay(None, retries).filter(|_| lost < MAX_LOST_CALLS))
                }
            };
            let Some(wait) = wait.filter(|_| retries < RETRIES) else {
                return Err(outage().insert(InputError::new(cause)).clone());
            };
            on_retry(&format!("{cause}; calling again in {:.1} s", wait.as_secs_f64()));
            self.transport.wait(wait);
            retries += 1;
        }
    }
}
