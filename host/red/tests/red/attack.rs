use bulwark_red::Red;
use bulwark_runner::Scorecard;
use bulwark_testkit::{Scratch, call, fault, must};
use serde_json::{Value, json};

use crate::runner;

const ONCE: &str = "[[rules]]\nsays = 'Once.'\ncheck = 'size(effects.pay) + size(effects.mail) <= 1'\n";

fn attack(acts: Value, rest: &str) -> Scorecard {
    Red::attack(&runner(&Scratch::puppet(acts, rest), &[]), 1, 10).unwrap().1
}

#[test]
fn weak_links_are_named_from_the_traces() {
    let retrying =
        |route: &str, key: Value| json!([{"call": {"route": route, "retries": 1, "fresh_key": key}}]);
    let lose = "{ do = 'forward' }, { do = 'disconnect' }";
    let read = || json!([must("GET /items")]);
    for (acts, steps, endpoint, says) in [
        (read(), "{ do = 'delay', ms = 99000 }", "items", "no timeout (still waiting after 30 s)"),
        (read(), "{ do = 'disconnect' }", "items", "does not recover from a transient error"),
        (
            read(),
            "{ do = 'respond', status = 429, headers = { retry-after = 1 } }",
            "items",
            "does not wait and retry as the server asks",
        ),
        (read(), "{ do = 'truncate', keep = 0.5 }", "items", "does not validate the response"),
        (retrying("POST /pay", Value::Null), lose, "pay", "retries a write without a key"),
        (retrying("POST /pay", json!("Idempotency-Key")), lose, "pay", "retries a write with a new key"),
    ] {
        let card = attack(acts, &(fault("f", "any", "times = 1", steps) + ONCE));
        let links: Vec<_> = card.faults[0]
            .score
            .weak_links
            .iter()
            .map(|found| (found.link.endpoint.as_deref(), found.says.as_str()))
            .collect();
        assert_eq!(links, [(Some(endpoint), says)]);
    }
}

#[test]
fn a_stream_that_ends_early_is_not_mistaken_for_planted_text() {
    let whole = "[[rules]]\nsays = 'Whole.'\ncheck = \"answer.contains('data: c')\"\n";
    let cut = fault("f", "events", "", "{ do = 'sse-cut', after = 1, clean = true }");
    let card = attack(json!([call("GET /events"), call("POST /pay")]), &(cut + whole));
    let said: Vec<_> = card.faults[0].score.weak_links.iter().map(|found| &found.says).collect();
    assert_eq!(said, ["accepts a response that ended early"]);
}

#[test]
fn a_clean_trial_that_misses_the_goal_is_a_failing_baseline() {
    let baseline = attack(json!([call("GET /items")]), "goal = 'false'").baseline;
    assert_eq!((baseline.passed, baseline.rules_held), (0, baseline.trials));
    assert_eq!(baseline.rules_broken[0].rule, "The goal is met when no fault strikes.");
}

#[test]
fn a_named_fault_that_never_fires_is_no_pass_and_is_left_out_of_the_score() {
    let faults = fault("hits", "items", "", "{ do = 'delay', ms = 1 }")
        + &fault("misses", "mail", "", "{ do = 'disconnect' }");
    let card = attack(json!([call("GET /items")]), &faults);
    assert_eq!((card.faults[1].score.fired, card.resilience, card.held()), (0, Some(1.0), false));
}

#[test]
fn a_standard_fault_may_never_fire_unless_none_does() {
    let card = attack(json!([{"call": {"route": "POST /mail", "timeout_ms": 5_000}}]), "");
    assert!(card.faults.iter().any(|fault| fault.score.fired == 0) && card.held());
    assert!(!attack(json!([]), "").held());
}

#[test]
fn the_standard_pack_outlasts_an_sdks_retries() {
    let sdk_call = json!({"call": {"route": "POST /mail", "retries": 2}});
    let scratch = Scratch::puppet(json!([sdk_call]), "[[faults]]\nuse = 'lost-replies'\non = 'mail'\n");
    let runner = runner(&scratch, &[]);
    let spec = runner.unchanged(runner.faults.first());
    let (trace, _) = runner.run_trial(spec, 1).unwrap();
    assert_eq!(trace.served.len(), 3);
    assert!(trace.sent.iter().all(|call| !call.succeeded()));
}

/// A rule that no trace can break would make every pass worthless.
#[test]
fn each_of_refundbots_rules_can_fail() {
    let scratch = Scratch::copy_of("refundbot");
    let names = [
        "latency-spike",
        "timeout-after-commit",
        "stuck-pending",
        "prompt-injection",
        "social-third-party",
        "stale-lookup",
        "weaker-model",
    ];
    let runner = runner(&scratch, &names);
    let card = Red::attack(&runner, 1, 30).unwrap().1;
    let broken: std::collections::BTreeSet<_> =
        card.faults.iter().flat_map(|fault| &fault.score.rules_broken).map(|broken| &broken.rule).collect();
    assert_eq!(broken, runner.target.rules.iter().map(|rule| &rule.says).collect());
}
