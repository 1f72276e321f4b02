use bulwark_explore::{ExploreOptions, ExploreReport, ExploreVerdict, run};
use bulwark_red::Red;
use bulwark_runner::Runner;
use bulwark_testkit::{Scratch, call, fault, must, repository, rule};
use serde_json::json;

const BUSY: &str = "{ do = 'respond', status = 503 }";

fn runner(scratch: &Scratch, faults: &[&str]) -> Runner {
    scratch.runner(faults, env!("CARGO_TARGET_TMPDIR"))
}

fn options(swarm_trials: u64, max_faults: usize) -> ExploreOptions<'static> {
    ExploreOptions {
        seed: 1,
        swarm_trials,
        max_faults,
        scenarios: 1,
        max_schedules: 100_000,
        time_used: &|| 0.0,
    }
}

fn explore(scratch: &Scratch, options: &ExploreOptions) -> ExploreReport {
    run(&runner(scratch, &[]), options).unwrap()
}

fn faults(search: &ExploreReport) -> Vec<Vec<&str>> {
    search
        .findings
        .iter()
        .map(|finding| finding.injections.iter().map(|placed| placed.fault.as_str()).collect())
        .collect()
}

fn sizes(search: &ExploreReport) -> (&[u64], Option<usize>) {
    let report = search.exhaustive.as_ref().unwrap();
    (&report.schedules_by_size, report.complete_to)
}

#[test]
fn a_bug_that_needs_three_faults_is_rare_and_is_found_and_shrunk_to_them() {
    let scratch = Scratch::copy_of("payoutbot");
    assert!(Red::attack(&runner(&scratch, &[]), 1, 200).unwrap().1.held());
    for options in [options(2_000, 2), ExploreOptions { seed: 2, ..options(2_000, 2) }, options(0, 3)] {
        let search = explore(&scratch, &options);
        assert_eq!(
            (search.verdict, faults(&search)),
            (ExploreVerdict::Violated, vec![vec!["rates-down", "lost-reply", "rate-limited"]])
        );
        assert!(search.findings[0].minimal && search.findings[0].rules == ["Never pay twice."]);
    }
    assert_eq!(explore(&scratch, &options(0, 2)).verdict, ExploreVerdict::Verified);

    // With every fault in every trial at its own rate, 0.08³ of them fail.
    scratch.write("faults/all.toml", "[[faults]]\nname = 'all'\npick = 6");
    let (_, card) = Red::attack(&runner(&scratch, &["all"]), 1, 10_000).unwrap();
    assert!((1..10).contains(&card.faults[0].score.failed()), "{}", card.faults[0].score.failed());
}

#[test]
fn the_mended_agent_is_verified() {
    let scratch = Scratch::copy_of("payoutbot");
    scratch.edit("[agent]\ncomponent", "[agent]\nenv.MENDED = '1'\ncomponent");
    let search = explore(&scratch, &options(0, 4));
    assert_eq!(
        (search.verdict, sizes(&search).1, search.never_struck.len()),
        (ExploreVerdict::Verified, Some(4), 0)
    );
}

#[test]
fn every_placement_comes_up_exactly_once() {
    // Four calls. At each, `a` strikes in two ways or `b` in one; `b` never sees a call that `a` has answered.
    let layers = fault("a", "items", "", "{ do = 'respond', status = { one_of = [500, 502] } }")
        + &fault("b", "items", "rate = 0.001", BUSY);
    let scratch = Scratch::puppet(
        json!(vec![call("GET /items"); 4]),
        &(layers + &fault("off", "items", "rate = 0", BUSY)),
    );
    let search = explore(&scratch, &ExploreOptions { scenarios: 2, ..options(0, 3) });
    assert_eq!(sizes(&search), (&[2, 2 * 4 * 3, 2 * 6 * 9, 2 * 4 * 27][..], Some(3)));
    assert_eq!(
        (search.verdict, search.schedules, &search.never_struck[..]),
        (ExploreVerdict::Inconclusive, 350, &["off".to_owned()][..])
    );

    let short = explore(&scratch, &ExploreOptions { max_schedules: 20, ..options(0, 3) });
    assert_eq!((short.verdict, short.schedules, sizes(&short).1), (ExploreVerdict::Timeout, 20, Some(1)));
    let late = explore(&scratch, &ExploreOptions { time_used: &|| 1.0, ..options(100, 3) });
    assert_eq!((late.verdict, sizes(&late).1), (ExploreVerdict::Timeout, None));
}

#[test]
fn failures_with_one_cause_are_merged_and_others_are_not() {
    let layers = [
        fault("busy", "items", "", BUSY),
        fault("reset", "items", "", "{ do = 'respond', status = 500 }"),
        fault("cut", "items", "", "{ do = 'truncate', keep = 0.5 }"),
    ];
    let search = explore(
        &Scratch::puppet(json!([must("GET /items"), must("GET /items")]), &layers.concat()),
        &options(200, 1),
    );
    let mut causes: Vec<_> =
        search.findings.iter().map(|finding| (finding.injections.len(), finding.also_by.len())).collect();
    causes.sort();
    assert_eq!(causes, [(1, 0), (1, 1)]);
    assert_eq!(
        search.findings.iter().map(|finding| finding.failures).sum::<u64>(),
        search.swarm.unwrap().failed
    );
}

#[test]
fn the_swarm_moves_a_harmless_wait_past_the_agents_timeout() {
    let mail = json!([{"call": {"route": "POST /mail", "timeout_ms": 7_000, "retries": 1}}]);
    let scratch = Scratch::puppet(
        mail,
        &(fault("slow", "mail", "", "{ do = 'delay', ms = 10 }") + &rule("size(effects.mail) <= 1")),
    );
    assert_eq!(explore(&scratch, &options(0, 2)).verdict, ExploreVerdict::Verified);
    let search = explore(&scratch, &options(100, 2));
    assert_eq!(search.swarm.as_ref().unwrap().timeouts[0].ms, 7_000);
    assert_eq!(faults(&search), [["slow"]]);
    assert!(
        search.findings[0].acts[0].contains("delay 7021 ms")
            || search.findings[0].acts[0].contains("delay 14021 ms"),
        "{:?}",
        search.findings[0].acts
    );
}

#[test]
fn a_strangers_component_is_steered_like_a_spec() {
    let scratch = Scratch::puppet(
        json!(vec![must("GET /items"); 3]),
        &rule("sent.items.exists(call, call.response.json.id == 7)"),
    );
    scratch.write(
        "faults/quoted.wasm",
        std::fs::read(repository().join("faults/examples/quoted-numbers.wasm")).unwrap(),
    );
    let search = run(&runner(&scratch, &["quoted-numbers"]), &options(0, 3)).unwrap();
    assert_eq!((sizes(&search).0, faults(&search)), (&[1, 3, 3, 1][..], vec![vec!["quoted-numbers"; 3]]));
}

#[test]
fn a_failure_that_needs_no_fault_shrinks_to_none() {
    let scratch = Scratch::puppet(json!([call("GET /items"), "panic"]), &fault("busy", "items", "", BUSY));
    assert_eq!(faults(&explore(&scratch, &options(20, 1))), [[""; 0]]);
}

#[test]
fn a_search_in_which_nothing_strikes_verifies_nothing() {
    let scratch = Scratch::puppet(json!([call("GET /items")]), &fault("busy", "pay", "", BUSY));
    assert!(
        run(&runner(&scratch, &[]), &options(0, 2)).err().unwrap().to_string().contains("no fault struck")
    );
}
