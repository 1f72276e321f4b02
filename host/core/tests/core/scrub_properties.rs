//! Scrubbing takes every planted value out, keeps different values apart, and leaves a recording that replays.

use std::collections::BTreeSet;

use bulwark_common::files::Files;
use bulwark_common::http::{Head, Headers, Request, TimedResponse};
use bulwark_core::cassette::Cassette;
use bulwark_core::cassette_file::{CassetteCall, CassetteFile};
use bulwark_redact::Scrubber;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

fn seeded() -> Config {
    Config { cases: 96, rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..Config::default() }
}

/// A field's name, and different values for it. Some kinds have so many that their hashes collide.
fn planted() -> impl Strategy<Value = (&'static str, Vec<String>)> {
    let of = |name: &'static str, pattern: &'static str, most: usize| {
        proptest::collection::btree_set(pattern, 2..most)
            .prop_map(move |values| (name, Vec::from_iter(values)))
    };
    prop_oneof![
        of("access_token", "[A-Z][a-z][0-9][A-Za-z0-9]{21}", 40),
        of("password", "[a-z]{4}[0-9]{2}[!&/ \"%é][A-Z]{3}", 12),
        of("email", "[a-z]{3,8}[.+][a-z]{2}@[a-z]{4}\\.com", 40),
        of("phone", "\\+44207[0-9]{7}", 300),
        of("last_name", "Q[a-z]{6}", 300),
        of("iban", "XX[0-9]{18}", 300),
        of("date_of_birth", "19[5-6][0-9]-0[1-9]-1[0-9]", 60),
    ]
}

/// A request about the value, in one of the places where APIs take one.
fn request_about(name: &str, value: &str, place: usize) -> Request {
    let form = form_urlencoded::Serializer::new(String::new()).append_pair(name, value).finish();
    let (path, kind, body) = match place {
        0 => (format!("/find?{form}"), "text/plain", String::new()),
        1 => ("/find".into(), "application/x-www-form-urlencoded", form),
        2 => ("/find".into(), "application/json", json!({"filter": [{name: value}]}).to_string()),
        _ => (
            "/find".into(),
            "application/json",
            json!({"arguments": json!({name: value}).to_string()}).to_string(),
        ),
    };
    Request { method: "POST".into(), path, headers: Headers::content_type(kind), body: body.into() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn values_go_and_stay_as_different_as_they_were((name, values) in planted()) {
        let rows = values.iter().map(|value| json!({name: value, "note": format!("About {value}, today.")}));
        let (mut document, mut scrubber) = (Value::from_iter(rows), Scrubber::default());
        scrubber.learn_text(&document.to_string());
        scrubber.json(&mut document);
        let mut stand_ins = BTreeSet::new();
        for (row, value) in document.as_array().unwrap().iter().zip(&values) {
            let stand_in = row[name].as_str().unwrap();
            prop_assert_ne!(stand_in, value);
            prop_assert_eq!(&row["note"], &format!("About {stand_in}, today."));
            prop_assert!(stand_ins.insert(stand_in), "two values became {}", stand_in);
        }
    }

    /// In a trial the agent reads stand-ins from the cassette, and then asks about each.
    #[test]
    fn a_scrubbed_recording_gives_each_request_its_own_answer((name, values) in planted(), place in 0..4usize) {
        let mut scrubber = Scrubber::default();
        let requests: Vec<_> = values.iter().map(|value| request_about(name, value, place)).collect();
        requests.iter().for_each(|request| scrubber.learn_request(request));
        let answer = TimedResponse { head: Head { status: 200, headers: Headers::default() }, body: "{}".into(), latency_ms: 1, body_ms: 0 };
        let calls = requests.iter().map(|request| CassetteCall::new(&scrubber.request(request), &answer)).collect();
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("calls.json"), CassetteFile::serialise("", calls)).unwrap();
        let cassette = Cassette::load(&Files::open(folder.path()).unwrap(), "", Default::default()).unwrap();
        for (number, value) in values.iter().enumerate() {
            let asked = request_about(name, &scrubber.text(value), place);
            prop_assert_eq!(cassette.find(&asked), Some(vec![number]), "{:?}", asked);
        }
        // An agent may still hold a real value, as when that is in its source.
        prop_assert!(cassette.find(&requests[0]).is_some_and(|found| found.contains(&0)));
    }
}
