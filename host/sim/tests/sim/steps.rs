//! The steps that edit headers, forms and streams, and values that are computed.

use bulwark_common::InputError;
use bulwark_testkit::{Scratch, call, fault};
use serde_json::{Value, json};

use crate::{Rig, column, results, trial};

const DELTAS: &str = r#"deltas = { service = "api", route = "GET /deltas", effect = "read", reply = { event_gap_ms = 100, sse = [{ event = "delta", data.d = "a€" }, { data.d = "bc" }, "[DONE]"] } }"#;

/// Each chunk that the agent read, with its time.
fn stream(path: &str, steps: &str) -> Value {
    let scratch = Scratch::puppet(
        json!([{"stream": {"path": path, "timeout_ms": 60_000}}]),
        &fault("f", "read", "", steps),
    );
    scratch.add_endpoints(DELTAS);
    results(&Rig::load(&scratch).unwrap().run(1))[0].clone()
}

#[test]
fn events_are_dropped_repeated_and_stalled_in_their_own_time() {
    assert_eq!(
        stream("/events", "{ do = 'sse-drop', after = 1 }"),
        json!([["data: a\n\n", 150], ["data: c\n\n", 350], ["end", 350]])
    );
    assert_eq!(
        stream("/events", "{ do = 'sse-repeat', after = 2 }")[2],
        json!(["data: c\n\ndata: c\n\n", 350])
    );
    assert_eq!(
        stream("/events", "{ do = 'sse-stall', after = 2, ms = 2500, heartbeat = ':', every_ms = 1000 }"),
        json!([
            ["data: a\n\n", 150],
            ["data: b\n\n", 250],
            [":", 1250],
            [":", 2250],
            ["data: c\n\n", 2750],
            ["end", 2750]
        ])
    );
    assert_eq!(
        stream("/items", "{ do = 'sse-cut', after = 0 }, { do = 'sse-stall', after = 0, ms = 70 }"),
        json!([["broken", 120]])
    );
}

#[test]
fn rechunking_cuts_a_character_in_two_and_leaves_the_rest_in_time() {
    let seen = stream("/deltas", "{ do = 'rechunk', inside_characters = true, gap_ms = 7 }");
    assert_eq!(seen[0], json!(["event: delta\ndata: {\"d\":\"a\u{fffd}", 150]));
    assert_eq!((&seen[1], &seen[2][1]), (&json!(["\u{fffd}\u{fffd}\"}\n\n", 157]), &json!(250)));
    assert_eq!(
        stream("/items", "{ do = 'rechunk', bytes = 16 }"),
        json!([[r#"{"id":7,"name":""#, 50], ["tea\"}", 51], ["end", 51]])
    );
}

#[test]
fn a_field_step_edits_each_event_as_it_passes() {
    assert_eq!(
        stream("/deltas", "{ do = 'cut-field', path = '/d', chars = 3 }"),
        json!([
            ["event: delta\ndata: {\"d\":\"a€\"}\n\n", 150],
            ["data: {\"d\":\"b\"}\n\n", 250],
            ["data: [DONE]\n\n", 350],
            ["end", 350]
        ])
    );
}

#[test]
fn matching_picks_the_events_that_count() {
    assert_eq!(
        stream("/deltas", "{ do = 'sse-cut', after = 1, matching = 'bc', clean = true }")[2],
        json!(["end", 250])
    );
    let edited = stream("/deltas", "{ do = 'drop-field', path = '/d', matching = 'event: delta' }");
    assert_eq!([&edited[0][0], &edited[1][0]], ["event: delta\ndata: {}\n\n", "data: {\"d\":\"bc\"}\n\n"]);
    assert_eq!(
        stream("/items", "{ do = 'drop-field', path = '/id', matching = 'coffee' }")[0][0],
        r#"{"id":7,"name":"tea"}"#
    );
}

#[test]
fn a_repeated_stream_has_its_first_timing_and_never_reaches_the_backend() {
    let listen = json!({"stream": {"path": "/events", "timeout_ms": 1000}});
    let trace = trial(json!([listen, listen]), &fault("f", "events", "", "{ do = 'repeat-response' }"));
    assert_eq!(
        results(&trace)[1],
        json!([["data: a\n\n", 450], ["data: b\n\n", 550], ["data: c\n\n", 650], ["end", 650]])
    );
    assert_eq!(trace.served.len(), 1);
}

#[test]
fn a_repeat_is_of_the_first_the_previous_or_the_same_request() {
    let echo = fault(
        "echo",
        "items",
        "",
        "{ do = 'set-field', path = '', value.expr = 'request.query.q + string(call)' }",
    );
    let acts = json!(["a", "b", "c", "b"].map(|query| call(&format!("GET /items?q={query}"))));
    for (of, expected) in
        [("first", "a1 a1 a1 a1"), ("previous", "a1 a1 b2 c3"), ("same-request", "a1 b2 c3 b2")]
    {
        let repeat = fault(
            "f",
            "items",
            "",
            &format!("{{ do = 'forward' }}, {{ do = 'repeat-response', of = '{of}' }}"),
        );
        let bodies: Vec<String> =
            serde_json::from_value(column(&trial(acts.clone(), &(repeat + &echo)), "body")).unwrap();
        assert_eq!(bodies.join(" ").replace('"', ""), expected);
    }
}

#[test]
fn headers_status_and_forms_are_edited_on_either_side() {
    let steps = "{ do = 'set-header', name = 'Content-Type', value = 'application/x-www-form-urlencoded' }, { do = 'drop-header', name = 'key' }, \
        { do = 'set-field', path = '/amount', value.expr = 'int(request.body.split(\"=\")[1]) * 100' }, { do = 'forward' }, \
        { do = 'set-status', status = 500 }, { do = 'set-header', name = 'was', value.expr = 'response.json.paid ? response.status : 0' }";
    let trace = trial(
        json!([{"call": {"route": "POST /pay", "body": "amount=49", "fresh_key": "key"}}]),
        &fault("f", "pay", "", steps),
    );
    let (served, head) = (&trace.served[0].routed.request, trace.sent[0].head.as_ref().unwrap());
    assert_eq!((&served.body[..], served.headers.get("key")), (&b"amount=4900"[..], None));
    assert_eq!(
        (head.status, head.headers.get("was"), &trace.sent[0].response_body()[..]),
        (500, Some("500"), &br#"{"paid":true}"#[..])
    );
}

#[test]
fn a_field_grows_to_megabytes_but_not_past_the_limit() {
    let inflate = |path: &str, bytes: &str| {
        fault("f", "items", "", &format!("{{ do = 'inflate-field', path = '{path}', bytes = {bytes} }}"))
    };
    let trace = trial(json!([{"fire": "/items"}, {"sleep": 100}]), &inflate("longest-text", "5_000_000"));
    assert!(trace.fired());
    for (rest, cause) in [
        (inflate("/name", "{ expr = '9999999999' }"), "more than 16777216 bytes (limits.body_bytes)"),
        (
            format!("limits.body_bytes = 1000\n{}", inflate("/name", "995")),
            "more than 1000 bytes (limits.body_bytes)",
        ),
        (format!("limits.traffic_bytes = 999\n{}", inflate("/name", "1000")), "limits.traffic_bytes"),
        (fault("f", "items", "", "{ do = 'delay', ms.expr = 'unix_ms' }"), "a delay is at most"),
        (
            fault("f", "items", "", "{ do = 'delay', ms.expr = 'request.json.ms' }"),
            "its `expr` cannot be evaluated",
        ),
    ] {
        let error = Rig::new(json!([call("GET /items")]), &rest)
            .try_run(1)
            .unwrap_err()
            .downcast::<InputError>()
            .unwrap();
        assert!(error.message.contains(cause) && error.location.is_some(), "{error}");
    }
}
