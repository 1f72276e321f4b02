//! Runs that this server started. Their events are buffered here, and each client reads at its own pace.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bulwark_common::SCHEMA;
use bulwark_redact::hide_secrets;
use bulwark_store::RunId;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Child;
use tokio::sync::{Notify, watch};

use crate::{App, child};

/// How many ended runs stay in memory. A run that finished is also in the store.
const ENDED_RUNS_KEPT: usize = 20;
const PUBLIC_RUNS_KEPT: usize = 50;
const PUBLIC_TIME_LIMIT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct EventLog {
    /// The events so far, each as one line of JSON.
    pub events: Vec<String>,
    /// The final `ended` event. `None` while the run is in progress.
    pub end: Option<Value>,
}

pub struct LiveRun {
    pub id: RunId,
    pub target: String,
    /// A random token given to whoever started the run. Cancelling a public run requires it.
    pub cancel_token: String,
    pub log: watch::Sender<EventLog>,
    pub cancel: Notify,
}

#[derive(Default)]
pub struct LiveRuns(Mutex<Vec<Arc<LiveRun>>>);

impl LiveRuns {
    /// Locks and returns the list of runs, oldest first.
    pub fn all(&self) -> MutexGuard<'_, Vec<Arc<LiveRun>>> {
        self.0.lock().expect("no holder panics")
    }

    pub fn get(&self, id: &str) -> Option<Arc<LiveRun>> {
        self.all().iter().find(|run| run.id.name == id).cloned()
    }

    /// Registers a new run. Returns `None` if `most` runs are already in progress.
    pub fn add(&self, command: &'static str, target: &str, max_running: usize) -> Option<Arc<LiveRun>> {
        let mut all = self.all();
        let running = all.iter().filter(|run| run.is_running()).count();
        if running >= max_running {
            return None;
        }
        if let Some(oldest) =
            all.iter().position(|run| !run.is_running()).filter(|_| all.len() - running >= ENDED_RUNS_KEPT)
        {
            all.remove(oldest);
        }
        let ticket = [0, 1].map(|part| format!("{:016x}", RandomState::new().hash_one(part))).concat();
        all.push(Arc::new(LiveRun {
            id: RunId::new(command),
            target: target.into(),
            cancel_token: ticket,
            log: watch::Sender::default(),
            cancel: Notify::new(),
        }));
        all.last().cloned()
    }
}

impl LiveRun {
    pub fn is_running(&self) -> bool {
        self.log.borrow().end.is_none()
    }

    pub fn summary(&self) -> Value {
        let end = self.log.borrow().end.clone().unwrap_or(json!({"status": "running"}));
        json!({
            "schema": SCHEMA, "id": self.id.name, "command": self.id.command, "target": self.target,
            "started": self.id.started, "status": end["status"], "cause": end["cause"],
        })
    }

    pub fn end(&self, status: &str, cause: Option<String>) {
        let mut end = json!({"type": "ended", "status": status, "cause": cause});
        hide_secrets(&mut end);
        self.log.send_modify(|log| {
            log.events.push(end.to_string());
            log.end = Some(end);
        });
    }

    /// Logs the child's events until it closes its output, and returns its stderr.
    async fn read_events(&self, child: &mut Child) -> std::io::Result<Vec<u8>> {
        let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let (mut stderr, mut stderr_bytes) = (child.stderr.take().expect("it is piped"), Vec::new());
        let events = async {
            while let Some(line) = lines.next_line().await? {
                // Each event is one line. Other lines belong to the pretty-printed result.
                if line.starts_with("{\"") {
                    self.log.send_modify(|log| log.events.push(line));
                }
            }
            Ok(())
        };
        tokio::try_join!(events, stderr.read_to_end(&mut stderr_bytes))?;
        Ok(stderr_bytes)
    }

    pub async fn supervise(self: Arc<Self>, app: Arc<App>, mut child: Child) {
        let is_public = app.settings.is_public;
        let (status, cause) = tokio::select! {
            biased;
            () = self.cancel.notified() => ("cancelled", None),
            () = tokio::time::sleep(PUBLIC_TIME_LIMIT), if is_public => {
                ("cancelled", Some(format!("a public run may take {} s", PUBLIC_TIME_LIMIT.as_secs())))
            }
            stderr_bytes = self.read_events(&mut child) => ("failed", Some(stderr_bytes.map_or_else(|error| error.to_string(), |stderr_bytes| child::error_message(&stderr_bytes)))),
        };
        let _ = child.kill().await;
        // Whatever the exit code, a run that was saved has a result to show.
        match app.store.record(&self.id.name) {
            Ok(Some(_)) => self.end("finished", None),
            _ => self.end(status, cause),
        }
        if is_public {
            tokio::task::spawn_blocking(move || {
                app.store.list(drop).skip(PUBLIC_RUNS_KEPT).for_each(|run| drop(app.store.remove(&run.id)))
            });
        }
    }
}
