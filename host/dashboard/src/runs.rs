//! The routes under `/api/runs`.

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
use bulwark_store::{ListedRun, RunRecord};
use futures::stream;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::error::{ApiErrorCode, ApiResult, internal_error, run_blocking};
use crate::live_runs::EventLog;
use crate::run_request::RunRequest;
use crate::{App, AppState, access, child};

const RUNS_LISTED: usize = 1_000;

impl App {
    /// Lists the stored runs of the targets that this server was started with, newest first.
    fn stored_runs(&self) -> impl Iterator<Item = ListedRun> {
        self.store.list(drop).filter(|run| self.served_target(&run.target).is_some()).take(RUNS_LISTED)
    }

    pub fn stored_record(&self, id: &str) -> ApiResult<Option<RunRecord>> {
        Ok(self
            .store
            .record(id)
            .map_err(internal_error)?
            .filter(|record| self.served_target(&record.target).is_some()))
    }

    /// Returns a stored run in full, or else the summary of an unsaved run that this server started.
    pub async fn view(self: &Arc<Self>, id: &str) -> ApiResult<Value> {
        let (app, live) = (self.clone(), self.runs.get(id).map(|run| run.summary()));
        match self.stored_record(id)? {
            Some(record) => {
                run_blocking(move || {
                    bulwark_report::view::stored(&app.store, &record).map_err(internal_error)
                })
                .await
            }
            None => live.ok_or_else(|| ApiErrorCode::NOT_FOUND.with_message("there is no such run")),
        }
    }
}

pub async fn list(State(app): AppState) -> ApiResult {
    run_blocking(move || {
        let stored: Vec<_> = app.stored_runs().collect();
        let unsaved: Vec<_> = app
            .runs
            .all()
            .iter()
            .rev()
            .filter(|run| run.is_running() && stored.iter().all(|saved| saved.id != run.id.name))
            .map(|run| run.summary())
            .collect();
        Ok(Json(json!({"schema": SCHEMA, "running": unsaved, "runs": stored})))
    })
    .await
}

pub async fn show(State(app): AppState, Path(id): Path<String>) -> ApiResult {
    app.view(&id).await.map(Json)
}

/// Builds the "busy" response, which names the stored run that is most like the requested one.
fn busy_response(app: &App, request: &RunRequest) -> Response {
    let recorded =
        app.stored_runs().min_by_key(|run| (run.target != request.target, run.command != request.command()));
    ApiErrorCode::BUSY
        .with_message("as many runs are under way as `--max-runs` allows")
        .into_response_with(json!({"recorded": recorded.map(|run| run.id)}))
}

pub async fn start(State(app): AppState, body: Result<Bytes, BytesRejection>) -> ApiResult<Response> {
    let request: RunRequest = serde_json::from_slice(&body.map_err(|_| access::too_large())?)
        .map_err(|error| ApiErrorCode::BAD_REQUEST.with_message(error))?;
    run_blocking(move || {
        let served = app.served_target(&request.target).ok_or_else(|| {
            ApiErrorCode::NOT_FOUND.with_message("the dashboard was not started with this target")
        })?;
        let target = (served.load)(&[])
            .map_err(|error| ApiErrorCode::BAD_REQUEST.with_message(format!("{error:#}")))?;
        let arguments = request.arguments(&app.settings, &target)?;
        let Some(run) = app.runs.add(request.command(), &served.name, app.settings.max_runs) else {
            return Ok(busy_response(&app, &request));
        };
        let mut command = child::command(&app.settings, request.command(), served);
        // The child exits when its stdin closes, so it cannot outlive the server.
        match command.args(arguments).arg(format!("--feed={}", run.id.name)).stdin(Stdio::piped()).spawn() {
            Ok(child) => drop(tokio::spawn(run.clone().supervise(app.clone(), child))),
            Err(error) => run.end("failed", Some(format!("cannot start Bulwark: {error}"))),
        }
        let mut summary = run.summary();
        summary["ticket"] = run.cancel_token.as_str().into();
        Ok((StatusCode::CREATED, Json(summary)).into_response())
    })
    .await
}

pub async fn cancel(
    State(app): AppState,
    Path(id): Path<String>,
    body: Result<Bytes, BytesRejection>,
) -> ApiResult {
    let run = app
        .runs
        .get(&id)
        .ok_or_else(|| ApiErrorCode::NOT_FOUND.with_message("this dashboard did not start such a run"))?;
    let payload: Value = serde_json::from_slice(&body.map_err(|_| access::too_large())?).unwrap_or_default();
    if app.settings.is_public
        && payload["ticket"].as_str().map(Digest::of) != Some(Digest::of(&run.cancel_token))
    {
        return Err(ApiErrorCode::NOT_YOURS
            .with_message("only whoever started a public run can cancel it, with its `ticket`"));
    }
    run.cancel.notify_one();
    let _ = run.log.subscribe().wait_for(|log| log.end.is_some()).await;
    Ok(Json(run.summary()))
}

/// Builds an event log from the store, for a run that is not in this server's memory.
async fn stored_log(app: &Arc<App>, id: &str) -> ApiResult<watch::Receiver<EventLog>> {
    let (view, end) = (app.view(id).await?, json!({"type": "ended", "status": "finished", "cause": null}));
    let events =
        view["events"].as_array().into_iter().flatten().chain([&end]).map(Value::to_string).collect();
    Ok(watch::channel(EventLog { events, end: Some(end) }).1)
}

pub async fn events(State(app): AppState, Path(id): Path<String>, headers: HeaderMap) -> ApiResult<Response> {
    let permit = app
        .streams
        .clone()
        .try_acquire_owned()
        .map_err(|_| ApiErrorCode::BUSY.with_message("too many event streams are open"))?;
    let (log, last) = match app.runs.get(&id) {
        Some(run) => (
            run.log.subscribe(),
            headers.get("last-event-id").and_then(|last| last.to_str().ok()?.parse::<usize>().ok()),
        ),
        // Stored events are numbered differently from live ones, so ignore Last-Event-ID.
        None => (stored_log(&app, &id).await?, None),
    };
    let events = stream::unfold(
        (log, last.map_or(0, |last| last.saturating_add(1)), permit),
        |(mut log, next, permit)| async move {
            let data = log
                .wait_for(|log| log.events.len() > next || log.end.is_some())
                .await
                .ok()?
                .events
                .get(next)?
                .clone();
            Some((
                Ok::<_, Infallible>(Event::default().id(next.to_string()).data(data)),
                (log, next + 1, permit),
            ))
        },
    );
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}
