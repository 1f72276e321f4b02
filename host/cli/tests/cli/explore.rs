use bulwark_testkit::{Scratch, fault, must};
use serde_json::json;

use crate::{apply_latest_patch, bulwark, history, items};

#[test]
fn a_finding_replays_is_fixed_and_stays_as_a_test() {
    let folder = Scratch::copy_of("payoutbot");
    // On the recovery path alone, so that it never fires by itself.
    folder.edit("name = \"rate-limited\"\non = \"read\"", "name = 'rate-limited'\non = 'list_payouts'");
    let search = bulwark(&folder, "explore --json").expect(1).json();
    let finding = &search["findings"][0];
    assert_eq!(
        items(&finding["injections"]).map(|placed| &placed["fault"]).collect::<Vec<_>>(),
        ["rates-down", "lost-reply", "rate-limited"]
    );
    let told =
        |key: &str| format!("{} --json", finding[key].as_str().unwrap().strip_prefix("bulwark ").unwrap());
    assert_eq!(bulwark(&folder, &told("replay")).expect(1).json()["rules"], finding["rules"]);

    let result = bulwark(&folder, &(told("fix") + " --slo 0.9 --trials 50")).expect(0).json();
    assert!(history(&result, finding["name"].as_str().unwrap()).last().unwrap().starts_with('+'));
    apply_latest_patch(&folder);
    bulwark(&folder, "check").expect(0);
    bulwark(&folder, &told("replay")).expect(0);
}

#[test]
fn a_search_is_the_same_for_any_jobs() {
    let folder = Scratch::empty();
    let search = |jobs| {
        let mut search = bulwark(
            &folder,
            &format!("explore --target refundbot --stale --trials 150 --json --jobs {jobs}"),
        )
        .expect(1)
        .json();
        for finding in search["findings"].as_array_mut().unwrap() {
            let replay =
                finding["replay"].take().as_str().unwrap().replace("bulwark replay", "replay --json");
            let rules = bulwark(&folder, &replay).expect(1).json()["rules"].take();
            assert!(
                items(&finding["rules"]).all(|rule| items(&rules).any(|broken| broken == rule)),
                "{finding}"
            );
            (finding["pack"], finding["fix"]) = (json!(null), json!(null));
        }
        search
    };
    assert_eq!(search(1), search(5));
}

#[test]
fn the_terminal_says_what_was_tried_and_what_was_held_fixed() {
    let folder = Scratch::empty();
    let shown = |arguments, code| {
        bulwark(&folder, arguments).expect(code).stdout.split("  Saved in").next().unwrap().to_owned()
    };
    let verified = shown("explore --target payoutbot --max-faults 2", 0);
    let cut_short = shown("explore --target payoutbot --max-faults 3 --max-schedules 50", 1);
    insta::assert_snapshot!("explore", verified + &cut_short);
    insta::assert_snapshot!("rules", shown("rules --target payoutbot", 0));
    insta::assert_snapshot!(
        "faults",
        shown("faults --target payoutbot", 0)
            .split("more are built in")
            .next()
            .unwrap()
            .trim_end_matches(|end: char| end.is_numeric() || end == ' ')
    );
}

#[test]
fn a_sound_agent_is_verified_after_the_swarm_finds_nothing() {
    let backoff = "[[fixes]]\nuse = 'backoff'\n";
    let folder = Scratch::puppet(
        json!([must("GET /items")]),
        &format!("{backoff}{}", fault("busy", "read", "times = 2", "{ do = 'disconnect' }")),
    );
    let search = bulwark(&folder, "explore --trials 50 --json").expect(0).json();
    assert_eq!(
        (&search["verdict"], &search["swarm"]["trials"], &search["schedules"]),
        (&json!("verified"), &json!(50), &json!(12))
    );
}
