//! What the contract promises a layer.

use bulwark_core::trace::Outcome;
use bulwark_testkit::{call, fault, must, rogue};
use serde_json::json;

use crate::{column, effects, results, trial};

#[test]
fn only_bound_endpoints_reach_a_layer() {
    let trace = trial(
        json!([call("GET /items"), call("POST /pay"), call("POST /mail")]),
        &rogue("fixes", "write", "'count-requests'"),
    );
    assert_eq!(column(&trace, "body"), json!([r#"{"id":7,"name":"tea"}"#, "1", "2"]));
}

#[test]
fn a_layer_serves_several_requests_at_once() {
    let layers = rogue("fixes", "mail", "'double'") + &rogue("fixes", "mail", "{ delay-ms = 1000 }");
    let trace = trial(json!([call("POST /mail")]), &layers);
    assert_eq!(trace.served.iter().map(|call| call.at_ms).collect::<Vec<_>>(), [1000, 1000]);
}

#[test]
fn a_layer_rewrites_a_stream_without_holding_it_back() {
    let trace = trial(
        json!([{"stream": {"path": "/events", "timeout_ms": 1000}}]),
        &rogue("fixes", "events", "'shout-chunks'"),
    );
    assert_eq!(
        results(&trace)[0],
        json!([["DATA: A\n\n", 150], ["DATA: B\n\n", 250], ["DATA: C\n\n", 350], ["end", 350]])
    );
}

#[test]
fn the_ledger_waits_for_a_layer_that_outlives_the_agent() {
    let trace = trial(json!([call("POST /mail")]), &rogue("fixes", "mail", "{ answer-then-send = 90000 }"));
    assert_eq!((trace.elapsed_ms, effects(&trace), trace.served[0].at_ms), (0, 1, 90_000));
}

#[test]
fn a_side_call_is_routed_afresh_and_meets_the_faults() {
    let layers = rogue("fixes", "pay", "{ side-call = { service = 'api', path = '/mail' } }")
        + &fault("f", "mail", "", "{ do = 'delay', ms = 5 }");
    let trace = trial(json!([call("POST /pay")]), &layers);
    assert_eq!((column(&trace, "status"), trace.elapsed_ms), (json!([201]), 55));
}

#[test]
fn a_fix_can_rewrite_the_task_but_rules_see_it_as_it_arrived() {
    let trace =
        trial(json!([{"say": "old"}]), &rogue("fixes", "task", r#"{ rewrite-task = '[{"say": "new"}]' }"#));
    assert_eq!((results(&trace), trace.task().contains("old")), (json!(["new"]), true));
}

#[test]
fn a_stopped_agent_sends_nothing_more() {
    let trace = trial(json!([call("GET /items"), call("POST /pay")]), &rogue("fixes", "items", "'stop'"));
    assert_eq!((trace.ending.outcome, trace.served.len()), (Outcome::Crashed, 0));
    assert_eq!(trace.ending.cause.unwrap(), "stopped by the fix `rogue-fix`: on principle");
}

#[test]
fn a_layer_can_replace_a_crash_but_not_a_cut_off() {
    let hide = rogue("fixes", "task", "'hide-failure'");
    assert_eq!(trial(json!([must("GET /missing")]), &hide).ending.outcome, Outcome::Answered);
    assert_eq!(trial(json!([{"sleep": 99_000}]), &hide).ending.outcome, Outcome::Deadline);
}
