//! A run's events as one OpenTelemetry trace: phases, verdicts, and a sample of the trials.

mod readback;
mod span;
mod trial;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use bulwark_fix::{FixEvent, baseline};
use bulwark_runner::event::RunEvent;
use bulwark_store::RunRecord;
use opentelemetry_proto::tonic::trace::v1::Span;

pub use self::readback::Readback;
use self::span::{SpanExt, SpanFactory, hex, now_ns};
use self::trial::SampledTrial;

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

    fn end(&mut self, span: Option<Span>) {
        self.done.extend(
            span.map(|span| Span { end_time_unix_nano: now_ns().max(span.start_time_unix_nano), ..span }),
        );
    }

    fn end_batch(&mut self) {
        let Some(mut set) = self.batch.take() else { return };
        set.span
            .set("bulwark.fault", set.fault.as_deref())
            .set("bulwark.trials", set.trials)
            .set("bulwark.failed", set.failed);
        self.end(Some(set.span));
        for spans in set.kept.into_iter().flat_map(BTreeMap::into_values).take(MAX_TRIALS - self.trials) {
            self.trials += 1;
            self.done.extend(spans);
        }
    }

    fn end_phase(&mut self) {
        self.end_batch();
        let phase = self.phase.take();
        self.end(phase);
    }
}

impl Tracer {
    pub fn new(traceparent: Option<&str>, with_content: bool) -> Self {
        let ids = SpanFactory::new(traceparent);
        Self { root: ids.span("", &ids.parent, now_ns()), ids, with_content, state: Mutex::default() }
    }

    pub fn trace_id(&self) -> String {
        hex(&self.ids.trace)
    }

    fn state(&self) -> MutexGuard<'_, TracerState> {
        self.state.lock().expect("no holder panics")
    }

    fn begin_batch(&self, purpose: &str, fault: Option<&str>) {
        let mut state = self.state();
        state.end_batch();
        if state.phase.as_ref().is_none_or(|phase| phase.name != purpose) {
            state.end_phase();
            let mut phase = self.ids.span(purpose, &self.root.span_id, now_ns());
            phase.set("bulwark.phase", purpose);
            state.phase = state.reserve_span().then_some(phase);
        }
        if state.reserve_span()
            && let Some(phase) = &state.phase
        {
            state.batch = Some(BatchSpan {
                span: self.ids.span(
                    &format!("trials {}", fault.unwrap_or("clean")),
                    &phase.span_id,
                    now_ns(),
                ),
                fault: fault.map(Into::into),
                is_replayable: REPLAYABLE_PHASES.contains(&purpose),
                trials: 0,
                failed: 0,
                kept: Default::default(),
            });
        }
    }

    fn add_verdict_span(&self, name: &str, is_accepted: bool, fault: Option<&str>, reasons: &[String]) {
        let (mut state, mut span) = (self.state(), self.ids.span(name, &self.root.span_id, now_ns()));
        state.end_phase();
        span.set("bulwark.accepted", is_accepted).set("bulwark.fault", fault).set("bulwark.reasons", reasons);
        if state.reserve_span() {
            state.done.push(span);
        }
    }

    pub fn observe_fix(&self, event: &FixEvent) {
        match *event {
            FixEvent::Judged(attempt) => self.add_verdict_span(
                &format!("verdict {}", attempt.fix),
                attempt.accepted,
                Some(&attempt.fault),
                &attempt.reasons,
            ),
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
                let (mut state, mut span) =
                    (self.state(), self.ids.span("recovery", &self.root.span_id, now_ns()));
                span.set("bulwark.recovery", what);
                if state.reserve_span() {
                    state.done.push(span);
                }
            }
            RunEvent::Trial { number, seed, target, trace, verdict } => {
                let mut state = self.state();
                let is_full = state.trials == MAX_TRIALS;
                let Some(set) = &mut state.batch else { return };
                (set.trials, set.failed) = (set.trials + 1, set.failed + u64::from(verdict.failed()));
                let (kept, most) = (
                    &mut set.kept[usize::from(verdict.passed())],
                    SAMPLED_PER_BATCH[usize::from(verdict.passed())],
                );
                if is_full || kept.range(..number).count() == most {
                    return;
                }
                let real_ns = if target.has_virtual_time() { 0 } else { trace.elapsed_ms * 1_000_000 };
                let start_ns = now_ns().saturating_sub(real_ns).max(set.span.start_time_unix_nano);
                let scrubber = self.with_content.then(|| trial::scrubber(trace));
                let mut spans = SampledTrial { ids: &self.ids, target, trace, verdict, start_ns, scrubber }
                    .spans(&set.span.span_id);
                spans[0]
                    .set("bulwark.trial.seed", seed)
                    .set("bulwark.fault", set.fault.as_deref())
                    .set("bulwark.replayable", set.is_replayable);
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
        let mut state = self.state();
        state.end_phase();
        let mut root = Span {
            name: format!("bulwark {}", run.command),
            end_time_unix_nano: now_ns(),
            ..self.root.clone()
        };
        root.set("bulwark.target", &*run.target)
            .set("bulwark.run", &*run.id)
            .set("bulwark.seed", run.seed)
            .set("bulwark.verdict", verdict);
        std::iter::once(root).chain(state.done.drain(..)).collect()
    }
}
