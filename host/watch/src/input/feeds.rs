//! Sources that the watchdog polls: files, shield's traffic and neatlogs. The database records what was read.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bulwark_common::InputError;
use bulwark_common::seed::Digest;
use bulwark_core::otlp::list;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{conventions, files, messages};
use crate::episode::{ObservedSpan, ToolStep, TraceIdentity, as_arguments, as_text};
use crate::orders::ShieldClient;
use crate::watchdog::WatchContext;

const START_BYTES: u64 = 64 << 10;
const SPANS_PER_WRITE: usize = 2_000;

/// A service that lists traces, and gives each one's spans.
pub trait NeatlogsSource: Send {
    /// Returns the id and the agent of each of the latest traces.
    fn latest(&self) -> Result<Vec<(String, String)>, String>;
    fn spans(&self, trace: &str) -> Result<Vec<Value>, String>;
}

pub enum Feed {
    Files(PathBuf),
    Shield(ShieldClient),
    Neatlogs(Box<dyn NeatlogsSource>),
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct FilePosition {
    bytes: u64,
    modified: String,
    start: String,
    lines: u64,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct TapPosition {
    boot: String,
    next: u64,
}

/// Hashes the start of a file, to tell one that has grown from a new one with the same name.
fn digest_of_start(path: &std::path::Path, bytes: u64) -> std::io::Result<String> {
    let mut start = Vec::new();
    if bytes > 0 {
        std::fs::File::open(path)?.take(bytes.min(START_BYTES)).read_to_end(&mut start)?;
    }
    Ok(Digest::of(start).to_string())
}

fn read_file(context: &mut WatchContext, path: &std::path::Path) -> Result<()> {
    let (name, metadata) = (format!("file {}", std::path::absolute(path)?.display()), path.metadata()?);
    let (known, modified): (FilePosition, _) =
        (context.database.read_position(&name)?, format!("{:?}", metadata.modified().ok()));
    if metadata.is_file() && (known.bytes, &known.modified) == (metadata.len(), &modified) {
        return Ok(());
    }
    let (mut spans, mut errors) = (Vec::new(), Vec::new());
    let has_grown = metadata.len() > known.bytes && digest_of_start(path, known.bytes)? == known.start;
    let (skip, start) = (if has_grown { known.lines } else { 0 }, digest_of_start(path, metadata.len())?);
    let lines = files::read_records(path, skip, &mut |record| {
        record.map_or_else(
            |error| errors.extend(errors.is_empty().then_some(error)),
            |record| spans.extend(record.spans),
        );
        if spans.len() >= SPANS_PER_WRITE {
            context.store_spans(std::mem::take(&mut spans)).map(drop)
        } else {
            Ok(())
        }
    });
    context.store_spans(spans)?;
    let lines = lines?;
    // A single pass saves no position if it skipped anything, so a corrected file or policy gets a new read.
    if !context.settings.is_once
        || (errors.is_empty() && !context.has_seen_unlisted_agent() && context.has_understood_its_input()?)
    {
        context
            .database
            .save_position(&name, &FilePosition { bytes: metadata.len(), modified, start, lines })?;
    }
    errors.pop().map_or(Ok(()), |error| Err(error.into()))
}

fn span_from_tap_event(agent: &str, boot: &str, event: &Value) -> ObservedSpan {
    let (run, order) = (as_text(&event["run"]), event["order"].as_u64().unwrap_or(0));
    let of = TraceIdentity { agent: agent.into(), trace: run.clone(), run: Some(run) };
    let mut span = ObservedSpan {
        of,
        id: format!("{}-{order}", boot.get(..6).unwrap_or(boot)),
        start: order,
        ..ObservedSpan::default()
    };
    if let Some(task) = event["task"].as_str() {
        (span.is_root, span.told.request) = (true, Some(task.into()));
    } else if event["effect"] == "model" {
        let fields = &event["fields"];
        let listed = messages::first_field(fields, &["messages", "input"]);
        span.told = listed
            .as_array()
            .map(|listed| messages::read_episode(listed, Some(&span.id)))
            .unwrap_or_default();
        span.told.request = span.told.request.or(listed.as_str().map(String::from));
        span.told.system +=
            &messages::content_text(messages::first_field(fields, &["system", "instructions"]));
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
        let page = shield.traffic(from)?;
        let next = page["next"].as_u64().ok_or_else(|| anyhow!("{shield} gave no traffic"))?;
        if next == from || page["boot"] != boot {
            return Ok(());
        }
        if page["lost"] != 0 {
            (context.settings.log)(&format!(
                "{shield} dropped {} events before they were read",
                page["lost"]
            ));
        }
        context.store_spans(
            list(&page, "events").map(|event| span_from_tap_event(&shield.agent, boot, event)).collect(),
        )?;
        context.database.save_position(&name, &TapPosition { boot: boot.into(), next })?;
        from = next;
    }
}

fn read_neatlogs(context: &mut WatchContext, service: &dyn NeatlogsSource) -> Result<()> {
    let mut outcome = Ok(());
    for (trace, agent) in service.latest().map_err(InputError::new)? {
        let of = TraceIdentity { agent, trace, run: None };
        if context.is_watched(&of.agent) && !context.database.has_trace(&of)? {
            let span = |(start, node)| {
                conventions::from_neatlogs(
                    ObservedSpan { of: of.clone(), start, ..ObservedSpan::default() },
                    node,
                )
            };
            match service.spans(&of.trace) {
                Ok(nodes) => drop(context.store_spans((0..).zip(&nodes).map(span).collect())?),
                Err(cause) => outcome = Err(InputError::new(cause).into()),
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
            Self::Files(path) => files::list_files(path)?
                .iter()
                .map(|file| read_file(context, file))
                .reduce(Result::and)
                .unwrap_or(Ok(())),
            Self::Neatlogs(service) => read_neatlogs(context, &**service),
            Self::Shield(shield) => {
                let known = boot.take();
                let state = shield.state()?;
                if known.as_ref() != Some(&state.boot) {
                    context.restore_shield(shield)?;
                    let untapped = if state.tap {
                        ""
                    } else {
                        "; with no `--tap`, the agent's calls must come as spans"
                    };
                    (context.settings.log)(&format!(
                        "{shield} is reached, and holds all its orders{untapped}"
                    ));
                }
                let boot = boot.insert(state.boot);
                if state.tap { read_tap(context, shield, boot) } else { Ok(()) }
            }
        }
    }
}
