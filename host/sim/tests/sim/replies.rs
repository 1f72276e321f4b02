//! Endpoints that match on the body, replies that are computed, and cassettes.

use bulwark_core::trace::EventKind;
use bulwark_testkit::{Scratch, call, fault};
use serde_json::{Value, json};

use crate::{Rig, column};

fn post(path: &str, body: Value) -> Value {
    json!({"call": {"route": format!("POST {path}"), "body": body.to_string()}})
}

#[test]
fn each_tool_of_one_route_is_an_endpoint_and_its_reply_can_be_computed() {
    let tool =
        |name: &str| post("/mcp", json!({"id": name, "method": "tools/call", "params": {"name": name}}));
    let scratch = Scratch::puppet(
        json!([tool("send"), tool("other"), post("/mcp", json!({"method": "ping"})), tool("send")]),
        "",
    );
    scratch.add_endpoints(
        r#"rpc = { service = "api", route = "POST /mcp", effect = "read", reply.body.expr = "request.json.id" }
        tools = { service = "api", route = "POST /mcp", body.method = "tools/call", effect = "read", reply = { status.expr = "200 + size(request.json.id)", body = "any tool" } }
        send = { service = "api", route = "POST /mcp", body = { method = "tools/call", params.name = "send" }, effect = "write", reply.json = [{ expr = "request.json.id" }, { expr = "size(effects.send)" }] }"#,
    );
    let trace = Rig::load(&scratch).unwrap().run(1);
    let bodies = column(&trace, "body");
    assert_eq!([&bodies[0], &bodies[1], &bodies[3]], [r#"["send",0]"#, "any tool", r#"["send",1]"#]);
    assert_eq!(column(&trace, "status"), json!([200, 205, 404, 200]));
    assert!(trace.events.iter().any(
        |event| matches!(&event.kind, EventKind::Gap { why, .. } if why.contains("there is no field `id`"))
    ));
}

#[test]
fn a_cassette_answers_by_meaning_and_in_turn() {
    let search = json!({"call": {"route": "POST /search?b=2&a=1", "body": "{ \"z\": 1,  \"q\": \"tea\" }"}});
    let scratch = Scratch::puppet(json!([search, search, search, call("POST /search")]), "");
    scratch.add_endpoints(r#"search = { service = "api", route = "POST /search", effect = "read" }"#);
    scratch.edit("env = \"API_URL\"", "cassettes = 'tapes'");
    let request = json!({"method": "post", "path": "/search?a=1&b=2", "json": {"q": "tea", "z": 1}});
    let calls = json!([{"request": request, "response": {"status": 202}, "latency_ms": 7}, {"request": request, "response": {"json": [null]}}]);
    scratch.write("tapes/one.json", format!("\u{feff}{}", json!({"schema": 1, "calls": calls})));
    let trace = Rig::load(&scratch).unwrap().run(1);
    assert_eq!(
        (column(&trace, "status"), column(&trace, "at_ms")),
        (json!([202, 200, 200, 404]), json!([7, 57, 107, 107]))
    );
    assert_eq!(column(&trace, "body")[2], "[null]");
}

#[test]
fn a_form_matches_nested_fields_and_numbers() {
    let form = fault(
        "label",
        "any",
        "",
        "{ do = 'set-header', name = 'content-type', value = 'application/x-www-form-urlencoded' }, { do = 'forward' }",
    );
    let send = |body: &str| json!({"call": {"route": "POST /charge", "body": body}});
    let scratch = Scratch::puppet(json!([send("n=2&meta[order]=7"), send("n=2&meta[order]=8")]), &form);
    scratch.add_endpoints(
        r#"charge = { service = "api", route = "POST /charge", effect = "write" }
        seventh = { service = "api", route = "POST /charge", body.meta.order = 7, effect = "write", reply.status = 207 }"#,
    );
    scratch.edit("env = \"API_URL\"", "cassettes = 'tape.json'");
    let request = json!({"method": "POST", "path": "/charge", "form": {"n": 2, "meta": {"order": 8}}});
    scratch.write(
        "tape.json",
        json!({"calls": [{"request": request, "response": {"status": 208}}]}).to_string(),
    );
    assert_eq!(column(&Rig::load(&scratch).unwrap().run(1), "status"), json!([207, 208]));
}
