//! Validates a request to start a run, and turns it into command-line arguments.

use std::ffi::OsString;

use bulwark_common::seed::MAX_SEED;
use bulwark_core::Target;
use serde::Deserialize;

use crate::DashboardOptions;
use crate::error::{ApiErrorCode, ApiResult};

/// The highest SLO that a public run may ask for, since a proof's trials grow as 1 / (1 − SLO).
const MAX_PUBLIC_SLO: f64 = 0.99;
const DEFAULT_TRIALS: u64 = 200;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RunCommand {
    #[default]
    Chaos,
    Fix,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RequestedFixer {
    #[default]
    Playbook,
    Model,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunRequest {
    pub target: String,
    #[serde(default)]
    command: RunCommand,
    #[serde(default)]
    faults: Vec<String>,
    #[serde(default)]
    fixer: RequestedFixer,
    trials: Option<u64>,
    seed: Option<u64>,
    slo: Option<f64>,
}

impl RunRequest {
    pub fn command(&self) -> &'static str {
        if self.command == RunCommand::Fix { "fix" } else { "chaos" }
    }

    /// Validates the request and returns its arguments, as `--flag=value` so that no value is read as a flag.
    pub fn arguments(&self, settings: &DashboardOptions, target: &Target) -> ApiResult<Vec<OsString>> {
        let require = |holds: bool, rule: String| {
            if holds { Ok(()) } else { Err(ApiErrorCode::BAD_REQUEST.with_message(rule)) }
        };
        let (max_trials, max_slo) =
            (settings.max_trials, if settings.is_public { MAX_PUBLIC_SLO } else { 0.999_999 });
        let trials = self.trials.or((max_trials < DEFAULT_TRIALS).then_some(max_trials));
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
            self.command == RunCommand::Fix || (self.slo.is_none() && self.fixer == RequestedFixer::Playbook),
            "`slo` and `fixer` are for `fix`".into(),
        )?;
        require(
            self.fixer == RequestedFixer::Playbook || settings.model.is_some(),
            "this dashboard has no model".into(),
        )?;
        self.faults
            .iter()
            .try_for_each(|name| target.fault(name).map(drop))
            .map_err(|error| ApiErrorCode::BAD_REQUEST.with_message(error.message))?;

        let mut args = Vec::from_iter(self.faults.iter().map(|name| format!("--fault={name}")));
        args.extend(trials.map(|trials| format!("--trials={trials}")));
        args.extend(self.seed.map(|seed| format!("--seed={seed}")));
        args.extend(self.slo.map(|slo| format!("--slo={slo}")));
        args.extend((self.fixer == RequestedFixer::Model).then(|| "--fixer=model".into()));
        // Public runs skip strategy memory, so that one visitor's run cannot affect the next.
        args.extend((settings.is_public && self.command == RunCommand::Fix).then(|| "--no-memory".into()));
        args.extend(settings.is_public.then(|| "--offline".into()));
        Ok(args.into_iter().map(Into::into).collect())
    }
}
