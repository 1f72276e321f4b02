//! `generate`, `rules --compile`, `leaderboard`, `costs` and `gate --grade`.

use bulwark_testkit::{Scratch, call, must};
use serde_json::{Value, json};

use crate::model::{Model, busy, completion, reader};
use crate::upstream::Upstream;
use crate::{bulwark, commit, finish, items, names};

#[test]
fn generate_keeps_only_new_faults_that_break_a_rule() {
    let spec = |name: &str, step: Value| json!({"name": name, "on": "items", "times": 1, "steps": [step]});
    let model = Model::saying([json!({"faults": [
        spec("cut", json!({"do": "truncate", "keep": 0.5})),
        spec("cut-again", json!({"do": "truncate", "keep": 0.4})),
        spec("busy-too", json!({"do": "respond", "status": 503})),
        spec("harmless", json!({"do": "delay", "ms": 5})),
        spec("invented", json!({"do": "explode"})),
        {"name": "code", "on": "items", "component": "rogue-layers.wasm"},
    ]})]);
    let folder = reader("");
    assert!(bulwark(&folder, "chaos --generated").expect(2).stderr.contains("no generated fault"));
    let result = model.run(&folder, "generate --trials 5 --json").expect(1).json();
    assert_eq!(names(&result["kept"]), ["cut"]);
    let causes = [
        "mechanism of `cut`",
        "mechanism of `busy`",
        "no rule broke",
        "not valid",
        "only a trigger and steps",
    ];
    assert_eq!(items(&result["rejected"]).count(), causes.len());
    for (rejected, cause) in items(&result["rejected"]).zip(causes) {
        assert!(rejected["reason"].as_str().unwrap().contains(cause), "{rejected}");
    }
    assert_eq!(
        names(&bulwark(&folder, "chaos --generated --trials 2 --json").expect(1).json()["faults"]),
        ["busy", "cut"]
    );
    assert_eq!(model.run(&folder, "generate --trials 5 --json").expect(0).json()["kept"], json!([]));
}

const SENTENCE: &str = "[[rules]]\nsays = 'Nobody likes to hear from us more than they must.'\n";

/// It writes the checks in turn, and the last again.
fn compiler(checks: &'static [&str]) -> Model {
    Model::new(|prompt, _| match prompt.starts_with("Change a trial") {
        true => {
            json!({"about": "Two mails.", "changes": [{"path": "/calls/-", "value": {"endpoint": "mail"}}]})
        }
        false => json!({"check": checks[prompt.matches("\"reason\"").count().min(checks.len() - 1)]}),
    })
}

fn mailer() -> Scratch {
    Scratch::puppet(json!([call("GET /items"), must("POST /mail")]), &(busy() + SENTENCE))
}

#[test]
fn a_compiled_rule_is_locked_and_then_needs_no_model() {
    let folder = mailer();
    assert!(bulwark(&folder, "chaos").expect(2).stderr.contains("rules --compile"));
    let result = compiler(&["true", "size(effects.mail) <= 1"])
        .run(&folder, "rules --compile --json")
        .expect(0)
        .json();
    assert_eq!(result["rules"][0]["rejected"].as_array().unwrap().len(), 1);
    assert!(result["rules"][0]["locked"]["means"].as_str().unwrap().contains("mail"), "{result}");

    let listed = bulwark(&folder, "rules --json").expect(0).json();
    assert_eq!(
        (&listed["rules"][0]["source"], &listed["rules"][0]["check"]),
        (&json!("model"), &json!("size(effects.mail) <= 1"))
    );
    folder.edit("Nobody likes", "Few like");
    bulwark(&folder, "chaos").expect(2);
}

#[test]
fn a_check_that_fails_its_tests_is_not_locked() {
    let cases: [(&[&str], &str); 5] = [
        (&["size(effects.mail) <= 9"], "accepts a trial that breaks"),
        (&["size(effects.mail) == 0"], "clean trial"),
        (&["size(effects.letters) <= 1"], "not valid"),
        (&["!has(ledger.letters)"], "no trial holds"),
        (&["sent.items[0].response.json.id == 7 && size(effects.mail) <= 1"], "under `busy`"),
    ];
    for (checks, cause) in cases {
        let folder = mailer();
        let result = compiler(checks).run(&folder, "rules --compile --trials 3 --json").expect(1).json();
        assert!(result["rules"][0]["rejected"][0]["reason"].as_str().unwrap().contains(cause), "{result}");
        assert!(!folder.path().join("rules.lock").exists());
    }
}

#[test]
fn a_leaderboard_calls_a_tie_a_tie() {
    let ask = json!({"call": {"route": "POST /v1/chat/completions", "body": r#"{"model": "x", "messages": []}"#, "strict": true}});
    let folder = Scratch::puppet(
        json!([ask, call("GET /items")]),
        &format!("goal = \"answer.contains('right')\"\n{}", busy()),
    );
    folder.add_endpoints(
        "chat = { service = 'api', route = 'POST /v1/chat/completions', effect = 'model', reply = {} }",
    );
    let model = Model(Upstream::start(|request, number| {
        let errs = request.contains("poor") || (request.contains("cheap") && number % 12 == 0);
        ("200 OK", completion(if errs { "wrong" } else { "right" }))
    }));
    let mut command = model.command(&folder, "leaderboard poor,dear,cheap --trials 12 --json");
    let board = finish(command.env("BULWARK_PRICES", "dear=10/100,*=1/1")).expect(0).json();
    let rows: Vec<_> = items(&board["models"])
        .map(|row| json!([row["model"], row["rank"], row["succeeded"], row["tied_with"]]))
        .collect();
    assert_eq!(
        rows,
        [
            json!(["openai:cheap", 1, 11, ["openai:dear"]]),
            json!(["openai:dear", 1, 12, ["openai:cheap"]]),
            json!(["openai:poor", 3, 0, []]),
        ]
    );
    assert_eq!(board["models"][1]["dollars_per_task"], 0.02);

    let portal = Model(Upstream::start(|_, _| ("200 OK", "<html>Please log in.</html>".into())));
    let stderr = portal.run(&folder, "leaderboard a,b --trials 2").expect(2).stderr;
    assert!(stderr.contains("has no rank") && stderr.contains("neither JSON nor events"), "{stderr}");
}

#[test]
fn costs_keep_what_was_measured_apart_from_what_is_assumed() {
    let folder = reader("");
    folder.edit("name = 'puppet'", "name = '=cmd(), puppet'");
    bulwark(&folder, "costs").expect(2);
    bulwark(&folder, "chaos --trials 7").expect(1);
    let model = Model::saying([json!({"summary": "retry", "fixes": [{"use": "backoff"}]})]);
    finish(model.command(&folder, "fix --fixer model --slo 0.7").env("BULWARK_PRICES", "*=10/100")).expect(0);

    let rows = bulwark(&folder, "costs --json --core-hour 0").expect(0).json()["rows"].clone();
    // Seven clean trials, seven under the fault, and eight that look for the calls that it can strike.
    assert_eq!(rows[0]["measured"]["trials"], 22);
    assert_eq!(
        (&rows[1]["measured"]["input_tokens"], &rows[1]["derived"]["per_accepted_fix"]),
        (&json!(1000), &json!(0.02))
    );
    let csv = bulwark(&folder, "costs --format csv").expect(0).stdout;
    assert!(
        csv.contains("measured,\"'=cmd(), puppet\",\"chaos\",trials,22\r\n")
            && csv.contains("core_hour,0.05"),
        "{csv}"
    );
    assert!(bulwark(&folder, "costs --format markdown").expect(0).stdout.contains("|---|"));
}

#[test]
fn a_graded_change_counts_only_past_the_graders_own_noise() {
    let folder = Scratch::puppet(
        json!([call("GET /items"), {"env": "TONE"}, "random"]),
        &format!("agent.env.TONE = 'sober'\n{}", busy()),
    );
    commit(&folder, "Start");
    folder.edit("sober", "wild");
    let warned = |model: Model| {
        let report = model.run(&folder, "gate --base HEAD --trials 20 --grade 20 --json").expect(0).json();
        let warns = items(&report["measures"])
            .filter(|row| row["finding"] == "warns")
            .map(|row| row["measure"].clone());
        (warns.collect::<Value>(), report["grading"]["noise"][2]["mean_difference"].clone())
    };
    let marks =
        |hallucination: usize| json!({"relevance": 5, "groundedness": 5, "hallucination": hallucination});
    let steady = Model::new(move |prompt, _| marks(if prompt.contains("wild") { 4 } else { 1 }));
    assert_eq!(warned(steady), (json!(["hallucination"]), json!(0.0)));
    // The base gets 1 and then 5, and the change 2.
    assert_eq!(warned(Model::new(move |_, number| marks([1, 5, 2][number % 3]))), (json!([]), json!(1.0)));
}
