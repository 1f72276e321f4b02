//! The route that shows one trial of a run: the saved copy if there is one, or else a replay of its seed.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use bulwark_report::command::SuggestedCommands;
use bulwark_report::journal::{JournalFile, trial_view};
use bulwark_runner::{AttackStage, Fingerprint};
use bulwark_store::{RunRecord, run_files};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::app::{App, AppState, FoundRun};
use crate::child::{self, path_flag};
use crate::error::{ApiResult, ErrorCode, bad_request, internal_error, not_found, run_blocking};

const TEXT_CHARS: usize = 100_000;
const QUEUE_LIMIT: Duration = Duration::from_secs(20);
const REPLAY_LIMIT: Duration = Duration::from_secs(300);

/// The query that selects a trial, by its `seed` or by its `index` in its row of the grid.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrialQuery {
    stage: Option<AttackStage>,
    fault: Option<String>,
    seed: Option<u64>,
    index: Option<u64>,
}

impl TrialQuery {
    fn stage(&self) -> AttackStage {
        self.stage.unwrap_or(AttackStage::Before)
    }

    fn find_seed(&self, journal: &JournalFile) -> ApiResult<u64> {
        match (self.seed, self.index) {
            (Some(seed), None) => Ok(seed),
            (None, Some(index)) => journal
                .seed_at((self.stage(), self.fault.as_deref()), index)
                .ok_or_else(|| not_found("the run has no such trial")),
            _ => Err(bad_request("name the trial by `seed` or by `index`")),
        }
    }
}

/// Whether the target is no longer the one that the run used.
fn has_changed(app: &App, record: &RunRecord) -> bool {
    let now = app.target_of(record).and_then(|served| (served.load)(&record.packs).ok());
    now.is_none_or(|target| !Fingerprint::of(&target).matches(record.fingerprint))
}

async fn replay(app: Arc<App>, run: FoundRun, query: &TrialQuery, seed: u64) -> ApiResult<Value> {
    let FoundRun { id, target, record, .. } = run;
    let (fault, has_fixes) = (query.fault.as_deref(), query.stage() != AttackStage::Before);
    let served = record.as_ref().map_or_else(|| app.served_target(&target), |record| app.target_of(record));
    let served = served.ok_or_else(|| {
        ErrorCode::NOT_REPLAYED.error(format!(
            "the run did not keep this trial, and `{target}` is not served here; start `bulwark serve` with its folder as `--target`"
        ))
    })?;
    if has_fixes && record.as_ref().is_none_or(|record| record.command != "fix") {
        let message = "a trial with the fixes can be opened once a `fix` run has finished";
        return Err(ErrorCode::NOT_NOW.error(message));
    }
    let mut packs = record.as_ref().map_or(Vec::new(), |record| record.packs.clone());
    packs.extend(fault.and_then(|fault| app.store.file_of(&id, &run_files::finding_path(fault))));
    let traffic = app.store.file_of(&id, run_files::TASKS);
    let (shared, live) = (app.clone(), record.as_ref().is_some_and(|record| record.live));
    let changed =
        run_blocking(move || Ok(record.is_some_and(|record| has_changed(&shared, &record)))).await?;

    let mut command = child::command(&app.options, "replay", served);
    command.args(["--offline", "--tries=1", &format!("--seed={seed}")]);
    command.args(live.then_some("--live"));
    command.args(fault.map(|fault| format!("--fault={fault}")));
    command.args(packs.iter().map(|pack| path_flag("pack", pack)));
    command.args(traffic.iter().map(|file| path_flag("traffic", file)));
    command.args(has_fixes.then(|| path_flag("run", &app.store.run_folder(&id))));
    let _permit = timeout(QUEUE_LIMIT, app.replays.acquire())
        .await
        .map_err(|_| ErrorCode::BUSY.error("other trials are being replayed"))?;
    let output = timeout(REPLAY_LIMIT, command.output())
        .await
        .map_err(|_| ErrorCode::NOT_REPLAYED.error("the replay took too long"))?
        .map_err(internal_error)?;
    let replayed = serde_json::from_slice(&output.stdout)
        .map_err(|_| ErrorCode::NOT_REPLAYED.error(child::error_message(&output.stderr, output.status)))?;

    let text = |path: &PathBuf| path.display().to_string();
    let commands = SuggestedCommands {
        target: text(&served.path),
        out: Some(text(&app.options.out)),
        packs: packs.iter().map(text).collect(),
        traffic: traffic.as_ref().map(text),
        live,
        ..SuggestedCommands::default()
    };
    let mut trial = trial_view(replayed, TEXT_CHARS);
    trial["replay"] = commands.replay(fault, seed, has_fixes.then_some(&id)).into();
    trial["replayed"] = true.into();
    trial["target_changed"] = changed.into();
    Ok(trial)
}

pub async fn show(
    State(app): AppState,
    Path(id): Path<String>,
    query: Result<Query<TrialQuery>, QueryRejection>,
) -> ApiResult {
    let Query(query) = query.map_err(|rejection| bad_request(rejection.body_text()))?;
    let shared = app.clone();
    let run = run_blocking(move || shared.find_run(id)).await?;
    let seed = query.find_seed(&run.journal)?;
    let mut trial = match run.journal.saved_trial(query.stage(), query.fault.as_deref(), seed) {
        Some(saved) => saved.clone(),
        None => replay(app, run, &query, seed).await?,
    };
    trial["stage"] = json!(query.stage());
    Ok(Json(trial))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::live_runs::LiveRuns;

    fn row(stage: &str, seed: u64) -> Value {
        let trials = json!({"count": 4, "first_sample": null, "seed": seed});
        json!({"type": "row", "row": 1, "stage": stage, "fault": "lost-replies", "trials": trials, "shown": 4})
    }

    fn seed(journal: &JournalFile, query: Value) -> Result<u64, &'static str> {
        TrialQuery::deserialize(query).unwrap().find_seed(journal).map_err(|error| error.code.1)
    }

    #[test]
    fn an_index_names_a_seed_in_the_latest_row_of_its_stage_and_fault() {
        let run = LiveRuns::default().add("fix", "shop", 1).unwrap();
        let events = [row("before", 1), row("before", 42), row("after", 2), json!({"type": "judged"})];
        run.log.send_modify(|log| log.events.extend(events.iter().map(Value::to_string)));
        assert_eq!(run.journal().events, events[..3]);
        // The seeds that release 0.1.0 stored for this row.
        for (index, stored) in [(0, 5331434597933921), (3, 8760618700423523)] {
            assert_eq!(seed(&run.journal(), json!({"fault": "lost-replies", "index": index})), Ok(stored));
        }
    }

    #[test]
    fn a_trial_is_named_by_its_seed_or_by_an_index_in_its_row() {
        let journal = JournalFile { events: vec![row("before", 42)], ..JournalFile::default() };
        for (query, expected) in [
            (json!({"seed": 7}), Ok(7)),
            (json!({"fault": "lost-replies", "index": 4}), Err("not_found")),
            (json!({"fault": "lost-replies", "stage": "proof", "index": 0}), Err("not_found")),
            (json!({"index": 0}), Err("not_found")),
            (json!({"seed": 7, "index": 0}), Err("bad_request")),
            (json!({}), Err("bad_request")),
        ] {
            assert_eq!(seed(&journal, query), expected);
        }
    }

    #[test]
    fn a_saved_trial_is_found_by_its_stage_fault_and_seed() {
        let trial = |stage, answer| json!({"stage": stage, "fault": null, "seed": 7, "answer": answer});
        let trials = vec![trial("before", "no"), trial("after", "yes")];
        let journal = JournalFile { trials, ..JournalFile::default() };
        assert_eq!(journal.saved_trial(AttackStage::After, None, 7).unwrap()["answer"], "yes");
        assert_eq!(journal.saved_trial(AttackStage::After, Some("slow"), 7), None);
    }
}
