//! Validates a request to start a run, and turns it into command-line arguments.

use bulwark_common::seed::MAX_SEED;
use serde::Deserialize;

use crate::DashboardOptions;
use crate::error::{ApiResult, bad_request};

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
    pub faults: Vec<String>,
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
    pub fn arguments(&self, options: &DashboardOptions) -> ApiResult<Vec<String>> {
        let require = |holds: bool, rule: &str| if holds { Ok(()) } else { Err(bad_request(rule)) };
        let DashboardOptions { max_trials, is_public, .. } = *options;
        let (is_fix, uses_model) = (self.command == RunCommand::Fix, self.fixer == RequestedFixer::Model);
        let max_slo = if is_public { MAX_PUBLIC_SLO } else { 0.999_999 };
        let trials = self.trials.or((max_trials < DEFAULT_TRIALS).then_some(max_trials));
        let mut args: Vec<_> = self.faults.iter().map(|name| format!("--fault={name}")).collect();
        if let Some(trials) = trials {
            require((1..=max_trials).contains(&trials), &format!("`trials` is from 1 to {max_trials}"))?;
            args.push(format!("--trials={trials}"));
        }
        if let Some(seed) = self.seed {
            require(seed <= MAX_SEED, &format!("`seed` is at most {MAX_SEED}"))?;
            args.push(format!("--seed={seed}"));
        }
        if let Some(slo) = self.slo {
            require(slo > 0.0 && slo <= max_slo, &format!("`slo` is above 0, and at most {max_slo}"))?;
            args.push(format!("--slo={slo}"));
        }
        require(is_fix || (self.slo.is_none() && !uses_model), "`slo` and `fixer` are for `fix`")?;
        if uses_model {
            require(options.model.is_some(), "this dashboard has no model")?;
            args.push("--fixer=model".into());
        }
        // Public runs skip strategy memory, so that one visitor's run cannot affect the next.
        if is_public && is_fix {
            args.push("--no-memory".into());
        }
        if is_public {
            args.push("--offline".into());
        }
        Ok(args)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Returns the arguments on one line, or else the refusal.
    fn outcome(options: &DashboardOptions, mut request: Value) -> String {
        request["target"] = "bot".into();
        let arguments = RunRequest::deserialize(request).unwrap().arguments(options);
        arguments.map_or_else(|error| error.message, |arguments| arguments.join(" "))
    }

    #[test]
    fn each_value_is_joined_to_its_flag() {
        let options = DashboardOptions { model: Some("m".into()), ..DashboardOptions::local() };
        assert_eq!(outcome(&options, json!({})), "");
        let request = json!({
            "command": "fix", "faults": ["a", "--b"], "trials": 5, "seed": 7, "slo": 0.9, "fixer": "model",
        });
        assert_eq!(
            outcome(&options, request),
            "--fault=a --fault=--b --trials=5 --seed=7 --slo=0.9 --fixer=model"
        );
    }

    #[test]
    fn a_public_run_is_small_and_offline_and_leaves_no_memory() {
        let options = DashboardOptions { is_public: true, max_trials: 50, ..DashboardOptions::local() };
        assert_eq!(outcome(&options, json!({})), "--trials=50 --offline");
        assert_eq!(outcome(&options, json!({"command": "fix"})), "--trials=50 --no-memory --offline");
        assert_eq!(
            outcome(&options, json!({"command": "fix", "slo": 0.999})),
            "`slo` is above 0, and at most 0.99"
        );
    }

    #[test]
    fn a_bad_request_is_told_the_rule_that_it_breaks() {
        for (request, rule) in [
            (json!({"trials": 0}), "`trials` is from 1 to 1000"),
            (json!({"trials": 1001}), "`trials` is from 1 to 1000"),
            (json!({"seed": MAX_SEED + 1}), &format!("`seed` is at most {MAX_SEED}")),
            (json!({"command": "fix", "slo": 0}), "`slo` is above 0, and at most 0.999999"),
            (json!({"slo": 0.9}), "`slo` and `fixer` are for `fix`"),
            (json!({"command": "fix", "fixer": "model"}), "this dashboard has no model"),
        ] {
            assert_eq!(outcome(&DashboardOptions::local(), request), rule);
        }
    }
}
