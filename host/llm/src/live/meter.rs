//! Estimates and totals the cost of live calls, and enforces the cap on their number.

use std::collections::BTreeSet;

use bulwark_common::InputError;
use bulwark_common::http::{Request, TimedResponse};
use bulwark_common::text::count;
use bulwark_core::live::LiveModelConfig;
use bulwark_protocols::model::{BYTES_PER_TOKEN, Tokens, reported, reported_or_estimated};
use parking_lot::Mutex;

use super::samples::SampleFile;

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
    pub fn count_call(&self, sample: &SampleFile) -> Result<(), InputError> {
        let mut totals = self.totals.lock();
        if totals.calls == self.max_calls {
            totals.is_capped = true;
            let cap = count(self.max_calls, "live call");
            let error = InputError::new(format!("the run needs more than its cap of {cap}, and has stopped"));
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
        self.totals.lock().calls -= 1;
    }

    pub fn is_capped(&self) -> bool {
        self.totals.lock().is_capped
    }

    fn estimate(&self, SampleFile { service, live, routed, .. }: &SampleFile) -> String {
        let recordings = service.cassette.iter().flat_map(|cassette| cassette.recordings());
        let outputs =
            recordings.filter_map(|recording| Some(reported(&recording.response.reply.body())?.output));
        let input = routed.request.body.len() as u64 / BYTES_PER_TOKEN;
        let output = outputs.max().unwrap_or(ASSUMED_OUTPUT_TOKENS);
        let all = Tokens::new(input * self.max_calls, output * self.max_calls);
        let lacks_price = live.price.is_none() && live.substitute.is_none();
        format!(
            "`{}` has no recording for a request, so real calls now go to {}. Cost estimate at the cap of {}: {}{}. `--offline` makes none.",
            service.name,
            live.url.origin().ascii_serialization(),
            count(self.max_calls, "call"),
            describe_cost(all, live.price.map(|rates| rates.dollars(all))),
            if lacks_price { " (set `live.price` for dollars)" } else { "" },
        )
    }

    pub fn record_usage(&self, live: &LiveModelConfig, request: &Request, response: &TimedResponse) {
        let tokens = reported_or_estimated(&request.body, &response.body);
        let mut totals = self.totals.lock();
        totals.answers += 1;
        totals.tokens = totals.tokens + tokens;
        if let Some(rates) = live.price {
            *totals.dollars.get_or_insert(0.0) += rates.dollars(tokens);
        }
    }

    pub fn summary(&self) -> Option<String> {
        let totals = self.totals.lock();
        (totals.calls > 0).then(|| {
            let (calls, kept) = (count(totals.calls, "live call"), count(totals.answers, "sample"));
            format!("Made {calls} and kept {kept}: {}.", describe_cost(totals.tokens, totals.dollars))
        })
    }
}
