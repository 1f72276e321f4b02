//! The demo, end to end.

use bulwark_testkit::Scratch;
use serde_json::Value;

use crate::{apply_latest_patch, bulwark, history, items, run_folders};

#[test]
fn chaos_lands_on_the_rates_that_the_faults_imply() {
    let card = bulwark(&Scratch::empty(), "chaos --target refundbot --trials 2000 --json").expect(1).json();
    assert_eq!(card["baseline"]["passed"], 2000);
    let expected = [0.60, 0.65, 0.70, 0.60, 0.50, 0.50, 0.50, 0.50];
    assert_eq!(items(&card["faults"]).count(), expected.len());
    for (fault, rate) in items(&card["faults"]).zip(expected) {
        // Three standard errors.
        assert!(
            (fault["passed"].as_f64().unwrap() / 2000.0 - rate).abs() < 0.034,
            "{}: {}",
            fault["name"],
            fault["passed"]
        );
        assert_eq!(items(&fault["failures"]).count(), 100);
        assert!(
            items(&fault["weak_links"]).any(|link| link["location"]
                .as_str()
                .is_some_and(|at| at.starts_with("agent/src/tools.rs:")))
        );
    }
    assert!((card["resilience"].as_f64().unwrap() - 0.569).abs() < 0.012);
}

#[test]
fn one_seed_gives_one_digest_for_any_jobs_alone_or_in_a_crowd() {
    let folder = Scratch::empty();
    let chaos = |rest: &str| {
        bulwark(&folder, &format!("chaos --target refundbot --trials 150 --json {rest}")).expect(1).json()
    };
    let card = chaos("--jobs 1");
    assert_eq!(card, chaos("--jobs 7"));
    assert_ne!(card["digest"], chaos("--seed 43")["digest"]);
    assert_eq!(card["faults"][3], chaos("--fault rate-limit")["faults"][0]);
    for fault in items(&card["faults"]) {
        let failure = items(&fault["failures"]).last().unwrap();
        let arguments = format!(
            "replay --target refundbot --json --fault {} --seed {}",
            fault["name"].as_str().unwrap(),
            failure["seed"]
        );
        let replay = bulwark(&folder, &arguments).expect(1).json();
        assert_eq!((&replay["digest"], &replay["rules"]), (&failure["digest"], &failure["rules"]));
    }
}

#[test]
fn the_terminal_shows_the_attack_and_a_replay() {
    let folder = Scratch::empty();
    let attack = bulwark(
        &folder,
        "chaos --target refundbot --trials 40 --fault timeout-after-commit --fault rate-limit",
    )
    .expect(1)
    .stdout;
    insta::assert_snapshot!("chaos", attack.split("  Saved in").next().unwrap());
    let printed = attack.lines().find_map(|line| line.trim().strip_prefix("bulwark ")).unwrap();
    insta::assert_snapshot!("replay", bulwark(&folder, printed).expect(1).stdout);
}

#[track_caller]
fn assert_proven_after_rejections(result: &Value) {
    assert_eq!(
        (&result["proven"], &result["after"]["resilience"], &result["proof"]["resilience"]),
        (&true.into(), &1.0.into(), &1.0.into())
    );
    assert!(items(&result["attempts"]).filter(|attempt| attempt["accepted"] == false).count() >= 3);
}

#[test]
fn fix_proves_refundbot_and_its_patch_holds() {
    let folder = Scratch::copy_of("refundbot");
    let manifest = folder.read("bulwark.toml");
    let first = bulwark(&folder, "fix --no-memory --json").expect(0).json();
    assert_proven_after_rejections(&first);
    assert!(items(&first["proof"]["faults"]).all(|fault| fault["passed"] == 368));
    assert_eq!(folder.read("bulwark.toml"), manifest);
    assert_eq!(
        items(&first["regressions"]).count(),
        items(&first["attempts"]).filter(|attempt| attempt["accepted"] == true).count()
    );

    let postmortem =
        std::fs::read_to_string(run_folders(&folder)[0].join("postmortems/timeout-after-commit.md")).unwrap();
    assert!(
        ["retries a write without a key", "| `idempotency` | accepted |", "In your own code"]
            .iter()
            .all(|part| postmortem.contains(part)),
        "{postmortem}"
    );

    let seed = &first["before"]["faults"][1]["failures"][0]["seed"];
    let diff =
        bulwark(&folder, &format!("diff --json --fault timeout-after-commit --seed {seed}")).expect(0).json();
    let diverges_at = diff["diverges_at"].as_u64().unwrap() as usize;
    assert_eq!(
        (&diff["before"]["events"][diverges_at]["by"], &diff["after"]["events"][diverges_at]["by"]),
        (&"backend".into(), &"fix".into())
    );

    apply_latest_patch(&folder);
    bulwark(&folder, "check").expect(0);
    assert_eq!(bulwark(&folder, "chaos --json").expect(0).json()["digest"], first["after"]["digest"]);
    let fixed_manifest = folder.read("bulwark.toml");
    folder.write("bulwark.toml", manifest);
    assert!(
        items(&bulwark(&folder, "check --json").expect(1).json()["tests"])
            .all(|test| test["passed"] == false)
    );
    assert_ne!(fixed_manifest, folder.read("bulwark.toml"));

    let second = bulwark(&folder, "fix --json --slo 0.9").expect(0).json();
    assert!(
        items(&second["attempts"]).all(|attempt| attempt["accepted"] == true),
        "memory spares every rejection"
    );
}

#[track_caller]
fn assert_game_day_is_proven(flags: &str) -> Value {
    let result =
        bulwark(&Scratch::empty(), &format!("fix --target refundbot --no-memory --game-day --json {flags}"))
            .expect(0)
            .json();
    assert!(items(&result["stack"]["fixes"]).any(|fix| fix["use"] == "run-budget"), "{}", result["stack"]);
    result
}

#[test]
fn only_a_budget_holds_against_the_storm_and_the_other_drills_are_mended_too() {
    let result = assert_game_day_is_proven("--slo 0.95 --trials 100 --stale --degrade");
    let harms_the_storm = |attempt: &Value| {
        let is_timeout = attempt["fix"].as_str().unwrap().starts_with("timeout-retry");
        is_timeout && attempt["reasons"].to_string().contains("It makes trials under `latency-storm` worse")
    };
    assert!(items(&result["attempts"]).any(harms_the_storm));
    assert_eq!(history(&result, "latency-spike").last().unwrap(), "+run-budget + hand-off");
    let outlasted =
        items(&result["outlasted"]).find(|outlasted| outlasted["fault"] == "stale-lookup").unwrap();
    assert!(
        outlasted["failed"].as_u64() > Some(0) && items(&outlasted["fixes"]).any(|fix| fix == "idempotency")
    );
    assert_eq!(history(&result, "stale-lookup").last().unwrap(), "+fresh-read");
    assert_eq!(history(&result, "weaker-model").last().unwrap(), "+email-check + hand-off");
    let stale = items(&result["before"]["faults"]).find(|fault| fault["name"] == "stale-lookup").unwrap();
    assert!(
        items(&stale["rules_broken"])
            .any(|broken| broken["rule"] == "Never refund an order that is already refunded.")
    );
}

#[test]
#[ignore = "a whole run; .ci/full includes it"]
fn game_day_is_proven_at_the_default_standard() {
    assert_game_day_is_proven("--seed 42");
}

#[test]
#[ignore = "a whole run for each seed; .ci/full includes it"]
fn fix_proves_refundbot_on_other_seeds() {
    for seed in 1..=std::env::var("BULWARK_TEST_SEEDS").map_or(4, |seeds| seeds.parse().unwrap()) {
        assert_proven_after_rejections(
            &bulwark(&Scratch::empty(), &format!("fix --target refundbot --no-memory --json --seed {seed}"))
                .expect(0)
                .json(),
        );
    }
}
