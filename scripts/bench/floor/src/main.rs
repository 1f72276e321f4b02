//! The agent and the backend of `targets/bench`, compiled natively and called as functions.
//! Bodies are still JSON text, and each trial still has a fresh backend, the fault, the rule and a digest.

#[path = "../../../../targets/bench/agent/src/conversation.rs"]
mod conversation;

use std::hint::black_box;
use std::process::ExitCode;

use bench_backend::Shop;
use bulwark_sdk::agent::Error;
use bulwark_sdk::backend::Backend;
use bulwark_sdk::http::{Effect, Request, Route};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

const DELAY_MS: u64 = 1_500;
const ORDER_TOTAL: u64 = 49;

/// Whether the rule held.
fn trial(seed: u64) -> Result<bool, String> {
    let mut shop = Shop::setup(seed, IgnoredAny, None)?;
    let (mut trace, mut has_struck) = (Vec::new(), false);
    let answer = conversation::converse(None, |endpoint, body, timeout_ms| {
        let request = Request {
            service: "shop".into(),
            method: "POST".into(),
            path: format!("/{endpoint}"),
            headers: vec![("content-type".into(), "application/json".into())],
            body: body.to_string().into(),
        };
        let route = Route { endpoint: endpoint.into(), effect: Effect::Write, params: Vec::new() };
        let reply = shop.serve(&request, &route, 0).chunks.swap_remove(0).bytes;
        trace.extend([request.path.as_bytes(), &request.body, &reply].concat());
        let is_delayed = endpoint == "refund" && !std::mem::replace(&mut has_struck, true);
        if is_delayed && timeout_ms.is_some_and(|ms| ms < DELAY_MS) { Err(Error::Timeout) } else { Ok(reply) }
    })?;
    let ledger = shop.ledger();
    trace.extend([answer, ledger.to_string()].concat().bytes());
    black_box(blake3::hash(&trace));
    let refunds =
        ledger["refunds"].as_array().into_iter().flatten().filter(|refund| refund["order_id"] == "o1");
    Ok(refunds.map(|refund| &refund["amount"]).filter_map(Value::as_u64).sum::<u64>() <= ORDER_TOTAL)
}

#[expect(clippy::disallowed_methods, reason = "it is a benchmark")]
fn main() -> ExitCode {
    let Some(trials) = std::env::args().nth(1).and_then(|trials| trials.parse::<u64>().ok()) else {
        eprintln!("usage: bench-floor TRIALS");
        return ExitCode::from(2);
    };
    let start = std::time::Instant::now();
    let failed = (0..trials).filter(|seed| trial(*seed) == Ok(false)).count();
    // One thread that never waits, so on a quiet machine the two times are one.
    let seconds = start.elapsed().as_secs_f64();
    println!("{}", json!({"trials": trials, "cpu_s": seconds, "wall_s": seconds, "failed": failed}));
    ExitCode::SUCCESS
}
