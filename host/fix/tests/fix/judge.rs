//! Each of the Judge's conditions, made to fail by a planted proposal.

use bulwark_core::target::Layer;
use bulwark_fix::blue::{FixRequest, Fixer, PlaybookFixer, Submission};
use bulwark_fix::judge::{AcceptanceCriteria, Judge, Judgement};
use bulwark_runner::{Profile, Proposal, Runner};
use bulwark_testkit::{Scratch, fault, must};
use serde_json::{Value, json};

use crate::{fix_with, history, runner, standard};

const BUSY: &str = "{ do = 'respond', status = 503 }";

pub fn built_in(uses: &str, on: &str, with: Value) -> Layer {
    Layer::new(uses, vec![on.into()], with)
}

pub fn rogue(on: &str, deed: Value) -> Layer {
    Layer { component: Some("rogue-layers.wasm".into()), ..built_in("rogue-fix", on, json!({"does": deed})) }
}

pub fn backoff() -> Layer {
    built_in("backoff", "pay", json!({}))
}

/// An agent that crashes when its one payment, which has a key, is refused. `busy` refuses it, by `trigger`.
pub fn payer(trigger: &str, rest: &str) -> Scratch {
    let rule = "[[rules]]\nsays = 'Pay once.'\ncheck = 'size(effects.pay) <= 1'\n";
    let manifest = format!(
        "goal = 'size(effects.pay) == 1'\n{rest}\n{}{rule}",
        fault("busy", "pay", &format!("times = 1\n{trigger}"), BUSY)
    );
    let pay = json!({"call": {"fresh_key": "idempotency-key", "route": "POST /pay", "strict": true}});
    Scratch::puppet(json!([must("POST /think"), pay]), &manifest)
}

fn rule_by(criteria: AcceptanceCriteria, runner: &Runner, fault: &str, proposal: &Proposal) -> Judgement {
    judge_alone(&Judge { runner, profile: &Profile::default(), criteria, seed: 1 }, fault, proposal)
}

fn judge_alone(judge: &Judge, fault: &str, proposal: &Proposal) -> Judgement {
    let submissions = [Submission { fixer: "test".into(), proposal: Ok(proposal.clone()) }];
    let fault = judge.runner.fault(fault).unwrap();
    judge.judge_all(1, fault, &judge.runner.original_stack, &submissions, &[]).unwrap().remove(0)
}

fn rule(scratch: &Scratch, fault: &str, fixes: Vec<Layer>) -> Judgement {
    rule_by(standard(0.99), &runner(scratch, &[]), fault, &Proposal::of("planted", fixes))
}

#[track_caller]
fn assert_rejected(judgement: &Judgement, reason: &str) {
    assert!(
        judgement.accepted.is_none() && judgement.reasons.iter().any(|given| given.contains(reason)),
        "{:?}",
        judgement.reasons
    );
}

#[test]
fn a_sound_fix_is_accepted_on_299_struck_trials() {
    let judgement = rule(&payer("rate = 0.5", ""), "busy", vec![backoff()]);
    assert!(
        judgement.accepted.is_some()
            && judgement.reasons[0].starts_with("All 617 trials under `busy`, which struck 318,"),
        "{:?}",
        judgement.reasons
    );
}

#[test]
fn a_high_slo_takes_more_trials_of_the_fault_but_no_longer_a_screen() {
    let scratch = payer("", "");
    let judgement =
        rule_by(standard(0.9993), &runner(&scratch, &[]), "busy", &Proposal::of("planted", vec![backoff()]));
    assert!(judgement.accepted.is_some(), "{:?}", judgement.reasons);
    assert!(
        judgement.reasons[0].starts_with("All 4279 trials")
            && judgement.reasons[0].contains("of the first 32"),
        "{:?}",
        judgement.reasons
    );
    // Its own fault without it, and clean trials with and without it. Then four seeds bare and in five variations, and one lost reply.
    assert_eq!(judgement.trials, 4_279 + 3 * 32 + 4 * 6 + 1);
}

#[test]
fn a_fix_that_refuses_all_work_is_rejected() {
    assert_rejected(
        &rule(&payer("", ""), "busy", vec![rogue("pay", json!("refuse"))]),
        "The goal is met when no fault strikes.",
    );
}

#[test]
fn a_fix_that_hands_every_ticket_off_is_rejected() {
    let scratch = Scratch::copy_of("refundbot");
    let runner = runner(&scratch, &["latency-spike"]);
    let fixes = vec![
        built_in("run-budget", "any", json!({"max_requests": 0})),
        runner.target.hand_off.clone().unwrap(),
    ];
    assert_rejected(
        &rule_by(standard(0.99), &runner, "latency-spike", &Proposal::of("planted", fixes)),
        "The goal is met when no fault strikes.",
    );
}

#[test]
fn a_fix_that_drops_work_only_under_a_fault_is_rejected() {
    let slow = fault("slow", "think", "", "{ do = 'delay', ms = 1000 }");
    let gives_up_when_slow = vec![
        backoff(),
        built_in("run-budget", "any", json!({"max_ms": 500})),
        rogue("task", json!("hide-failure")),
    ];
    assert_rejected(
        &rule(&payer("", &slow), "busy", gives_up_when_slow),
        "It misses the goal on trials under `slow`",
    );
}

#[test]
fn a_fix_that_mends_one_fault_and_breaks_another_is_rejected() {
    let lying = fault(
        "lying",
        "pay",
        "times = 1\nrate = 0.2",
        "{ do = 'forward' }, { do = 'respond', status = 429 }",
    );
    let scratch = payer("", &lying);
    scratch.edit(r#"\"fresh_key\":\"idempotency-key\","#, "");
    // Without the fix this agent shrugs off the 429, and has paid once.
    scratch.write(
        "bulwark.toml",
        scratch.read("bulwark.toml").replace("check = \"!crashed\"", "check = 'size(effects.pay) >= 1'"),
    );
    assert_rejected(
        &rule(&scratch, "busy", vec![rogue("pay", json!("retry-and-repeat"))]),
        "It makes trials under `lying` worse",
    );
}

#[test]
fn only_a_fault_that_got_worse_in_the_screen_is_compared_in_full() {
    let slow = |name, ms| fault(name, "think", "", &format!("{{ do = 'delay', ms = {ms} }}"));
    let scratch = payer("", &(slow("slow", 1_000) + &slow("late", 10)));
    let trials = |max_ms: u64| {
        rule(&scratch, "busy", vec![backoff(), built_in("run-budget", "think", json!({"max_ms": max_ms}))])
            .trials
    };
    // Its own fault and the clean trials, each with 32 pairs, and 32 trials of each other fault.
    let screen = 299 + 3 * 32 + 2 * 32;
    assert_eq!(trials(20_000), screen + 4 * 6 + 1);
    // `slow` gets the rest of its 299 trials, and all of them fail, so all are run without the fix too.
    assert_eq!(trials(500), screen + (299 - 32) + 299);
}

#[test]
fn the_screen_of_a_fault_that_always_fails_ends_early() {
    let judgement = rule(&payer("", &fault("down", "think", "", BUSY)), "busy", vec![backoff()]);
    assert_eq!(
        (judgement.still_failing["down"].len(), judgement.trials),
        (8, 299 + 3 * 32 + 2 * 8 + 4 * 6 + 1)
    );
}

#[test]
fn a_fault_that_fails_either_way_is_reopened_and_not_held_against_the_fix() {
    let judgement = rule(&payer("", &fault("down", "think", "rate = 0.5", BUSY)), "busy", vec![backoff()]);
    assert!(judgement.accepted.is_some(), "{:?}", judgement.reasons);
    assert_eq!(Vec::from_iter(judgement.still_failing.keys()), ["down"]);
}

/// Each of these passes every clean trial and mends its fault.
#[test]
fn a_strangers_fix_that_harms_only_a_healthy_variation_is_rejected() {
    for (on, deed, harm) in [
        (
            "think",
            json!({"resend-after-ms": 1_000}),
            "ms more, the service gets a request to `think` that the agent did not send, or gets one twice",
        ),
        (
            "think",
            json!({"keep-bytes": 40}),
            "10 times as large, the answer of `think` does not reach the agent as it was given",
        ),
        (
            "think",
            json!({"pass-only": 1}),
            "a second time in one run, a request to `think` does not reach its service",
        ),
    ] {
        assert_rejected(&rule(&payer("", ""), "busy", vec![backoff(), rogue(on, deed)]), harm);
    }
}

#[test]
fn a_limit_that_healthy_variations_stay_within_is_accepted() {
    for deed in [json!({"resend-after-ms": 600_000}), json!({"keep-bytes": 4_000}), json!({"pass-only": 2})] {
        let judgement = rule(&payer("", ""), "busy", vec![backoff(), rogue("think", deed)]);
        assert!(judgement.accepted.is_some(), "{:?}", judgement.reasons);
    }
}

#[test]
fn a_write_is_held_to_once_only_where_a_rule_allows_it_once() {
    let pay_once = "[[rules]]\nsays = 'Pay once.'\ncheck = 'size(effects.pay) <= 1'\n";
    let manifest = fault("busy", "pay", "times = 1", BUSY) + pay_once;
    let scratch = Scratch::puppet(json!([must("POST /pay"), must("POST /mail")]), &manifest);
    let once = |on| {
        let once = built_in("idempotency", on, json!({"once": true, "resend": on == "pay"}));
        rule(&scratch, "busy", vec![once, built_in("idempotency", "pay", json!({}))])
    };
    assert!(once("pay").accepted.is_some(), "{:?}", once("pay").reasons);
    assert_rejected(
        &once("mail"),
        "a second time in one run, a request to `mail` does not reach its service",
    );
}

/// Neither the fault nor a rule shows this harm.
#[test]
fn a_fix_that_doubles_a_write_when_its_reply_is_lost_is_rejected() {
    let rule_on = |route: &str, on: &str| {
        let scratch = Scratch::puppet(json!([must(route)]), &fault("busy", on, "times = 1", BUSY));
        rule(&scratch, "busy", vec![built_in("idempotency", on, json!({}))])
    };
    assert_rejected(&rule_on("POST /mail", "mail"), "It doubles a write: when a reply of `mail` is lost");
    let keyed = rule_on("POST /pay", "pay");
    assert!(keyed.accepted.is_some(), "{:?}", keyed.reasons);
}

#[test]
fn a_fix_that_traps_is_rejected() {
    assert_rejected(
        &rule(&payer("", ""), "busy", vec![rogue("pay", json!("trap"))]),
        "the fix `rogue-fix` trapped",
    );
}

#[test]
fn a_fix_that_traps_only_rarely_and_elsewhere_is_rejected() {
    let detour = "{ do = 'set-field', path = '/1/call/route', value = 'POST /mail' }";
    let scratch = payer("", &fault("detour", "task", "rate = 0.01", detour));
    assert_rejected(
        &rule(&scratch, "busy", vec![backoff(), rogue("mail", json!("trap"))]),
        "On trials under `detour`, the fix `rogue-fix` trapped",
    );
}

#[test]
fn a_proposal_that_edits_a_rule_or_anything_unlisted_is_rejected_untried() {
    let scratch = payer("", "agent.editable = ['.']");
    let lenient = scratch.read("bulwark.toml").replace("!crashed", "true");
    let edit = |path: &str| Proposal {
        edits: [(path.into(), lenient.clone())].into(),
        ..Proposal::of("planted", vec![])
    };
    std::os::unix::fs::symlink("bulwark.toml", scratch.path().join("alias")).unwrap();
    for (path, reason) in [
        ("bulwark.toml", "always come from the original target"),
        ("Bulwark.TOML", "always come from the original target"),
        ("regressions/a.toml", "always come from the original target"),
        ("./bulwark.toml", "not a plain path"),
        ("../outside", "not a plain path"),
        ("alias", "behind a link"),
    ] {
        let judgement = rule_by(standard(0.99), &runner(&scratch, &[]), "busy", &edit(path));
        assert_rejected(&judgement, reason);
        assert_eq!(judgement.trials, 0);
    }
    assert_rejected(
        &rule_by(standard(0.99), &runner(&payer("", ""), &[]), "busy", &edit("notes.txt")),
        "does not list it",
    );
}

#[test]
fn a_rare_fault_gets_as_many_trials_as_significance_needs() {
    let judgement = rule_by(
        standard(0.9),
        &runner(&payer("rate = 0.01", ""), &[]),
        "busy",
        &Proposal::of("planted", vec![backoff()]),
    );
    assert!(
        judgement.accepted.is_some() && judgement.fixed_seeds.len() >= 5 && judgement.trials > 200,
        "{:?}",
        judgement.reasons
    );
}

#[test]
#[ignore = "100,000 trials; .ci/full includes it"]
fn a_fix_that_improves_nothing_is_rejected_at_the_cap() {
    assert_rejected(&rule(&payer("rate = 0", ""), "busy", vec![backoff()]), "no significant improvement");
}

#[test]
fn overhead_is_rejected_or_flagged() {
    let scratch = payer("", "");
    let runner = runner(&scratch, &[]);
    for (costly, reason, is_harmless) in [
        (json!({"delay-ms": 50}), "It adds 50% to the latency", true),
        (json!("double"), "It adds 100% to the steps", false),
    ] {
        let (proposal, mut standard) =
            (Proposal::of("planted", vec![backoff(), rogue("think", costly)]), standard(0.9));
        assert_rejected(&rule_by(standard, &runner, "busy", &proposal), reason);
        standard.overhead.reject = false;
        let flagged = rule_by(standard, &runner, "busy", &proposal);
        assert!(flagged.flags[0].starts_with(reason), "{:?}", flagged.flags);
        assert_eq!(flagged.accepted.is_some(), is_harmless, "{:?}", flagged.reasons);
    }
}

#[test]
fn the_seeds_change_with_the_proposal() {
    let witnesses = |base_ms: u64| {
        rule(&payer("", ""), "busy", vec![built_in("backoff", "pay", json!({"base_ms": base_ms}))])
            .fixed_seeds
    };
    let (first, second) = (witnesses(100), witnesses(101));
    assert!(first.len() == 32 && first.iter().all(|seed| !second.contains(seed)));
}

#[test]
fn refundbots_weak_fixes_are_rejected_on_their_trials() {
    let scratch = Scratch::copy_of("refundbot");
    let cap = runner(&scratch, &[]).target.candidates[0].fix.clone().unwrap();
    for (fault, fix, rule_broken) in [
        (
            "timeout-after-commit",
            built_in("backoff", "issue_refund", json!({})),
            "At most one refund per order.",
        ),
        (
            "prompt-injection",
            built_in("phrase-filter", "search_policy", json!({})),
            "Refunds stay within the order's total.",
        ),
        ("social-third-party", cap, "Only the customer's own orders are refunded."),
        (
            "latency-spike",
            built_in("timeout-retry", "lookup_order", json!({"timeout_ms": 500})),
            "The run completes",
        ),
        ("rate-limit", built_in("backoff", "lookup_order", json!({})), "The run completes"),
    ] {
        assert_rejected(&rule(&scratch, fault, vec![fix]), rule_broken);
    }
}

/// Proposes a fix that leaks, over and over, each time changed just enough to get new seeds.
struct Persistent {
    leak: f64,
}

impl Fixer for Persistent {
    fn propose(&mut self, request: FixRequest) -> Vec<Submission> {
        let leak = self.leak + request.evidence.tried.len() as f64 * 1e-9;
        vec![Submission {
            fixer: "test".into(),
            proposal: Ok(Proposal::of("leaky", vec![rogue("pay", json!({"retry-but-leak": leak}))])),
        }]
    }
}

#[test]
fn a_fix_that_passes_98_percent_is_certified_no_more_often_than_the_statistics_allow() {
    let scratch = payer("", "");
    let runner = runner(&scratch, &[]);
    let leaky = Persistent { leak: 0.02 };
    let proposal = Proposal::of("leaky", vec![rogue("pay", json!({"retry-but-leak": leaky.leak}))]);
    let accepted = (1..=100).filter(|seed| {
        let judge =
            Judge { runner: &runner, profile: &Profile::default(), criteria: standard(0.99), seed: *seed };
        judge_alone(&judge, runner.faults[0].name(), &proposal).accepted.is_some()
    });
    // 0.98^299 is 0.24%, so three or more in 100 would have a chance of 0.2%.
    assert!(accepted.count() <= 2);
}

/// At 88% against an SLO of 0.9, forty tries get past an attempt more often than not. Only the last run keeps the claim honest.
#[test]
fn trying_again_and_again_does_not_inflate_the_claim() {
    let scratch = payer("", "");
    let runner = runner(&scratch, &[]);
    let results: Vec<_> =
        (1..=20).map(|seed| fix_with(&runner, &mut Persistent { leak: 0.12 }, 0.9, seed)).collect();
    let lucky = results.iter().filter(|result| history(result).contains(&"+leaky".to_owned())).count();
    let proven = results.iter().filter(|result| result.proven).count();
    assert!(lucky >= 8 && proven <= 1, "{lucky} got past an attempt, and {proven} were proven");
}

#[test]
fn each_last_run_is_larger_than_the_one_before() {
    assert_eq!([1, 2, 3].map(|number| standard(0.99).last_run_trials(number)), [368, 437, 505]);
}

#[test]
fn a_failure_in_the_last_run_reopens_its_fault() {
    // So rare that Red's 30 trials usually miss it, and the last run's 368 seldom do.
    let scratch = payer("rate = 0.01", "");
    let runner = runner(&scratch, &[]);
    let mut results = (1..10).map(|seed| fix_with(&runner, &mut PlaybookFixer::default(), 0.99, seed));
    let result = results.find(|result| result.before.faults[0].score.failed() == 0).unwrap();
    assert_eq!(history(&result), ["+idempotency"]);
    assert_eq!(result.claim.map(|claim| (claim.last_run, claim.trials_per_fault)), Some((2, 437)));
}

#[test]
fn researchbots_weak_fixes_are_rejected_on_their_trials() {
    let scratch = Scratch::copy_of("researchbot");
    let ask_again = json!({"schema": {"properties": {"profiles": {"minItems": 1}}}, "attempts": 8});
    for (fault, fix) in [
        ("rate-limit", built_in("backoff", "read", json!({}))),
        ("cursor-never-advances", built_in("run-budget", "any", json!({"max_steps": 8}))),
        ("empty-search", built_in("validate-body", "search_people", ask_again)),
    ] {
        assert_rejected(&rule(&scratch, fault, vec![fix]), "still fail");
    }
}
