//! Live models, with a component for an agent and a mock for a model.

use bulwark_testkit::{Scratch, fault, rule};
use serde_json::{Value, json};

use crate::upstream::Upstream;
use crate::{Ran, command, everything_in, finish};

const KEY: &str = "plantedModelKey";

/// It never says the same twice, and quotes all that it was sent.
fn model() -> Upstream {
    Upstream::start(|request, number| {
        ("200 OK", json!({"number": number, "heard": request, "usage": {"prompt_tokens": 1000, "completion_tokens": 500}}).to_string())
    })
}

fn target(model: &Upstream, path: &str, live: &str) -> Scratch {
    let body = json!({"messages": ["Write to ada@planted.test"]}).to_string();
    let ask =
        json!({"call": {"route": format!("POST https://model.test/v1{path}"), "body": body, "strict": true}});
    let folder = Scratch::puppet(
        json!([{"call": {"route": "GET /items"}}, ask]),
        &format!(
            "services.llm = {{ url = 'https://model.test/v1', live = {{ url = '{}/v1', key_env = 'MODEL_KEY', {live} }} }}\n{}",
            model.url,
            fault("busy", "items", "", "{ do = 'respond', status = 503 }")
        ),
    );
    folder.add_endpoints(&format!("model = {{ service = 'llm', route = 'POST {path}', effect = 'model' }}"));
    folder
}

fn run(folder: &Scratch, arguments: &str) -> Ran {
    finish(command(folder, arguments).env("MODEL_KEY", KEY))
}

#[test]
fn trials_share_samples_and_replay_them_offline() {
    for (path, carrier) in [
        ("/chat/completions", "authorization: Bearer"),
        ("/responses", "authorization: Bearer"),
        ("/messages", "x-api-key:"),
    ] {
        let model = model();
        let folder = target(&model, path, "samples = 3, price = { input = 10, output = 100 }");
        let live = run(&folder, "chaos --live --trials 60 --jobs 4 --json").expect(0);
        let requests = model.requests();
        assert_eq!((requests.len(), &live.json()["faults"][0]["model_samples"]), (3, &json!(3)));
        assert!(
            requests[0].starts_with(&format!("POST /v1{path} "))
                && requests[0].contains(&format!("{carrier} {KEY}"))
        );
        assert!(
            live.stderr.contains("Cost estimate")
                && live.stderr.contains("3000 tokens in and 1500 out, or $0.18"),
            "{}",
            live.stderr
        );

        assert_eq!(run(&folder, "chaos --offline --trials 60 --jobs 1 --json").expect(0).json(), live.json());
        let answer = run(&folder, "replay --seed 1 --json").expect(0).json()["answer"].to_string();
        assert!(answer.contains("ada@planted.test") && !answer.contains(KEY), "{answer}");
        assert!(!everything_in(&folder.path().join("samples")).contains("planted"));
        assert_eq!(model.requests().len(), 3);
    }
}

#[test]
fn a_components_target_spends_nothing_unasked() {
    let model = model();
    let stderr = run(&target(&model, "/responses", ""), "chaos").expect(2).stderr;
    assert!(stderr.contains("only with `--live`") && model.requests().is_empty(), "{stderr}");
}

#[test]
fn the_cap_stops_a_run_and_the_next_goes_on() {
    let model = model();
    let folder = target(&model, "/responses", "samples = 5");
    let stderr = run(&folder, "chaos --live --max-live-calls 3 --jobs 4").expect(2).stderr;
    assert!(stderr.contains("cap of 3 live calls") && model.requests().len() == 3, "{stderr}");
    run(&folder, "chaos --live --max-live-calls 3").expect(0);
    assert_eq!(model.requests().len(), 5);
}

#[test]
fn a_models_own_trouble_is_no_verdict_and_is_not_kept() {
    for (head, cause) in [("401 No", "refuses the call"), ("503 Busy", "had no answer")] {
        let model = Upstream::start(move |request, _| (head, json!({"error": request}).to_string()));
        let folder = target(&model, "/responses", "");
        let stderr = run(&folder, "chaos --live --trials 1").expect(2).stderr;
        assert!(
            stderr.contains(cause) && !stderr.contains(KEY) && !folder.path().join("samples").exists(),
            "{stderr}"
        );
    }
}

/// The one sample that ordinary trials share is good, and one in ten of the rest is not.
#[test]
fn a_proof_takes_a_sample_for_each_trial() {
    let claim = |bad_every: usize| -> Value {
        let model = Upstream::start(move |_, number| {
            (
                "200 OK",
                json!({"mood": if (number + 1) % bad_every == 0 { "rude" } else { "kind" }, "usage": {"input_tokens": 9, "output_tokens": 1}}).to_string(),
            )
        });
        let folder = target(&model, "/responses", "");
        folder.edit("[[rules]]", &(rule("!answer.contains('rude')") + "[[rules]]"));
        run(&folder, "chaos --live --trials 500").expect(0);
        run(&folder, "fix --live --slo 0.9 --json").json()["claim"].clone()
    };
    let proven = claim(usize::MAX);
    assert_eq!(
        (&proven["model"], &proven["model_samples"], &proven["trials_per_fault"]),
        (&json!("live"), &json!(36), &json!(36))
    );
    assert_eq!(claim(10), Value::Null);
}

#[test]
fn a_proof_that_reaches_the_cap_keeps_its_fixes() {
    let folder = target(&model(), "/responses", "");
    folder.edit(r#"\"GET /items\""#, r#"\"GET /items\",\"strict\":true"#);
    folder.edit("on = 'items'", "on = 'items'\ntimes = 1");
    let result = run(&folder, "fix --live --max-live-calls 9 --json").expect(1).json();
    assert!(
        result["obstacles"][0].as_str().unwrap().contains("cap on live calls") && result["claim"].is_null()
    );
    assert!(crate::run_folders(&folder)[0].join("fix.patch").exists());
}
