//! Estimates and totals the cost of live calls, and enforces the cap on their number.

use std::collections::BTreeSet;
use std::sync::Mutex;

use bulwark_common::InputError;
use bulwark_common::http::{Request, TimedResponse};
use bulwark_common::text::count;
use bulwark_core::cassette_file::RecordedReply;
use bulwark_core::live::LiveModelConfig;
use bulwark_core::usage::{self, BYTES_PER_TOKEN, Tokens, reported};

use super::samples::Sample;

/// The output tokens per call that an estimate assumes if no recording reports any.
const ASSUMED_OUTPUT_TOKENS: u64 = 300;

pub struct Meter {
    max_calls: u64,
    notify: Box<dyn Fn(&str) + Send + Sync>,
    totals: Mutex<MeterTotals>,
}

#[derive(Default)]
struct MeterTotals {
    announced: BTreeSet<String>,
    calls: u64,
    answers: u64,
    is_capped: bool,
    tokens: Tokens,
    dollars: Option<f64>,
}

fn dollars(live: &LiveModelConfig, tokens: Tokens) -> Option<f64> {
    live.price.map(|rates| rates.dollars(tokens))
}

fn describe_cost(Tokens { input, output, .. }: Tokens, dollars: Option<f64>) -> String {
    let price =
        dollars.map_or(String::new(), |dollars| format!(", or ${:.2}", (dollars * 100.0).ceil() / 100.0));
    format!("about {input} tokens in and {output} out{price}")
}

impl Meter {
    pub fn new(max_calls: u64, notify: Box<dyn Fn(&str) + Send + Sync>) -> Self {
        Self { max_calls, notify, totals: Mutex::default() }
    }

    /// Counts a call about to be made, or fails at the cap. Shows a cost estimate before a service's first.
    pub fn count_call(&self, sample: &Sample) -> Result<(), InputError> {
        let mut totals = self.totals.lock().expect("no holder panics");
        if totals.calls == self.max_calls {
            totals.is_capped = true;
            let error = InputError::new(format!(
                "the run needs more than its cap of {}, and has stopped",
                count(self.max_calls, "live call")
            ));
            return Err(error.hint("the samples so far are kept, so the same command goes on from here; raise `--max-live-calls` to get further"));
        }
        if totals.announced.insert(sample.service.name.clone()) {
            (self.notify)(&self.estimate(sample));
        }
        totals.calls += 1;
        Ok(())
    }

    /// Uncounts a call that was counted but then not made.
    pub fn uncount_call(&self) {
        self.totals.lock().expect("no holder panics").calls -= 1;
    }

    pub fn is_capped(&self) -> bool {
        self.totals.lock().expect("no holder panics").is_capped
    }

    fn estimate(&self, Sample { service, live, routed, .. }: &Sample) -> String {
        let takes = service.cassette.iter().flat_map(|cassette| cassette.responses());
        let body = |take: &RecordedReply| {
            Vec::from_iter(take.reply.chunks.iter().flat_map(|(_, chunk)| chunk.iter().copied()))
        };
        let output = takes
            .filter_map(|take| Some(reported(&body(take))?.output))
            .max()
            .unwrap_or(ASSUMED_OUTPUT_TOKENS);
        let all = Tokens::new(
            routed.request.body.len() as u64 / BYTES_PER_TOKEN * self.max_calls,
            output * self.max_calls,
        );
        format!(
            "`{}` has no recording for a request, so real calls now go to {}. Cost estimate at the cap of {}: {}{}. `--offline` makes none.",
            service.name,
            live.url.origin().ascii_serialization(),
            count(self.max_calls, "call"),
            describe_cost(all, dollars(live, all)),
            if live.price.is_some() || live.substitute.is_some() {
                ""
            } else {
                " (set `live.price` for dollars)"
            },
        )
    }

    pub fn record_usage(&self, live: &LiveModelConfig, request: &Request, response: &TimedResponse) {
        let tokens = usage::reported_or_estimated(&request.body, &response.body);
        let mut totals = self.totals.lock().expect("no holder panics");
        totals.answers += 1;
        totals.tokens = totals.tokens + tokens;
        totals.dollars = [totals.dollars, dollars(live, tokens)].into_iter().flatten().reduce(|a, b| a + b);
    }

    pub fn summary(&self) -> Option<String> {
        let totals = self.totals.lock().expect("no holder panics");
        (totals.calls > 0).then(|| {
            let (calls, kept) = (count(totals.calls, "live call"), count(totals.answers, "sample"));
            format!("Made {calls} and kept {kept}: {}.", describe_cost(totals.tokens, totals.dollars))
        })
    }
}
