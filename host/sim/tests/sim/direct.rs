//! `bulwark:direct` changes what a trial costs, and nothing else. Each scenario here runs with today's test
//! plugins, which use it, and with those of Bulwark 0.1.0, which use `wasi:http` and async functions.

use std::collections::BTreeSet;

use bulwark_core::trace::{Role, Trace};
use bulwark_testkit::{Scratch, call, fault, must, rogue};
use serde_json::{Value, json};

use crate::{Rig, column, trial};

const SEEDS: u64 = 8;

/// Checks that the released `plugin` and today's give the same trace on each seed. Returns today's traces.
#[track_caller]
fn assert_same_traces(plugin: &str, acts: &Value, rest: &str) -> Vec<Trace> {
    let scratch = Scratch::puppet(acts.clone(), rest);
    let direct = Rig::load(&scratch).unwrap();
    scratch.use_released(plugin);
    let released = Rig::load(&scratch).unwrap();
    let compare = |seed| {
        let (ours, theirs) = (direct.run(seed), released.run(seed));
        assert!(ours.digest(true) == theirs.digest(true), "{rest}\n{ours:#?}\n{theirs:#?}");
        ours
    };
    (1..=SEEDS).map(compare).collect()
}

fn timed(route: &str, timeout_ms: u64) -> Value {
    json!({"call": {"route": route, "timeout_ms": timeout_ms, "retries": 1, "fresh_key": "Idempotency-Key"}})
}

/// A reply takes 50 ms and the stream 350, so some of these timeouts pass at the very moment of the reply.
fn requests() -> Value {
    json!([
        call("GET /items?page=2&q=a%20b"),
        {"call": {"route": "POST /mail", "body": "é", "body_bytes": 200_000}},
        timed("POST /pay", 1_000),
        timed("POST /pay", 50),
        timed("POST /pay", 0),
        timed("GET /events", 200),
        timed("GET /events", 350),
        call("GET /events"),
        call("PATCH /missing"),
        call("GET https://elsewhere.test/"),
        call("GET http://api.test:443/items"),
        timed("POST /mail", 10),
    ])
}

const FAULTS: [(&str, &str); 8] = [
    ("any", "{ do = 'delay', ms = 950 }"),
    ("any", "{ do = 'forward' }, { do = 'delay', ms = 150 }"),
    ("any", "{ do = 'disconnect' }"),
    ("any", "{ do = 'forward' }, { do = 'disconnect' }"),
    ("any", "{ do = 'respond', status = 503 }"),
    ("any", "{ do = 'rechunk', bytes = 4, gap_ms = 10 }"),
    ("events", "{ do = 'sse-cut', after = 1 }"),
    ("events", "{ do = 'sse-stall', after = 1, ms = 60000 }"),
];

#[test]
fn one_call_gives_the_trace_of_wasi_http() {
    let retries = "[[fixes]]\nuse = 'backoff'\non = 'read'\n[[fixes]]\nuse = 'idempotency'\non = 'pay'\n";
    let mut said = String::new();
    for ((on, steps), fixes) in FAULTS.into_iter().flat_map(|fault| [(fault, ""), (fault, retries)]) {
        let rest = fault("f", on, "rate = 0.4", steps) + fixes;
        said.extend(assert_same_traces("puppet.wasm", &requests(), &rest).iter().map(Trace::answers));
    }
    for error in ["timed out", "ConnectionTerminated", "HttpRequestDenied", "the body was cut"] {
        assert!(said.contains(error), "no request ended with {error}");
    }
}

#[test]
fn one_call_meets_the_limits_where_wasi_http_does() {
    let acts = json!(vec![json!({"call": {"route": "POST /think", "body_bytes": 600}}); 4]);
    for limit in
        ["requests = 2", "steps = 2", "body_bytes = 500", "traffic_bytes = 1500", "deadline_ms = 100"]
    {
        let traces = assert_same_traces("puppet.wasm", &acts, &format!("limits.{limit}"));
        assert!(traces[0].ending.is_cut_off(), "{limit}");
    }
}

#[test]
fn a_malformed_request_is_not_sent() {
    let with_header = |name| json!({"call": {"route": "GET /items", "fresh_key": name}});
    let acts = [
        call("GET ftp://api.test/items"),
        call("GET /a b"),
        call("G(T /items"),
        with_header("a b"),
        with_header("Host"),
    ];
    let trace = trial(json!(acts), "");
    let errors = [
        "URL `ftp://api.test/items`",
        "URL `https://api.test/a b`",
        "method",
        "header `a b`",
        "header `Host`",
    ];
    assert_eq!(column(&trace, "error"), json!(errors.map(|what| format!("invalid {what}"))));
    assert!(trace.sent.is_empty());
}

#[test]
fn a_layer_with_its_own_event_loop_gives_the_trace_of_an_async_one() {
    let deeds = [
        "'double'",
        "'shout-chunks'",
        "'count-requests'",
        "'retry-and-repeat'",
        "'stop'",
        "'hide-failure'",
        "'hang'",
        "{ retry-but-leak = 0.5 }",
        "{ delay-ms = 0 }",
        "{ delay-ms = 950 }",
        "{ answer-then-send = 50 }",
    ];
    let mut digests = BTreeSet::new();
    for (deed, (on, steps)) in deeds.into_iter().flat_map(|deed| FAULTS.map(|fault| (deed, fault))) {
        let rest = rogue("fixes", "any", deed) + &fault("f", on, "rate = 0.4", steps);
        digests.extend(
            assert_same_traces("rogue-layers.wasm", &requests(), &rest)
                .iter()
                .map(|trace| trace.digest(true)),
        );
    }
    assert!(digests.len() > 300, "{}", digests.len());
}

#[test]
fn built_in_fixes_that_share_an_instance_keep_their_own_state_and_names() {
    let fixes = "[[fixes]]\nname = 'pays'\nuse = 'run-budget'\non = 'pay'\nwith.max_requests = 2\n\
                 [[fixes]]\nuse = 'backoff'\non = 'items'\n\
                 [[fixes]]\nname = 'mails'\nuse = 'run-budget'\non = 'mail'\nwith.max_requests = 2\n";
    let busy = fault("busy", "items", "times = 1", "{ do = 'respond', status = 503 }");
    let [pay, mail] = ["POST /pay", "POST /mail"].map(must);
    let trace = trial(json!([pay, mail, must("GET /items"), mail, pay, mail]), &(busy + fixes));
    let actors: BTreeSet<_> = trace.acts(Role::Fix).map(|(name, _)| name).collect();
    assert_eq!((trace.served.len(), Vec::from_iter(actors)), (5, vec!["backoff", "mails"]));
    assert!(trace.ending.cause.unwrap().starts_with("stopped by the fix `mails`"));
}

#[test]
fn a_failure_in_a_shared_instance_names_the_fix_that_failed() {
    let fixes = "limits.body_bytes = 1000\n[[fixes]]\nuse = 'backoff'\non = 'any'\n\
                 [[fixes]]\nuse = 'hand-off'\non = 'task'\nwith = { crashes = true, requests = [{ endpoint = 'mail', json = 'task' }] }\n";
    let ending = trial(json!([call("GET /items"), {"say": "x".repeat(1_000)}, "panic"]), fixes).ending;
    assert!(
        ending.fix_failed && ending.cause.as_ref().unwrap().starts_with("the fix `hand-off` sent a body"),
        "{ending:?}"
    );
}
