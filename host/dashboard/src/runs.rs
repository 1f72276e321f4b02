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
use bulwark_store::{Listed, RunRecord};
use futures::stream;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::live::Log;
use crate::order::Order;
use crate::refusal::{Code, Reply, blocking, failed};
use crate::{App, Shared, admission, child};

const RUNS_LISTED: usize = 1_000;

impl App {
    /// Lists the stored runs of the targets that this server was started with, newest first.
    fn stored_runs(&self) -> impl Iterator<Item = Listed> {
        self.store.list(drop).filter(|run| self.served(&run.target).is_some()).take(RUNS_LISTED)
    }

    pub fn stored(&self, id: &str) -> Reply<Option<RunRecord>> {
        Ok(self.store.record(id).map_err(failed)?.filter(|record| self.served(&record.target).is_some()))
    }

    /// Returns a stored run in full, or else the summary of an unsaved run that this server started.
    pub async fn view(self: &Arc<Self>, id: &str) -> Reply<Value> {
        let (app, live) = (self.clone(), self.runs.get(id).map(|run| run.summary()));
        match self.stored(id)? {
            Some(record) => {
                blocking(move || bulwark_report::view::stored(&app.store, &record).map_err(failed)).await
            }
            None => live.ok_or_else(|| Code::NOT_FOUND.because("there is no such run")),
        }
    }
}

pub async fn list(State(app): Shared) -> Reply {
    blocking(move || {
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

pub async fn show(State(app): Shared, Path(id): Path<String>) -> Reply {
    app.view(&id).await.map(Json)
}

/// Builds the "busy" response, which names the stored run that is most like the requested one.
fn busy(app: &App, order: &Order) -> Response {
    let recorded =
        app.stored_runs().min_by_key(|run| (run.target != order.target, run.command != order.command()));
    Code::BUSY
        .because("as many runs are under way as `--max-runs` allows")
        .with(json!({"recorded": recorded.map(|run| run.id)}))
}

pub async fn start(State(app): Shared, body: Result<Bytes, BytesRejection>) -> Reply<Response> {
    let order: Order = serde_json::from_slice(&body.map_err(|_| admission::too_large())?)
        .map_err(|error| Code::BAD_REQUEST.because(error))?;
    blocking(move || {
        let served = app
            .served(&order.target)
            .ok_or_else(|| Code::NOT_FOUND.because("the dashboard was not started with this target"))?;
        let target = (served.load)(&[]).map_err(|error| Code::BAD_REQUEST.because(format!("{error:#}")))?;
        let arguments = order.arguments(&app.settings, &target)?;
        let Some(run) = app.runs.add(order.command(), &served.name, app.settings.max_runs) else {
            return Ok(busy(&app, &order));
        };
        let mut command = child::command(&app.settings, order.command(), served);
        // The child exits when its stdin closes, so it cannot outlive the server.
        match command.args(arguments).arg(format!("--feed={}", run.id.name)).stdin(Stdio::piped()).spawn() {
            Ok(child) => drop(tokio::spawn(run.clone().follow(app.clone(), child))),
            Err(error) => run.end("failed", Some(format!("cannot start Bulwark: {error}"))),
        }
        let mut summary = run.summary();
        summary["ticket"] = run.ticket.as_str().into();
        Ok((StatusCode::CREATED, Json(summary)).into_response())
    })
    .await
}

pub async fn cancel(
    State(app): Shared,
    Path(id): Path<String>,
    body: Result<Bytes, BytesRejection>,
) -> Reply {
    let run = app
        .runs
        .get(&id)
        .ok_or_else(|| Code::NOT_FOUND.because("this dashboard did not start such a run"))?;
    let shown: Value = serde_json::from_slice(&body.map_err(|_| admission::too_large())?).unwrap_or_default();
    if app.settings.is_public && shown["ticket"].as_str().map(Digest::of) != Some(Digest::of(&run.ticket)) {
        return Err(
            Code::NOT_YOURS.because("only whoever started a public run can cancel it, with its `ticket`")
        );
    }
    run.cancel.notify_one();
    let _ = run.log.subscribe().wait_for(|log| log.end.is_some()).await;
    Ok(Json(run.summary()))
}

/// Builds an event log from the store, for a run that is not in this server's memory.
async fn stored_log(app: &Arc<App>, id: &str) -> Reply<watch::Receiver<Log>> {
    let (view, end) = (app.view(id).await?, json!({"type": "ended", "status": "finished", "cause": null}));
    let events =
        view["events"].as_array().into_iter().flatten().chain([&end]).map(Value::to_string).collect();
    Ok(watch::channel(Log { events, end: Some(end) }).1)
}

pub async fn events(State(app): Shared, Path(id): Path<String>, headers: HeaderMap) -> Reply<Response> {
    let permit = app
        .streams
        .clone()
        .try_acquire_owned()
        .map_err(|_| Code::BUSY.because("too many event streams are open"))?;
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
