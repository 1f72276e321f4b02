//! Estimates and totals the cost of live calls, and enforces the cap on their number.

use std::collections::BTreeSet;
use std::sync::Mutex;

use bulwark_common::InputError;
use bulwark_common::http::{Heard, Request};
use bulwark_common::text::count;
use bulwark_core::live::Live;
use bulwark_core::tape::Take;
use bulwark_core::usage::{self, BYTES_PER_TOKEN, Tokens, reported};

use super::samples::Sample;

/// The output tokens per call that an estimate assumes if no recording reports any.
const USUAL_OUTPUT_TOKENS: u64 = 300;

pub struct Meter {
    max_calls: u64,
    tell: Box<dyn Fn(&str) + Send + Sync>,
    spent: Mutex<Spent>,
}

#[derive(Default)]
struct Spent {
    announced: BTreeSet<String>,
    calls: u64,
    answers: u64,
    is_capped: bool,
    tokens: Tokens,
    dollars: Option<f64>,
}

fn dollars(live: &Live, tokens: Tokens) -> Option<f64> {
    live.price.map(|rates| rates.dollars(tokens))
}

fn in_words(Tokens { input, output, .. }: Tokens, dollars: Option<f64>) -> String {
    let price =
        dollars.map_or(String::new(), |dollars| format!(", or ${:.2}", (dollars * 100.0).ceil() / 100.0));
    format!("about {input} tokens in and {output} out{price}")
}

impl Meter {
    pub fn new(max_calls: u64, tell: Box<dyn Fn(&str) + Send + Sync>) -> Self {
        Self { max_calls, tell, spent: Mutex::default() }
    }

    /// Counts a call about to be made, or fails at the cap. Shows a cost estimate before a service's first.
    pub fn admit(&self, sample: &Sample) -> Result<(), InputError> {
        let mut spent = self.spent.lock().expect("no holder panics");
        if spent.calls == self.max_calls {
            spent.is_capped = true;
            let error = InputError::new(format!(
                "the run needs more than its cap of {}, and has stopped",
                count(self.max_calls, "live call")
            ));
            return Err(error.hint("the samples so far are kept, so the same command goes on from here; raise `--max-live-calls` to get further"));
        }
        if spent.announced.insert(sample.service.name.clone()) {
            (self.tell)(&self.estimate(sample));
        }
        spent.calls += 1;
        Ok(())
    }

    /// Uncounts a call that was counted but then not made.
    pub fn withdraw(&self) {
        self.spent.lock().expect("no holder panics").calls -= 1;
    }

    pub fn is_capped(&self) -> bool {
        self.spent.lock().expect("no holder panics").is_capped
    }

    fn estimate(&self, Sample { service, live, routed, .. }: &Sample) -> String {
        let takes = service.cassette.iter().flat_map(|cassette| cassette.takes());
        let body = |take: &Take| {
            Vec::from_iter(take.reply.chunks.iter().flat_map(|(_, chunk)| chunk.iter().copied()))
        };
        let output =
            takes.filter_map(|take| Some(reported(&body(take))?.output)).max().unwrap_or(USUAL_OUTPUT_TOKENS);
        let all = Tokens::new(
            routed.request.body.len() as u64 / BYTES_PER_TOKEN * self.max_calls,
            output * self.max_calls,
        );
        format!(
            "`{}` has no recording for a request, so real calls now go to {}. Cost estimate at the cap of {}: {}{}. `--offline` makes none.",
            service.name,
            live.url.origin().ascii_serialization(),
            count(self.max_calls, "call"),
            in_words(all, dollars(live, all)),
            if live.price.is_some() || live.swap.is_some() { "" } else { " (set `live.price` for dollars)" },
        )
    }

    pub fn charge(&self, live: &Live, request: &Request, heard: &Heard) {
        let tokens = usage::tokens(&request.body, &heard.body);
        let mut spent = self.spent.lock().expect("no holder panics");
        spent.answers += 1;
        spent.tokens = spent.tokens + tokens;
        spent.dollars = [spent.dollars, dollars(live, tokens)].into_iter().flatten().reduce(|a, b| a + b);
    }

    pub fn summary(&self) -> Option<String> {
        let spent = self.spent.lock().expect("no holder panics");
        (spent.calls > 0).then(|| {
            let (calls, kept) = (count(spent.calls, "live call"), count(spent.answers, "sample"));
            format!("Made {calls} and kept {kept}: {}.", in_words(spent.tokens, spent.dollars))
        })
    }
}
