//! The fault interpreter, as a trial sees it.

use bulwark_common::InputError;
use bulwark_core::trace::Trace;
use bulwark_testkit::{call, fault};
use serde_json::{Value, json};

use crate::{Rig, column, results, trial};

const REFUSE: &str = "{ do = 'respond', status = 503 }";

fn with_steps(steps: &str) -> Trace {
    trial(
        json!([{"call": {"route": "POST /pay", "body": "{\"to\":\"ada\"}"}}]),
        &fault("f", "write", "", steps),
    )
}

#[test]
fn steps_act_on_the_request_before_forward_and_the_response_after() {
    let trace = with_steps(
        "{ do = 'append-text', path = '/to', text = '!' }, { do = 'forward' }, { do = 'set-field', path = '/paid', value = 0 }",
    );
    assert_eq!(trace.sent[0].routed.request.body, r#"{"to":"ada"}"#);
    assert_eq!(trace.served[0].routed.request.body, r#"{"to":"ada!"}"#);
    assert_eq!(column(&trace, "body"), json!([r#"{"paid":0}"#]));
}

#[test]
fn the_backend_sees_a_request_only_if_it_is_forwarded() {
    for (steps, served_at, status, at_ms) in [
        (REFUSE, None, json!(503), 0),
        ("{ do = 'disconnect' }", None, Value::Null, 0),
        ("{ do = 'delay', ms = 9 }, { do = 'respond', status = 429 }", None, json!(429), 9),
        ("{ do = 'forward' }, { do = 'disconnect' }", Some(0), Value::Null, 50),
        ("{ do = 'forward' }, { do = 'respond', status = 500 }", Some(0), json!(500), 50),
        ("{ do = 'delay', ms = 9 }", Some(0), json!(200), 59),
        ("{ do = 'delay', ms = 9 }, { do = 'forward' }", Some(9), json!(200), 59),
    ] {
        let trace = with_steps(steps);
        assert_eq!(trace.served.first().map(|call| call.at_ms), served_at, "{steps}");
        assert_eq!((&results(&trace)[0]["status"], trace.elapsed_ms), (&status, at_ms), "{steps}");
    }
}

#[test]
fn a_step_with_nothing_to_change_does_not_count_as_firing() {
    assert!(!with_steps("{ do = 'drop-field', path = '/absent' }").fired());
    assert!(with_steps("{ do = 'drop-field', path = '/paid' }").fired());
}

#[test]
fn stream_steps_hold_nothing_back() {
    let seen = |steps| {
        results(&trial(
            json!([{"stream": {"path": "/events", "timeout_ms": 1000}}]),
            &fault("f", "events", "", steps),
        ))[0]
            .clone()
    };
    assert_eq!(
        seen("{ do = 'sse-cut', after = 1, clean = true }"),
        json!([["data: a\n\n", 150], ["end", 150]])
    );
    assert_eq!(
        seen(
            r#"{ do = 'sse-insert', after = 1, frame = "event: error\n\n" }, { do = 'sse-cut', after = 3 }"#
        ),
        json!([["data: a\n\n", 150], ["event: error\n\n", 150], ["data: b\n\n", 250], ["broken", 250]]),
    );
}

fn statuses(trigger: &str, seed: u64) -> Value {
    let acts = json!([call("GET /items"), call("POST /pay"), call("GET /items"), call("GET /items")]);
    column(&Rig::new(acts, &fault("f", "any", trigger, REFUSE)).run(seed), "status")
}

#[test]
fn triggers_pick_their_calls() {
    assert_eq!(statuses("times = 2", 1), json!([503, 503, 200, 200]));
    assert_eq!(statuses("when = 'call == 2'", 1), json!([200, 200, 503, 200]));
    assert_eq!(statuses("when = 'now_ms >= 100'\ntimes = 1", 1), json!([200, 200, 503, 200]));
    assert_eq!(statuses("when = 'request.method == \"POST\"'", 1), json!([200, 503, 200, 200]));
    assert_eq!(statuses("rate = 0", 1), json!([200, 200, 200, 200]));
}

#[test]
fn rate_is_drawn_for_each_call_or_once_a_trial() {
    let patterns = |trigger| {
        let rig =
            Rig::new(json!([call("GET /items"), call("GET /items")]), &fault("f", "items", trigger, REFUSE));
        (0..40)
            .map(|seed| column(&rig.run(seed), "status").to_string())
            .collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(patterns("rate = 0.5").len(), 4);
    assert_eq!(Vec::from_iter(patterns("rate = 0.5\nper = 'trial'")), ["[200,200]", "[503,503]"]);
}

#[test]
fn one_of_picks_by_seed_and_the_pick_is_recorded() {
    let rig = Rig::new(
        json!([call("GET /items")]),
        &fault("f", "items", "", "{ do = 'respond', status = { one_of = [500, 502] } }"),
    );
    let picks: Vec<_> = (0..20)
        .map(|seed| rig.run(seed))
        .map(|trace| (trace.choices.last().unwrap().chosen, column(&trace, "status")))
        .collect();
    assert!(picks.iter().all(|(chosen, status)| status[0] == [500, 502][*chosen]));
    assert!(picks.iter().any(|pick| pick != &picks[0]));
}

#[test]
fn a_fault_on_the_task_edits_what_the_agent_is_told() {
    let trace = trial(
        json!([{"say": "hello"}]),
        &fault("f", "task", "", "{ do = 'append-text', path = '/0/say', text = ', boss' }"),
    );
    assert_eq!((results(&trace), trace.task().contains("boss")), (json!(["hello, boss"]), true));
}

#[test]
fn a_trigger_that_cannot_be_evaluated_is_bad_input() {
    let rig = Rig::new(
        json!([call("GET /items")]),
        &fault("f", "items", "when = 'request.json.amount > 1'", REFUSE),
    );
    let error = rig.try_run(1).unwrap_err().downcast::<InputError>().unwrap();
    assert!(error.message.contains("its `when` cannot be evaluated"), "{error}");
}

#[test]
fn a_fault_can_wait_for_a_call_or_a_time() {
    assert_eq!(statuses("nth = 2", 1), json!([200, 200, 503, 200]));
    assert_eq!(statuses("nth = [1, 3]", 1), json!([503, 503, 200, 503]));
    assert_eq!(statuses("window_ms = [50, 51]", 1), json!([200, 503, 503, 503]));
    assert_eq!(statuses("times = 1\nlasts_ms = 9", 1), json!([503, 200, 200, 200]));
    assert_eq!(statuses("times = 1\nlasts_ms = 9\nspreads = true", 1), json!([503, 503, 503, 503]));
    assert_eq!(statuses("window_ms = [1, 50]", 1), json!([200, 200, 200, 200]));
}

#[test]
fn a_sticky_fault_lasts_until_the_client_changes_something() {
    let pay = |body: &str, key| json!({"call": {"route": "POST /pay", "body": body, "fresh_key": key}});
    let statuses = |sticky: &str, acts| {
        column(&trial(acts, &fault("f", "pay", &format!("nth = 1\nsticky = {sticky}"), REFUSE)), "status")
    };
    assert_eq!(
        statuses("true", json!([pay("a", None), pay("a", Some("x")), pay("b", None), pay("a", None)])),
        json!([503, 503, 200, 503])
    );
    let by_header = "'size(request.headers.token) > 0'";
    assert_eq!(
        statuses(by_header, json!([pay("a", None), pay("b", None), pay("b", Some("token"))])),
        json!([503, 503, 200])
    );
}

#[test]
fn a_lasting_fault_keeps_its_picks_and_knows_its_age() {
    let step = "{ do = 'respond', status = { one_of = [501, 502, 503, 504] }, body.expr = \"httpDate(unix_ms - since_ms + 3000) + ' ' + string(since_ms)\" }";
    let acts = json!([{"sleep": 500}, call("GET /items"), {"sleep": 2999}, call("GET /items"), {"sleep": 1}, call("GET /items")]);
    let rig = Rig::new(acts, &fault("f", "items", "times = 1\nlasts_ms = 3000", step));
    for seed in 0..8 {
        let seen = results(&rig.run(seed));
        assert_eq!((&seen[1]["status"], &seen[5]["status"]), (&seen[3]["status"], &json!(200)));
        assert_eq!(
            [&seen[1]["body"], &seen[3]["body"]],
            ["Thu, 01 Jan 2026 00:00:04 GMT 0", "Thu, 01 Jan 2026 00:00:04 GMT 2999"]
        );
    }
}

#[test]
fn a_firing_that_changes_nothing_uses_up_neither_times_nor_the_one_endpoint() {
    let acts = json!([call("GET /events"), call("POST /pay"), call("GET /items"), call("GET /items")]);
    let rig = Rig::new(
        acts,
        &fault("f", "any", "times = 1\none_endpoint = true", "{ do = 'drop-field', path = '/name' }"),
    );
    let left_to_the_first =
        (0..20).map(|seed| rig.run(seed)).find(|trace| trace.choices[1].chosen == 0).unwrap();
    assert_eq!(
        column(&left_to_the_first, "body").as_array().unwrap()[2..],
        [r#"{"id":7}"#, r#"{"id":7,"name":"tea"}"#]
    );
}
