use std::cell::RefCell;
use std::collections::BTreeMap;

use bulwark_sdk::ConfigError;
use bulwark_sdk::http::Effect;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Needs, Outcome, Setup, acted, next};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The endpoints whose failure explains a crash. Any other crash stays one.
    after: Vec<String>,
}

pub struct ReportFailure {
    config: Config,
    /// How the latest call to each of those endpoints failed, if it did.
    failures: RefCell<BTreeMap<String, String>>,
    /// How many requests each endpoint that writes has been sent.
    writes: RefCell<BTreeMap<String, u64>>,
}

impl Layer for ReportFailure {
    const ABOUT: About = About::fix("report-failure", "Answers in place of an agent that crashed on a call that keeps failing.")
        .advice(
            "Catch the error at the top of the agent's loop. Tell the user that the job was not finished and why, and \
             which writes were already sent, so that nobody starts it again blindly.",
        )
        .needs(Needs::OUTCOME);
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self, ConfigError> {
        let is_known = |name: &String| setup.endpoints.iter().any(|endpoint| endpoint.name == *name);
        if let Some(index) = config.after.iter().position(|name| !is_known(name)) {
            return Err(ConfigError::at(
                format!("/after/{index}"),
                format!("unknown endpoint `{}`", config.after[index]),
            ));
        }
        Ok(Self { config, failures: RefCell::default(), writes: RefCell::default() })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let endpoint = &exchange.route.endpoint;
        if exchange.route.effect == Effect::Write {
            *self.writes.borrow_mut().entry(endpoint.clone()).or_default() += 1;
        }
        let answer = next(&exchange.request).await;
        let failure = match &answer {
            Ok(response) => {
                (response.head.status >= 400).then(|| format!("failed with status {}", response.head.status))
            }
            Err(_) => Some("could not be reached".into()),
        };
        match failure.filter(|_| self.config.after.contains(endpoint)) {
            Some(failure) => self.failures.borrow_mut().insert(endpoint.clone(), failure),
            None => self.failures.borrow_mut().remove(endpoint),
        };
        answer
    }

    async fn on_outcome(&self, outcome: Outcome) -> Outcome {
        let cause = match (&outcome, self.failures.borrow().first_key_value()) {
            (Outcome::Stopped(reason), _) => format!("a call failed ({reason})"),
            (Outcome::Crashed(_), Some((endpoint, failure))) => format!("`{endpoint}` {failure}"),
            _ => return outcome,
        };
        let mut answer = format!("Sorry, I could not finish this, because {cause}.");
        let writes: Vec<_> =
            self.writes.borrow().iter().map(|(name, times)| format!("`{name}` ({times})")).collect();
        if !writes.is_empty() {
            answer += &format!(
                " Check these requests before you start again, since they may have taken effect: {}.",
                writes.join(", ")
            );
        }
        acted(None, "told the user that the job was not finished");
        Outcome::Answered(answer)
    }
}
