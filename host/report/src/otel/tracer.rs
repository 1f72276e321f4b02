//! A run's events as one OpenTelemetry trace: phases, verdicts, and a sample of the trials.

use std::collections::BTreeMap;

use bulwark_fix::{Attempt, FixEvent, baseline};
use bulwark_runner::RunEvent;
use bulwark_store::RunRecord;
use opentelemetry_proto::tonic::trace::v1::Span;
use parking_lot::Mutex;

use super::span::{SpanExt, SpanFactory, now_ns};
use super::trial::{self, SampledTrial};

const MAX_TRIALS: usize = 300;
const MAX_OTHER_SPANS: usize = 5_000;
/// How many trials of each batch are exported: first those that do not pass, then those that do.
const SAMPLED_PER_BATCH: [usize; 2] = [3, 1];
/// The phases whose trials replay from a fault and a seed, since they run the target and its tasks as is.
const REPLAYABLE_PHASES: [&str; 3] = ["attack", "replay", baseline::PURPOSE];

pub struct Tracer {
    ids: SpanFactory,
    root: Span,
    with_content: bool,
    state: Mutex<TracerState>,
}

#[derive(Default)]
struct TracerState {
    done: Vec<Span>,
    phase: Option<Span>,
    batch: Option<BatchSpan>,
    other_spans: usize,
    trials: usize,
}

struct BatchSpan {
    span: Span,
    fault: Option<String>,
    is_replayable: bool,
    trials: u64,
    failed: u64,
    /// The sampled trials' spans, by trial number. The lowest are kept, so thread timing cannot change them.
    kept: [BTreeMap<u64, Vec<Span>>; 2],
}

impl TracerState {
    fn reserve_span(&mut self) -> bool {
        self.other_spans += 1;
        self.other_spans <= MAX_OTHER_SPANS
    }

    /// Adds a span that is not a trial's, unless there are too many.
    fn add(&mut self, span: Span) {
        if self.reserve_span() {
            self.done.push(span);
        }
    }

    fn end(&mut self, span: Span) {
        self.done.push(Span { end_time_unix_nano: now_ns().max(span.start_time_unix_nano), ..span });
    }

    fn end_batch(&mut self) {
        let Some(BatchSpan { mut span, fault, trials, failed, kept, .. }) = self.batch.take() else { return };
        span.set("bulwark.fault", fault.as_deref())
            .set("bulwark.trials", trials)
            .set("bulwark.failed", failed);
        self.end(span);
        for spans in kept.into_iter().flat_map(BTreeMap::into_values).take(MAX_TRIALS - self.trials) {
            self.trials += 1;
            self.done.extend(spans);
        }
    }

    fn end_phase(&mut self) {
        self.end_batch();
        if let Some(phase) = self.phase.take() {
            self.end(phase);
        }
    }
}

impl Tracer {
    pub fn new(traceparent: Option<&str>, with_content: bool) -> Self {
        let ids = SpanFactory::new(traceparent);
        Self { root: ids.span("", &ids.parent, now_ns()), ids, with_content, state: Mutex::default() }
    }

    pub fn trace_id(&self) -> String {
        hex::encode(&self.ids.trace)
    }

    fn child_of_root(&self, name: &str) -> Span {
        self.ids.span(name, &self.root.span_id, now_ns())
    }

    fn begin_batch(&self, purpose: &str, fault: Option<&str>) {
        let mut state = self.state.lock();
        state.end_batch();
        if state.phase.as_ref().is_none_or(|phase| phase.name != purpose) {
            state.end_phase();
            let mut phase = self.child_of_root(purpose);
            phase.set("bulwark.phase", purpose);
            state.phase = state.reserve_span().then_some(phase);
        }
        if state.reserve_span()
            && let Some(phase) = &state.phase
        {
            let name = format!("trials {}", fault.unwrap_or("clean"));
            state.batch = Some(BatchSpan {
                span: self.ids.span(&name, &phase.span_id, now_ns()),
                fault: fault.map(Into::into),
                is_replayable: REPLAYABLE_PHASES.contains(&purpose),
                trials: 0,
                failed: 0,
                kept: Default::default(),
            });
        }
    }

    fn add_verdict_span(&self, name: &str, is_accepted: bool, fault: Option<&str>, reasons: &[String]) {
        let mut span = self.child_of_root(name);
        span.set("bulwark.accepted", is_accepted).set("bulwark.fault", fault).set("bulwark.reasons", reasons);
        let mut state = self.state.lock();
        state.end_phase();
        state.add(span);
    }

    pub fn observe_fix(&self, event: &FixEvent) {
        match *event {
            FixEvent::Judged(Attempt { fix, accepted, fault, reasons, .. }) => {
                self.add_verdict_span(&format!("verdict {fix}"), *accepted, Some(fault), reasons)
            }
            FixEvent::LastRun { number, held, .. } => {
                self.add_verdict_span(&format!("last run {number}"), held, None, &[])
            }
            _ => {}
        }
    }

    pub fn observe(&self, event: &RunEvent) {
        match *event {
            RunEvent::Batch { purpose, fault, .. } => self.begin_batch(purpose, fault),
            RunEvent::Recovered { what } => {
                let mut span = self.child_of_root("recovery");
                span.set("bulwark.recovery", what);
                self.state.lock().add(span);
            }
            RunEvent::Trial { number, seed, target, trace, verdict } => {
                let mut state = self.state.lock();
                let is_full = state.trials == MAX_TRIALS;
                let Some(batch) = &mut state.batch else { return };
                batch.trials += 1;
                batch.failed += u64::from(verdict.failed());
                let group = usize::from(verdict.passed());
                let (kept, most) = (&mut batch.kept[group], SAMPLED_PER_BATCH[group]);
                if is_full || kept.range(..number).count() == most {
                    return;
                }
                let real_ns = if target.has_virtual_time() { 0 } else { trace.elapsed_ms * 1_000_000 };
                let start_ns = now_ns().saturating_sub(real_ns).max(batch.span.start_time_unix_nano);
                let scrubber = self.with_content.then(|| trial::scrubber(trace));
                let mut spans = SampledTrial { ids: &self.ids, target, trace, verdict, start_ns, scrubber }
                    .spans(&batch.span.span_id);
                spans[0]
                    .set("bulwark.trial.seed", seed)
                    .set("bulwark.fault", batch.fault.as_deref())
                    .set("bulwark.replayable", batch.is_replayable);
                kept.insert(number, spans);
                if kept.len() > most {
                    kept.pop_last();
                }
            }
            _ => {}
        }
    }

    /// Ends the trace and returns all of its spans, root first.
    pub fn finish(&self, run: &RunRecord, verdict: &str) -> Vec<Span> {
        let mut state = self.state.lock();
        state.end_phase();
        let name = format!("bulwark {}", run.command);
        let mut root = Span { name, end_time_unix_nano: now_ns(), ..self.root.clone() };
        root.set("bulwark.target", &*run.target)
            .set("bulwark.run", &*run.id)
            .set("bulwark.seed", run.seed)
            .set("bulwark.verdict", verdict);
        std::iter::once(root).chain(state.done.drain(..)).collect()
    }
}
