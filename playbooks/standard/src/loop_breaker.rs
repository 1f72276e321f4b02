use std::cell::RefCell;
use std::collections::BTreeMap;
use std::num::NonZeroU32;

use bulwark_sdk::ConfigError;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Setup, next};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::intent::{self, Intent};
use crate::recovery::{Then, refusal};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// How many times one run may make the same request.
    max_repeats: NonZeroU32,
    #[serde(default)]
    then: Then,
}

pub struct LoopBreaker {
    config: Config,
    repeats: RefCell<BTreeMap<Intent, u32>>,
}

impl Layer for LoopBreaker {
    const ABOUT: About = About::fix("loop-breaker", "Refuses a request that the run has made too often.").advice(
        "Count identical tool calls within a run. Past a small limit, stop calling the tool and escalate, \
         whatever the model asks for.",
    );
    type Config = Config;

    fn new(config: Config, _: &Setup) -> Result<Self, ConfigError> {
        Ok(Self { config, repeats: RefCell::default() })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let intent = intent::of(&exchange.request, &[]);
        let repeats =
            *self.repeats.borrow_mut().entry(intent).and_modify(|repeats| *repeats += 1).or_insert(1);
        if repeats <= self.config.max_repeats.get() {
            return next(&exchange.request).await;
        }
        let why = format!("the same request was made {} times", self.config.max_repeats);
        self.config.then.give_up(exchange, &why);
        Ok(refusal(508, "loop_detected", &why))
    }
}
