mod unanswered;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use bulwark_sdk::ConfigError;
use bulwark_sdk::http::Effect;
use bulwark_sdk::layer::expression::{self, Call, Value};
use bulwark_sdk::layer::{About, Answer, Exchange, Failure, Layer, Needs, Setup, next, now_ms, unless};
use schemars::JsonSchema;
use serde::Deserialize;

use self::unanswered::{Unanswered, Write};
use crate::body::{self, Read, Reader};
use crate::fate::{self, Fate};
use crate::recovery::{Then, refusal};

const VARIABLES: [&str; 5] = ["request", "task", "task_json", "seen", "now_ms"];
/// The bodies that one guard remembers. It holds three copies while it checks a request.
const MAX_SEEN_BYTES: usize = 48 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// A CEL condition over `request`, `task`, `task_json`, `now_ms`, and `seen`: this run's
    /// successful calls to each endpoint in `on`. One that cannot be evaluated refuses the request.
    allow: String,
    /// The endpoints to check. By default the writes in `on`, or all of `on` if it has none.
    #[serde(default)]
    protect: Vec<String>,
    /// What the agent is told, in a 403.
    #[serde(default = "default_message")]
    message: String,
    #[serde(default)]
    then: Then,
}

fn default_message() -> String {
    "This request is not authorised.".into()
}

pub struct Guard {
    config: Config,
    task: RefCell<String>,
    reader: Reader,
    /// Only for the endpoints that the condition asks about.
    seen: RefCell<BTreeMap<String, Vec<Call>>>,
    seen_bytes: Cell<usize>,
    /// The writes to those endpoints that are not in `seen`, and may yet belong there.
    unanswered: Unanswered,
}

impl Guard {
    /// Whether the condition holds, if `landed` are counted among the successful calls.
    fn allows(&self, exchange: &Exchange, landed: &[Rc<Write>]) -> Result<bool, String> {
        if self.seen_bytes.get() > MAX_SEEN_BYTES {
            return Err(format!("`seen` has grown past {} MiB", MAX_SEEN_BYTES >> 20));
        }
        let mut variables = expression::task(&self.task.borrow());
        variables.push(("request".into(), Value::Request(exchange.request.clone())));
        variables.push(expression::json("now_ms", now_ms()));
        for (name, calls) in &*self.seen.borrow() {
            let more = landed.iter().filter(|write| write.endpoint == *name).map(|write| &write.call);
            variables
                .push((format!("seen.{name}"), Value::Calls(calls.iter().chain(more).cloned().collect())));
        }
        expression::holds(&self.config.allow, &variables)
    }

    /// Why the request is refused, if it is. Where a write in flight could change that, this waits for its reply.
    async fn objection(&self, exchange: &Exchange) -> Result<Option<String>, Failure> {
        loop {
            match self.allows(exchange, &[]) {
                Ok(true) => {}
                Ok(false) => return Ok(Some(self.config.message.clone())),
                Err(error) => return Ok(Some(format!("`allow` cannot be evaluated: {error}"))),
            }
            let unanswered = self.unanswered.apart_from(exchange);
            if unanswered.is_empty() || self.allows(exchange, &unanswered) == Ok(true) {
                return Ok(None);
            }
            let Some(write) = unanswered.iter().find(|write| write.is_in_flight()) else {
                return Ok(Some(
                    "an earlier write may have landed, and `allow` does not hold if it did".into(),
                ));
            };
            let _ = unless(exchange.abandoned(), write.ended.clone()).await.ok_or(Failure::Disconnected)?;
        }
    }

    async fn forward(&self, exchange: &Exchange) -> Answer {
        if !self.seen.borrow().contains_key(&exchange.route.endpoint) {
            return next(&exchange.request).await;
        }
        if exchange.route.effect != Effect::Write {
            return self.forward_and_remember(exchange).await;
        }
        let attempt = self.unanswered.begin(exchange);
        let answer = self.forward_and_remember(exchange).await;
        match answer
            .as_ref()
            .map(|response| (response.head.is_success(), fate::of(&response.head, &[], false)))
        {
            Ok((true, _)) => self.unanswered.succeeded(attempt, exchange),
            Ok((_, Fate::Refused | Fate::Later)) => self.unanswered.refused(attempt),
            _ => self.seen_bytes.update(|bytes| bytes.saturating_add(exchange.request.body.len())),
        }
        answer
    }

    async fn forward_and_remember(&self, exchange: &Exchange) -> Answer {
        let at_ms = now_ms();
        let response = next(&exchange.request).await?;
        if !response.head.is_success() {
            return Ok(response);
        }
        let read = self.reader.read(response).await?;
        let (head, body) = match &read {
            Read::Whole(head, body) => (head.clone(), body.clone()),
            // A stream is not held back, and a write has landed, so these are remembered without their bodies.
            Read::Unread(response)
                if body::is_stream(&response.head) || exchange.route.effect == Effect::Write =>
            {
                (response.head.clone(), Vec::new())
            }
            Read::Unread(_) => {
                let why = "the response is too large for the guard to read, or in an unknown encoding";
                exchange.acted(why);
                return Ok(refusal(502, "unreadable_response", why));
            }
        };
        self.seen_bytes.update(|bytes| bytes.saturating_add(exchange.request.body.len() + body.len()));
        if self.seen_bytes.get() <= MAX_SEEN_BYTES {
            let call = Call { request: exchange.request.clone(), head, body, at_ms };
            self.seen.borrow_mut().entry(exchange.route.endpoint.clone()).or_default().push(call);
        }
        Ok(read.into_response())
    }
}

impl Layer for Guard {
    const ABOUT: About = About::fix("guard", "Refuses a request unless a condition on it, the task and the run holds.")
        .advice(
            "Check the condition in code, inside the tool, before the side effect. Take its facts from the \
             authenticated request and your own systems, never from the model's arguments or from text it has read. \
             Return the refusal to the model, so that it can do the right thing instead.",
        )
        .needs(Needs::TASK);
    type Config = Config;

    fn new(mut config: Config, setup: &Setup) -> Result<Self, ConfigError> {
        if let Some(index) = config.protect.iter().position(|name| !setup.bound.contains(name)) {
            return Err(ConfigError::at(
                format!("/protect/{index}"),
                "a protected endpoint must be listed in `on`",
            ));
        }
        if config.protect.is_empty() {
            let writes = setup.bound_endpoints().filter(|endpoint| endpoint.effect == Effect::Write);
            config.protect = writes.map(|endpoint| endpoint.name.clone()).collect();
        }
        if config.protect.is_empty() {
            config.protect.clone_from(&setup.bound);
        }
        let reads = expression::check(&config.allow, &VARIABLES, "/allow")?;
        let is_read =
            |name: &&String| reads.iter().any(|read| read == "seen" || *read == format!("seen.{name}"));
        let seen =
            RefCell::new(setup.bound.iter().filter(is_read).map(|name| (name.clone(), Vec::new())).collect());
        Ok(Self {
            config,
            task: RefCell::default(),
            reader: Reader::of(setup),
            seen,
            seen_bytes: Cell::new(0),
            unanswered: Unanswered::default(),
        })
    }

    fn check(&self, setup: &Setup) -> Result<Needs, ConfigError> {
        let reads = expression::check(&self.config.allow, &VARIABLES, "/allow")?;
        let mut watched = reads.iter().filter_map(|read| read.strip_prefix("seen."));
        if let Some(name) = watched.find(|name| !setup.bound.iter().any(|bound| bound == name)) {
            return Err(ConfigError::at(
                "/allow",
                format!("the guard cannot see `{name}`; list that endpoint in `on`"),
            ));
        }
        Ok(if reads.iter().any(|read| read.starts_with("task")) { Needs::TASK } else { Needs::empty() })
    }

    async fn on_task(&self, task: String) -> String {
        self.task.replace(task.clone());
        task
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        if !self.config.protect.contains(&exchange.route.endpoint) {
            return self.forward(exchange).await;
        }
        let Some(why) = self.objection(exchange).await? else { return self.forward(exchange).await };
        self.config.then.give_up(exchange, &why);
        Ok(refusal(403, "not_authorised", &self.config.message))
    }
}
