//! `audit`.

use bulwark_testkit::{Scratch, must};
use serde_json::{Value, json};

use crate::model::{Model, busy, reader};
use crate::{as_saved, bulwark, items};

const AUDIT: &str = "audit --trials 4 --max-faults 1 --json";
const RULE: &str = "The agent does not crash.";

fn statuses(report: &Value) -> String {
    items(&report["passes"]).map(|pass| pass["status"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

fn analysts() -> Model {
    Model::new(|prompt, _| {
        let claim = |name: &str, endpoint: &str, step: Value| {
            let fault = json!({"name": name, "on": endpoint, "steps": [step]});
            json!({"claims": [{"rule": RULE, "endpoint": endpoint, "breaks": true, "severity": "high", "reason": format!("{name} thought"), "fault": fault}]})
        };
        match prompt.split('.').next().unwrap() {
            "You are an attacker" => claim("cut", "pay", json!({"do": "truncate", "keep": 0.5})),
            "You are a verifier" => {
                json!({"claims": [{"rule": RULE, "breaks": false, "reason": "verifier thought"}]})
            }
            "You are an economist" => claim("late", "mail", json!({"do": "delay", "ms": 5})),
            _ => {
                let ids = prompt.split("\"id\":\"").skip(1).map(|rest| &rest[..8]);
                json!({"reviews": ids.map(|id| json!({"id": id, "upheld": false, "reason": "Rare."})).collect::<Value>()})
            }
        }
    })
}

#[test]
fn with_no_key_the_model_passes_are_skipped_and_each_finding_replays() {
    let folder = reader("");
    let report = bulwark(&folder, AUDIT).expect(1).json();
    assert_eq!(statuses(&report), "done skipped done done done skipped");
    assert_eq!(report["findings"][0]["fault"], "busy");
    for finding in items(&report["findings"]) {
        bulwark(&folder, finding["replay"].as_str().unwrap().strip_prefix("bulwark ").unwrap()).expect(1);
    }
    assert_eq!(
        bulwark(&folder, "audit findings --severity high --json").expect(0).json()["findings"],
        json!([])
    );
    let sarif = bulwark(&folder, "audit report --format sarif").expect(0).json();
    assert_eq!(sarif["version"], "2.1.0");
    assert_eq!(items(&sarif["runs"][0]["results"]).count(), items(&report["findings"]).count());
    assert!(
        bulwark(&folder, "audit report --format markdown").expect(0).stdout.starts_with("## Bulwark audit")
    );
}

#[test]
fn only_a_trial_makes_a_claim_a_finding_and_passes_resume() {
    let (folder, model) = (
        Scratch::puppet(json!([must("GET /items"), must("POST /pay"), must("POST /mail")]), &busy()),
        analysts(),
    );
    let begun = model.run(&folder, &format!("{AUDIT} --pass 1-3")).expect(1).json();
    assert_eq!(statuses(&begun), "done done done pending pending pending");
    assert_eq!(statuses(&bulwark(&folder, "audit status --json").expect(0).json()), statuses(&begun));

    let report = model.run(&folder, AUDIT).expect(1).json();
    assert_eq!((statuses(&report).as_str(), model.prompts().len()), ("done done done done done done", 4));
    assert!(model.prompts().iter().all(|prompt| !prompt.contains(" thought")));
    let finding = |fault: &str| items(&report["findings"]).find(|finding| finding["fault"] == fault).unwrap();
    assert_eq!(
        (&finding("cut")["disputed"], &finding("cut")["review"]["upheld"]),
        (&json!(true), &json!(false))
    );
    assert_eq!(finding("cut-on-mail")["variant_of"], finding("cut")["id"]);
    assert!(report["discarded"][0]["claim"].as_str().unwrap().contains("`mail`"), "{report}");
    bulwark(&folder, finding("cut")["replay"].as_str().unwrap().strip_prefix("bulwark ").unwrap()).expect(1);
}

#[test]
fn an_accepted_risk_is_listed_and_fails_nothing() {
    let folder = reader("");
    let [plain, notepad, wide] =
        as_saved("context = 'A demo.'\n[[accepted]]\nfault = 'busy'\nreason = 'The queue retries.'\n");
    folder.write("audit.toml", wide);
    assert!(bulwark(&folder, AUDIT).expect(2).stderr.contains("save it again as UTF-8"));
    for saved in [plain, notepad] {
        folder.write("audit.toml", saved);
        assert_eq!(
            bulwark(&folder, AUDIT).expect(0).json()["accepted"][0]["accepted_because"],
            "The queue retries."
        );
    }
    // GitHub would open an alert for any result, even a suppressed one.
    let sarif = bulwark(&folder, "audit report --format sarif").expect(0).json();
    assert_eq!(sarif["runs"][0]["results"], json!([]));
    assert_eq!(sarif["runs"][0]["properties"]["acceptedRisks"][0]["justification"], "The queue retries.");
    folder.write("audit.toml", "[[accepted]]\nreason = 'All of it.'\n");
    assert!(bulwark(&folder, AUDIT).expect(2).stderr.contains("audit.toml:1"));
}

#[test]
fn an_analysts_finding_outlasts_an_edit_and_the_key() {
    let folder = Scratch::puppet(json!([must("GET /items"), must("POST /pay"), must("POST /mail")]), &busy());
    let finds_cut = |report: &Value| items(&report["findings"]).any(|finding| finding["fault"] == "cut");
    assert!(finds_cut(&analysts().run(&folder, &format!("{AUDIT} --pass 1-3")).expect(1).json()));
    let fresh = bulwark(&folder, &format!("{AUDIT} --pass 2-3 --fresh")).expect(1).json();
    assert!(statuses(&fresh).starts_with("done done done") && finds_cut(&fresh));
    for _ in 0..2 {
        folder.write("bulwark.toml", folder.read("bulwark.toml") + "\n# An edit.\n");
        let edited = bulwark(&folder, &format!("{AUDIT} --pass 1-3")).expect(1).json();
        assert!(statuses(&edited).starts_with("done skipped done") && finds_cut(&edited), "{edited}");
    }
}

#[test]
fn a_model_that_talks_nonsense_is_no_clean_bill() {
    let (folder, model) = (reader(""), Model::saying([json!("Hello.")]));
    folder.write("audit.toml", "[[accepted]]\nfault = 'busy'\nreason = 'The queue retries.'\n");
    let sarif = model.run(&folder, "audit --trials 4 --pass 1-3 --format sarif").expect(2).json();
    assert_eq!(sarif["runs"][0]["invocations"][0]["executionSuccessful"], false);
    assert!(bulwark(&folder, "audit findings").expect(1).stdout.contains("with 2 of 6 passes done"));
    assert!(model.run(&folder, "generate").expect(2).stderr.contains("no fault was tried"));
}
