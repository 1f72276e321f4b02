use std::cell::RefCell;
use std::collections::BTreeMap;
use std::num::NonZeroU64;

use bulwark_sdk::ConfigError;
use bulwark_sdk::http::{Effect, Head, Request};
use bulwark_sdk::layer::{
    About, Answer, Exchange, Failure, Layer, Response, Setup, next, run_id, sleep_ms, timeout_ms, unix_ms,
};
use futures::channel::oneshot;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::check_pointers;
use crate::intent::{self, Intent};
use crate::recovery::{Attempts, Then, backoff_ms, default_base_ms, is_transient, refusal};
use crate::retry_after::{asked_wait_ms, default_max_wait_ms};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The header that carries the key. It replaces any key that the agent sent.
    #[serde(default = "default_header")]
    header: String,
    /// JSON Pointers to the fields that make two writes the same. By default, the whole body.
    #[serde(default)]
    intent: Vec<String>,
    /// Whether a write that may have landed is sent again. Turn it off for a service that ignores keys.
    #[serde(default = "default_resend")]
    resend: bool,
    /// How many times one flight tries the write.
    #[serde(default)]
    attempts: Attempts,
    /// The limit on one attempt. By default there is none.
    timeout_ms: Option<NonZeroU64>,
    #[serde(default)]
    then: Then,
}

fn default_header() -> String {
    "idempotency-key".into()
}

fn default_resend() -> bool {
    true
}

type Reply = Result<(Head, Vec<u8>), Failure>;

enum Write {
    /// The waiters are repeats that share the flight.
    InFlight(Vec<oneshot::Sender<Reply>>),
    /// It succeeded, or must not be sent again. Repeats get this reply.
    Settled(Reply),
}

enum Fate {
    Done,
    /// The service said no, and did nothing.
    Refused,
    Unknown,
}

fn fate(reply: &Reply) -> Fate {
    match reply.as_ref().map(|(head, _)| head.status) {
        Ok(200..=299) => Fate::Done,
        Ok(300..=499 | 503) => Fate::Refused,
        _ => Fate::Unknown,
    }
}

pub struct Idempotency {
    config: Config,
    writes: RefCell<BTreeMap<Intent, Write>>,
}

impl Idempotency {
    async fn send(&self, request: &Request) -> Reply {
        let exchange = async { next(request).await?.read().await };
        match self.config.timeout_ms {
            Some(limit_ms) => {
                timeout_ms(limit_ms.get(), exchange).await.unwrap_or(Err(Failure::Disconnected))
            }
            None => exchange.await,
        }
    }

    /// Outlives a caller that gives up, since its retry will want the reply.
    /// Returns the reply, and whether it stands for every later repeat.
    async fn fly(&self, exchange: &Exchange, intent: &Intent) -> (Reply, bool) {
        let key = blake3::Hash::from(intent::hash(&[run_id().as_bytes(), intent])).to_hex();
        let mut request = exchange.request.clone();
        request.set_header(&self.config.header, format!("bulwark-{}", &key[..32]));
        let mut attempt = 1;
        loop {
            let reply = self.send(&request).await;
            let asked_ms = reply.as_ref().ok().and_then(|(head, _)| asked_wait_ms(head, unix_ms()));
            match fate(&reply) {
                Fate::Done => return (reply, true),
                Fate::Unknown if !self.config.resend => {
                    let why = "the write may have landed, so it is not sent again";
                    self.config.then.give_up(exchange, why);
                    return (refusal(502, "outcome_unknown", why).read().await, true);
                }
                _ if reply.as_ref().is_ok_and(|(head, _)| !is_transient(head)) => return (reply, false),
                _ if attempt == self.config.attempts.0
                    || asked_ms.is_some_and(|ms| ms > default_max_wait_ms()) =>
                {
                    self.config.then.give_up(exchange, &format!("the write failed on attempt {attempt}"));
                    return (reply, false);
                }
                _ => exchange.acted("sending the write again, with the same key"),
            }
            sleep_ms(asked_ms.unwrap_or(backoff_ms(default_base_ms(), attempt))).await;
            attempt += 1;
        }
    }

    /// The reply to wait for, unless this request is the one that must be sent.
    fn join(&self, exchange: &Exchange, intent: Intent) -> Option<oneshot::Receiver<Reply>> {
        let (sender, receiver) = oneshot::channel();
        let mut writes = self.writes.borrow_mut();
        match writes.get_mut(&intent) {
            Some(Write::InFlight(waiters)) => {
                exchange.acted("a repeat of a write in flight waits for its reply");
                waiters.push(sender);
            }
            Some(Write::Settled(reply)) => {
                exchange.acted("a repeated write gets the first one's reply");
                let _ = sender.send(reply.clone());
            }
            None => {
                writes.insert(intent, Write::InFlight(Vec::new()));
                return None;
            }
        }
        Some(receiver)
    }

    fn land(&self, intent: Intent, reply: &Reply, stands: bool) {
        let mut writes = self.writes.borrow_mut();
        if let Some(Write::InFlight(waiters)) = writes.remove(&intent) {
            for waiter in waiters {
                let _ = waiter.send(reply.clone());
            }
        }
        if stands {
            writes.insert(intent, Write::Settled(reply.clone()));
        }
    }
}

impl Layer for Idempotency {
    const ABOUT: About = About::fix("idempotency", "Sends a repeated write only once, and under one key.").advice(
        "If the service honours idempotency keys, derive one from the run and from what the write means to do (the \
         order and the amount, say), never from the attempt. Send it with every retry and every re-planned call, and \
         name its header in the endpoint's `idempotency_header`, so that trials honour it too. If the service has no \
         keys, never repeat a write that timed out: wait for its reply, or look it up first.",
    );
    type Config = Config;

    fn new(config: Config, _: &Setup) -> Result<Self, ConfigError> {
        check_pointers(&config.intent, "/intent")?;
        Ok(Self { config, writes: RefCell::default() })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        if exchange.route.effect != Effect::Write {
            return next(&exchange.request).await;
        }
        let intent = intent::of(&exchange.request, &self.config.intent);
        let reply = match self.join(exchange, intent) {
            Some(shared) => {
                let reply = shared.await.unwrap_or(Err(Failure::Disconnected));
                reply.map(|(head, body)| (head, intent::readdress(body, &exchange.request)))
            }
            None => {
                let (reply, stands) = self.fly(exchange, &intent).await;
                self.land(intent, &reply, stands);
                reply
            }
        };
        reply.map(|(head, body)| Response::new(head, body))
    }
}
