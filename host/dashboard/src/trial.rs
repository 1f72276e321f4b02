//! The route that shows one trial of a run: the saved copy if there is one, or else a replay of its seed.

use std::path::{Path as FilePath, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use bulwark_report::command::SuggestedCommands;
use bulwark_report::view;
use bulwark_runner::fingerprint::Fingerprint;
use bulwark_runner::schedule::{AttackStage, SeedSchedule};
use bulwark_store::run_files;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::child::{self, path_flag};
use crate::error::{ApiErrorCode, ApiResult, internal_error, run_blocking};
use crate::{App, AppState};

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

fn seed_at(app: &App, run: &Value, stage: AttackStage, fault: Option<&str>, index: u64) -> Option<u64> {
    let logged: Option<Vec<Value>> =
        app.runs.get(run["id"].as_str()?).filter(|_| run["events"].is_null()).map(|live| {
            let log = live.log.borrow();
            log.events
                .iter()
                .filter(|line| line.contains("\"stage\""))
                .filter_map(|line| serde_json::from_str(line).ok())
                .collect()
        });
    let is_it = |event: &&Value| {
        event["type"] == "row" && event["stage"] == json!(stage) && event["fault"] == json!(fault)
    };
    let row = logged.as_ref().or(run["events"].as_array())?.iter().rfind(is_it)?;
    let schedule = SeedSchedule::deserialize(&row["trials"]).ok().filter(|row| index < row.trials.count)?;
    schedule.seeds(fault, index..index + 1).pop()
}

async fn replay(
    app: &Arc<App>,
    run: &Value,
    fault: Option<&str>,
    seed: u64,
    has_fixes: bool,
) -> ApiResult<Value> {
    let [id, target] = ["id", "target"].map(|name| run[name].as_str().unwrap_or_default());
    let (served, record) = (
        app.served_target(target).ok_or_else(|| internal_error("the run is of no target"))?,
        app.stored_record(id)?,
    );
    if has_fixes && record.as_ref().is_none_or(|record| record.command != "fix") {
        return Err(ApiErrorCode::NOT_NOW
            .with_message("a trial with the fixes can be opened once a `fix` run has finished"));
    }
    let (own, name) = (app.clone(), target.to_owned());
    let then = record.as_ref().map(|record| (record.fingerprint, record.packs.clone()));
    let has_changed = run_blocking(move || {
        let is_same = |(then, packs): &(Fingerprint, Vec<PathBuf>)| {
            let now = own.served_target(&name).and_then(|served| (served.load)(packs).ok());
            now.is_some_and(|target| Fingerprint::of(&target).matches(*then))
        };
        Ok(then.is_some_and(|then| !is_same(&then)))
    })
    .await?;
    let own_pack = fault.and_then(|fault| app.store.file_of(id, &run_files::finding_path(fault)));
    let packs: Vec<PathBuf> = record.into_iter().flat_map(|record| record.packs).chain(own_pack).collect();
    let traffic = app.store.file_of(id, run_files::TASKS);

    let mut command = child::command(&app.settings, "replay", served);
    command
        .args(["--offline", "--tries=1", &format!("--seed={seed}")])
        .args(fault.map(|fault| format!("--fault={fault}")));
    command
        .args(packs.iter().map(|pack| path_flag("pack", pack)))
        .args(traffic.iter().map(|file| path_flag("traffic", file)));
    command.args(has_fixes.then(|| path_flag("run", &app.store.run_folder(id))));
    let _permit = timeout(QUEUE_LIMIT, app.replays.acquire())
        .await
        .map_err(|_| ApiErrorCode::BUSY.with_message("other trials are being replayed"))?;
    let output = timeout(REPLAY_LIMIT, command.output())
        .await
        .map_err(|_| ApiErrorCode::NOT_REPLAYED.with_message("the replay took too long"))?
        .map_err(internal_error)?;
    let replayed = serde_json::from_slice(&output.stdout)
        .map_err(|_| ApiErrorCode::NOT_REPLAYED.with_message(child::error_message(&output.stderr)))?;

    let text = |path: &FilePath| path.to_string_lossy().into_owned();
    let commands = SuggestedCommands {
        target: text(&served.path),
        out: Some(text(&app.settings.out)),
        packs: Vec::new(),
        traffic: traffic.as_deref().map(text),
    };
    let mut trial = view::trial(replayed, TEXT_CHARS);
    trial["replay"] = commands.with_packs(&packs).replay(fault, seed, has_fixes.then_some(id)).into();
    trial["replayed"] = true.into();
    trial["target_changed"] = has_changed.into();
    Ok(trial)
}

pub async fn show(
    State(app): AppState,
    Path(id): Path<String>,
    query: Result<Query<TrialQuery>, QueryRejection>,
) -> ApiResult {
    let Query(query) =
        query.map_err(|rejection| ApiErrorCode::BAD_REQUEST.with_message(rejection.body_text()))?;
    let (run, stage, fault) =
        (app.view(&id).await?, query.stage.unwrap_or(AttackStage::Before), query.fault.as_deref());
    let seed = match (query.seed, query.index) {
        (Some(seed), None) => seed,
        (None, Some(index)) => seed_at(&app, &run, stage, fault, index)
            .ok_or_else(|| ApiErrorCode::NOT_FOUND.with_message("the run has no such trial"))?,
        _ => return Err(ApiErrorCode::BAD_REQUEST.with_message("name the trial by `seed` or by `index`")),
    };
    let is_it = |kept: &&Value| {
        kept["seed"] == seed && kept["fault"] == json!(fault) && kept["stage"] == json!(stage)
    };
    let mut trial = match run["trials"].as_array().and_then(|kept| kept.iter().find(is_it)) {
        Some(kept) => kept.clone(),
        None => replay(&app, &run, fault, seed, stage != AttackStage::Before).await?,
    };
    trial["stage"] = json!(stage);
    Ok(Json(trial))
}
