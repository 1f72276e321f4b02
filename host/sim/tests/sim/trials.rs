//! Time, randomness, backends, and what rules see.

use bulwark_core::trace::{CallEnd, EventKind, Outcome};
use bulwark_testkit::{Scratch, call, fault, must};
use serde_json::json;

use crate::{Rig, column, effects, results, trial};

#[test]
fn time_is_virtual_and_exact() {
    let trace = trial(
        json!(["clock", {"sleep": 3_600_000}, call("GET /items"), "clock"]),
        "limits.deadline_ms = 86400000",
    );
    assert_eq!(trace.elapsed_ms, 3_600_050);
    assert_eq!((&results(&trace)[0], &results(&trace)[3]), (&json!(1_767_225_600), &json!(1_767_229_200)));
}

#[test]
fn every_random_source_follows_the_seed() {
    let rig = Rig::new(json!(["random"]), "");
    assert_eq!(rig.run(1).digest(true), rig.run(1).digest(true));
    let (first, second) = (results(&rig.run(1)), results(&rig.run(2)));
    assert!((0..3).all(|source| first[0][source] != second[0][source]));
}

#[test]
fn a_component_sees_only_the_variables_that_the_manifest_sets() {
    let trace =
        trial(json!([{"env": "API_URL"}, {"env": "MODE"}, {"env": "PATH"}]), "agent.env.MODE = 'test'");
    assert_eq!(results(&trace), json!(["https://api.test", "test", null]));
}

#[test]
fn a_finished_component_runs_as_its_core_module_does() {
    let scratch = Scratch::puppet(json!(["random", call("GET /items")]), "");
    let from_module = Rig::load(&scratch).unwrap().run(1);
    let module = std::fs::read(scratch.path().join("puppet.wasm")).unwrap();
    let component = wit_component::ComponentEncoder::default().module(&module).unwrap().encode().unwrap();
    scratch.write("puppet.wasm", component);
    assert_eq!(Rig::load(&scratch).unwrap().run(1).digest(true), from_module.digest(true));
}

#[test]
fn a_stream_keeps_its_chunks_and_their_times() {
    let trace = trial(json!([{"stream": {"path": "/events", "timeout_ms": 1000}}]), "");
    assert_eq!(
        results(&trace)[0],
        json!([["data: a\n\n", 150], ["data: b\n\n", 250], ["data: c\n\n", 350], ["end", 350]])
    );
    assert_eq!((trace.sent[0].end, trace.sent[0].chunks.len()), (CallEnd::Complete, 3));
}

#[test]
fn wasi_timeouts_are_enforced() {
    let after = |timeout_ms: u64| {
        results(&trial(json!([{"stream": {"path": "/events", "timeout_ms": timeout_ms}}]), ""))[0].clone()
    };
    assert_eq!(after(20), json!([["no head", 20]]));
    assert_eq!(after(70), json!([["broken", 120]]));
}

#[test]
fn a_request_lands_after_the_agent_has_given_up_and_ended() {
    let held = fault("held", "mail", "", "{ do = 'delay', ms = 60000 }, { do = 'forward' }");
    let trace = trial(json!([{"call": {"route": "POST /mail", "timeout_ms": 100}}]), &held);
    assert_eq!((trace.elapsed_ms, trace.sent[0].end), (100, CallEnd::GaveUp));
    assert_eq!((effects(&trace), trace.served[0].at_ms), (1, 60_000));
}

#[test]
fn a_request_that_nobody_waits_for_lands() {
    assert_eq!(trial(json!([{"fire": "/items"}]), "").served.len(), 1);
}

#[test]
fn undeclared_hosts_and_routes_are_refused_and_recorded() {
    let trace = trial(json!([call("GET https://elsewhere.test/items"), call("DELETE /items")]), "");
    assert_eq!(column(&trace, "status"), json!([null, 404]));
    let unmatched = trace.events.iter().filter_map(|event| match &event.kind {
        EventKind::Unmatched { request, .. } => Some(request.as_str()),
        _ => None,
    });
    assert_eq!(
        unmatched.collect::<Vec<_>>(),
        ["GET https://elsewhere.test/items", "DELETE https://api.test/items"]
    );
}

#[test]
fn a_service_can_have_a_backend_of_its_own() {
    let scratch = Scratch::new(&format!(
        "name = 't'\ntasks = [{}]\nagent.component = 'puppet.wasm'\nrules = [{{ says = 'r', check = 'true' }}]
         services.api = {{ url = 'https://api.test/v1', backend = {{ component = 'rogue-backend.wasm', with.does = 'count' }} }}
         endpoints.any_item = {{ service = 'api', route = 'GET /items/{{id}}', effect = 'read' }}
         endpoints.newest = {{ service = 'api', route = 'GET /v1/items/newest', effect = 'read', reply.body = 'new' }}",
        json!(json!([{"sleep": 10}, call("GET /v1/items/3"), call("GET /v1/items/newest")]).to_string()),
    ));
    let trace = Rig::load(&scratch).unwrap().run(1);
    assert_eq!(column(&trace, "body"), json!([null, r#"{"count":1,"now_ms":10}"#, "new"]));
    assert_eq!(column(&trace, "at_ms"), json!([null, 17, 67]));
    assert_eq!(trace.ledger, json!({"api": {"requests": 1}}));
}

fn rules(checks: &[&str]) -> String {
    checks.iter().map(|check| format!("[[rules]]\nsays = 'r'\ncheck = '''{check}'''\n")).collect()
}

#[test]
fn rules_see_what_was_sent_served_and_done() {
    let pay = json!({"call": {"route": "POST /pay?a=1&a=2&b=x+y", "body": "{\"cents\": 5}"}});
    let checks = rules(&[
        "size(sent.pay) == 2 && size(served.pay) == 1 && size(effects.pay) == 1 && size(sent.mail) == 0",
        "sent.pay[0].response.status == 503 && sent.pay[1].response.json.paid && sent.pay[1].at_ms == 50",
        "effects.pay[0].json.cents == 5.0 && effects.pay[0].form == null && effects.pay[0].method == 'POST'",
        "effects.pay[0].path == '/pay' && effects.pay[0].query == {'a': ['1', '2'], 'b': 'x y'}",
        "steps == 1 && elapsed_ms == 100 && outcome == 'answered' && size(answer_json) == 3 && size(task_json) == 3",
    ]);
    let refused_once = fault("busy", "pay", "times = 1", "{ do = 'respond', status = 503 }");
    let verdict = Rig::new(json!([call("POST /think"), pay, pay]), &(checks + &refused_once)).verdict();
    assert_eq!((verdict.broken, verdict.unevaluated), (vec![], vec![]));
}

#[test]
fn a_check_that_cannot_be_evaluated_is_no_pass() {
    let verdict = Rig::new(
        json!([]),
        &format!("goal = 'ledger.nothing'\n{}", rules(&["effects.pay[0].json.cents < 9", "answer"])),
    )
    .verdict();
    assert_eq!(
        (verdict.broken.clone(), verdict.goal_met(), verdict.unevaluated.len()),
        (vec![0, 1], false, 3)
    );
}

#[test]
fn a_trial_that_is_cut_off_fails_though_no_rule_breaks() {
    let rig = Rig::new(json!([must("GET /items"), {"sleep": u64::MAX}]), "limits.deadline_ms = 700");
    let (trace, verdict) = (rig.run(1), rig.verdict());
    assert_eq!((trace.ending.outcome, trace.elapsed_ms), (Outcome::Deadline, 700));
    assert!(verdict.broken.is_empty() && !verdict.passed());
}
