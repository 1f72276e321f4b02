use std::cell::RefCell;
use std::fs;

use bulwark_audit::CheckpointStore;
use bulwark_common::SCHEMA;
use bulwark_common::seed::Digest;
use bulwark_core::conclusion::Conclusion;
use bulwark_core::target::Layer;
use bulwark_core::trace::Outcome;
use bulwark_explore::{ExploreFinding, ExploreReport, ExploreVerdict, NamedInjection};
use bulwark_fix::baseline::{BaselineComparison, ComparedScore, Counts, ScoreChange};
use bulwark_fix::guard::CheckReport;
use bulwark_fix::{Attempt, FixResult};
use bulwark_gate::{GateConfidence, GateDecision, GateReport, Revision};
use bulwark_runner::{FaultScore, ListedFailure, ModelKind, Score, Scorecard, Stack};
use serde::Serialize;
use tempfile::TempDir;

use crate::costs::Costs;
use crate::run_files::{BEFORE, EXPLORATION, Files, GATE, HEADLINE, RESULT, SCORECARD, json};
use crate::{AUDITS, Headline, RunId, RunRecord, RunUsage, Store, is_run_id};

fn new_store() -> (TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::create(&folder.path().join("out")).unwrap();
    (folder, store)
}

fn record(id: &str, command: &str) -> RunRecord {
    RunRecord {
        live: false,
        schema: SCHEMA,
        id: id.into(),
        command: command.into(),
        started: "2026-01-01T00:00:00Z".into(),
        target: "bot".into(),
        seed: 42,
        bulwark: "0.2.0".into(),
        engine: "test".into(),
        manifest: Digest::of("manifest"),
        fingerprint: Default::default(),
        components: Default::default(),
        packs: Vec::new(),
        usage: Some(RunUsage { seconds: 900.0, jobs: 2, trials: 500, models: Vec::new() }),
    }
}

fn file(name: &str, value: &impl Serialize) -> Files {
    [(name.into(), json(value).unwrap())].into()
}

fn listed(store: &Store) -> Vec<String> {
    store.list(|error| panic!("{error}")).map(|run| run.id).collect()
}

fn staged_files(store: &Store) -> usize {
    fs::read_dir(store.path.join("tmp")).unwrap().count()
}

fn held() -> Conclusion {
    Conclusion::of(Vec::new(), Vec::new())
}

/// Ten trials, in which these seeds fail.
fn score(fired: u64, failing: &[u64]) -> Score {
    let failure = |seed: &u64| ListedFailure {
        crashed_at_start: false,
        weak_links: Vec::new(),
        seed: *seed,
        rules: vec!["No crash.".into()],
        outcome: Outcome::Crashed,
        cause: None,
        parts: vec!["part".into()],
        digest: None,
    };
    let passed = 10 - failing.len() as u64;
    Score {
        trials: 10,
        fired,
        passed,
        gaps: 0,
        rules_held: passed,
        goal_met: passed,
        served: passed,
        gave_up: 0,
        silent_failures: 0,
        handed_off: 0,
        ci95: [0.0, 1.0],
        distinct_traces: 1,
        model_samples: 0,
        simulated_answers: Default::default(),
        money_at_risk: None,
        rules_broken: Vec::new(),
        weak_links: Vec::new(),
        warnings: Vec::new(),
        failures: failing.iter().map(failure).collect(),
        given_up: Vec::new(),
        excused_misses: Vec::new(),
        strikes: Vec::new(),
        unanswered: Vec::new(),
    }
}

fn scorecard() -> Scorecard {
    let fault = |name: &str, score| FaultScore {
        name: name.into(),
        about: None,
        implied: false,
        permanent: false,
        unreached: Vec::new(),
        score,
    };
    Scorecard {
        could_not_start: None,
        has_goal: true,
        schema: SCHEMA,
        target: "bot".into(),
        seed: 42,
        hermetic: true,
        native: None,
        model: ModelKind::Scripted,
        conclusion: held(),
        digest: None,
        resilience: Some(0.85),
        rules_held: Some(0.9),
        goal_met: Some(0.8),
        money_at_risk: None,
        baseline: score(0, &[9]),
        faults: vec![
            fault("slow", score(10, &[1, 2])),
            fault("lost", score(4, &[3])),
            fault("idle", score(0, &[])),
        ],
        rules: Vec::new(),
        judged_by: Default::default(),
    }
}

fn fix_result() -> FixResult {
    let attempt = |accepted| Attempt {
        fault: "slow".into(),
        fix: "retry".into(),
        fixer: "playbook".into(),
        accepted,
        reasons: Vec::new(),
        flags: Vec::new(),
        trials: 10,
        overhead: None,
        proposal: Default::default(),
    };
    let retry = Layer::new("retry", vec!["any".into()], serde_json::json!({"attempts": 3}));
    FixResult {
        schema: SCHEMA,
        proven: false,
        conclusion: held(),
        slo: 0.9,
        claim: None,
        obstacles: Vec::new(),
        before: scorecard(),
        after: Scorecard { resilience: Some(1.0), ..scorecard() },
        proof: None,
        attempts: [true, false, true].map(attempt).into(),
        outlasted: Vec::new(),
        stack: Stack { fixes: vec![retry], ..Stack::default() },
        regressions: Vec::new(),
        blast_radius: Vec::new(),
        advice: Vec::new(),
        left_out: Vec::new(),
        remaining_risk: Vec::new(),
    }
}

#[test]
fn a_saved_run_has_its_files_and_its_record() {
    let (_folder, store) = new_store();
    let files = Files::from([("notes/a.md".into(), "A.".into())]);
    let path = store.save(&record("1-chaos", "chaos"), files.clone()).unwrap();
    assert_eq!(path, store.run_folder("1-chaos"));
    assert_eq!(store.files_of("1-chaos", |path| path.ends_with(".md")).unwrap(), files);
    assert_eq!(store.record("1-chaos").unwrap().unwrap().seed, 42);
    assert_eq!(fs::read_to_string(store.path.join(".gitignore")).unwrap(), "*\n");
    assert_eq!(staged_files(&store), 0);
}

#[test]
fn a_full_disk_leaves_nothing_of_the_run() {
    let (_folder, store) = new_store();
    let store = store.with_full_disk();
    let error = store.save(&record("1-chaos", "chaos"), Files::new()).unwrap_err();
    assert!(error.to_string().starts_with("cannot save the run in "), "{error}");
    assert_eq!((store.run_ids().len(), staged_files(&store)), (0, 0));
}

#[test]
fn runs_are_listed_newest_first_and_an_unreadable_one_is_reported() {
    let (_folder, store) = new_store();
    store.save(&record("1-fix", "fix"), file(HEADLINE, &Headline::new("proven"))).unwrap();
    store.save(&record("3-chaos", "chaos"), Files::new()).unwrap();
    store.save(&RunRecord { schema: 2, ..record("2-chaos", "chaos") }, Files::new()).unwrap();
    let skipped = RefCell::new(Vec::new());
    let runs = store.list(|error| skipped.borrow_mut().push(error.message));
    let runs: Vec<_> = runs.map(|run| (run.id, run.headline.map(|headline| headline.verdict))).collect();
    assert_eq!(runs, [("3-chaos".into(), None), ("1-fix".into(), Some("proven under the old claim".into()))]);
    let [message] = &skipped.take()[..] else { panic!("one run is unreadable") };
    assert!(message.ends_with("run.json: it has schema 2, and this Bulwark reads schema 1"), "{message}");
}

#[test]
fn pruning_a_run_leaves_the_others() {
    let (_folder, store) = new_store();
    for id in ["1-chaos", "2-chaos"] {
        store.save(&record(id, "chaos"), Files::new()).unwrap();
    }
    store.remove("1-chaos").unwrap();
    assert_eq!(listed(&store), ["2-chaos"]);
    assert_eq!(staged_files(&store), 0);
    assert!(store.remove("1-chaos").unwrap_err().to_string().starts_with("cannot remove "));
}

#[test]
fn a_run_id_is_never_a_path() {
    let (_folder, store) = new_store();
    let id = RunId::new("chaos").name;
    assert_eq!(id.split('-').map(str::len).collect::<Vec<_>>(), [8, 9, 5, 8]);
    assert_eq!([id.as_str(), "", "a/b", ".."].map(is_run_id), [true, false, false, false]);
    store.save(&record(&id, "chaos"), Files::new()).unwrap();
    assert!(store.record(&format!("../runs/{id}")).unwrap().is_none());
}

#[test]
fn targets_with_one_slug_keep_their_checkpoints_apart() {
    let (_folder, store) = new_store();
    let [first, second] = ["My bot", "my-bot"].map(|target| store.target_folder(AUDITS, target));
    first.put("1.json", "old").unwrap();
    first.put("1.json", "new").unwrap();
    assert_eq!([first, second].map(|folder| folder.get("1.json").unwrap()), [Some("new".into()), None]);
}

#[test]
fn the_latest_trace_is_one_that_a_collector_took() {
    let (_folder, store) = new_store();
    for (id, sent) in [("1-chaos", vec!["collector".into()]), ("2-chaos", Vec::new())] {
        store.save(&record(id, "chaos"), Files::new()).unwrap();
        store.record_trace(id, format!("trace of {id}"), 1, sent).unwrap();
    }
    assert_eq!(store.latest_trace("bot").unwrap(), "trace of 1-chaos");
    assert_eq!(store.latest_trace("other"), None);
}

#[test]
fn a_headline_counts_only_the_faults_that_fired() {
    let headline = Headline::new("not proven").with_fix(&fix_result());
    let before = headline.before.unwrap();
    assert_eq!((before.rate, before.rules_held, before.goal_met), (0.85, Some(0.9), Some(0.8)));
    assert_eq!(before.ci95, bulwark_core::stats::wilson(17, 20));
    assert_eq!(headline.after.unwrap().rate, 1.0);
}

#[test]
fn the_headline_of_a_check_is_of_its_new_trials_under_faults() {
    let compared = |fault: Option<&str>, fired, passed| ComparedScore {
        fault: fault.map(Into::into),
        status: ScoreChange::Same,
        before: Counts::default(),
        now: Counts { trials: 10, fired, passed, goal_met: 5 },
        p: 1.0,
        seed: None,
        gaps: 0,
    };
    let baseline = Some(BaselineComparison {
        file: "baseline.json".into(),
        passed: true,
        resilience_before: None,
        resilience: Some(0.7),
        overall: ScoreChange::Same,
        new_faults: Vec::new(),
        scores: vec![compared(None, 1, 10), compared(Some("slow"), 9, 7), compared(Some("idle"), 0, 10)],
        edits: Vec::new(),
        doubts: Vec::new(),
    });
    let report = CheckReport {
        schema: SCHEMA,
        target: "bot".into(),
        passed: true,
        conclusion: held(),
        tests: Vec::new(),
        baseline,
    };
    let rate = Headline::new("passed").with_check(&report, &()).before.unwrap();
    assert_eq!((rate.rate, rate.rules_held, rate.goal_met), (0.7, None, Some(0.5)));
    assert_eq!(rate.ci95, bulwark_core::stats::wilson(7, 10));
}

#[test]
fn a_scorecards_failures_are_read_back_one_from_each_fault_in_turn() {
    let (_folder, store) = new_store();
    store.save(&record("1-chaos", "chaos"), file(SCORECARD, &scorecard())).unwrap();
    store.save(&record("2-fix", "fix"), file(BEFORE, &scorecard())).unwrap();
    let failures = store.failures("bot", 10, |error| panic!("{error}"));
    let found: Vec<_> = failures.iter().map(|failure| (failure.fault.as_deref(), failure.seed)).collect();
    assert_eq!(found, [(None, 9), (Some("slow"), 1), (Some("lost"), 3), (Some("slow"), 2)]);
    assert_eq!(
        [&failures[0].run, &failures[0].broke[0], &failures[0].parts[0]],
        ["2-fix", "No crash.", "part"]
    );
    assert!(store.failures("other", 10, drop).is_empty());
}

#[test]
fn an_explorations_findings_are_read_back_with_their_packs() {
    let finding = |name: &str, seed, injections| ExploreFinding {
        name: name.into(),
        seed,
        rules: vec!["No crash.".into()],
        outcome: Outcome::Crashed,
        cause: None,
        injections,
        acts: Vec::new(),
        minimal: true,
        weak_links: Vec::new(),
        failures: 1,
        also_by: Default::default(),
        pack: None,
        replay: String::new(),
        fix: String::new(),
        parts: Vec::new(),
    };
    let injection = NamedInjection { fault: "slow".into(), site: None };
    let report = ExploreReport {
        schema: SCHEMA,
        target: "bot".into(),
        seed: 42,
        hermetic: true,
        native: None,
        verdict: ExploreVerdict::Violated,
        conclusion: held(),
        swarm: None,
        exhaustive: None,
        schedules: 0,
        faults: Vec::new(),
        never_struck: Vec::new(),
        gaps: Default::default(),
        rules: Vec::new(),
        findings: vec![finding("found-a", 1, vec![injection]), finding("clean", 2, Vec::new())],
    };
    let (_folder, store) = new_store();
    let path = store.save(&record("1-explore", "explore"), file(EXPLORATION, &report)).unwrap();
    let failures = store.failures("bot", 10, |error| panic!("{error}"));
    let found: Vec<_> =
        failures.into_iter().map(|failure| (failure.fault, failure.seed, failure.packs)).collect();
    assert_eq!(
        found,
        [(Some("found-a".into()), 1, vec![path.join("findings/found-a.toml")]), (None, 2, Vec::new())]
    );
}

#[test]
fn gates_are_read_back_oldest_first() {
    let gate = |target: &str, verdict, score| GateReport {
        schema: SCHEMA,
        target: target.into(),
        base: Revision { name: "main".into(), commit: "abc".into() },
        seed: 42,
        verdict,
        conclusion: held(),
        reasons: Vec::new(),
        tasks: 0,
        pairs: 0,
        compared: 0,
        pass_rate: Some(0.5),
        rules_held: None,
        goal_met: None,
        measures: Vec::new(),
        leads: Vec::new(),
        new_errors: Vec::new(),
        model_changes: Vec::new(),
        grading: None,
        confidence: GateConfidence { score, deductions: Vec::new() },
        trend: Vec::new(),
        untested: Vec::new(),
    };
    let (_folder, store) = new_store();
    for (id, report) in [
        ("1-gate", gate("bot", GateDecision::Blocked, 60)),
        ("2-gate", gate("other", GateDecision::Warning, 70)),
        ("3-gate", gate("bot", GateDecision::Approved, 80)),
    ] {
        store.save(&record(id, "gate"), file(GATE, &report)).unwrap();
    }
    let trend = store.gate_trend("bot");
    let trend: Vec<_> = trend.iter().map(|gate| (gate.verdict, gate.confidence, gate.pass_rate)).collect();
    assert_eq!(trend, [(GateDecision::Blocked, 60, Some(0.5)), (GateDecision::Approved, 80, Some(0.5))]);
}

#[test]
fn a_fix_result_is_read_back_for_its_stack_and_its_costs() {
    let (_folder, store) = new_store();
    store.save(&record("1-fix", "fix"), file(RESULT, &fix_result())).unwrap();
    store.save(&RunRecord { usage: None, ..record("2-merge", "merge") }, Files::new()).unwrap();
    assert_eq!(json(&store.fix_run("1-fix").unwrap().stack).unwrap(), json(&fix_result().stack).unwrap());
    assert_eq!(
        store.fix_run("2-merge").err().unwrap().message,
        "`2-merge` is not a `fix` run, so it has no fixes"
    );

    let costs = Costs::of(&store, None, 2.0);
    let [row] = &costs.rows[..] else { panic!("only the fix has a row") };
    assert_eq!((row.measured.accepted_fixes, costs.left_out), (2, 1));
    assert_eq!((row.derived.per_run, row.derived.per_accepted_fix), (1.0, Some(0.5)));
}
