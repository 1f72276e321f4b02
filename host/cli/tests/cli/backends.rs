//! Backends without code: cassettes and their gaps, Stripe, and conversations.

use bulwark_testkit::{Scratch, call, fault, must, rule};
use serde_json::{Value, json};

use crate::{bulwark, items};

fn post(url: &str, body: impl ToString) -> Value {
    json!({"call": {"route": format!("POST {url}"), "body": body.to_string()}})
}

fn statuses(folder: &Scratch, code: i32) -> (Vec<u64>, Value) {
    let replay = bulwark(folder, "replay --seed 1 --json").expect(code).json();
    let results = serde_json::from_str(replay["answer"].as_str().unwrap()).unwrap();
    (items(&results).map(|result| result["status"].as_u64().unwrap()).collect(), replay)
}

fn with_cassette(acts: Value, service: &str, effect: &str, calls: &[(Value, u16)], rest: &str) -> Scratch {
    let folder = Scratch::puppet(
        acts,
        &format!("services.tape = {{ url = 'https://tape.test', cassettes = 'tapes', {service} }}\n{rest}"),
    );
    folder.add_endpoints(&format!(
        "search = {{ service = 'tape', route = 'POST /search', effect = '{effect}' }}"
    ));
    let call = |(json, status): &(Value, u16)| json!({"request": {"method": "post", "path": "/search", "json": json}, "response": {"status": status, "json": {}}});
    folder.write("tapes/a.json", json!({"calls": calls.iter().map(call).collect::<Value>()}).to_string());
    folder
}

#[test]
fn cassettes_match_through_masks_in_any_order_and_on_a_retry() {
    let tool = |id: &str| json!({"tool_call_id": id});
    let recorded = [
        (json!({"q": "tea at 2026-01-01T09:00:00Z", "trace": {"id": 1}}), 201),
        (json!({"q": "7d444840-9dc0-11d1-b245-5ffdce74fad2", "messages": [tool("a"), tool("b")]}), 202),
    ];
    // A task's own dates are never masked, so these are spelled in a way that only JSON undoes.
    let later = r#"{"trace": {"id": 2}, "q": "tea at 20\u00331-05-06T1\u0030:11:12Z"}"#;
    let swapped = format!(
        r#"{{"q": "\u0061d444840-9dc0-11d1-b245-5ffdce74fad3", "messages": [{}, {}]}}"#,
        tool("b"),
        tool("a")
    );
    let acts = json!([swapped.as_str(), later, later].map(|body| post("https://tape.test/search", body)));
    let folder = with_cassette(
        acts,
        "mask = { times = true, uuids = true, fields = ['/trace/id'] }",
        "read",
        &recorded,
        "",
    );
    assert_eq!(statuses(&folder, 0).0, [202, 201, 201]);
    folder.edit("times = true, ", "");
    assert!(
        bulwark(&folder, "replay --seed 1")
            .expect(2)
            .stderr
            .contains("the nearest recording is tapes/a.json, call 1")
    );
}

#[test]
fn a_gap_is_neither_a_pass_nor_a_failure() {
    let acts = json!([{"call": {"route": "POST https://tape.test/search", "body": r#"{"q": "tea"}"#, "strict": true}}]);
    let reword = fault(
        "reword",
        "search",
        "rate = 0.5",
        "{ do = 'set-field', path = '/q', value = 'tee' }, { do = 'forward' }",
    );
    let folder = with_cassette(
        acts,
        "",
        "read",
        &[(json!({"q": "coffee"}), 200), (json!({"q": "tea"}), 200)],
        &reword,
    );
    let ran = bulwark(&folder, "chaos --trials 40 --json").expect(2);
    let (card, score) = (ran.json(), &ran.json()["faults"][0]);
    assert!(
        score["gaps"] == score["fired"]
            && score["gaps"].as_u64().unwrap() + score["passed"].as_u64().unwrap() == 40,
        "{score}"
    );
    assert_eq!((&score["failures"], &card["resilience"]), (&json!([]), &json!(1.0)));
    let gap = &score["unanswered"][0];
    assert!(
        gap["gap"]
            .as_str()
            .unwrap()
            .contains(r#"call 2, with `POST /search {"q":"tea"}` where this has `POST /search {"q":"tee"}`"#),
        "{gap}"
    );

    let replay =
        bulwark(&folder, &format!("replay --fault reword --seed {} --json", gap["seed"])).expect(2).json();
    assert_eq!(
        (&replay["passed"], &replay["rules"], &replay["gap"]),
        (&json!(false), &json!([]), &gap["gap"])
    );
    let result = bulwark(&folder, "fix --json").expect(1).json();
    assert!(
        result["attempts"] == json!([])
            && result["obstacles"][0].as_str().unwrap().contains("gap in the backend")
    );
    assert_eq!(bulwark(&folder, "explore --json").expect(2).json()["verdict"], "inconclusive");
}

#[test]
fn a_proof_on_a_replayed_model_says_that_it_is_of_one_sample() {
    let acts = json!([call("GET /items"), post("https://tape.test/search", "{}")]);
    let folder = with_cassette(
        acts,
        "",
        "model",
        &[(json!({}), 200)],
        &fault("busy", "items", "", "{ do = 'respond', status = 503 }"),
    );
    assert!(
        bulwark(&folder, "fix")
            .expect(0)
            .stdout
            .contains("go to a person, given the model's recorded answers (1 sample).")
    );
}

#[test]
fn stripe_caps_refunds_and_keeps_a_ledger() {
    let refund = |form| post("https://api.stripe.com/v1/refunds", form);
    let acts = json!(
        ["charge=ch_1&amount=70", "charge=ch_1&amount=31", "charge=ch_2", "charge=ch_1", "charge=ch_1"]
            .map(refund)
    );
    let folder = Scratch::puppet(
        acts,
        "services.stripe = { url = 'https://api.stripe.com', backend = { use = 'stripe', with.charges = [{ id = 'ch_1', amount = 100 }] } }",
    );
    folder.add_endpoints("refund = { service = 'stripe', route = 'POST /v1/refunds', effect = 'write' }");
    let (statuses, replay) = statuses(&folder, 0);
    assert_eq!(
        (statuses, &replay["ledger"]["stripe"]["refunded"]),
        (vec![200, 400, 404, 200, 400], &json!(100))
    );
}

#[test]
fn rules_see_every_turn_of_a_component() {
    let turn = |word: &str| Value::from(json!([must("POST /mail"), {"say": word}]).to_string());
    let rules = rule("size(answers) == 2 && size(effects.mail) == 2")
        + "[[rules]]\nsays = 'The answer never contains \"sorry\".'";
    let folder = Scratch::puppet(json!([]), &rules);
    folder.edit(r#"["[]"]"#, &format!("[[{}, {}]]", turn("sorry"), turn("done")));
    let replay = bulwark(&folder, "replay --seed 1 --json").expect(1).json();
    assert_eq!(replay["rules"], json!(["The answer never contains \"sorry\"."]));
    assert!(replay["answer"].as_str().unwrap().contains("done") && replay["hermetic"] == true);
}

#[test]
fn a_cassette_gives_the_same_trial_however_it_was_saved() {
    let folder = with_cassette(json!([post("https://tape.test/search", "{}")]), "", "read", &[], "");
    let text = "{\"calls\": [{\"request\": {\"method\": \"post\", \"path\": \"/search\", \"json\": {}},\n\"response\": {\"json\": [\n\"thé\"\n]}}]}";
    let digests = crate::as_saved(text).map(|bytes| {
        folder.write("tapes/a.json", bytes);
        statuses(&folder, 0).1["digest"].clone()
    });
    assert!(digests[0].is_string() && digests.iter().all(|digest| *digest == digests[0]));
}
