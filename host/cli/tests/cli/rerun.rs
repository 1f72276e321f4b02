//! `replay-failures`.

use bulwark_testkit::{Scratch, fault, must, rule};
use serde_json::{Value, json};

use crate::{bulwark, items};

const BACKOFF: &str = "[[fixes]]\nuse = 'backoff'\n[[faults]]";

fn fragile() -> Scratch {
    let faults = fault("busy", "items", "times = 1", "{ do = 'respond', status = 503 }")
        + &fault("cut", "items", "times = 1", "{ do = 'truncate', keep = 0.5 }");
    Scratch::puppet(json!([must("GET /items")]), &faults)
}

fn statuses(report: &Value) -> Vec<String> {
    items(&report["failures"])
        .map(|failure| format!("{} {}", failure["fault"], failure["status"]).replace('"', ""))
        .collect()
}

#[test]
fn recorded_failures_meet_todays_code() {
    let folder = fragile();
    bulwark(&folder, "chaos --trials 5").expect(1);
    bulwark(&folder, "chaos --trials 5").expect(1);
    assert_eq!(statuses(&bulwark(&folder, "replay-failures --json").expect(1).json()).len(), 10);
    folder.edit("[[faults]]", BACKOFF);
    let report = bulwark(&folder, "replay-failures --last 3 --json").expect(1).json();
    assert_eq!(statuses(&report), ["busy passes", "busy passes", "cut fails"]);
    folder.edit("name = 'cut'", "name = 'renamed'");
    assert_eq!(
        statuses(&bulwark(&folder, "replay-failures --last 2 --json").expect(1).json()),
        ["busy passes", "cut unavailable"]
    );
    folder.edit("times = 1", "times = 0");
    assert_eq!(
        statuses(&bulwark(&folder, "replay-failures --last 1 --json").expect(1).json()),
        ["busy not-fired"]
    );
}

#[test]
fn failures_and_findings_become_tests_once() {
    let folder = fragile();
    bulwark(&folder, "chaos --trials 2 --fault busy").expect(1);
    bulwark(&folder, "explore --max-faults 1 --fault busy").expect(1);
    let written = || {
        items(&bulwark(&folder, "replay-failures --into-specs --json").expect(1).json()["written"]).count()
    };
    assert_eq!([written(), written()], [3, 0]);
    std::fs::remove_dir_all(folder.path().join(".bulwark")).unwrap();
    assert_eq!(
        items(&bulwark(&folder, "check --json").expect(1).json()["tests"])
            .filter(|test| test["passed"] == false)
            .count(),
        2
    );
    folder.edit("[[faults]]", BACKOFF);
    bulwark(&folder, "check").expect(0);
}

#[test]
fn a_kept_pair_of_faults_stays_that_pair_when_the_target_gains_others() {
    let slow = |name: &str, ms: u32| fault(name, "items", "", &format!("{{ do = 'delay', ms = {ms} }}"));
    let folder = Scratch::puppet(
        json!([must("GET /items")]),
        &(slow("a", 100) + &slow("b", 100) + &rule("elapsed_ms < 200")),
    );
    bulwark(&folder, "chaos --trials 1 --fault any-two").expect(1);
    folder.write(
        "faults/more.toml",
        (0..20).map(|number| slow(&format!("quick-{number}"), 1)).collect::<String>(),
    );
    bulwark(&folder, "replay-failures --into-specs").expect(1);
    let shown = bulwark(&folder, "check").expect(1).stdout;
    bulwark(&folder, shown.lines().find_map(|line| line.trim().strip_prefix("bulwark ")).unwrap()).expect(1);
}

#[test]
fn a_kept_failure_is_not_mended_by_doing_nothing() {
    let lost = fault("lost", "mail", "times = 1", "{ do = 'forward' }, { do = 'disconnect' }");
    let mail = json!([{"call": {"route": "POST /mail", "retries": 1}}]);
    let folder = Scratch::puppet(
        mail,
        &format!(
            "goal = 'size(sent.mail) > 0 && sent.mail[size(sent.mail) - 1].response != null'\n{lost}{}",
            rule("size(effects.mail) <= 1")
        ),
    );
    bulwark(&folder, "chaos --trials 1").expect(1);
    bulwark(&folder, "replay-failures --into-specs").expect(1);
    folder.edit("retries\\\":1", "retries\\\":0");
    assert!(bulwark(&folder, "check").expect(1).stdout.contains("The goal is still met."));
}
