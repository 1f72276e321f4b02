//! The client that asks a model for JSON, over the Messages or Chat Completions API.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::http::{Headers, Heard, Request};
use bulwark_common::limits::{MAX_MODEL_TOKENS, UPSTREAM_WAIT_MS};
use bulwark_common::text::{clip, one_line};
use bulwark_http::upstream::Upstream;
use bulwark_redact::{without_known_secrets, without_secrets};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::ledger::Account;
use crate::{Ledger, Model, Prompt, Protocol, Role, Transport, json, retry, variable};

const RETRIES: u32 = 4;
/// The client gives up after this many calls with a lost answer. Each costs a timeout, and maybe money.
const LOST_CALLS: u32 = 2;
const DEFAULT_TIMEOUT_SECONDS: u64 = 300;
const DEFAULT_MAX_TOKENS: u64 = 8_192;
/// The token limit's name for OpenAI's reasoning models. Many other servers know only `max_tokens`.
const NEWER_LIMIT: &str = "max_completion_tokens";
const EXCERPT_CHARS: usize = 200;

/// Why a model gave no usable answer.
#[derive(Clone)]
pub enum Trouble {
    /// The model answered, but not in the form that was asked for.
    Nonsense(String),
    /// The model cannot be used: it is down, it refuses the request, or the spend cap is reached.
    Out(InputError),
}

impl std::fmt::Display for Trouble {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Nonsense(flaw) => f.write_str(flaw),
            Self::Out(error) => {
                error.hint.iter().try_fold(write!(f, "{error}")?, |(), hint| write!(f, " ({hint})"))
            }
        }
    }
}

/// A callback that reports each failure after which the client tries again.
pub type Tell<'a> = &'a dyn Fn(&str);

pub struct Client {
    model: Model,
    account: Account,
    ledger: Arc<Ledger>,
    transport: Arc<dyn Transport>,
    timeout: Duration,
    max_tokens: u64,
    takes_newer_limit: AtomicBool,
    /// The error that showed the model to be down. Once it is set, no more calls are made in this run.
    outage: Mutex<Option<InputError>>,
}

fn number(name: &str, default: u64, most: u64) -> Result<u64, InputError> {
    let number = variable(name).map_or(Some(default), |text| text.parse().ok());
    number
        .filter(|number| (1..=most).contains(number))
        .ok_or_else(|| InputError::new(format!("{name} is a whole number from 1 to {most}")))
}

/// Shortens a response body for an error message, and redacts it, since a server may echo secrets.
fn excerpt(body: &[u8]) -> String {
    clip(&one_line(&without_secrets(&String::from_utf8_lossy(body))), EXCERPT_CHARS)
}

impl Client {
    pub fn new(model: Model, role: Role, ledger: Arc<Ledger>) -> Result<Self> {
        let seconds = number("BULWARK_MODEL_TIMEOUT", DEFAULT_TIMEOUT_SECONDS, UPSTREAM_WAIT_MS / 1000)?;
        Ok(Self {
            timeout: Duration::from_secs(seconds),
            max_tokens: number("BULWARK_MODEL_MAX_TOKENS", DEFAULT_MAX_TOKENS, MAX_MODEL_TOKENS)?,
            ..Self::over(Arc::new(Upstream::new()?), model, role, ledger)
        })
    }

    pub fn over(transport: Arc<dyn Transport>, model: Model, role: Role, ledger: Arc<Ledger>) -> Self {
        let is_openai = model
            .url
            .host_str()
            .is_some_and(|host| host.ends_with(".openai.com") || host.ends_with(".openai.azure.com"));
        Self {
            takes_newer_limit: is_openai.into(),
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
    pub fn ask<T: DeserializeOwned>(&self, prompt: &Prompt, tell: Tell) -> Result<T, Trouble> {
        let mut flaw = match self.try_asking(prompt, &prompt.user, tell) {
            Err(Trouble::Nonsense(flaw)) => flaw,
            settled => return settled,
        };
        tell(&format!("{flaw}; asking again"));
        flaw = format!("{}\nA first try failed: {flaw}. Give only the JSON object.", prompt.user);
        self.try_asking(prompt, &flaw, tell)
    }

    fn try_asking<T: DeserializeOwned>(&self, prompt: &Prompt, user: &str, tell: Tell) -> Result<T, Trouble> {
        let call = || self.persist(&self.request(&prompt.system, &without_known_secrets(user))?, tell);
        let took_newer_limit = self.takes_newer_limit.load(Relaxed);
        let heard = match call() {
            Err(_) if self.takes_newer_limit.load(Relaxed) != took_newer_limit => call(),
            heard => heard,
        };
        let reply: Value = serde_json::from_slice(&heard.map_err(Trouble::Out)?.body).unwrap_or_default();
        let content = reply.pointer("/choices/0/message/content").unwrap_or(&reply["content"]);
        let blocks = content.as_array().into_iter().flatten().filter_map(|block| block["text"].as_str());
        let text: String = content.as_str().into_iter().chain(blocks).collect();
        json::find(&without_known_secrets(&text)).map_err(|flaw| {
            let stop = reply.pointer("/choices/0/finish_reason").unwrap_or(&reply["stop_reason"]);
            let flaw = match stop.as_str() {
                Some("length" | "max_tokens") => {
                    format!("was cut off at {} tokens (BULWARK_MODEL_MAX_TOKENS)", self.max_tokens)
                }
                _ if !reply.is_object() => "is no completion".into(),
                _ if reply["error"].is_object() => {
                    format!("is an error: {}", excerpt(reply["error"].to_string().as_bytes()))
                }
                _ => excerpt(flaw.as_bytes()),
            };
            Trouble::Nonsense(format!("the answer of {} {flaw}", self.label()))
        })
    }

    fn key(&self) -> Option<String> {
        variable(self.model.key_env.as_ref()?)
    }

    fn request(&self, system: &str, user: &str) -> Result<Request, InputError> {
        let (model, user) = (&self.model, json!({"role": "user", "content": user}));
        let mut headers = vec![("content-type".to_owned(), "application/json".to_owned())];
        headers.extend(self.key().map(|key| match model.is_bearer {
            true => ("authorization".into(), format!("Bearer {key}")),
            false => ("x-api-key".into(), key),
        }));
        let (path, mut body) = match model.protocol {
            Protocol::Messages => {
                headers.push(("anthropic-version".into(), "2023-06-01".into()));
                ("messages", json!({"system": system, "messages": [user]}))
            }
            Protocol::ChatCompletions => {
                ("chat/completions", json!({"messages": [{"role": "system", "content": system}, user]}))
            }
        };
        body[if self.takes_newer_limit.load(Relaxed) { NEWER_LIMIT } else { "max_tokens" }] =
            self.max_tokens.into();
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

    fn persist(&self, request: &Request, tell: Tell) -> Result<Heard, InputError> {
        let outage = || self.outage.lock().expect("no holder panics");
        let (origin, mut retries, mut lost) = (self.model.url.origin().ascii_serialization(), 0, 0);
        outage().clone().map_or(Ok(()), Err)?;
        loop {
            let reservation = self.ledger.reserve(&self.account, &request.body, self.max_tokens)?;
            let outcome = self.transport.send(&origin, request, self.timeout);
            reservation.settle(&outcome);
            let (cause, wait) = match outcome {
                Ok(heard) if heard.head.is_success() => return Ok(heard),
                Ok(heard) => {
                    let cause =
                        format!("{} answered {} {}", self.label(), heard.head.status, excerpt(&heard.body));
                    // These errors are about this one request, such as its size, so the model is not down.
                    if matches!(heard.head.status, 400 | 413 | 422) {
                        // A gateway to OpenAI has another host, so look for the name in the error.
                        let names_it = String::from_utf8_lossy(&heard.body).contains(NEWER_LIMIT);
                        self.takes_newer_limit.fetch_or(names_it, Relaxed);
                        return Err(InputError::new(cause));
                    }
                    (cause, retry::wait(Some(&heard), retries).filter(|_| retry::may_pass(&heard)))
                }
                Err(silence) => {
                    lost += u32::from(silence.may_have_landed);
                    let cause = format!(
                        "{} at {origin} gave no answer: {}",
                        self.label(),
                        excerpt(silence.cause.as_bytes())
                    );
                    (cause, retry::wait(None, retries).filter(|_| lost < LOST_CALLS))
                }
            };
            let Some(wait) = wait.filter(|_| retries < RETRIES) else {
                return Err(outage().insert(InputError::new(cause)).clone());
            };
            tell(&format!("{cause}; calling again in {:.1} s", wait.as_secs_f64()));
            self.transport.wait(wait);
            retries += 1;
        }
    }
}
