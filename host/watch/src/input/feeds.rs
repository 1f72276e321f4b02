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
use crate::episode::{Span, Step, Whose, as_arguments, as_text};
use crate::orders::Shield;
use crate::watchdog::Desk;

const START_BYTES: u64 = 64 << 10;
const SPANS_PER_WRITE: usize = 2_000;

/// A service that lists traces, and gives each one's spans.
pub trait Neatlogs: Send {
    /// Returns the id and the agent of each of the latest traces.
    fn latest(&self) -> Result<Vec<(String, String)>, String>;
    fn spans(&self, trace: &str) -> Result<Vec<Value>, String>;
}

pub enum Feed {
    Files(PathBuf),
    Shield(Shield),
    Neatlogs(Box<dyn Neatlogs>),
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct FilePlace {
    bytes: u64,
    modified: String,
    start: String,
    lines: u64,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct TapPlace {
    boot: String,
    next: u64,
}

/// Hashes the start of a file, to tell one that has grown from a new one with the same name.
fn start_of(path: &std::path::Path, bytes: u64) -> std::io::Result<String> {
    let mut start = Vec::new();
    if bytes > 0 {
        std::fs::File::open(path)?.take(bytes.min(START_BYTES)).read_to_end(&mut start)?;
    }
    Ok(Digest::of(start).to_string())
}

fn read_file(desk: &mut Desk, path: &std::path::Path) -> Result<()> {
    let (name, about) = (format!("file {}", std::path::absolute(path)?.display()), path.metadata()?);
    let (known, modified): (FilePlace, _) = (desk.book.place(&name)?, format!("{:?}", about.modified().ok()));
    if about.is_file() && (known.bytes, &known.modified) == (about.len(), &modified) {
        return Ok(());
    }
    let (mut spans, mut flaws) = (Vec::new(), Vec::new());
    let has_grown = about.len() > known.bytes && start_of(path, known.bytes)? == known.start;
    let (skip, start) = (if has_grown { known.lines } else { 0 }, start_of(path, about.len())?);
    let lines = files::read(path, skip, &mut |record| {
        record.map_or_else(
            |flaw| flaws.extend(flaws.is_empty().then_some(flaw)),
            |record| spans.extend(record.spans),
        );
        if spans.len() >= SPANS_PER_WRITE { desk.store(std::mem::take(&mut spans)).map(drop) } else { Ok(()) }
    });
    desk.store(spans)?;
    let lines = lines?;
    // A single pass saves no position if it skipped anything, so a corrected file or policy gets a new read.
    if !desk.settings.is_once
        || (flaws.is_empty() && !desk.has_met_a_stranger() && desk.has_understood_its_input()?)
    {
        desk.book.keep_place(&name, &FilePlace { bytes: about.len(), modified, start, lines })?;
    }
    flaws.pop().map_or(Ok(()), |flaw| Err(flaw.into()))
}

fn tapped(agent: &str, boot: &str, event: &Value) -> Span {
    let (run, order) = (as_text(&event["run"]), event["order"].as_u64().unwrap_or(0));
    let of = Whose { agent: agent.into(), trace: run.clone(), run: Some(run) };
    let mut span = Span {
        of,
        id: format!("{}-{order}", boot.get(..6).unwrap_or(boot)),
        start: order,
        ..Span::default()
    };
    if let Some(task) = event["task"].as_str() {
        (span.is_root, span.told.request) = (true, Some(task.into()));
    } else if event["effect"] == "model" {
        let fields = &event["fields"];
        let listed = messages::first(fields, &["messages", "input"]);
        span.told =
            listed.as_array().map(|listed| messages::read(listed, Some(&span.id))).unwrap_or_default();
        span.told.request = span.told.request.or(listed.as_str().map(String::from));
        span.told.system += &messages::words(messages::first(fields, &["system", "instructions"]));
    } else {
        span.call = Some(Step {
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

fn read_tap(desk: &mut Desk, shield: &Shield, boot: &str) -> Result<()> {
    let name = format!("shield {}", shield.agent);
    let known: TapPlace = desk.book.place(&name)?;
    let mut from = if known.boot == boot { known.next } else { 0 };
    loop {
        let page = shield.traffic(from)?;
        let next = page["next"].as_u64().ok_or_else(|| anyhow!("{shield} gave no traffic"))?;
        if next == from || page["boot"] != boot {
            return Ok(());
        }
        if page["lost"] != 0 {
            (desk.settings.tell)(&format!("{shield} dropped {} events before they were read", page["lost"]));
        }
        desk.store(list(&page, "events").map(|event| tapped(&shield.agent, boot, event)).collect())?;
        desk.book.keep_place(&name, &TapPlace { boot: boot.into(), next })?;
        from = next;
    }
}

fn read_neatlogs(desk: &mut Desk, service: &dyn Neatlogs) -> Result<()> {
    let mut trouble = Ok(());
    for (trace, agent) in service.latest().map_err(InputError::new)? {
        let of = Whose { agent, trace, run: None };
        if desk.is_watched(&of.agent) && !desk.book.knows(&of)? {
            let span = |(start, node)| {
                conventions::from_neatlogs(Span { of: of.clone(), start, ..Span::default() }, node)
            };
            match service.spans(&of.trace) {
                Ok(nodes) => drop(desk.store((0..).zip(&nodes).map(span).collect())?),
                Err(cause) => trouble = Err(InputError::new(cause).into()),
            }
        }
    }
    trouble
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
    pub(crate) fn poll(&self, desk: &mut Desk, boot: &mut Option<String>) -> Result<()> {
        match self {
            // One bad file does not keep the others from being read.
            Self::Files(path) => files::below(path)?
                .iter()
                .map(|file| read_file(desk, file))
                .reduce(Result::and)
                .unwrap_or(Ok(())),
            Self::Neatlogs(service) => read_neatlogs(desk, &**service),
            Self::Shield(shield) => {
                let known = boot.take();
                let state = shield.state()?;
                if known.as_ref() != Some(&state.boot) {
                    desk.restore(shield)?;
                    let untapped = if state.tap {
                        ""
                    } else {
                        "; with no `--tap`, the agent's calls must come as spans"
                    };
                    (desk.settings.tell)(&format!("{shield} is reached, and holds all its orders{untapped}"));
                }
                let boot = boot.insert(state.boot);
                if state.tap { read_tap(desk, shield, boot) } else { Ok(()) }
            }
        }
    }
}
