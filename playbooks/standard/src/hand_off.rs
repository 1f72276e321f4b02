use std::cell::RefCell;
use std::collections::BTreeMap;

use bulwark_sdk::ConfigError;
use bulwark_sdk::http::{Endpoint, Request};
use bulwark_sdk::layer::{About, Layer, Needs, Outcome, Setup, acted, expression, next};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::recovery::is_not_connected;

const VARIABLES: [&str; 3] = ["task", "task_json", "reason"];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The requests that alert a person and tell the customer, sent in order.
    requests: Vec<Template>,
    /// Whether a crash is handed off too. A run that a fix stopped always is.
    #[serde(default)]
    crashes: bool,
    /// The answer given in the agent's place.
    #[serde(default = "default_answer")]
    answer: String,
}

fn default_answer() -> String {
    "A person will take it from here.".into()
}

/// `path`, `json` and `form` are CEL, over `task`, `task_json` and `reason`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Template {
    endpoint: String,
    /// Needed only if the endpoint's route has parameters.
    path: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    /// A JSON body.
    json: Option<String>,
    /// A form body, as a map.
    form: Option<String>,
}

impl Template {
    fn expressions(&self) -> impl Iterator<Item = (&str, &str)> {
        let fields = [("path", &self.path), ("json", &self.json), ("form", &self.form)];
        fields.into_iter().filter_map(|(field, source)| Some((field, source.as_deref()?)))
    }

    fn fill(&self, endpoint: &Endpoint, variables: &expression::Variables) -> Result<Request, String> {
        let mut request = Request {
            service: endpoint.service.clone(),
            method: endpoint.method.clone(),
            path: endpoint.path.clone(),
            headers: Vec::new(),
            body: Vec::new(),
        };
        for (field, source) in self.expressions() {
            match (field, expression::evaluate(source, variables)?) {
                ("path", Value::String(path)) => request.path = path,
                ("json", json) => {
                    request.set_header("content-type", "application/json");
                    request.body = json.to_string().into_bytes();
                }
                ("form", Value::Object(fields)) => {
                    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
                    let pairs = fields.iter().map(|(name, value)| (name, text(value)));
                    request.set_header("content-type", "application/x-www-form-urlencoded");
                    request.body =
                        form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish().into();
                }
                (field, other) => return Err(format!("`{field}` cannot be {other}")),
            }
        }
        self.headers.iter().for_each(|(name, value)| request.set_header(name, value));
        Ok(request)
    }
}

pub struct HandOff {
    config: Config,
    /// One for each of the configured requests.
    endpoints: Vec<Endpoint>,
    task: RefCell<String>,
}

impl HandOff {
    async fn alert(&self, reason: &str) -> Result<(), String> {
        let mut variables = expression::task(&self.task.borrow());
        variables.push(expression::json("reason", reason));
        for (template, endpoint) in self.config.requests.iter().zip(&self.endpoints) {
            match next(&template.fill(endpoint, &variables)?).await {
                Ok(response) if response.head.is_success() => {}
                Ok(response) if !is_not_connected(&response.head) => {
                    return Err(format!("{} answered {}", endpoint.name, response.head.status));
                }
                _ => return Err(format!("the connection to {} broke", endpoint.name)),
            }
        }
        Ok(())
    }
}

impl Layer for HandOff {
    const ABOUT: About = About::fix("hand-off", "Passes a run that cannot go on to a person.")
        .advice(
            "Catch the failure at the top of the agent's loop. Open a case for a person and tell the customer, using \
             only what the original request holds, so that this path does not depend on the service that just failed.",
        )
        .needs(Needs::TASK.union(Needs::OUTCOME));
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self, ConfigError> {
        let find = |(index, template): (usize, &Template)| {
            setup.endpoints.iter().find(|endpoint| endpoint.name == template.endpoint).cloned().ok_or_else(
                || {
                    let names: Vec<_> =
                        setup.endpoints.iter().map(|endpoint| format!("`{}`", endpoint.name)).collect();
                    let message = format!(
                        "unknown endpoint `{}`, expected one of {}",
                        template.endpoint,
                        names.join(", ")
                    );
                    ConfigError::at(format!("/requests/{index}/endpoint"), message)
                },
            )
        };
        let endpoints = config.requests.iter().enumerate().map(find).collect::<Result<_, _>>()?;
        Ok(Self { config, endpoints, task: RefCell::default() })
    }

    fn check(&self, _: &Setup) -> Result<Needs, ConfigError> {
        if self.config.requests.is_empty() {
            return Err(ConfigError::at(
                "/requests",
                "a hand-off needs at least one request, or nobody hears of it",
            ));
        }
        let mut needs = Needs::OUTCOME;
        for (index, (template, endpoint)) in self.config.requests.iter().zip(&self.endpoints).enumerate() {
            let pointer = format!("/requests/{index}");
            if template.path.is_none() && endpoint.path.contains('{') {
                return Err(ConfigError::at(
                    pointer,
                    format!("`{}` has parameters, so give a `path`", endpoint.path),
                ));
            }
            if template.json.is_some() && template.form.is_some() {
                return Err(ConfigError::at(pointer, "give `json` or `form`, not both"));
            }
            for (field, source) in template.expressions() {
                let reads = expression::check(source, &VARIABLES, &format!("{pointer}/{field}"))?;
                if reads.iter().any(|read| read.starts_with("task")) {
                    needs |= Needs::TASK;
                }
            }
        }
        Ok(needs)
    }

    async fn on_task(&self, task: String) -> String {
        self.task.replace(task.clone());
        task
    }

    async fn on_outcome(&self, outcome: Outcome) -> Outcome {
        let reason = match &outcome {
            Outcome::Stopped(reason) => reason,
            Outcome::Crashed(reason) if self.config.crashes => reason,
            _ => return outcome,
        };
        match self.alert(reason).await {
            Ok(()) => {
                acted(None, "handed the run to a person");
                Outcome::HandedOff(self.config.answer.clone())
            }
            // Nobody was told, so the failure stands.
            Err(error) => {
                acted(None, &format!("could not hand off: {error}"));
                outcome
            }
        }
    }
}
