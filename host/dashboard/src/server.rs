//! Listens, and routes each request.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::Result;
use axum::extract::{DefaultBodyLimit, State};
use axum::response::Html;
use axum::routing::{get, post};
use axum::{Router, middleware};
use bulwark_common::limits::MAX_API_REQUEST_BYTES;
use bulwark_common::{InputError, SCHEMA};
use bulwark_report::listing::FaultListing;
use bulwark_report::web;
use bulwark_store::Store;
use serde_json::json;
use tokio::sync::Semaphore;

use crate::app::{App, AppState};
use crate::error::{ApiResult, ErrorCode, not_found, run_blocking, scrubbed_json, with_hint};
use crate::limits::MAX_EVENT_STREAMS;
use crate::{DashboardOptions, ServedTarget, access, cases, runs, trial};

const MAX_CONCURRENT_REPLAYS: usize = 2;

async fn targets(State(app): AppState) -> ApiResult {
    run_blocking(move || {
        let DashboardOptions { is_public, max_trials, model, targets, .. } = &app.options;
        let describe = |served: &ServedTarget| match (served.load)(&[]) {
            Ok(target) => json!({
                "name": served.name(),
                "hermetic": target.is_component(),
                "rules": Vec::from_iter(target.rules.iter().map(|rule| &rule.says)),
                "faults": FaultListing::new(&target, true, false).faults,
            }),
            Err(_) if *is_public => json!({"name": served.name(), "error": "It is being changed. Try again later."}),
            Err(error) => json!({"name": served.name(), "error": with_hint(&error)}),
        };
        let targets = Vec::from_iter(targets.iter().map(describe));
        Ok(scrubbed_json(json!({
            "schema": SCHEMA, "public": is_public, "max_trials": max_trials, "model": model, "targets": targets,
        })))
    })
    .await
}

fn router(app: Arc<App>) -> Router {
    Router::new()
        .route("/", get(async |State(app): AppState| Html(web::dashboard(app.options.is_public))))
        .route("/api/targets", get(targets))
        .route("/api/runs", get(runs::list).post(runs::start))
        .route("/api/runs/{id}", get(runs::show))
        .route("/api/runs/{id}/events", get(runs::events))
        .route("/api/runs/{id}/cancel", post(runs::cancel))
        .route("/api/runs/{id}/trial", get(trial::show))
        .route("/api/cases", get(cases::list))
        .route("/api/cases/{id}", get(cases::show))
        .fallback(async || not_found("there is no such route"))
        .method_not_allowed_fallback(async || {
            ErrorCode::WRONG_METHOD.error("this route does not take that method")
        })
        .layer(DefaultBodyLimit::max(MAX_API_REQUEST_BYTES))
        .layer(middleware::from_fn_with_state(app.clone(), access::check_access))
        .with_state(app)
}

/// Serves the dashboard until the process ends. Calls `ready` with the address once it is listening.
pub fn serve(options: DashboardOptions, ready: impl FnOnce(SocketAddr)) -> Result<()> {
    access::check_exposure(&options)?;
    let (store, address) = (Store::create(&options.out)?, options.address);
    let listener = TcpListener::bind(address).map_err(|error| {
        InputError::new(format!("cannot listen on {address}: {error}"))
            .hint("choose another port with `--port`")
    })?;
    listener.set_nonblocking(true)?;
    ready(listener.local_addr()?);
    let replays = Semaphore::new(MAX_CONCURRENT_REPLAYS);
    let streams = Arc::new(Semaphore::new(MAX_EVENT_STREAMS));
    let router = router(Arc::new(App { options, store, runs: Default::default(), replays, streams }));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { Ok(axum::serve(tokio::net::TcpListener::from_std(listener)?, router).await?) })
}
