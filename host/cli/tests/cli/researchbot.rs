use bulwark_testkit::Scratch;
use serde_json::json;

use crate::{bulwark, history, items};

#[test]
fn about_half_of_its_faulted_trials_fail() {
    let card = bulwark(&Scratch::empty(), "chaos --target researchbot --json").expect(1).json();
    assert_eq!((&card["baseline"]["goal_met"], items(&card["faults"]).count()), (&json!(200), 7));
    assert!((0.45..0.55).contains(&card["resilience"].as_f64().unwrap()), "{}", card["resilience"]);
}

#[track_caller]
fn assert_proven(flags: &str) {
    let result = bulwark(&Scratch::empty(), &format!("fix --target researchbot --no-memory --json {flags}"))
        .expect(0)
        .json();
    assert_eq!(history(&result, "rate-limit"), ["-plain-retry", "+retry-after"]);
    assert_eq!(history(&result, "empty-search"), ["-ask-again", "+ground-answer"]);
    assert_eq!(history(&result, "cursor-never-advances"), ["-step-budget", "+cursor-cap"]);
    assert_eq!(history(&result, "missing-field"), ["+validate-body"]);
}

#[test]
fn fix_rejects_the_three_weak_fixes_and_ends_proven() {
    assert_proven("--slo 0.9 --trials 60 --stale --degrade");
}

#[test]
#[ignore = "a whole run; .ci/full includes it"]
fn fix_proves_it_at_the_default_standard() {
    assert_proven("--seed 42");
}
