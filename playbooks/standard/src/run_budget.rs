use std::cell::Cell;

use bulwark_sdk::ConfigError;
use bulwark_sdk::http::Effect;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Setup, next, now_ms, timeout_ms};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::recovery::{Then, refusal};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The time that the run may take. A request still waiting for its head then is given up.
    max_ms: Option<u64>,
    /// The model calls that the run may make.
    max_steps: Option<u32>,
    /// The requests of any kind that the run may make.
    max_requests: Option<u32>,
}

pub struct RunBudget {
    config: Config,
    steps: Cell<u32>,
    requests: Cell<u32>,
}

impl RunBudget {
    async fn spend(&self, exchange: &Exchange) -> Result<Answer, String> {
        self.requests.update(|requests| requests + 1);
        self.steps.update(|steps| steps + u32::from(exchange.route.effect == Effect::Model));
        if let Some(max) = self.config.max_requests.filter(|max| self.requests.get() > *max) {
            return Err(format!("{max} requests"));
        }
        if let Some(max) = self.config.max_steps.filter(|max| self.steps.get() > *max) {
            return Err(format!("{max} steps"));
        }
        let Some(max_ms) = self.config.max_ms else { return Ok(next(&exchange.request).await) };
        let answer = match max_ms.saturating_sub(now_ms()) {
            0 => None,
            left_ms => timeout_ms(left_ms, next(&exchange.request)).await,
        };
        answer.ok_or_else(|| format!("{max_ms} ms"))
    }
}

impl Layer for RunBudget {
    const ABOUT: About = About::fix("run-budget", "Stops the agent when the run has used its time, steps or requests.")
        .advice(
            "Give the whole run one deadline and one step count. Derive each call's timeout from the time that is \
             left, and keep enough in reserve to tell the user when it runs out.",
        );
    type Config = Config;

    fn new(config: Config, _: &Setup) -> Result<Self, ConfigError> {
        if config.max_ms.is_none() && config.max_steps.is_none() && config.max_requests.is_none() {
            return Err(ConfigError::at("", "set at least one of `max_ms`, `max_steps` and `max_requests`"));
        }
        Ok(Self { config, steps: Cell::new(0), requests: Cell::new(0) })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        self.spend(exchange).await.unwrap_or_else(|budget| {
            let why = format!("the run has used its budget of {budget}");
            Then::Stop.give_up(exchange, &why);
            Ok(refusal(503, "budget_exhausted", &why))
        })
    }
}
