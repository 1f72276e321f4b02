use std::cell::RefCell;
use std::collections::BTreeMap;
use std::num::NonZeroU32;

use bulwark_sdk::ConfigError;
use bulwark_sdk::http::Effect;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Setup, next};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::body::{Read, Reader};
use crate::intent::{self, Fields, Intent};
use crate::recovery::{Then, refusal};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// How many times one run may make the same request. A read counts afresh when its answer changes.
    max_repeats: NonZeroU32,
    #[serde(default)]
    then: Then,
}

pub struct LoopBreaker {
    config: Config,
    reader: Reader,
    repeats: RefCell<BTreeMap<Intent, Repeats>>,
}

#[derive(Default)]
struct Repeats {
    count: u32,
    /// The hash of the last successful answer to a read.
    answer: Option<[u8; 32]>,
}

impl LoopBreaker {
    /// Polling and scrolling repeat a request too, but they learn something new each time.
    async fn forward(&self, exchange: &Exchange, intent: Intent) -> Answer {
        let response = next(&exchange.request).await?;
        if exchange.route.effect != Effect::Read || !response.head.is_success() {
            return Ok(response);
        }
        let read = self.reader.read(response).await?;
        let answer = if let Read::Whole(_, body) = &read { Some(intent::hash(&[body])) } else { None };
        let mut all = self.repeats.borrow_mut();
        let repeats = all.entry(intent).or_default();
        if answer.is_none() || repeats.answer != answer {
            *repeats = Repeats { count: u32::from(answer.is_some()), answer };
        }
        Ok(read.into_response())
    }
}

impl Layer for LoopBreaker {
    const ABOUT: About = About::fix("loop-breaker", "Refuses a request that the run has made too often.").advice(
        "Count identical tool calls within a run. Past a small limit, stop calling the tool and escalate, \
         whatever the model asks for.",
    );
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self, ConfigError> {
        Ok(Self { config, reader: Reader::of(setup), repeats: RefCell::default() })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let intent = intent::of(&exchange.request, &Fields::default()).intent;
        let count = {
            let mut all = self.repeats.borrow_mut();
            let repeats = all.entry(intent).or_default();
            repeats.count += 1;
            repeats.count
        };
        if count <= self.config.max_repeats.get() {
            return self.forward(exchange, intent).await;
        }
        let why = format!("the same request was made {} times", self.config.max_repeats);
        self.config.then.give_up(exchange, &why);
        Ok(refusal(508, "loop_detected", &why))
    }
}
