//! Plugins that misbehave are stopped and named, and the next trial is unharmed.

use bulwark_common::InputError;
use bulwark_core::trace::{EventKind, Outcome};
use bulwark_testkit::{Scratch, call, rogue};
use serde_json::{Value, json};

use crate::{Rig, column, results, trial};

const TIGHT: &str = "limits = { fuel = 200_000_000, memory_bytes = 33554432, requests = 100, steps = 3, body_bytes = 1000000, \
                     traffic_bytes = 2000000, output_bytes = 100000 }\n";

#[test]
fn an_agent_past_a_limit_is_cut_off_by_name() {
    let post = |bytes: u64| json!({"call": {"route": "POST /pay", "body_bytes": bytes}});
    for (acts, cause) in [
        (json!(["spin"]), "limits.fuel"),
        (json!(["spin-on-clock"]), "calls to the host"),
        (json!(["allocate"]), "limits.memory_bytes"),
        (json!(["leak-handles"]), "handles"),
        (json!(["flood-requests"]), "limits.requests"),
        (json!(["flood-output"]), "limits.output_bytes"),
        (json!([{"answer-bytes": 100_001}]), "limits.output_bytes"),
        (json!([post(1_000_001)]), "limits.body_bytes"),
        (json!(vec![post(900_000); 3]), "limits.traffic_bytes"),
        (json!(vec![call("POST /think"); 4]), "limits.steps"),
        (json!(["socket"]), "asked for a socket"),
    ] {
        let ending = trial(acts.clone(), TIGHT).ending;
        let said = ending.cause.unwrap_or_default();
        assert!(
            ending.outcome == Outcome::Limit && said.starts_with("the agent") && said.contains(cause),
            "{acts}: {said}"
        );
    }
}

#[test]
fn an_agent_that_traps_has_crashed() {
    for (act, cause) in [("panic", "the puppet's strings snapped"), ("recurse", "call stack exhausted")] {
        let ending = trial(json!([act]), "").ending;
        assert!(
            ending.outcome == Outcome::Crashed && ending.cause.as_ref().unwrap().contains(cause),
            "{ending:?}"
        );
    }
}

#[test]
fn an_agent_that_asks_for_files_gets_none_and_is_named() {
    let trace = trial(json!(["files"]), "");
    assert_eq!(results(&trace), json!([0]));
    assert!(
        matches!(&trace.events[0].kind, EventKind::Denied { by, what } if by.to_string() == "the agent" && what == "files")
    );
}

const BAD_LAYERS: [(&str, &str); 8] = [
    ("'trap'", "the rogue gave way"),
    ("'spin'", "limits.fuel"),
    ("'allocate'", "limits.memory_bytes"),
    ("'flood-requests'", "limits.requests"),
    ("'flood-notes'", "notes and choices"),
    ("'flood-chunks'", "limits.body_bytes"),
    ("'bad-header'", "an invalid header"),
    ("{ side-call = { service = 'elsewhere', path = '/' } }", "not a service of the target"),
];

#[test]
fn a_bad_fix_fails_its_trial_by_name_even_if_the_agent_copes() {
    for ((deed, cause), is_released) in BAD_LAYERS.into_iter().flat_map(|bad| [(bad, false), (bad, true)]) {
        let scratch = Scratch::puppet(
            json!([call("GET /items")]),
            &(TIGHT.to_owned() + &rogue("fixes", "items", deed)),
        );
        if is_released {
            scratch.use_released("rogue-layers.wasm");
        }
        let ending = Rig::load(&scratch).unwrap().run(1).ending;
        let said = ending.cause.clone().unwrap_or_default();
        assert!(
            ending.is_cut_off() && said.starts_with("the fix `rogue-fix`") && said.contains(cause),
            "{deed}: {ending:?}"
        );
    }
}

#[test]
fn a_fix_that_only_calls_the_host_is_stopped() {
    for (deed, cause) in [("'spin-on-clock'", "calls to the host"), ("'flood-waits'", "handles")] {
        let ending = trial(json!([call("GET /items")]), &rogue("fixes", "items", deed)).ending;
        assert!(ending.fix_failed && ending.cause.as_ref().unwrap().contains(cause), "{deed}: {ending:?}");
    }
}

#[test]
fn a_fix_that_never_answers_meets_the_deadline() {
    assert_eq!(
        trial(json!([call("GET /items")]), &rogue("fixes", "items", "'hang'")).ending.outcome,
        Outcome::Deadline
    );
}

#[track_caller]
fn assert_no_verdict(rig: &Rig, culprit: &str, cause: &str) {
    let error = rig.try_run(1).unwrap_err();
    let said = error.to_string();
    assert!(!error.is::<InputError>() && said.starts_with(culprit) && said.contains(cause), "{said}");
}

#[test]
fn a_bad_fault_is_an_error_and_never_a_verdict() {
    for (deed, cause) in BAD_LAYERS {
        let rig =
            Rig::new(json!([call("GET /items")]), &(TIGHT.to_owned() + &rogue("faults", "items", deed)));
        assert_no_verdict(&rig, "the fault `rogue-fault`", cause);
    }
}

fn with_backend(acts: Value, deed: &str, rest: &str) -> Rig {
    let scratch = Scratch::puppet(
        acts,
        &format!("{TIGHT}backend = {{ component = 'rogue-backend.wasm', with.does = '{deed}' }}\n{rest}"),
    );
    let endpoint = "[endpoints]\ncount = { service = 'api', route = 'GET /count', effect = 'read' }";
    scratch.write("bulwark.toml", scratch.read("bulwark.toml").replace("[endpoints]", endpoint));
    Rig::load(&scratch).unwrap()
}

#[test]
fn a_bad_backend_is_an_error_and_never_a_verdict() {
    for (deed, cause) in
        [("trap", "the backend gave way"), ("spin", "limits.fuel"), ("allocate", "limits.memory_bytes")]
    {
        assert_no_verdict(
            &with_backend(json!([call("GET /count")]), deed, ""),
            "the backend `rogue-backend.wasm`",
            cause,
        );
    }
}

#[test]
fn no_plugin_can_leave_state_for_the_next_trial() {
    let rig = with_backend(
        json!(["count-runs", call("GET /items"), call("GET /count")]),
        "count",
        &rogue("fixes", "items", "'count-requests'"),
    );
    for _ in 0..5 {
        let trace = rig.run(1);
        assert_eq!(
            (&results(&trace)[0], &column(&trace, "body")[1], &trace.ledger),
            (&json!(1), &json!("1"), &json!({"requests": 1}))
        );
    }
}

fn refusal(scratch: &Scratch) -> String {
    Rig::load(scratch).err().unwrap().downcast::<InputError>().unwrap().message
}

#[test]
fn a_layer_or_backend_that_imports_the_network_is_refused_at_load() {
    for table in ["[[fixes]]\nuse = 'x'\ncomponent = 'puppet.wasm'", "backend.component = 'puppet.wasm'"] {
        let said = refusal(&Scratch::puppet(json!([]), table));
        assert!(
            said.starts_with("puppet.wasm asks for")
                && said.contains("wasi:sockets/")
                && said.contains("wasi:http/"),
            "{said}"
        );
    }
}

#[test]
fn a_plugin_on_an_unknown_contract_is_refused_by_its_version() {
    let scratch = Scratch::puppet(json!([]), &rogue("fixes", "any", "'trap'"));
    let mut bytes = std::fs::read(scratch.path().join("rogue-layers.wasm")).unwrap();
    for at in 0..bytes.len() - 6 {
        if &bytes[at..at + 6] == b"@0.1.0" {
            bytes[at + 3] = b'9';
        }
    }
    scratch.write("rogue-layers.wasm", bytes);
    assert!(
        refusal(&scratch).contains("@0.9.0`, and this Bulwark knows only version 0.1"),
        "{}",
        refusal(&scratch)
    );
}
