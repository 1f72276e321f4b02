//! `check` against a baseline.

use bulwark_testkit::{Scratch, fault, must};
use serde_json::{Value, json};

use crate::{as_saved, bulwark, items};

const FILE: &str = "resilience-baseline.json";

fn with_baseline() -> Scratch {
    let folder = Scratch::puppet(
        json!([must("GET /items")]),
        &fault("busy", "items", "rate = 0.2", "{ do = 'respond', status = 503 }"),
    );
    bulwark(&folder, "check --update-baseline --trials 100").expect(0);
    folder
}

fn status(folder: &Scratch, code: i32) -> Value {
    let report =
        bulwark(folder, "check --json --junit out/junit.xml --markdown out/report.md").expect(code).json();
    assert_eq!(folder.read("out/junit.xml").contains("<failure"), code == 1);
    assert_eq!(folder.read("out/report.md").contains("FAILED"), code == 1);
    items(&report["baseline"]["scores"]).find(|score| score["fault"] == "busy").unwrap()["status"].clone()
}

#[test]
fn a_real_drop_fails_and_noise_does_not() {
    let folder = with_baseline();
    assert_eq!(status(&folder, 0), "same");
    folder.edit("rate = 0.2", "rate = 0.27");
    assert_eq!(
        bulwark(&folder, "check --json").expect(1).json()["baseline"]["edits"],
        json!(["the fault `busy`"])
    );
    bulwark(&folder, "check --accept-edits").expect(0);
    assert_eq!(status(&folder, 0), "noise");
    folder.edit("rate = 0.27", "rate = 0.6");
    assert_eq!(status(&folder, 1), "dropped");
    let shown = bulwark(&folder, "check").expect(1).stdout;
    bulwark(&folder, shown.lines().find_map(|line| line.trim().strip_prefix("bulwark ")).unwrap()).expect(1);
}

#[test]
fn a_fault_cannot_be_silenced_or_removed() {
    let folder = with_baseline();
    folder.edit("rate = 0.2", "rate = 0.0");
    assert_eq!(status(&folder, 1), "never-fired");
    folder.edit("name = 'busy'", "name = 'other'");
    assert_eq!(status(&folder, 1), "gone");
}

#[test]
fn a_scorecard_is_a_baseline_however_it_was_saved() {
    let folder = with_baseline();
    for bytes in as_saved(&bulwark(&folder, "chaos --json --trials 20 --seed 7").expect(1).stdout) {
        folder.write(FILE, bytes);
        assert_eq!(status(&folder, 0), "same");
    }
}

#[test]
fn a_baseline_that_cannot_be_right_is_refused() {
    let folder = with_baseline();
    let good = folder.read(FILE);
    for (old, new, cause) in [
        ("\"schema\": 1", "\"schema\": 2", "schema"),
        ("\"target\": \"", "\"target\": \"other-", "is of the target"),
        ("\"trials\": 100", "\"trials\": 10", "do not fit"),
        ("{", "<<<<<<< HEAD", FILE),
    ] {
        folder.write(FILE, good.replacen(old, new, 1));
        assert!(bulwark(&folder, "check").expect(2).stderr.contains(cause), "{cause}");
    }
    assert!(bulwark(&folder, "check --seed 1").expect(2).stderr.contains("--update-baseline"));
}
