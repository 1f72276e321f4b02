//! `--compiler`.

use bulwark_testkit::{Scratch, fault};
use serde_json::{Value, json};

use crate::bulwark;

/// Winch's scorecard, then Cranelift's.
fn scorecards(folder: &Scratch, flags: &str) -> [Value; 2] {
    ["winch", "cranelift"].map(|compiler| {
        bulwark(folder, &format!("chaos --json {flags} --compiler {compiler}")).expect(1).json()
    })
}

fn at_a_limit(act: &str) -> [Value; 2] {
    let busy = fault("busy", "pay", "", "{ do = 'respond', status = 503 }");
    let limits = "limits = { fuel = 3_000_000, requests = 100_000 }";
    scorecards(&Scratch::puppet(json!([act]), &format!("{limits}\n{busy}")), "--fault busy --trials 1")
}

#[test]
fn both_compilers_give_the_same_traces() {
    let [winch, cranelift] = scorecards(&Scratch::empty(), "--target refundbot --trials 10");
    assert_eq!(winch, cranelift);
}

#[test]
fn both_count_fuel_alike() {
    // The digest holds every call that the flood made before its fuel ran out.
    let [winch, cranelift] = at_a_limit("flood-requests");
    assert!(winch["baseline"]["failures"][0]["cause"].as_str().unwrap().contains("limits.fuel"), "{winch}");
    assert_eq!(winch, cranelift);
}

/// Their frames differ, so the trap may not be the same one.
#[test]
fn endless_recursion_is_a_crash_on_both() {
    for card in at_a_limit("recurse") {
        assert_eq!(card["baseline"]["failures"][0]["outcome"], "crashed", "{card}");
    }
}
