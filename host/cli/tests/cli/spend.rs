//! The clients: their retries, the cap on spending, and their keys.

use std::process::Stdio;
use std::sync::mpsc;

use serde_json::json;

use crate::model::{KEY, Model, completion, reader};
use crate::upstream::Upstream;
use crate::{command, everything_in, finish};

/// A call may cost a dollar, and one of the mock's does.
const PRICED: [(&str, &str); 2] = [("BULWARK_PRICES", "*=0/10000"), ("BULWARK_MODEL_MAX_TOKENS", "100")];

#[test]
fn runs_at_once_share_one_cap() {
    let (folder, model) = (reader(""), Model::saying([json!({"faults": []})]));
    let start = |_| {
        model
            .command(&folder, "generate --max-spend 3")
            .envs(PRICED)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    };
    let mut codes = [(); 6].map(start).map(|mut run| run.wait().unwrap().code().unwrap());
    codes.sort();
    assert_eq!((codes, model.prompts().len()), ([1, 1, 1, 2, 2, 2], 3));
}

#[test]
fn a_call_in_flight_still_counts_after_a_kill() {
    let ((called, has_called), (killed, was_killed)) = (mpsc::channel(), mpsc::channel::<()>());
    let model = Model(Upstream::start(move |_, _| {
        called.send(()).unwrap();
        let _ = was_killed.recv();
        ("200 OK", completion("{}"))
    }));
    let folder = reader("");
    let mut doomed = model.command(&folder, "generate --max-spend 1.5").envs(PRICED).spawn().unwrap();
    has_called.recv().unwrap();
    doomed.kill().and_then(|()| doomed.wait()).unwrap();
    drop(killed);
    let stderr = finish(model.command(&folder, "generate --max-spend 1.5").envs(PRICED)).expect(2).stderr;
    assert!(stderr.contains("$1.0000 is used") && has_called.try_recv().is_err(), "{stderr}");
}

#[test]
fn the_anthropic_client_waits_as_it_is_asked() {
    let server = Upstream::start(|_, number| match number {
        0 => ("529 Overloaded\r\nretry-after-ms: 200", "{}".into()),
        _ => ("200 OK", json!({"content": [{"type": "text", "text": "{\"faults\": []}"}]}).to_string()),
    });
    let variables = [
        ("ANTHROPIC_BASE_URL", &*server.url),
        ("ANTHROPIC_API_KEY", KEY),
        ("BULWARK_MODEL_RED", "claude-red"),
    ];
    let ran = finish(command(&reader(""), "generate").envs(variables)).expect(1);
    assert!(ran.stderr.contains("calling again in 0.2 s"), "{}", ran.stderr);
    for part in
        ["POST /v1/messages ", &format!("x-api-key: {KEY}"), "anthropic-version:", "\"model\":\"claude-red\""]
    {
        assert!(server.requests()[1].contains(part), "{part}");
    }
}

#[test]
fn a_key_that_a_server_echoes_is_in_no_output_and_no_file() {
    let refuses =
        Model(Upstream::start(|_, _| ("401 No", json!({"error": format!("Bad key {KEY}")}).to_string())));
    let quotes = Model::saying([
        json!({"summary": KEY, "fixes": [{"use": "backoff"}], "claims": [{"rule": KEY, "breaks": true}]}),
    ]);
    for model in [refuses, quotes] {
        let folder = reader("");
        for arguments in ["fix --fixer model --slo 0.7", "audit --trials 2 --pass 1-3 --json", "generate"] {
            let ran = model.run(&folder, arguments);
            assert!(ran.code < 3 && !(ran.stdout + &ran.stderr).contains(KEY), "{arguments}");
        }
        assert!(model.0.requests()[0].contains(KEY) && !everything_in(folder.path()).contains(KEY));
    }
}

#[test]
fn a_gateway_that_refuses_max_tokens_gets_the_newer_name() {
    let model = Model(Upstream::start(|request, _| match request.contains("\"max_tokens\"") {
        true => ("400 Bad", json!({"error": "Use 'max_completion_tokens' instead."}).to_string()),
        false => ("200 OK", completion("{\"faults\": []}")),
    }));
    model.run(&reader(""), "generate").expect(1);
    assert!(model.0.requests()[1].contains("\"max_completion_tokens\":8192"));
}
