//! Sources that the watchdog polls: files, shield's traffic and neatlogs. The database records what was read.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::json::items;
use bulwark_common::seed::Digest;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::messages::{content_text, first_field, read_episode};
use super::{conventions, files};
use crate::context::WatchContext;
use crate::episode::{ObservedSpan, ToolStep, TraceIdentity, as_arguments, as_text};
use crate::orders::{ShieldClient, TapPage};

const START_BYTES: u64 = 64 << 10;
const SPANS_PER_WRITE: usize = 2_000;

/// A service that lists traces, and gives each one's spans.
pub trait NeatlogsSource: Send {
    /// Returns the id and the agent of each of the latest traces.
    fn latest(&self) -> Result<Vec<(String, String)>, InputError>;
    fn spans(&self, trace: &str) -> Result<Vec<Value>, InputError>;
}

pub enum Feed {
    Files(PathBuf),
    Shield(ShieldClient),
    Neatlogs(Box<dyn NeatlogsSource>),
}

#[derive(Default, Serialize, Deserialize)]
struct FilePosition {
    bytes: u64,
    modified: String,
    start: String,
    lines: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct TapPosition {
    boot: String,
    next: u64,
}

/// Hashes the start of a file, to tell one that has grown from a new one with the same name.
fn digest_of_start(path: &Path, bytes: u64) -> std::io::Result<String> {
    let mut start = Vec::new();
    if bytes > 0 {
        std::fs::File::open(path)?.take(bytes.min(START_BYTES)).read_to_end(&mut start)?;
    }
    Ok(Digest::of(start).to_string())
}

fn read_file(context: &mut WatchContext, path: &Path) -> Result<()> {
    let (name, metadata) = (format!("file {}", std::path::absolute(path)?.display()), path.metadata()?);
    let known: FilePosition = context.database.read_position(&name)?;
    let (bytes, modified) = (metadata.len(), format!("{:?}", metadata.modified().ok()));
    if metadata.is_file() && known.bytes == bytes && known.modified == modified {
        return Ok(());
    }
    let (mut spans, mut first_error) = (Vec::new(), None);
    let has_grown = bytes > known.bytes && digest_of_start(path, known.bytes)? == known.start;
    let start = digest_of_start(path, bytes)?;
    let lines = files::read_records(path, if has_grown { known.lines } else { 0 }, &mut |record| {
        match record {
            Ok(record) => spans.extend(record.spans),
            Err(error) => _ = first_error.get_or_insert(error),
        }
        if spans.len() >= SPANS_PER_WRITE {
            context.store_spans(std::mem::take(&mut spans))?;
        }
        Ok(())
    });
    context.store_spans(spans)?;
    let position = FilePosition { bytes, modified, start, lines: lines? };
    // A single pass saves no position if it skipped anything, so a corrected file or policy gets a new read.
    let has_skipped = first_error.is_some() || context.shared.has_seen_unlisted_agent.load(Relaxed);
    if !context.options.is_once || (!has_skipped && context.has_understood_its_input()?) {
        context.database.save_position(&name, &position)?;
    }
    first_error.map_or(Ok(()), |error| Err(error.into()))
}

fn span_from_tap_event(agent: &str, boot: &str, event: &Value) -> ObservedSpan {
    let (run, order) = (as_text(&event["run"]), event["order"].as_u64().unwrap_or(0));
    let of = TraceIdentity { agent: agent.into(), trace: run.clone(), run: Some(run) };
    let id = format!("{}-{order}", boot.get(..6).unwrap_or(boot));
    let mut span = ObservedSpan { of, id, start: order, ..ObservedSpan::default() };
    if let Some(task) = event["task"].as_str() {
        (span.is_root, span.told.request) = (true, Some(task.into()));
    } else if event["effect"] == "model" {
        let fields = &event["fields"];
        let input = first_field(fields, &["messages", "input"]);
        span.told = read_episode(items(input).as_slice(), Some(&span.id));
        span.told.request = span.told.request.or(input.as_str().map(String::from));
        span.told.system += &content_text(first_field(fields, &["system", "instructions"]));
    } else {
        span.call = Some(ToolStep {
            span: span.id.clone(),
            tool: as_text(&event["endpoint"]),
            arguments: as_arguments(&event["fields"]),
            result: as_text(&event["response"]),
            // A call with no response does not count as failed, since it may have taken effect.
            failed: event["status"].as_u64().is_some_and(|status| status >= 400),
            earlier: false,
            effect: Deserialize::deserialize(&event["effect"]).ok(),
        });
    }
    span
}

fn read_tap(context: &mut WatchContext, shield: &ShieldClient, boot: &str) -> Result<()> {
    let name = format!("shield {}", shield.agent);
    let known: TapPosition = context.database.read_position(&name)?;
    let mut from = if known.boot == boot { known.next } else { 0 };
    loop {
        let TapPage { boot: current, next, lost, events } = shield.traffic(from)?;
        if next == from || current != boot {
            return Ok(());
        }
        if lost > 0 {
            context.log(format!("{shield} dropped {lost} events before they were read"));
        }
        let spans = events.iter().map(|event| span_from_tap_event(&shield.agent, boot, event));
        context.store_spans(spans.collect())?;
        context.database.save_position(&name, &TapPosition { boot: current, next })?;
        from = next;
    }
}

fn read_neatlogs(context: &mut WatchContext, service: &dyn NeatlogsSource) -> Result<()> {
    let mut outcome = Ok(());
    for (trace, agent) in service.latest()? {
        let of = TraceIdentity { agent, trace, run: None };
        if context.is_watched(&of.agent) && !context.database.has_trace(&of)? {
            let span = |(start, node)| conventions::from_neatlogs(of.clone(), start, node);
            match service.spans(&of.trace) {
                Ok(nodes) => drop(context.store_spans((0..).zip(&nodes).map(span).collect())?),
                // The hint names a flag that `watch` does not have.
                Err(error) => outcome = Err(InputError::new(error.message).into()),
            }
        }
    }
    outcome
}

impl Feed {
    pub(crate) fn period(&self) -> Duration {
        match self {
            Self::Files(_) => Duration::from_secs(1),
            Self::Shield(_) => Duration::from_millis(250),
            Self::Neatlogs(_) => Duration::from_secs(15),
        }
    }

    /// Reads what is new. `boot` is a shield's last known boot id; after a restart it gets its orders again.
    pub(crate) fn poll(&self, context: &mut WatchContext, boot: &mut Option<String>) -> Result<()> {
        match self {
            // One bad file does not keep the others from being read.
            Self::Files(path) => {
                let read = files::list_files(path)?.into_iter().map(|file| read_file(context, &file));
                read.reduce(Result::and).unwrap_or(Ok(()))
            }
            Self::Neatlogs(service) => read_neatlogs(context, &**service),
            Self::Shield(shield) => {
                let known = boot.take();
                let state = shield.state()?;
                if known.as_ref() != Some(&state.boot) {
                    context.restore_shield(shield)?;
                    let advice = "; with no `--tap`, the agent's calls must come as spans";
                    let untapped = if state.tap { "" } else { advice };
                    context.log(format!("{shield} is connected, and has all of the watchdog's pauses, quarantines and guards{untapped}"));
                }
                let boot = boot.insert(state.boot);
                if state.tap { read_tap(context, shield, boot) } else { Ok(()) }
            }
        }
    }
}
