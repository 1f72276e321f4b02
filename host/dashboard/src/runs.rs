//! The routes under `/api/runs`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::process::Stdio;
use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use bulwark_common::SCHEMA;
use bulwark_common::seed::Digest;
use bulwark_report::view;
use bulwark_store::{ListedRun, RunStatus};
use futures::stream;
use serde_json::{Value, json};
use tokio::process::Child;
use tokio::sync::watch;

use crate::access::too_large;
use crate::app::{App, AppState};
use crate::error::{ApiResult, ErrorCode, bad_request, internal_error, not_found, run_blocking, with_hint};
use crate::live_runs::{EventLog, LiveRun};
use crate::run_request::RunRequest;
use crate::{ServedTarget, child};

const RUNS_LISTED: usize = 1_000;
const PUBLIC_RUNS_KEPT: usize = 50;

type Body = Result<Bytes, BytesRejection>;

/// Lists the stored runs that this server shows, newest first, and counts the others by their targets.
fn stored_runs(app: &App) -> (Vec<ListedRun>, BTreeMap<String, usize>) {
    let (is_shown, mut shown, mut left_out) = (app.shown_targets(), Vec::new(), BTreeMap::new());
    for run in app.store.list(drop) {
        if is_shown(&run.target) {
            shown.push(run);
        } else if !app.options.is_public {
            *left_out.entry(run.target).or_default() += 1;
        }
    }
    (shown, left_out)
}

pub async fn list(State(app): AppState) -> ApiResult {
    run_blocking(move || {
        // In this order, a run that ends meanwhile is in one list or in two, and never in none.
        let mut running: Vec<_> = app.runs.running().iter().map(|run| run.summary()).collect();
        let is_shown = app.shown_targets();
        let unfinished: Vec<_> = app.store.unfinished_runs().filter(|run| is_shown(&run.target)).collect();
        let (mut stored, left_out) = stored_runs(&app);
        running.retain(|run| stored.iter().all(|saved| saved.id != run.id));
        running.retain(|run| unfinished.iter().all(|ended| ended.id != run.id));
        let older = stored.len().saturating_sub(RUNS_LISTED);
        stored.truncate(RUNS_LISTED);
        let out = (!app.options.is_public).then(|| app.options.out.display().to_string());
        Ok(Json(json!({
            "schema": SCHEMA, "running": running, "runs": stored, "unfinished": unfinished,
            "left_out": left_out, "older": older, "out": out,
        })))
    })
    .await
}

/// Returns a stored run in full, or else the summary of one that is under way or was not stored.
pub async fn show(State(app): AppState, Path(id): Path<String>) -> ApiResult {
    run_blocking(move || {
        let summary = app.unsaved_run(&id);
        let Some(record) = app.stored_record(&id)? else {
            // A run that finished and is not in the store has been pruned.
            let summary = summary.filter(|run| run.status != RunStatus::Finished);
            return summary.map(|run| Json(json!(run))).ok_or_else(|| not_found("there is no such run"));
        };
        let files = app.store.files_of(&id, view::is_shown).map_err(internal_error)?;
        let mut run = view::run(&record, &files);
        run["served_as"] = app.target_of(&record).map(ServedTarget::name).into();
        Ok(Json(run))
    })
    .await
}

/// Builds the "busy" response, which names the runs under way, and the stored run most like the requested one.
fn busy_response(app: &App, request: &RunRequest) -> Response {
    let difference = |run: &ListedRun| (run.target != request.target, run.command != request.command());
    let recorded = stored_runs(app).0.into_iter().min_by_key(difference).map(|run| run.id);
    let running: Vec<_> = app.runs.running().iter().map(|run| run.summary()).collect();
    let message = match app.options.is_public {
        true => "the dashboard is busy with another run; try again in a few minutes",
        false => "as many runs are under way as `--max-runs` allows; wait for one to end, or cancel one",
    };
    ErrorCode::BUSY.error(message).into_response_with(json!({"recorded": recorded, "running": running}))
}

/// Follows a run to its end. A public dashboard then deletes its oldest runs.
async fn follow(app: Arc<App>, run: Arc<LiveRun>, child: Child) {
    run.supervise(child, &app.store, app.options.is_public).await;
    if app.options.is_public {
        tokio::task::spawn_blocking(move || {
            app.store.list(drop).skip(PUBLIC_RUNS_KEPT).for_each(|run| drop(app.store.remove(&run.id)))
        });
    }
}

pub async fn start(State(app): AppState, body: Body) -> ApiResult<Response> {
    let request: RunRequest = serde_json::from_slice(&body.map_err(|_| too_large())?).map_err(bad_request)?;
    run_blocking(move || {
        let served = app.served_target(&request.target);
        let served = served.ok_or_else(|| not_found("the dashboard was not started with this target"))?;
        let target = (served.load)(&[]).map_err(|error| bad_request(with_hint(&error)))?;
        let arguments = request.arguments(&app.options)?;
        for name in &request.faults {
            target.fault(name).map_err(|error| bad_request(error.message))?;
        }
        let Some(run) = app.runs.add(request.command(), &target.name, app.options.max_runs) else {
            return Ok(busy_response(&app, &request));
        };
        let mut command = child::command(&app.options, request.command(), served);
        // The child exits when its stdin closes, so it cannot outlive the server.
        match command.args(arguments).arg(format!("--feed={}", run.began.id)).stdin(Stdio::piped()).spawn() {
            Ok(child) => drop(tokio::spawn(follow(app.clone(), run.clone(), child))),
            Err(error) => run.end(RunStatus::Failed, Some(format!("cannot start Bulwark: {error}"))),
        }
        let mut summary = json!(run.summary());
        summary["ticket"] = run.ticket.as_str().into();
        Ok((StatusCode::CREATED, Json(summary)).into_response())
    })
    .await
}

pub async fn cancel(State(app): AppState, Path(id): Path<String>, body: Body) -> ApiResult {
    let run = app.runs.get(&id).ok_or_else(|| not_found("this dashboard did not start such a run"))?;
    let body: Value = serde_json::from_slice(&body.map_err(|_| too_large())?).unwrap_or_default();
    if app.options.is_public && body["ticket"].as_str().map(Digest::of) != Some(Digest::of(&run.ticket)) {
        let message = "only whoever started a public run can cancel it, with its `ticket`";
        return Err(ErrorCode::NOT_YOURS.error(message));
    }
    run.cancel.notify_one();
    let _ = run.log.subscribe().wait_for(EventLog::has_ended).await;
    Ok(Json(json!(run.summary())))
}

/// Builds an event log from the store, for a run that is not in this server's memory.
fn stored_log(app: &App, id: String) -> ApiResult<watch::Receiver<EventLog>> {
    let mut log = EventLog::default();
    if let Some(run) = app.unsaved_run(&id) {
        log.end(run.status, run.cause);
    } else {
        log.events = app.find_run(id)?.journal.events.iter().map(Value::to_string).collect();
        log.end(RunStatus::Finished, None);
    }
    Ok(watch::channel(log).1)
}

pub async fn events(State(app): AppState, Path(id): Path<String>, headers: HeaderMap) -> ApiResult<Response> {
    let permit = app.streams.clone().try_acquire_owned();
    let permit = permit.map_err(|_| ErrorCode::BUSY.error("too many event streams are open"))?;
    let last = headers.get("last-event-id").and_then(|last| last.to_str().ok()?.parse::<usize>().ok());
    let (log, first) = match app.runs.get(&id) {
        Some(run) => (run.log.subscribe(), last.map_or(0, |last| last.saturating_add(1))),
        // Stored events are numbered differently from live ones, so ignore Last-Event-ID.
        None => (run_blocking(move || stored_log(&app, id)).await?, 0),
    };
    let events = stream::unfold((log, first, permit), |(mut log, next, permit)| async move {
        let is_ready = |log: &EventLog| log.events.len() > next || log.has_ended();
        let data = log.wait_for(is_ready).await.ok()?.events.get(next)?.clone();
        let event = Event::default().id(next.to_string()).data(data);
        Some((Ok::<_, Infallible>(event), (log, next + 1, permit)))
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}
