//! Validates a request to start a run, and turns it into command-line arguments.

use std::ffi::OsString;

use bulwark_common::seed::MAX_SEED;
use bulwark_core::Target;
use serde::Deserialize;

use crate::Settings;
use crate::refusal::{Code, Reply};

/// The highest SLO that a public run may ask for, since a proof's trials grow as 1 / (1 − SLO).
const MAX_PUBLIC_SLO: f64 = 0.99;
const USUAL_TRIALS: u64 = 200;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Verb {
    #[default]
    Chaos,
    Fix,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Fixer {
    #[default]
    Playbook,
    Model,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Order {
    pub target: String,
    #[serde(default)]
    command: Verb,
    #[serde(default)]
    faults: Vec<String>,
    #[serde(default)]
    fixer: Fixer,
    trials: Option<u64>,
    seed: Option<u64>,
    slo: Option<f64>,
}

impl Order {
    pub fn command(&self) -> &'static str {
        if self.command == Verb::Fix { "fix" } else { "chaos" }
    }

    /// Validates the request and returns its arguments, as `--flag=value` so that no value is read as a flag.
    pub fn arguments(&self, settings: &Settings, target: &Target) -> Reply<Vec<OsString>> {
        let require =
            |holds: bool, rule: String| if holds { Ok(()) } else { Err(Code::BAD_REQUEST.because(rule)) };
        let (max_trials, max_slo) =
            (settings.max_trials, if settings.is_public { MAX_PUBLIC_SLO } else { 0.999_999 });
        let trials = self.trials.or((max_trials < USUAL_TRIALS).then_some(max_trials));
        require(
            trials.is_none_or(|trials| (1..=max_trials).contains(&trials)),
            format!("`trials` is from 1 to {max_trials}"),
        )?;
        require(self.seed.is_none_or(|seed| seed <= MAX_SEED), format!("`seed` is at most {MAX_SEED}"))?;
        require(
            self.slo.is_none_or(|slo| slo > 0.0 && slo <= max_slo),
            format!("`slo` is above 0, and at most {max_slo}"),
        )?;
        require(
            self.command == Verb::Fix || (self.slo.is_none() && self.fixer == Fixer::Playbook),
            "`slo` and `fixer` are for `fix`".into(),
        )?;
        require(
            self.fixer == Fixer::Playbook || settings.model.is_some(),
            "this dashboard has no model".into(),
        )?;
        self.faults
            .iter()
            .try_for_each(|name| target.fault(name).map(drop))
            .map_err(|error| Code::BAD_REQUEST.because(error.message))?;

        let mut words = Vec::from_iter(self.faults.iter().map(|name| format!("--fault={name}")));
        words.extend(trials.map(|trials| format!("--trials={trials}")));
        words.extend(self.seed.map(|seed| format!("--seed={seed}")));
        words.extend(self.slo.map(|slo| format!("--slo={slo}")));
        words.extend((self.fixer == Fixer::Model).then(|| "--fixer=model".into()));
        // Public runs skip strategy memory, so that one visitor's run cannot affect the next.
        words.extend((settings.is_public && self.command == Verb::Fix).then(|| "--no-memory".into()));
        words.extend(settings.is_public.then(|| "--offline".into()));
        Ok(words.into_iter().map(Into::into).collect())
    }
}
