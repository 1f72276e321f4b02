//! What `record --json` and `init --json` print.

use bulwark_common::SCHEMA;
use bulwark_common::http::Effect;
use bulwark_core::Target;
use bulwark_redact::Leftover;
use itertools::Itertools;
use serde::Serialize;

use crate::command::SuggestedCommands;

#[derive(Serialize)]
pub struct ImportReport {
    pub schema: u32,
    pub target: String,
    pub written: Vec<String>,
    pub endpoints: Vec<ListedEndpoint>,
    pub rules: Vec<String>,
    pub goal: Option<String>,
    /// The services whose model is called for real when no recording has its answer.
    pub live: Vec<String>,
    /// The services whose model is simulated from the recording.
    pub simulated: Vec<String>,
    /// The faults and packs that fit the recording, each with why.
    pub attacks: Vec<ListedAttack>,
    /// What a short attack on the new target found. `None` if there was none.
    pub first_attack: Option<FirstAttack>,
    /// Whether each recorded task passes against the target. `None` if that was not tried.
    pub replays: Option<bool>,
    pub notes: Vec<String>,
    /// Values in the written files that still look like a secret or personal data.
    pub kept: Vec<Leftover>,
    #[serde(skip)]
    pub next: String,
}

#[derive(Serialize)]
pub struct ListedAttack {
    pub name: String,
    pub why: String,
}

#[derive(Serialize, Default)]
pub struct FirstAttack {
    pub trials: u64,
    pub failures: Vec<FirstFailure>,
    pub gaps: Vec<FirstGap>,
}

/// A fault, and the rule that it broke most often.
#[derive(Serialize)]
pub struct FirstFailure {
    pub fault: String,
    pub rule: String,
}

#[derive(Serialize)]
pub struct FirstGap {
    pub fault: String,
    pub seed: u64,
    pub gap: String,
    pub hint: Option<&'static str>,
}

#[derive(Serialize)]
pub struct ListedEndpoint {
    pub name: String,
    pub service: String,
    pub route: String,
    pub effect: Effect,
    pub latency_ms: u64,
    pub idempotency_header: Option<String>,
}

impl ImportReport {
    pub fn new(
        target: &Target,
        written: Vec<String>,
        notes: Vec<String>,
        commands: &SuggestedCommands,
    ) -> Self {
        let endpoints = target.endpoints.iter().map(|endpoint| ListedEndpoint {
            name: endpoint.name.clone(),
            service: target.services[endpoint.service].name.clone(),
            route: format!("{} {}", endpoint.route.method, target.full_path(endpoint)),
            effect: endpoint.effect,
            latency_ms: endpoint.latency_ms,
            idempotency_header: endpoint.idempotency_header.clone(),
        });
        let live = target.services.iter().filter(|service| service.live.is_some());
        let simulated = target
            .endpoints
            .iter()
            .filter(|endpoint| endpoint.effect == Effect::Model && target.is_simulated(endpoint));
        Self {
            schema: SCHEMA,
            target: target.name.clone(),
            written,
            endpoints: endpoints.collect(),
            rules: target.rules.iter().map(|rule| rule.says.clone()).collect(),
            goal: target.goal.as_ref().map(|goal| goal.source.clone()),
            live: live.map(|service| service.name.clone()).collect(),
            simulated: simulated
                .map(|endpoint| target.services[endpoint.service].name.clone())
                .unique()
                .collect(),
            attacks: Vec::new(),
            first_attack: None,
            replays: None,
            notes,
            kept: Vec::new(),
            next: commands.first_chaos(!target.has_cheap_trials()),
        }
    }
}
