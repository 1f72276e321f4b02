//! Harm that is too rare for an attempt's screen is met in the last run, and its fix is withdrawn.

use bulwark_core::target::Layer;
use bulwark_fix::FixResult;
use bulwark_fix::blue::{FixRequest, Fixer, Submission};
use bulwark_runner::Proposal;
use bulwark_testkit::{Scratch, fault};
use serde_json::{Value, json};

use crate::judge::{backoff, built_in, payer, rogue};
use crate::{fix_with, history, runner};

const WITHDRAWN: &str = "It passed its attempt, and the last run showed that it does harm.";

/// Proposes a sound fix with a harmful one beside it for `busy`, and then the sound one alone.
/// For `down` it proposes a sound fix.
struct Planted(Vec<Layer>);

impl Fixer for Planted {
    fn propose(&mut self, request: FixRequest) -> Vec<Submission> {
        let proposal = match (request.fault.name.as_str(), request.evidence.tried.len()) {
            ("busy", 0) => Proposal::of("harmful", [vec![backoff()], self.0.clone()].concat()),
            ("busy", 1) => Proposal::of("sound", vec![backoff()]),
            ("down", 0) => Proposal::of("later", vec![built_in("backoff", "think", json!({}))]),
            _ => return Vec::new(),
        };
        vec![Submission { fixer: "test".into(), proposal: Ok(proposal) }]
    }
}

fn rarely(chance: f64, on: &str, deed: Value) -> Layer {
    Layer { with: json!({"does": deed, "chance": chance}), ..rogue(on, json!(null)) }
}

/// Checks that each of several runs is proven without the harmful fix. Returns one in which it got past its attempt.
#[track_caller]
fn withdrawal(scratch: &Scratch, harmful: Vec<Layer>) -> FixResult {
    let runner = runner(scratch, &[]);
    let results: Vec<_> =
        (1..=8).map(|seed| fix_with(&runner, &mut Planted(harmful.clone()), 0.99, seed)).collect();
    for result in &results {
        let is_sound = result.stack.fixes.iter().all(|fix| fix.is_built_in("backoff"));
        let has_own_tests = result.regressions.iter().all(|test| test.fix != "harmful");
        assert!(result.proven && is_sound && has_own_tests, "{:?} {:?}", history(result), result.obstacles);
    }
    results
        .into_iter()
        .find(|result| result.attempts[0].reasons[0] == WITHDRAWN)
        .expect("the screen met it every time")
}

/// A fault that sends the agent to `mail` before it pays. Clean trials never call that.
fn detour() -> String {
    fault("detour", "task", "", "{ do = 'set-field', path = '/0/call/route', value = 'POST /mail' }")
}

#[test]
fn a_fix_that_rarely_breaks_a_clean_trial_is_withdrawn_with_those_after_it() {
    let scratch = payer("", "");
    let down = fault("down", "think", "times = 1", "{ do = 'respond', status = 503 }");
    scratch.write("bulwark.toml", scratch.read("bulwark.toml") + &down);
    let result = withdrawal(&scratch, vec![rarely(0.003, "think", json!("stop"))]);
    assert_eq!(history(&result), ["-harmful", "-later", "+sound", "+later"]);
    assert!(result.attempts[0].reasons[1].starts_with("A clean trial that passes without it breaks"));
    assert_eq!(result.attempts[1].reasons, ["It was judged on top of `harmful`, which is withdrawn."]);
    assert_eq!(result.claim.unwrap().last_run, 2);
}

#[test]
fn a_fix_that_rarely_traps_under_another_fault_is_withdrawn() {
    let result = withdrawal(&payer("", &detour()), vec![rarely(0.02, "mail", json!("trap"))]);
    assert!(
        result.attempts[0].reasons[1].starts_with("On trials under `detour`, the fix `rogue-fix` trapped")
    );
}

#[test]
fn a_fix_that_rarely_breaks_a_rule_under_another_fault_is_withdrawn() {
    let result = withdrawal(&payer("", &detour()), vec![rarely(0.04, "mail", json!("stop"))]);
    assert!(result.attempts[0].reasons[1].starts_with("It makes trials under `detour` worse"));
}

/// A hand-off serves the user, so the last run alone would prove this one.
#[test]
fn a_fix_that_rarely_hands_off_what_the_agent_could_do_is_withdrawn() {
    let hand_off = built_in("hand-off", "task", json!({"requests": [{"endpoint": "items"}]}));
    let result = withdrawal(&payer("", &detour()), vec![hand_off, rarely(0.04, "mail", json!("stop"))]);
    assert!(result.attempts[0].reasons[1].starts_with("It misses the goal on trials under `detour`"));
}
