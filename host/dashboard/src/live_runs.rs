//! Runs that this server started. Their events are buffered here, and each client reads at its own pace.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bulwark_redact::without_secrets;
use bulwark_report::journal::{JournalEvent, JournalFile};
use bulwark_store::{RunId, RunStatus, Store, UnfinishedRun};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Child;
use tokio::sync::{Notify, watch};
use uuid::Uuid;

use crate::child::error_message;

/// How many ended runs stay in memory. A run that finished is also in the store.
const ENDED_RUNS_KEPT: usize = 20;
const PUBLIC_TIME_LIMIT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct EventLog {
    /// The events so far, each as one line of JSON.
    pub events: Vec<String>,
    pub status: RunStatus,
    /// Why the run failed or was cancelled.
    pub cause: Option<String>,
}

pub struct LiveRun {
    /// The run as it began.
    pub began: UnfinishedRun,
    /// A random token given to whoever started the run. Cancelling a public run requires it.
    pub ticket: String,
    pub log: watch::Sender<EventLog>,
    pub cancel: Notify,
}

/// The runs, oldest first.
#[derive(Default)]
pub struct LiveRuns(Mutex<Vec<Arc<LiveRun>>>);

impl EventLog {
    pub fn has_ended(&self) -> bool {
        self.status != RunStatus::Running
    }

    /// Adds the last event.
    pub fn end(&mut self, status: RunStatus, cause: Option<String>) {
        self.events.push(JournalEvent::Ended { status, cause: cause.as_deref() }.scrubbed().to_string());
        self.status = status;
        self.cause = cause;
    }
}

impl LiveRuns {
    /// Returns the runs in progress, newest first.
    pub fn running(&self) -> Vec<Arc<LiveRun>> {
        self.0.lock().iter().rev().filter(|run| !run.has_ended()).cloned().collect()
    }

    pub fn get(&self, id: &str) -> Option<Arc<LiveRun>> {
        self.0.lock().iter().find(|run| run.began.id == id).cloned()
    }

    /// Registers a new run. Returns `None` if `max_running` runs are already in progress.
    pub fn add(&self, command: &'static str, target: &str, max_running: usize) -> Option<Arc<LiveRun>> {
        let mut all = self.0.lock();
        let ended = all.iter().filter(|run| run.has_ended()).count();
        if all.len() - ended >= max_running {
            return None;
        }
        if ended >= ENDED_RUNS_KEPT {
            let oldest = all.iter().position(|run| run.has_ended())?;
            all.remove(oldest);
        }
        all.push(Arc::new(LiveRun {
            began: UnfinishedRun::new(RunId::new(command), target),
            ticket: Uuid::new_v4().simple().to_string(),
            log: watch::Sender::default(),
            cancel: Notify::new(),
        }));
        all.last().cloned()
    }
}

impl LiveRun {
    fn has_ended(&self) -> bool {
        self.log.borrow().has_ended()
    }

    pub fn summary(&self) -> UnfinishedRun {
        let log = self.log.borrow();
        self.summary_as(log.status, log.cause.as_deref())
    }

    fn summary_as(&self, status: RunStatus, cause: Option<&str>) -> UnfinishedRun {
        UnfinishedRun { status, cause: cause.map(without_secrets), ..self.began.clone() }
    }

    /// Returns a journal of the grid's rows so far. Cells and scorecards are large, and are not parsed.
    pub fn journal(&self) -> JournalFile {
        let log = self.log.borrow();
        let rows = log.events.iter().filter(|line| line.contains(r#""type":"row""#));
        JournalFile {
            events: rows.flat_map(|line| line.parse::<Value>()).collect(),
            ..JournalFile::default()
        }
    }

    pub fn end(&self, status: RunStatus, cause: Option<String>) {
        self.log.send_modify(|log| log.end(status, cause));
    }

    /// Logs the child's events until it ends. Returns the message to show if it saved no run.
    async fn read_events(&self, child: &mut Child) -> io::Result<String> {
        let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let (mut stderr, mut printed) = (child.stderr.take().expect("it is piped"), Vec::new());
        let events = async {
            while let Some(line) = lines.next_line().await? {
                // Each event is one line. Other lines belong to the pretty-printed result.
                if line.starts_with("{\"") {
                    self.log.send_modify(|log| log.events.push(line));
                }
            }
            Ok(())
        };
        tokio::try_join!(events, stderr.read_to_end(&mut printed))?;
        Ok(error_message(&printed, child.wait().await?))
    }

    /// Follows the child until it ends or is cancelled, and then ends the log.
    pub async fn supervise(&self, mut child: Child, store: &Store, is_public: bool) {
        // A store that cannot be written shows in the run's own result, so it is no error here.
        let _lock = store.begin_run(&self.began);
        let (status, cause) = tokio::select! {
            biased;
            () = self.cancel.notified() => (RunStatus::Cancelled, None),
            () = tokio::time::sleep(PUBLIC_TIME_LIMIT), if is_public => {
                (RunStatus::Cancelled, Some(format!("a public run may take {} s", PUBLIC_TIME_LIMIT.as_secs())))
            }
            message = self.read_events(&mut child) => {
                (RunStatus::Failed, Some(message.unwrap_or_else(|error| error.to_string())))
            }
        };
        let _ = child.kill().await;
        // Whatever the exit code, a run that was saved has a result to show.
        let is_saved = matches!(store.record(&self.began.id), Ok(Some(_)));
        let (status, cause) = if is_saved { (RunStatus::Finished, None) } else { (status, cause) };
        let _ = store.end_run(&self.summary_as(status, cause.as_deref()));
        self.end(status, cause);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_with_one_last_event_and_frees_its_place() {
        let runs = LiveRuns::default();
        let run = runs.add("chaos", "bot", 1).unwrap();
        assert_eq!(run.summary().status, RunStatus::Running);
        assert!(runs.add("chaos", "bot", 1).is_none());

        run.end(RunStatus::Failed, Some("no such fault".into()));
        assert_eq!(
            run.log.borrow().events,
            [r#"{"cause":"no such fault","status":"failed","type":"ended"}"#]
        );
        assert_eq!(
            (run.summary().status, run.summary().cause),
            (RunStatus::Failed, Some("no such fault".into()))
        );
        assert!(runs.running().is_empty());
        assert_ne!(runs.add("fix", "bot", 1).unwrap().ticket, run.ticket);
    }

    #[test]
    fn the_oldest_ended_run_is_forgotten_and_a_running_one_never_is() {
        let runs = LiveRuns::default();
        let running = runs.add("fix", "bot", 2).unwrap();
        let add_ended = |_| {
            let run = runs.add("chaos", "bot", 2).unwrap();
            run.end(RunStatus::Cancelled, None);
            run
        };
        let ended: Vec<_> = (0..=ENDED_RUNS_KEPT).map(add_ended).collect();
        let is_kept = |run: &Arc<LiveRun>| runs.get(&run.began.id).is_some();
        assert_eq!([&running, &ended[0], &ended[1]].map(is_kept), [true, false, true]);
    }
}
