//! `chaos --shard` and `merge`.

use std::process::Stdio;

use bulwark_testkit::{Scratch, call, fault, must, rule};
use serde_json::{Value, json};

use crate::{Ran, as_saved, bulwark, command, finish, items, run_folders};

fn reader(rest: &str) -> Scratch {
    let busy = fault("busy", "items", "rate = 0.5", "{ do = 'respond', status = 503 }");
    Scratch::puppet(json!([must("GET /items")]), &(busy + rest))
}

/// Writes the shard's output to `INDEX.json`.
fn shard(folder: &Scratch, flags: &str, index: u64, count: u64) -> Ran {
    let ran = bulwark(folder, &format!("chaos --json {flags} --shard {index}/{count}"));
    folder.write(&format!("{index}.json"), &ran.stdout);
    ran
}

/// Runs every shard, and merges them from the last to the first, in a folder with no target.
fn merged(folder: &Scratch, flags: &str, count: u64) -> Ran {
    let elsewhere = Scratch::empty();
    for index in 1..=count {
        let ran = shard(folder, &format!("{flags} --jobs {}", 1 + index % 2), index, count);
        assert!(ran.code < 2, "{}", ran.stderr);
        elsewhere.write(&format!("{index}.json"), ran.stdout);
    }
    let files: Vec<_> = (1..=count).rev().map(|index| format!("{index}.json")).collect();
    bulwark(&elsewhere, &format!("merge --json {}", files.join(" ")))
}

#[track_caller]
fn assert_as_one_machine(folder: &Scratch, flags: &str, count: u64) -> Ran {
    let (whole, merged) = (bulwark(folder, &format!("chaos --json {flags}")), merged(folder, flags, count));
    assert_eq!((merged.code, &merged.stdout), (whole.code, &whole.stdout), "{}", merged.stderr);
    merged
}

#[track_caller]
fn assert_refused(folder: &Scratch, files: &str, cause: &str) {
    let ran = bulwark(folder, &format!("merge --json {files}")).expect(2);
    let said = ran.stderr.split_whitespace().filter(|word| *word != "│").collect::<Vec<_>>().join(" ");
    assert!(said.contains(cause) && ran.stdout.is_empty(), "{said}");
}

#[test]
fn shards_give_the_scorecard_of_one_machine() {
    let folder = Scratch::empty();
    let card =
        assert_as_one_machine(&folder, "--target refundbot --game-day --trials 20", 3).expect(1).json();
    assert!(card["digest"].is_string() && card["money_at_risk"].is_object());
    assert!(items(&card["faults"]).any(|fault| fault["weak_links"][0]["location"].is_string()));
}

#[test]
fn that_holds_past_the_trials_that_are_studied_listed_and_counted_exactly() {
    let flags = "--target refundbot --fault timeout-after-commit --trials 1100";
    let card = assert_as_one_machine(&Scratch::empty(), flags, 2).expect(1).json();
    let fault = &card["faults"][0];
    assert_eq!(items(&fault["failures"]).count(), 100);
    assert!(fault["distinct_traces"].as_u64().unwrap() >= 1_024, "{}", fault["distinct_traces"]);
}

#[test]
fn a_shard_may_have_no_trials_and_only_the_merge_judges_a_fault_that_never_fired() {
    let folder = Scratch::puppet(
        json!([call("GET /items")]),
        &fault("never", "pay", "", "{ do = 'respond', status = 503 }"),
    );
    assert_eq!(shard(&folder, "--trials 2", 1, 5).expect(0).json()["baseline"]["trials"], 0);
    shard(&folder, "--trials 2", 5, 5).expect(0);
    assert_as_one_machine(&folder, "--trials 2", 5).expect(1);
}

#[test]
fn only_the_merge_refuses_a_rule_that_reads_a_field_that_no_trial_holds() {
    let folder = reader(&rule("true || served.items.all(c, c.response.json.nmae != '')"));
    let ran = merged(&folder, "--fault busy --trials 4", 2).expect(2);
    assert!(ran.stderr.contains("did you mean `name`?"), "{}", ran.stderr);
}

#[test]
fn a_missing_or_repeated_shard_is_refused() {
    let folder = reader("");
    for index in [1, 3] {
        shard(&folder, "--trials 8", index, 4);
    }
    assert_refused(&folder, "1.json 3.json", "shards 2/4, 4/4 are missing");
    folder.write("copy.json", folder.read("3.json"));
    assert_refused(&folder, "1.json 3.json copy.json", "shard 3/4 is repeated, in 3.json and copy.json");
    assert!(run_folders(&folder).iter().all(|run| !run.to_string_lossy().contains("merge")));
}

#[test]
fn a_shard_of_another_run_is_refused_with_what_differs() {
    let folder = reader("");
    let pack = |status| {
        let step = format!("{{ do = 'respond', status = {status} }}");
        folder.write("more.toml", format!("schema = 1\n{}", fault("down", "items", "", &step)));
    };
    pack(500);
    let flags = "--pack more.toml --fault down";
    shard(&folder, &format!("{flags} --trials 4"), 1, 2);
    let assert_differs = |more: &str, count, what: &str| {
        shard(&folder, &format!("{flags} {more}"), 2, count);
        assert_refused(
            &folder,
            "1.json 2.json",
            &format!("1.json and 2.json are not of one run, and differ in {what}"),
        );
    };
    assert_differs("--trials 4", 3, "the number of shards: 2 against 3");
    assert_differs("--trials 5", 2, "`--trials`: 4 against 5");
    assert_differs("--trials 4 --seed 7", 2, "`--seed`: 42 against 7");
    assert_differs("--trials 4 --fault busy", 2, "their faults: only one has `busy`");
    folder.write("tools.py", "");
    assert_differs("--trials 4", 2, "the target's files");
    // A custom section changes a component's hash, and nothing that it does.
    let agent = std::fs::read(folder.path().join("puppet.wasm")).unwrap();
    folder.write("puppet.wasm", [&agent[..], b"\0\x02\x01x"].concat());
    assert_differs("--trials 4", 2, "the contents of puppet.wasm");
    pack(502);
    assert_differs("--trials 4", 2, "the fault `down`");
    folder.edit("!crashed", "true");
    assert_differs("--trials 4", 2, "the manifest");
}

#[test]
fn a_file_that_is_no_shard_or_was_changed_is_refused() {
    let folder = reader("");
    let whole = shard(&folder, "--trials 6", 1, 1).expect(1);
    let changed = |pointer: &str, value: Value| {
        let mut document = whole.json();
        *document.pointer_mut(pointer).unwrap() = value;
        document.to_string()
    };
    for (contents, cause) in [
        (String::new(), "is empty"),
        (whole.stdout[..500].into(), "is cut short"),
        (whole.stdout.clone() + &whole.stderr, "is not JSON"),
        ("[]".into(), "is not a shard's output"),
        (bulwark(&folder, "chaos --json --trials 1").stdout, "is the scorecard of a whole run"),
        (changed("/shard/version", json!(3)), "is a shard of version 3"),
        (changed("/shard/tally", json!([])), "is damaged"),
        (changed("/baseline/passed", json!(5)), "was changed"),
        (changed("/shard/tally/baseline/passed", json!(u64::MAX)), "was changed"),
        (changed("/shard/index", json!(0)), "was changed"),
        (changed("/shard/run/trials", json!(u64::MAX)), "was changed"),
    ] {
        folder.write("bad.json", contents);
        assert_refused(&folder, "bad.json", &format!("bad.json {cause}"));
    }
    assert_refused(&folder, ".", ". is a folder");
    for bytes in as_saved(&whole.stdout.replacen('{', "{\"job\": 7,", 1)) {
        folder.write("saved.json", bytes);
        assert_eq!(
            bulwark(&folder, "merge --json saved.json").expect(1).json()["digest"],
            whole.json()["digest"]
        );
    }
}

#[test]
fn a_merge_is_a_run_whose_failures_replay() {
    let (folder, flags) = (reader(""), "--fault busy --trials 6");
    let first = bulwark(&folder, &format!("chaos {flags} --shard 1/2 --out first"));
    let kept = first.stdout.split_whitespace().find(|word| word.ends_with("scorecard.json")).unwrap();
    shard(&folder, &format!("{flags} --out second"), 2, 2);
    let table = bulwark(&folder, &format!("merge {kept} 2.json")).expect(1).stdout;
    let replay = table.lines().find_map(|line| line.trim().strip_prefix("bulwark ")).unwrap();
    bulwark(&folder, replay).expect(1);
    assert!(bulwark(&folder, "replay-failures").expect(1).stdout.contains("busy"));
}

#[cfg(unix)]
#[test]
fn a_shard_may_come_through_a_pipe() {
    let folder = reader("");
    let mut running = command(&folder, "chaos --json --trials 6 --shard 1/1");
    let mut running = running.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let merged = finish(command(&folder, "merge --json /dev/stdin").stdin(running.stdout.take().unwrap()));
    running.wait().unwrap();
    assert_eq!(merged.expect(1).json()["baseline"]["trials"], 6);
}

#[test]
fn fix_is_not_sharded() {
    let ran = bulwark(&reader(""), "fix --shard 1/2").expect(2);
    assert!(ran.stderr.contains("`fix` cannot be sharded"), "{}", ran.stderr);
}
