//! The dashboard and its API. Each run is a child process, so that one can be cancelled at once,
//! and cannot take the server down.

mod admission;
mod cases;
mod child;
mod live;
mod order;
mod refusal;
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
use bulwark_common::limits::{MAX_API_REQUEST_BYTES, MAX_EVENT_STREAMS};
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::Target;
use bulwark_report::listing::FaultListing;
use bulwark_report::web;
use bulwark_store::Store;
use serde_json::json;
use tokio::sync::Semaphore;

use self::live::Runs;
use self::refusal::{Code, Reply, blocking, scrubbed};

pub const TOKEN_VARIABLE: &str = "BULWARK_SERVE_TOKEN";
const REPLAYS_AT_ONCE: usize = 2;

/// Loads a target as it is now, with these packs as well as its own.
pub type Loader = Box<dyn Fn(&[PathBuf]) -> Result<Arc<Target>> + Send + Sync>;

pub struct Served {
    pub name: String,
    /// The value to pass as `--target`.
    pub path: PathBuf,
    pub load: Loader,
}

pub struct Settings {
    pub address: SocketAddr,
    pub token: Option<String>,
    /// The origins at which a reverse proxy serves the dashboard.
    pub origins: Vec<String>,
    /// Other sites whose pages may call the API.
    pub cors: Vec<String>,
    pub is_public: bool,
    pub max_trials: u64,
    pub max_runs: usize,
    pub targets: Vec<Served>,
    /// The model that a `fix` run may use as its fixer.
    pub model: Option<String>,
    pub out: PathBuf,
    /// The path of the Bulwark executable.
    pub program: PathBuf,
}

struct App {
    settings: Settings,
    store: Store,
    runs: Runs,
    replays: Semaphore,
    streams: Arc<Semaphore>,
}

type Shared = State<Arc<App>>;

impl App {
    fn served(&self, name: &str) -> Option<&Served> {
        self.settings.targets.iter().find(|served| served.name == name)
    }
}

async fn targets(State(app): Shared) -> Reply {
    blocking(move || {
        let Settings { is_public, max_trials, model, targets, .. } = &app.settings;
        let describe = |served: &Served| match (served.load)(&[]) {
            Ok(target) => json!({
                "name": served.name,
                "hermetic": target.is_repeatable(),
                "rules": Vec::from_iter(target.rules.iter().map(|rule| &rule.says)),
                "faults": FaultListing::new(&target, true, false).faults,
            }),
            Err(error) => json!({"name": served.name, "error": format!("{error:#}")}),
        };
        let targets = Vec::from_iter(targets.iter().map(describe));
        Ok(scrubbed(json!({"schema": SCHEMA, "public": is_public, "max_trials": max_trials, "model": model, "targets": targets})))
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
        .fallback(async || Code::NOT_FOUND.because("there is no such route"))
        .method_not_allowed_fallback(async || {
            Code::WRONG_METHOD.because("this route does not take that method")
        })
        .layer(DefaultBodyLimit::max(MAX_API_REQUEST_BYTES))
        .layer(middleware::from_fn_with_state(app.clone(), admission::admit))
        .with_state(app)
}

/// Serves the dashboard until the process ends. Calls `ready` with the address once it is listening.
pub fn serve(settings: Settings, ready: impl FnOnce(SocketAddr)) -> Result<()> {
    admission::check_exposure(&settings)?;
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
        runs: Runs::default(),
        replays: Semaphore::new(REPLAYS_AT_ONCE),
        streams: Arc::new(Semaphore::new(MAX_EVENT_STREAMS)),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(async {
        axum::serve(tokio::net::TcpListener::from_std(listener)?, router(app.into())).await
    })?)
}
