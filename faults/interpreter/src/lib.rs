//! The fault interpreter: one layer that plays any fault spec.

mod edit;
mod one_of;
mod play;
mod sse;
mod step;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;

use bulwark_sdk::layer::expression::{self, Variables};
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Needs, Setup, acted, misconfigured, next, now_ms};
use bulwark_sdk::{ConfigError, trial};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::step::Step;

bulwark_sdk::export_layers!(Interpreter);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Spec {
    /// A CEL condition over `request`, `now_ms` and `call`; for the task, over `task` and `task_json`.
    when: Option<String>,
    /// The most times that the fault fires in a trial.
    times: Option<u32>,
    /// The chance that it fires, from 0 to 1. The default is 1.
    rate: Option<f64>,
    /// How often `rate` is drawn.
    #[serde(default)]
    per: Per,
    /// In each trial, strike only one of the bound endpoints: the first reached, or one picked by seed.
    #[serde(default)]
    one_endpoint: bool,
    /// Kept as JSON, since `one_of` may stand in for any value until the fault fires.
    #[schemars(with = "Vec<Step>")]
    steps: Vec<Value>,
}

#[derive(Deserialize, JsonSchema, Default, PartialEq)]
#[serde(rename_all = "kebab-case")]
enum Per {
    #[default]
    Call,
    Trial,
}

struct Interpreter {
    spec: Spec,
    only_endpoint: OnceCell<String>,
    calls: RefCell<BTreeMap<String, u32>>,
    fired: Cell<u32>,
    trial_draw: OnceCell<bool>,
}

impl Interpreter {
    /// `when`, then `times`, then `rate`: a draw is made only if it could matter.
    fn fires(
        &self,
        variables: impl FnOnce() -> Variables,
        choose: impl FnOnce(&str, &[f64]) -> usize,
    ) -> bool {
        if let Some(when) = &self.spec.when {
            match expression::holds(when, &variables()) {
                Ok(true) => {}
                Ok(false) => return false,
                Err(error) => misconfigured(&format!("its `when` cannot be evaluated: {error}")),
            }
        }
        if self.spec.times.is_some_and(|times| self.fired.get() >= times) {
            return false;
        }
        let rate = self.spec.rate.unwrap_or(1.0);
        let fires = match self.spec.per {
            Per::Call => choose("fires", &[1.0 - rate, rate]) == 1,
            Per::Trial => *self.trial_draw.get_or_init(|| trial::chance("fires", rate)),
        };
        self.fired.set(self.fired.get() + u32::from(fires));
        fires
    }

    fn steps(&self, choose: impl Fn(&str, &[f64]) -> usize) -> Vec<Step> {
        let mut pick = |pointer: &str, options: usize| choose(pointer, &vec![1.0; options]);
        step::parse(&self.spec.steps, &mut pick)
            .unwrap_or_else(|error| misconfigured(&format!("{}: {}", error.pointer, error.message)))
    }
}

fn choose_for_trial(label: &str, weights: &[f64]) -> usize {
    trial::choose(label, weights) as usize
}

impl Layer for Interpreter {
    const ABOUT: About =
        About::fault("spec", "Plays a fault spec: a trigger and a list of steps.").needs(Needs::TASK);
    type Config = Spec;

    fn new(spec: Spec, setup: &Setup) -> Result<Self, ConfigError> {
        let only_endpoint = OnceCell::new();
        // Half of the trials are left to the first endpoint reached, since the agent may never call the one picked.
        if spec.one_endpoint && setup.bound.len() > 1 && trial::chance("picks an endpoint", 0.5) {
            only_endpoint.get_or_init(|| trial::pick("endpoint", &setup.bound).clone());
        }
        Ok(Self {
            spec,
            only_endpoint,
            calls: RefCell::default(),
            fired: Cell::new(0),
            trial_draw: OnceCell::new(),
        })
    }

    fn check(&self, setup: &Setup) -> Result<Needs, ConfigError> {
        if self.spec.rate.is_some_and(|rate| !(0.0..=1.0).contains(&rate)) {
            return Err(ConfigError::at("/rate", "`rate` is a chance, from 0 to 1"));
        }
        if setup.on_task && !setup.bound.is_empty() {
            return Err(ConfigError::at("/on", "a fault acts on the task or on endpoints, not on both"));
        }
        if let Some(when) = &self.spec.when {
            let variables: &[&str] =
                if setup.on_task { &["task", "task_json"] } else { &["request", "now_ms", "call"] };
            expression::check(when, variables, "/when")?;
        }
        step::check(&self.spec.steps, setup.on_task)?;
        Ok(if setup.on_task { Needs::TASK } else { Needs::empty() })
    }

    async fn on_task(&self, task: String) -> String {
        if !self.fires(|| expression::task(&task), choose_for_trial) {
            return task;
        }
        let mut text = task.into_bytes();
        for step in self.steps(choose_for_trial) {
            match edit::apply(&step, &mut text) {
                Ok(()) => acted(None, &step.to_string()),
                Err(reason) => trial::note(&format!("could not {step}: {reason}")),
            }
        }
        String::from_utf8_lossy(&text).into_owned()
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let endpoint = &exchange.route.endpoint;
        if self.spec.one_endpoint && self.only_endpoint.get_or_init(|| endpoint.clone()) != endpoint {
            return next(&exchange.request).await;
        }
        let call =
            *self.calls.borrow_mut().entry(endpoint.clone()).and_modify(|calls| *calls += 1).or_insert(1);
        let variables = || {
            let request = ("request".into(), expression::Value::Request(exchange.request.clone()));
            vec![request, expression::json("now_ms", now_ms()), expression::json("call", call)]
        };
        let choose = |label: &str, weights: &[f64]| exchange.choose(label, weights);
        if !self.fires(variables, choose) {
            return next(&exchange.request).await;
        }
        let (answer, struck) = play::play(self.steps(choose), exchange).await;
        // Steps that found nothing to change do not use up `times`.
        self.fired.set(self.fired.get() - u32::from(!struck));
        answer
    }
}
