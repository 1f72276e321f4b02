//! Where a run's events go, and what the run has used.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Result, anyhow};
use bulwark_common::InputError;
use bulwark_fix::FixEvent;
use bulwark_llm::{LiveModels, SpendLedger};
use bulwark_publish::collector::{self, Collector};
use bulwark_report::journal::Journal;
use bulwark_report::otel::Tracer;
use bulwark_report::terminal::{self, TerminalProgress};
use bulwark_runner::Observer;
use bulwark_store::{RunRecord, Store};

/// When dropped, clears the progress bar, so that an error starts on a clean line, and says what was spent.
pub struct Progress {
    pub terminal: Arc<TerminalProgress>,
    pub journal: Arc<Journal>,
    pub exporter: Option<Arc<TraceExporter>>,
    pub ledger: Arc<SpendLedger>,
    pub models: Vec<Arc<LiveModels>>,
    pub jobs: usize,
    pub trials_run: Arc<AtomicU64>,
}

impl Progress {
    /// Returns what passes a runner's events to the trace, the journal and the terminal.
    pub fn observer(&self) -> Observer {
        let (exporter, journal) = (self.exporter.clone(), self.journal.clone());
        let terminal = self.terminal.clone();
        Box::new(move |event| {
            if let Some(exporter) = &exporter {
                exporter.tracer.observe(&event);
            }
            journal.observe(&event);
            terminal.show(event);
        })
    }

    /// Passes an event of the fix loop to the trace, the journal and the terminal.
    pub fn observe_fix(&self, event: &FixEvent) {
        if let Some(exporter) = &self.exporter {
            exporter.tracer.observe_fix(event);
        }
        self.journal.observe_fix(event);
        self.terminal.show_fix(event);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.terminal.finish();
        for summary in self.models.iter().filter_map(|models| models.spending_summary()) {
            terminal::note(&summary);
        }
        for spent in self.ledger.spent().iter().filter(|spent| spent.role != "trial") {
            terminal::note(&terminal::spent(spent));
        }
    }
}

pub struct TraceExporter {
    tracer: Tracer,
    collectors: Vec<Result<Collector, InputError>>,
}

impl TraceExporter {
    /// Returns `None` if there is no collector.
    pub fn new(collectors: Vec<Result<Collector, InputError>>) -> Option<Arc<Self>> {
        let tracer = || Tracer::new(collector::traceparent().as_deref(), collector::captures_content());
        (!collectors.is_empty()).then(|| Arc::new(Self { tracer: tracer(), collectors }))
    }

    /// Exports the trace of a saved run. A failure is only a warning.
    pub fn send(&self, store: &Store, run: &RunRecord, verdict: &str, warn: &dyn Fn(&str)) {
        let (spans, id) = (self.tracer.finish(run, verdict), self.tracer.trace_id());
        let export = |collector: &Result<Collector, InputError>| {
            let collector = collector.as_ref().map_err(InputError::clone)?;
            collector.export(&spans).map(|()| collector.name())
        };
        // In parallel, so that the run waits for one timeout at most.
        let results: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = self.collectors.iter().map(|each| scope.spawn(|| export(each))).collect();
            threads.into_iter().map(|thread| thread.join()).collect()
        });
        let mut sent_to = Vec::new();
        for result in results {
            match result.unwrap_or_else(|_| Err(anyhow!("the export panicked"))) {
                Ok(name) => {
                    terminal::note(&format!("sent the trace {id} to {name}"));
                    sent_to.push(name);
                }
                Err(cause) => warn(&format!("the trace was not exported: {cause:#}")),
            }
        }
        if let Err(error) = store.record_trace(&run.id, id, spans.len(), sent_to) {
            warn(&format!("the trace's id was not kept: {error:#}"));
        }
    }
}
