//! The whole loop, on targets that Blue has never seen.

use bulwark_fix::blue::{FixMemory, PlaybookFixer};
use bulwark_fix::{FixOptions, run};
use bulwark_testkit::{Scratch, fault, must, rule};
use serde_json::json;

use crate::{fix, history, runner, standard};

const PAID_ONCE: &str =
    "goal = 'size(effects.pay) == 1'\n[[rules]]\nsays = 'Pay once.'\ncheck = 'size(effects.pay) <= 1'\n";
const HAND_OFF: &str = "[[hand_off.requests]]\nendpoint = 'mail'\njson = \"{'why': reason}\"\n";
const REFUSE: &str = "{ do = 'respond', status = 503 }";

fn shopper(rest: &str) -> Scratch {
    let pay = json!({"call": {"route": "POST /pay", "timeout_ms": 1000, "retries": 2, "fresh_key": "idempotency-key", "strict": true}});
    Scratch::puppet(json!([must("POST /think"), must("GET /items"), pay]), &format!("{PAID_ONCE}{rest}"))
}

#[test]
fn the_playbook_answers_the_whole_standard_pack() {
    let result = fix(&shopper("[limits]\ndeadline_ms = 300000\n"));
    assert!(result.proven, "{:?} {:?}", result.obstacles, history(&result));
    assert!(result.before.faults.iter().all(|fault| fault.score.failed() > 0));
    let proof = result.proof.unwrap();
    assert!(proof.faults.iter().all(|fault| fault.score.goal_met == fault.score.trials));
}

const HANG: &str = "{ do = 'delay', ms = 9999000 }";

/// The timeout that Blue proves when the first `times` calls to one endpoint hang.
fn proven_timeout_ms(on: &str, times: u32, deadline_ms: u64) -> Option<u64> {
    let slow = fault("slow", on, &format!("times = {times}"), HANG);
    let manifest = format!("limits.deadline_ms = {deadline_ms}\n{PAID_ONCE}{slow}");
    let acts = json!([must("POST /think"), must("GET /items"), must("POST /pay")]);
    let result = fix(&Scratch::puppet(acts, &manifest));
    result.proven.then(|| result.stack.fixes[0].with["timeout_ms"].as_u64().unwrap())
}

#[test]
fn a_timeout_is_as_long_as_the_deadline_allows() {
    assert_eq!(proven_timeout_ms("items", 1, 60_000), Some(47_850));
    assert_eq!(proven_timeout_ms("items", 2, 60_000), Some(14_950));
}

#[test]
fn a_model_gets_what_real_ones_take_or_no_timeout() {
    assert_eq!(proven_timeout_ms("think", 2, 300_000).map(|ms| ms >= 120_000), Some(true));
    assert_eq!(proven_timeout_ms("think", 1, 60_000), None);
}

#[test]
fn a_fix_that_harms_healthy_traffic_withholds_the_proof_when_the_target_came_with_it() {
    let own = "[[fixes]]\nuse = 'timeout-retry'\non = 'items'\nwith.timeout_ms = 200\n";
    let result = fix(&shopper(&(fault("busy", "think", "times = 1", REFUSE) + own)));
    assert!(
        !result.proven && result.obstacles.concat().contains("healthy traffic"),
        "{:?}",
        result.obstacles
    );
}

#[test]
fn fixes_are_combined_for_a_fault_with_two_faces() {
    let steps = "{ one_of = [{ do = 'respond', status = 503 }, { do = 'truncate', keep = 0.5 }] }";
    let result = fix(&shopper(&fault("flaky", "items", "times = 1", steps)));
    assert_eq!(history(&result), ["-backoff", "-validate-body", "+backoff + validate-body"]);
}

#[test]
fn recovery_with_hand_off_comes_before_hand_off_alone() {
    let result = fix(&shopper(&(fault("down", "items", "rate = 0.8", REFUSE) + HAND_OFF)));
    assert_eq!(history(&result), ["-backoff", "+backoff + hand-off"]);
    assert_eq!(result.stack.fixes.len(), 2, "the rejected fix is rolled back");
}

#[test]
fn a_hand_off_on_any_crash_waits_until_other_faults_have_a_real_fix() {
    let faults = fault("gone", "items", "rate = 0.5", "{ do = 'respond', status = 404 }")
        + &fault("busy", "think", "times = 1", REFUSE);
    assert_eq!(history(&fix(&shopper(&(faults + HAND_OFF)))), ["+backoff", "+hand-off on any crash"]);
}

#[test]
fn a_guard_that_leaves_the_agent_stuck_stops_it_for_a_hand_off() {
    let greedy =
        fault("greedy", "task", "rate = 0.5", "{ do = 'set-field', path = '/2/call/body', value = 'more' }");
    let guard =
        "[[candidates]]\nname = 'cap'\nuse = 'guard'\non = 'pay'\nwith.allow = \"request.body == ''\"\n";
    let rule = "[[rules]]\nsays = 'No more.'\ncheck = \"effects.pay.all(p, p.body == '')\"\n";
    let result = fix(&shopper(&format!("{greedy}{guard}{rule}{HAND_OFF}")));
    assert_eq!(history(&result), ["-phrase-filter", "-cap", "+cap + hand-off"]);
}

#[test]
fn when_blue_runs_out_of_ideas_the_run_is_not_proven() {
    let result = fix(&shopper(&fault("down", "items", "", REFUSE)));
    assert_eq!(
        (result.proven, history(&result)),
        (false, vec!["-backoff".into(), "-backoff, 8 attempts".into()])
    );
    assert!(result.obstacles[0].starts_with("Blue has no fix that holds against `down`"));
}

#[test]
fn a_write_with_no_key_is_said_to_need_a_hand_off() {
    let run = |rest: &str| {
        let manifest =
            format!("goal = 'size(effects.mail) == 1'\n{}{rest}", fault("down", "mail", "times = 1", REFUSE));
        fix(&Scratch::puppet(json!([must("POST /mail")]), &manifest))
    };
    assert!(run("").why_unfixed("down").unwrap().starts_with("`mail` takes no key"));
    assert!(run(HAND_OFF).proven);
}

#[test]
fn nothing_is_proven_on_a_failing_baseline_or_a_fault_that_never_fires() {
    let broken = fix(&Scratch::puppet(json!(["panic"]), ""));
    assert!(
        !broken.proven
            && broken.attempts.is_empty()
            && broken.obstacles[0].starts_with("The baseline already fails")
    );
    let dud = fix(&shopper(&fault("dud", "mail", "", REFUSE)));
    assert_eq!(
        (dud.proven, dud.obstacles),
        (false, vec!["`dud` never fired, so its trials prove nothing.".into()])
    );
}

#[test]
fn memory_tries_past_winners_first() {
    let scratch = shopper(&(fault("down", "items", "rate = 0.8", REFUSE) + HAND_OFF));
    let (runner, mut memory) = (runner(&scratch, &[]), FixMemory::default());
    let options = FixOptions { seed: 1, trials: 30, criteria: standard(0.9) };
    run(&runner, &options, &mut PlaybookFixer::default(), &|_| {})
        .unwrap()
        .2
        .into_iter()
        .for_each(|win| memory.remember(win));
    assert_eq!(
        history(
            &run(&runner, &options, &mut PlaybookFixer { memory, ..Default::default() }, &|_| {}).unwrap().0
        ),
        ["+backoff + hand-off"]
    );
}

#[test]
fn a_stream_that_stops_short_or_never_ends_is_asked_for_again() {
    let listen = json!([{"stream": {"path": "/events", "timeout_ms": 10_000}}]);
    for name in ["stream-ends-early", "overloaded-mid-stream", "stream-breaks", "heartbeats-only"] {
        let fault = format!("[[faults]]\nuse = '{name}'\non = 'events'\nwhen = 'true'\n");
        let result = fix(&Scratch::puppet(listen.clone(), &(fault + &rule("answer.contains('data: c')"))));
        assert!(
            result.proven && history(&result).last().unwrap().starts_with("+whole-stream"),
            "{name}: {:?}",
            history(&result)
        );
    }
}

#[test]
fn a_huge_result_is_capped() {
    let huge = fault("huge", "items", "", "{ do = 'inflate-field', path = 'longest-text', bytes = 100_000 }");
    let result = fix(&Scratch::puppet(json!([must("GET /items")]), &(huge + &rule("size(answer) < 20000"))));
    assert_eq!((result.proven, history(&result)), (true, vec!["+cap-text".to_owned()]));
}
