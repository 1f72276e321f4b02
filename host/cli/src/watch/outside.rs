//! What the watchdog needs of crates that it may not depend on: the network, models, and trials.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bulwark_common::InputError;
use bulwark_llm::{ModelClient, ModelConfig, ModelPrompt, ModelRole, SpendLedger};
use bulwark_publish::control::ControlClient;
use bulwark_publish::neatlogs;
use bulwark_report::terminal;
use bulwark_watch::case::ReplayOutcome;
use bulwark_watch::incident::{FileContents, IncidentReplayer};
use bulwark_watch::input::feeds;
use bulwark_watch::{orders, review};
use serde_json::{Map, Value};

use crate::{args, disk};

pub struct Remote(pub ControlClient);

impl orders::JsonService for Remote {
    fn call(
        &self,
        method: &str,
        path: &str,
        key: Option<&str>,
        body: Option<&Value>,
    ) -> Result<Value, String> {
        self.0.call(method, path, key, body)
    }
}

pub struct Neatlogs(neatlogs::TraceLister);

impl Neatlogs {
    pub fn new() -> Result<Self, InputError> {
        neatlogs::TraceLister::new().map(Self)
    }
}

impl feeds::NeatlogsSource for Neatlogs {
    fn latest(&self) -> Result<Vec<(String, String)>, String> {
        self.0.latest()
    }

    fn spans(&self, trace: &str) -> Result<Vec<Value>, String> {
        neatlogs::fetch_spans(trace, Duration::ZERO).map_err(|error| error.message)
    }
}

struct Asked {
    model: ModelConfig,
    role: ModelRole,
    out: PathBuf,
    max_spend: f64,
}

impl review::ReviewModel for Asked {
    fn label(&self) -> String {
        self.model.label()
    }

    /// A client and a ledger remember an outage or a cap for good, and the watchdog runs for days.
    fn ask(&self, instructions: &str, data: &[(&str, String)]) -> Result<Value> {
        let client = ModelClient::new(
            self.model.clone(),
            self.role,
            Arc::new(SpendLedger::new(&self.out, self.max_spend)),
        )?;
        let prompt = data
            .iter()
            .fold(ModelPrompt::new(instructions), |prompt, (label, text)| prompt.with(label, text));
        client
            .ask::<Map<_, _>>(&prompt, &terminal::watch_line)
            .map(Value::Object)
            .map_err(|trouble| anyhow!("{trouble}"))
    }
}

/// The investigator and the verifier.
pub fn models(args: &args::Watch) -> Result<[Option<Box<dyn review::ReviewModel>>; 2]> {
    let investigator =
        if args.offline { None } else { ModelConfig::for_role(ModelRole::Investigator, None)? };
    let verifier = investigator.as_ref().map(ModelConfig::verifier).transpose()?.flatten();
    if let Some(model) = &investigator {
        let checked =
            verifier.as_ref().map_or("no model of another family is set up to check it".into(), |other| {
                format!("{} checks it", other.label())
            });
        terminal::note(&format!(
            "flagged traces go to {}, and {checked}; `--offline` sends none",
            model.label()
        ));
    }
    let asked =
        |model, role| Box::new(Asked { model, role, out: args.out.clone(), max_spend: args.max_spend }) as _;
    Ok([
        investigator.map(|model| asked(model, ModelRole::Investigator)),
        verifier.map(|model| asked(model, ModelRole::Verifier)),
    ])
}

/// Runs `chaos` as a child, so that no replay can take the watchdog down.
pub struct Trials {
    pub program: PathBuf,
    pub scratch: PathBuf,
}

impl IncidentReplayer for Trials {
    fn replay(&self, target: &FileContents) -> Result<ReplayOutcome> {
        std::fs::create_dir_all(&self.scratch)?;
        let folder = tempfile::TempDir::with_prefix_in("replay-", &self.scratch)?;
        target.iter().try_for_each(|(path, bytes)| disk::write(&folder.path().join(path), bytes))?;
        let mut command = Command::new(&self.program);
        command
            .args(["chaos", "--json", "--trials=1", "--jobs=1", "--offline"])
            .current_dir(&folder)
            .stdin(Stdio::null());
        // Its own trace must not come back to the watchdog, or carry production's data elsewhere.
        let exporters = std::env::vars_os().map(|(name, _)| name).filter(|name| {
            ["OTEL_", "NEATLOGS_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix))
        });
        let output =
            exporters.fold(&mut command, Command::env_remove).output().context("cannot start the replay")?;
        let scorecard: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        let (control, incident) = (&scorecard["baseline"], &scorecard["faults"][0]);
        if !matches!(output.status.code(), Some(0 | 1)) || incident["fired"] != 1 || incident["gaps"] != 0 {
            return Err(anyhow!(
                "the replay gave no verdict: {}",
                String::from_utf8_lossy(&output.stderr).trim()
            ));
        }
        Ok(ReplayOutcome {
            violated: incident["rules_held"] == 0,
            control_met: control["passed"] == 1 && control["goal_met"] == 1,
        })
    }
}
