//! The route that shows one trial of a run: the saved copy if there is one, or else a replay of its seed.

use std::path::{Path as FilePath, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use bulwark_report::command::Commands;
use bulwark_report::view;
use bulwark_runner::fingerprint::Fingerprint;
use bulwark_runner::schedule::{Schedule, Stage};
use bulwark_store::run_files;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::child::{self, flag};
use crate::refusal::{Code, Reply, blocking, failed};
use crate::{App, Shared};

const TEXT_CHARS: usize = 100_000;
const QUEUE_LIMIT: Duration = Duration::from_secs(20);
const REPLAY_LIMIT: Duration = Duration::from_secs(300);

/// The query that selects a trial, by its `seed` or by its `index` in its row of the grid.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Asked {
    stage: Option<Stage>,
    fault: Option<String>,
    seed: Option<u64>,
    index: Option<u64>,
}

fn seed_at(app: &App, run: &Value, stage: Stage, fault: Option<&str>, index: u64) -> Option<u64> {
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
    let schedule = Schedule::deserialize(&row["trials"]).ok().filter(|row| index < row.trials.count)?;
    schedule.seeds(fault, index..index + 1).pop()
}

async fn replay(
    app: &Arc<App>,
    run: &Value,
    fault: Option<&str>,
    seed: u64,
    has_fixes: bool,
) -> Reply<Value> {
    let [id, target] = ["id", "target"].map(|name| run[name].as_str().unwrap_or_default());
    let (served, record) =
        (app.served(target).ok_or_else(|| failed("the run is of no target"))?, app.stored(id)?);
    if has_fixes && record.as_ref().is_none_or(|record| record.command != "fix") {
        return Err(
            Code::NOT_NOW.because("a trial with the fixes can be opened once a `fix` run has finished")
        );
    }
    let (own, name) = (app.clone(), target.to_owned());
    let then = record.as_ref().map(|record| (record.fingerprint, record.packs.clone()));
    let has_changed = blocking(move || {
        let is_same = |(then, packs): &(Fingerprint, Vec<PathBuf>)| {
            let now = own.served(&name).and_then(|served| (served.load)(packs).ok());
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
        .args(packs.iter().map(|pack| flag("pack", pack)))
        .args(traffic.iter().map(|file| flag("traffic", file)));
    command.args(has_fixes.then(|| flag("run", &app.store.run_folder(id))));
    let _turn = timeout(QUEUE_LIMIT, app.replays.acquire())
        .await
        .map_err(|_| Code::BUSY.because("other trials are being replayed"))?;
    let output = timeout(REPLAY_LIMIT, command.output())
        .await
        .map_err(|_| Code::NOT_REPLAYED.because("the replay took too long"))?
        .map_err(failed)?;
    let played = serde_json::from_slice(&output.stdout)
        .map_err(|_| Code::NOT_REPLAYED.because(child::complaint(&output.stderr)))?;

    let text = |path: &FilePath| path.to_string_lossy().into_owned();
    let commands = Commands {
        target: text(&served.path),
        out: Some(text(&app.settings.out)),
        packs: Vec::new(),
        traffic: traffic.as_deref().map(text),
    };
    let mut trial = view::trial(played, TEXT_CHARS);
    trial["replay"] = commands.with_packs(&packs).replay(fault, seed, has_fixes.then_some(id)).into();
    trial["replayed"] = true.into();
    trial["target_changed"] = has_changed.into();
    Ok(trial)
}

pub async fn show(
    State(app): Shared,
    Path(id): Path<String>,
    asked: Result<Query<Asked>, QueryRejection>,
) -> Reply {
    let Query(asked) = asked.map_err(|rejection| Code::BAD_REQUEST.because(rejection.body_text()))?;
    let (run, stage, fault) =
        (app.view(&id).await?, asked.stage.unwrap_or(Stage::Before), asked.fault.as_deref());
    let seed = match (asked.seed, asked.index) {
        (Some(seed), None) => seed,
        (None, Some(index)) => seed_at(&app, &run, stage, fault, index)
            .ok_or_else(|| Code::NOT_FOUND.because("the run has no such trial"))?,
        _ => return Err(Code::BAD_REQUEST.because("name the trial by `seed` or by `index`")),
    };
    let is_it = |kept: &&Value| {
        kept["seed"] == seed && kept["fault"] == json!(fault) && kept["stage"] == json!(stage)
    };
    let mut trial = match run["trials"].as_array().and_then(|kept| kept.iter().find(is_it)) {
        Some(kept) => kept.clone(),
        None => replay(&app, &run, fault, seed, stage != Stage::Before).await?,
    };
    trial["stage"] = json!(stage);
    Ok(Json(trial))
}
