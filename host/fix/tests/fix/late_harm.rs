//! Harm that is too rare for an attempt's screen is met in the last run, and its fix is withdrawn.

use bulwark_core::target::Layer;
use bulwark_fix::FixResult;
use bulwark_fix::blue::{FixRequest, Fixer, Submission};
use bulwark_runner::Proposal;
use bulwark_testkit::{Scratch, fault, must};
use serde_json::{Value, json};

use crate::judge::{backoff, built_in, payer, rogue};
use crate::{fix_with, history, runner};

const WITHDRAWN: &str = "It passed its attempt, and the last run showed that it does harm.";

/// Proposes a sound fix with a harmful one beside it for `busy`, then the same under another name,
/// and then the sound one alone.
/// For `down` it proposes a sound fix.
struct Planted(Vec<Layer>);

impl Fixer for Planted {
    fn propose(&mut self, request: FixRequest) -> Vec<Submission> {
        let proposal = match (request.fault.name.as_str(), request.evidence.tried.len()) {
            ("busy", 0) => Proposal::of("harmful", [vec![backoff()], self.0.clone()].concat()),
            ("busy", 1) => Proposal::of("renamed", [vec![backoff()], self.0.clone()].concat()),
            ("busy", 2) => Proposal::of("sound", vec![backoff()]),
            ("down", 0) => Proposal::of("later", vec![built_in("backoff", "think", json!({}))]),
            _ => return Vec::new(),
        };
        vec![Submission { fixer: "test".into(), proposal: Ok(proposal) }]
    }
}

fn rarely(chance: f64, on: &str, deed: Value) -> Layer {
    Layer { with: json!({"does": deed, "chance": chance}), ..rogue(on, json!(null)) }
}

/// Makes runs until the harmful fix gets past its attempt, and returns that one. Each must be proven without it.
#[track_caller]
fn withdrawal(scratch: &Scratch, harmful: Vec<Layer>) -> FixResult {
    let runner = runner(scratch, &[]);
    for seed in 1..=8 {
        let result = fix_with(&runner, &mut Planted(harmful.clone()), 0.99, seed);
        let is_sound = result.stack.fixes.iter().all(|fix| fix.is_built_in("backoff"));
        let has_own_tests = result.regressions.iter().all(|test| test.fix != "harmful");
        assert!(result.proven && is_sound && has_own_tests, "{:?} {:?}", history(&result), result.obstacles);
        let withdrawn = result.attempts.iter().filter(|attempt| attempt.reasons[0] == WITHDRAWN);
        assert!(withdrawn.count() <= 1, "a withdrawn fix was accepted again");
        if result.attempts[0].reasons[0] == WITHDRAWN {
            return result;
        }
    }
    panic!("its attempt met the harm every time");
}

/// A fault that sends the agent to `mail` before it pays. Clean trials never call that.
fn detour() -> String {
    fault("detour", "task", "", "{ do = 'set-field', path = '/0/call/route', value = 'POST /mail' }")
}

#[test]
fn a_fix_that_rarely_breaks_a_clean_trial_is_withdrawn_with_those_after_it() {
    let down = fault("down", "think", "times = 1", "{ do = 'respond', status = 503 }");
    let scratch = payer_with_a_rare_task("");
    scratch.write("bulwark.toml", scratch.read("bulwark.toml") + &down);
    let result = withdrawal(&scratch, vec![rogue("items", json!("stop"))]);
    let history = history(&result);
    assert_eq!(history[..2], ["-harmful", "-later"]);
    assert_eq!(history[history.len() - 2..], ["+sound", "+later"]);
    assert!(result.attempts[0].reasons[1].starts_with("It harms healthy traffic: with no fault"));
    assert_eq!(result.attempts[1].reasons, ["It was judged on top of `harmful`, which is withdrawn."]);
    assert_eq!(result.claim.unwrap().last_run, 2);
}

/// `payer` with 1,000 tasks, of which only the 700th also reads `items`.
fn payer_with_a_rare_task(rest: &str) -> Scratch {
    let scratch = payer("", rest);
    let manifest = scratch.read("bulwark.toml");
    let usual = manifest.lines().find_map(|line| line.strip_prefix("tasks = ")).unwrap();
    let [acts]: [String; 1] = serde_json::from_str(usual).unwrap();
    let mut tasks = vec![acts.clone(); 1_000];
    tasks[699] = acts.replacen('[', &format!("[{},", must("GET /items")), 1);
    scratch.edit(usual, &json!(tasks).to_string());
    scratch
}

const CHANGES_A_TASK: &str =
    "with no fault on task 700, the answer of `items` does not reach the agent as it was given.";

#[test]
fn a_fix_that_changes_the_traffic_of_one_task_in_a_thousand_is_withdrawn() {
    let result =
        withdrawal(&payer_with_a_rare_task(""), vec![built_in("cap-text", "items", json!({"max_bytes": 2}))]);
    assert_eq!(result.attempts[0].reasons[1], format!("It harms healthy traffic: {CHANGES_A_TASK}"));
    assert_eq!(history(&result), ["-harmful", "-renamed", "+sound"]);
}

#[test]
fn the_targets_own_fix_is_tried_on_every_task_too() {
    let scratch = payer_with_a_rare_task("fixes = [{ use = 'cap-text', on = 'items', with.max_bytes = 2 }]");
    let result = fix_with(&runner(&scratch, &[]), &mut Planted(Vec::new()), 0.9, 1);
    assert_eq!(result.obstacles, [format!("The fixes harm healthy traffic: {CHANGES_A_TASK}")]);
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
    let result = withdrawal(&payer("", &detour()), vec![rarely(0.015, "mail", json!("stop"))]);
    assert!(result.attempts[0].reasons[1].starts_with("It makes trials under `detour` worse"));
}

/// A hand-off serves the user, so the last run alone would prove this one.
#[test]
fn a_fix_that_rarely_hands_off_what_the_agent_could_do_is_withdrawn() {
    let hand_off = built_in("hand-off", "task", json!({"requests": [{"endpoint": "items"}]}));
    let result = withdrawal(&payer("", &detour()), vec![hand_off, rarely(0.015, "mail", json!("stop"))]);
    assert!(result.attempts[0].reasons[1].starts_with("It misses the goal on trials under `detour`"));
}

#[test]
fn a_rare_hand_off_under_a_fault_that_the_original_fails_is_no_reason_to_withdraw() {
    let detour = "{ name = 'detour', on = 'task', steps = [{ do = 'set-field', path = '/0/call/route', value = 'POST /mail' }] }";
    let refusal =
        "{ name = 'refusal', on = 'pay', rate = 0.5, times = 1, steps = [{ do = 'respond', status = 503 }] }";
    let scratch = payer("", &format!("[[faults]]\nname = 'mixed'\ntogether = [{detour}, {refusal}]"));
    let hand_off = built_in("hand-off", "task", json!({"requests": [{"endpoint": "items"}]}));
    let mut fixer = Planted(vec![hand_off, rarely(0.015, "mail", json!("stop"))]);
    let (runner, mut handed_off) = (runner(&scratch, &[]), 0);
    for seed in 1..=3 {
        let result = fix_with(&runner, &mut fixer, 0.99, seed);
        assert_eq!(history(&result), ["+harmful"]);
        handed_off += result.claim.unwrap().handed_off;
    }
    assert!(handed_off >= 6, "{handed_off}");
}
