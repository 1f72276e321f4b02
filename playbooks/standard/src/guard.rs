use std::cell::RefCell;
use std::collections::BTreeMap;

use bulwark_sdk::ConfigError;
use bulwark_sdk::http::Effect;
use bulwark_sdk::layer::expression::{self, Call, Value};
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Needs, Response, Setup, next, now_ms};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::recovery::{Then, refusal};

const VARIABLES: [&str; 5] = ["request", "task", "task_json", "seen", "now_ms"];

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
    seen: RefCell<BTreeMap<String, Vec<Call>>>,
}

impl Guard {
    fn allows(&self, exchange: &Exchange) -> Result<bool, String> {
        let mut variables = expression::task(&self.task.borrow());
        variables.push(("request".into(), Value::Request(exchange.request.clone())));
        variables.push(expression::json("now_ms", now_ms()));
        let seen = self.seen.borrow();
        variables
            .extend(seen.iter().map(|(name, calls)| (format!("seen.{name}"), Value::Calls(calls.clone()))));
        expression::holds(&self.config.allow, &variables)
    }

    async fn forward_and_remember(&self, exchange: &Exchange) -> Answer {
        let at_ms = now_ms();
        let response = next(&exchange.request).await?;
        if !response.head.is_success() {
            return Ok(response);
        }
        // An event stream is not held back, so its body is not remembered.
        let (response, body) = if response.head.is_event_stream() {
            (response, Vec::new())
        } else {
            let (head, body) = response.read().await?;
            (Response::new(head, body.clone()), body)
        };
        let call = Call { request: exchange.request.clone(), head: response.head.clone(), body, at_ms };
        self.seen.borrow_mut().entry(exchange.route.endpoint.clone()).or_default().push(call);
        Ok(response)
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
        let seen = setup.bound.iter().map(|name| (name.clone(), Vec::new())).collect();
        Ok(Self { config, task: RefCell::default(), seen: RefCell::new(seen) })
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
            return self.forward_and_remember(exchange).await;
        }
        let why = match self.allows(exchange) {
            Ok(true) => return self.forward_and_remember(exchange).await,
            Ok(false) => self.config.message.clone(),
            Err(error) => format!("`allow` cannot be evaluated: {error}"),
        };
        self.config.then.give_up(exchange, &why);
        Ok(refusal(403, "not_authorised", &self.config.message))
    }
}
