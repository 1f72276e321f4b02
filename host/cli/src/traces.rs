//! Exporting a run's trace, and `readback`.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_fix::rerun::RecordedFailure;
use bulwark_publish::collector::Collector;
use bulwark_publish::{collector, neatlogs};
use bulwark_report::command::SuggestedCommands;
use bulwark_report::otel::{Readback, Tracer};
use bulwark_report::{page, terminal};
use bulwark_runner::packs;
use bulwark_store::{RunRecord, Store};

use crate::args::{self, Neatlogs};
use crate::session::{self, DEFAULT_OUT, Session};

pub struct Export {
    pub tracer: Tracer,
    collectors: Vec<Result<Collector, String>>,
}

impl Export {
    /// `None` if no collector is named.
    pub fn from_environment() -> Option<Self> {
        Some(Collector::from_env()).filter(|all| !all.is_empty()).map(Self::to)
    }

    pub fn to(collectors: Vec<Result<Collector, String>>) -> Self {
        Self {
            tracer: Tracer::new(collector::traceparent().as_deref(), collector::captures_content()),
            collectors,
        }
    }

    /// For a run that has been saved. Whatever goes wrong is only told.
    pub fn send(&self, store: &Store, run: &RunRecord, verdict: &str, tell: &dyn Fn(&str)) {
        let (spans, id) = (self.tracer.finish(run, verdict), self.tracer.trace_id());
        let export = |collector: &Result<Collector, String>| {
            let collector = collector.as_ref().map_err(String::clone)?;
            collector.export(&spans).map(|()| collector.name())
        };
        // Side by side, so that the timeout is the most that the run can lose.
        let results: Vec<Result<String, String>> = std::thread::scope(|scope| {
            let threads: Vec<_> =
                self.collectors.iter().map(|collector| scope.spawn(|| export(collector))).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|_| Err("the export panicked".into())))
                .collect()
        });
        for result in &results {
            match result {
                Ok(name) => terminal::note(&format!("sent the trace {id} to {name}")),
                Err(cause) => tell(&format!("the trace was not exported: {cause}")),
            }
        }
        if let Err(error) =
            store.record_trace(&run.id, id, spans.len(), results.into_iter().flatten().collect())
        {
            tell(&format!("the trace's id was not kept: {error:#}"));
        }
    }
}

fn latest(out: &Path, target: &str) -> Result<String, InputError> {
    Store::open(out).and_then(|store| store.latest_trace(target)).ok_or_else(|| {
        InputError::new(format!("no run of `{target}` in {} has sent a trace", out.display()))
            .hint("name one with `--trace ID`")
    })
}

fn read(id: String, args: &Neatlogs) -> Result<Readback, InputError> {
    let spans = neatlogs::fetch_span_attributes(&id, Duration::from_secs(args.neatlogs_wait))?;
    Ok(Readback::of(id, &spans))
}

pub fn readback(args: &args::Readback) -> Result<bool> {
    let id = match &args.source.trace {
        Some(id) => id.clone(),
        None => {
            let target =
                packs::load_target(&*session::simulator()?, Some(session::find(&args.target)?), &[])?;
            latest(args.out.as_deref().unwrap_or(Path::new(DEFAULT_OUT)), &target.name)?
        }
    };
    let commands =
        SuggestedCommands { target: args.target.to_string_lossy().into(), ..SuggestedCommands::default() };
    session::print(args.json, &read(id, &args.source)?, |read| page::readback(read, &commands).terminal())
        .map(|()| true)
}

/// Up to `most` failures of the session's target, from a trace.
pub fn failures(session: &Session, args: &Neatlogs, most: usize) -> Result<Vec<RecordedFailure>, InputError> {
    let target = &session.runner.target.name;
    let id = args.trace.clone().map_or_else(|| latest(&session.out, target), Ok)?;
    let read = read(id.clone(), args)?;
    if read.target.as_ref() != Some(target) {
        return Err(InputError::new(format!("the trace {id} is no run of `{target}`")));
    }
    let failures: Vec<_> = read.replayable_failures().take(most).collect();
    if failures.is_empty() {
        Err(InputError::new(format!("the trace {id} holds no failure of the target as it stood")))
    } else {
        Ok(failures)
    }
}
