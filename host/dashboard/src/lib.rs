//! The dashboard and its API. Each run is a child process, so that one can be cancelled at once,
//! and cannot take the server down.

mod access;
mod cases;
mod child;
mod error;
pub mod limits;
mod live_runs;
mod run_request;
mod runs;
mod trial;

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use axum::extract::{DefaultBodyLimit, State};
use axum::response::Html;
use axum::routing::{get, post};
use axum::{Router, middleware};
use bulwark_common::limits::MAX_API_REQUEST_BYTES;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::Target;
use bulwark_report::listing::FaultListing;
use bulwark_report::web;
use bulwark_store::Store;
use serde_json::json;
use tokio::sync::Semaphore;

use self::error::{ApiErrorCode, ApiResult, run_blocking, scrubbed_json};
use self::live_runs::LiveRuns;
use crate::limits::MAX_EVENT_STREAMS;

pub const TOKEN_VARIABLE: &str = "BULWARK_SERVE_TOKEN";
const MAX_CONCURRENT_REPLAYS: usize = 2;

/// Loads a target as it is now, with these packs as well as its own.
pub type TargetLoader = Box<dyn Fn(&[PathBuf]) -> Result<Arc<Target>> + Send + Sync>;

pub struct ServedTarget {
    pub name: String,
    /// The value to pass as `--target`.
    pub path: PathBuf,
    pub load: TargetLoader,
}

pub struct DashboardOptions {
    pub address: SocketAddr,
    pub token: Option<String>,
    /// The origins at which a reverse proxy serves the dashboard.
    pub origins: Vec<String>,
    /// Other sites whose pages may call the API.
    pub cors: Vec<String>,
    pub is_public: bool,
    pub max_trials: u64,
    pub max_runs: usize,
    pub targets: Vec<ServedTarget>,
    /// The model that a `fix` run may use as its fixer.
    pub model: Option<String>,
    pub out: PathBuf,
    /// The path of the Bulwark executable.
    pub program: PathBuf,
}

struct App {
    settings: DashboardOptions,
    store: Store,
    runs: LiveRuns,
    replays: Semaphore,
    streams: Arc<Semaphore>,
}

type AppState = State<Arc<App>>;

impl App {
    fn served_target(&self, name: &str) -> Option<&ServedTarget> {
        self.settings.targets.iter().find(|served| served.name == name)
    }
}

async fn targets(State(app): AppState) -> ApiResult {
    run_blocking(move || {
        let DashboardOptions { is_public, max_trials, model, targets, .. } = &app.settings;
        let describe = |served: &ServedTarget| match (served.load)(&[]) {
            Ok(target) => json!({
                "name": served.name,
                "hermetic": target.is_repeatable(),
                "rules": Vec::from_iter(target.rules.iter().map(|rule| &rule.says)),
                "faults": FaultListing::new(&target, true, false).faults,
            }),
            Err(error) => json!({"name": served.name, "error": format!("{error:#}")}),
        };
        let targets = Vec::from_iter(targets.iter().map(describe));
        Ok(scrubbed_json(json!({"schema": SCHEMA, "public": is_public, "max_trials": max_trials, "model": model, "targets": targets})))
    })
    .await
}

fn router(app: Arc<App>) -> Router {
    Router::new()
        .route("/", get(async || Html(web::page(None))))
        .route("/api/targets", get(targets))
        .route("/api/runs", get(runs::list).post(runs::start))
        .route("/api/runs/{id}", get(runs::show))
        .route("/api/runs/{id}/events", get(runs::events))
        .route("/api/runs/{id}/cancel", post(runs::cancel))
        .route("/api/runs/{id}/trial", get(trial::show))
        .route("/api/cases", get(cases::list))
        .route("/api/cases/{id}", get(cases::show))
        .fallback(async || ApiErrorCode::NOT_FOUND.with_message("there is no such route"))
        .method_not_allowed_fallback(async || {
            ApiErrorCode::WRONG_METHOD.with_message("this route does not take that method")
        })
        .layer(DefaultBodyLimit::max(MAX_API_REQUEST_BYTES))
        .layer(middleware::from_fn_with_state(app.clone(), access::check_access))
        .with_state(app)
}

/// Serves the dashboard until the process ends. Calls `ready` with the address once it is listening.
pub fn serve(settings: DashboardOptions, ready: impl FnOnce(SocketAddr)) -> Result<()> {
    access::check_exposure(&settings)?;
    let (store, address) = (Store::create(&settings.out)?, settings.address);
    let listener = TcpListener::bind(address).map_err(|error| {
        InputError::new(format!("cannot listen on {address}: {error}"))
            .hint("choose another port with `--port`")
    })?;
    listener.set_nonblocking(true)?;
    ready(listener.local_addr()?);
    let app = App {
        settings,
        store,
        runs: LiveRuns::default(),
        replays: Semaphore::new(MAX_CONCURRENT_REPLAYS),
        streams: Arc::new(Semaphore::new(MAX_EVENT_STREAMS)),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(async {
        axum::serve(tokio::net::TcpListener::from_std(listener)?, router(app.into())).await
    })?)
}
