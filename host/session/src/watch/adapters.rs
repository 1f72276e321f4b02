//! Gives the watchdog what is in crates that it may not depend on: the network, models, and trials.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bulwark_common::{InputError, env};
use bulwark_llm::{ModelClient, ModelConfig, ModelPrompt, ModelRole, SpendLedger};
use bulwark_publish::control::ControlClient;
use bulwark_publish::neatlogs::{self, TraceLister};
use bulwark_report::terminal;
use bulwark_shield::CONTROL_TOKEN_VARIABLE;
use bulwark_watch::case::ReplayOutcome;
use bulwark_watch::incident::{FileContents, IncidentReplayer};
use bulwark_watch::input::feeds::{Feed, NeatlogsSource};
use bulwark_watch::orders::{JsonService, ShieldClient};
use bulwark_watch::policy::WatchPolicy;
use bulwark_watch::review::ReviewModel;
use serde::Deserialize;
use serde_json::{Map, Value};
use url::Url;

use crate::{disk, machine};

struct HttpService(ControlClient);

impl JsonService for HttpService {
    fn call(&self, method: &str, path: &str, key: Option<&str>, body: Option<&Value>) -> Result<Value> {
        self.0.call(method, path, key, body)
    }
}

pub fn webhook() -> Result<Option<Arc<dyn JsonService>>> {
    Ok(ControlClient::webhook()?.map(|client| Arc::new(HttpService(client)) as _))
}

/// Connects to the shield of each named agent.
pub fn shields(named: &[(String, Url)], policy: &WatchPolicy) -> Result<Vec<ShieldClient>> {
    let connect = |(agent, url): &(String, Url)| {
        if policy.agent(agent).is_none() {
            let error =
                InputError::new(format!("`--shield` names `{agent}`, which the policy does not list"));
            bail!(error.suggest(agent, policy.agents.keys()));
        }
        if named.iter().filter(|(other, _)| other == agent).count() > 1 {
            bail!(InputError::new(format!("`--shield` names `{agent}` twice, and an agent has one shield")));
        }
        let Some(token) = env::var(CONTROL_TOKEN_VARIABLE) else {
            bail!(
                InputError::new(format!("`--shield` needs {CONTROL_TOKEN_VARIABLE}, which is not set"))
                    .hint("set it to the secret that shield was started with")
            );
        };
        // A shield that is down may come back, but a wrong token stays wrong.
        let client = ControlClient::shield(url.clone(), token);
        if client.refuses_the_token("/control") {
            let message = format!("the shield of `{agent}` answered 401, so nothing could be paused");
            bail!(InputError::new(message).hint(format!("give both the same {CONTROL_TOKEN_VARIABLE}")));
        }
        Ok(ShieldClient { agent: agent.clone(), service: Arc::new(HttpService(client)) })
    };
    named.iter().map(connect).collect()
}

struct Neatlogs(TraceLister);

pub fn neatlogs_feed() -> Result<Feed, InputError> {
    Ok(Feed::Neatlogs(Box::new(Neatlogs(TraceLister::new()?))))
}

impl NeatlogsSource for Neatlogs {
    fn latest(&self) -> Result<Vec<(String, String)>, InputError> {
        self.0.latest()
    }

    fn spans(&self, trace: &str) -> Result<Vec<Value>, InputError> {
        neatlogs::fetch_spans(trace, Duration::ZERO)
    }
}

struct Reviewer {
    model: ModelConfig,
    role: ModelRole,
    out: PathBuf,
    max_spend: f64,
}

impl ReviewModel for Reviewer {
    fn label(&self) -> String {
        self.model.label()
    }

    /// Asks with a new client and ledger: they remember an outage or a cap, and the watchdog runs for days.
    fn ask(&self, instructions: &str, data: &[(&str, String)]) -> Result<Value> {
        let ledger = Arc::new(SpendLedger::new(&self.out, self.max_spend));
        let client = ModelClient::new(self.model.clone(), self.role, ledger)?;
        let prompt = ModelPrompt::new(instructions);
        let prompt = data.iter().fold(prompt, |prompt, (label, text)| prompt.with(label, text));
        let answer = client.ask::<Map<_, _>>(&prompt, &terminal::watch_line);
        answer.map(Value::Object).map_err(|error| anyhow!("{error}"))
    }
}

/// Returns the investigator and the verifier, of the models that are set up.
pub fn reviewers(out: &Path, max_spend: f64) -> Result<[Option<Box<dyn ReviewModel>>; 2]> {
    let Some(investigator) = ModelConfig::for_role(ModelRole::Investigator, None)? else {
        return Ok([None, None]);
    };
    let (label, verifier) = (investigator.label(), investigator.verifier()?);
    let checked = match &verifier {
        Some(verifier) => format!("{} checks it", verifier.label()),
        None => "no model of another family is set up to check it".into(),
    };
    terminal::note(&format!("flagged traces go to {label}, and {checked}; `--offline` sends none"));
    let reviewer = |model, role| Box::new(Reviewer { model, role, out: out.into(), max_spend }) as _;
    let verifier = verifier.map(|model| reviewer(model, ModelRole::Verifier));
    Ok([Some(reviewer(investigator, ModelRole::Investigator)), verifier])
}

/// Runs `chaos` as a child process, so that no replay can take the watchdog down.
struct ChildReplayer {
    program: PathBuf,
    scratch: PathBuf,
}

pub fn replayer(out: &Path) -> Result<Box<dyn IncidentReplayer>> {
    Ok(Box::new(ChildReplayer {
        program: machine::own_program()?,
        scratch: bulwark_watch::scratch_folder(out),
    }))
}

/// The part of a scorecard that a replay needs.
#[derive(Deserialize)]
struct Scores {
    baseline: Counts,
    faults: Vec<Counts>,
}

#[derive(Deserialize)]
struct Counts {
    fired: u64,
    passed: u64,
    gaps: u64,
    rules_held: u64,
    goal_met: u64,
}

/// Reads the scorecard of a replay. Returns `None` unless its one fault fired and met no gap.
fn read_outcome(scorecard: &[u8]) -> Option<ReplayOutcome> {
    let Scores { baseline, faults } = serde_json::from_slice(scorecard).ok()?;
    let incident = faults.first().filter(|fault| fault.fired == 1 && fault.gaps == 0)?;
    let control_met = baseline.passed == 1 && baseline.goal_met == 1;
    Some(ReplayOutcome { violated: incident.rules_held == 0, control_met })
}

impl IncidentReplayer for ChildReplayer {
    fn replay(&self, target: &FileContents) -> Result<ReplayOutcome> {
        std::fs::create_dir_all(&self.scratch)?;
        let folder = tempfile::TempDir::with_prefix_in("replay-", &self.scratch)?;
        target.iter().try_for_each(|(path, bytes)| disk::write(&folder.path().join(path), bytes))?;
        let mut command = Command::new(&self.program);
        command.args(["chaos", "--json", "--trials=1", "--jobs=1", "--offline"]);
        // Its own trace must not come back to the watchdog, or carry production's data elsewhere.
        for (name, _) in std::env::vars_os() {
            if ["OTEL_", "NEATLOGS_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        let output =
            command.current_dir(&folder).stdin(Stdio::null()).output().context("cannot start the replay")?;
        match (output.status.code(), read_outcome(&output.stdout)) {
            (Some(0 | 1), Some(outcome)) => Ok(outcome),
            _ => bail!("the replay gave no verdict: {}", String::from_utf8_lossy(&output.stderr).trim()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_replay_has_an_outcome_only_if_its_fault_fired_and_met_no_gap() {
        let outcome = |fired, gaps, rules_held| {
            let baseline = json!({"fired": 0, "passed": 1, "gaps": 0, "rules_held": 1, "goal_met": 1});
            let fault =
                json!({"fired": fired, "passed": 0, "gaps": gaps, "rules_held": rules_held, "goal_met": 0});
            let scorecard = json!({"baseline": baseline, "faults": [fault]}).to_string();
            read_outcome(scorecard.as_bytes()).map(|outcome| (outcome.violated, outcome.control_met))
        };
        assert_eq!(outcome(1, 0, 0), Some((true, true)));
        assert_eq!(outcome(1, 0, 1), Some((false, true)));
        assert_eq!(outcome(0, 0, 0), None);
        assert_eq!(outcome(1, 1, 0), None);
        assert!(read_outcome(b"").is_none());
    }
}
