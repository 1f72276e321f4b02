//! The run store, patches, and what the terminal does with hostile text.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use bulwark_testkit::{Scratch, fault, must, rogue};
use serde_json::json;

use crate::{apply_latest_patch, bulwark, command, finish, git, items, run_folders};

fn reader() -> Scratch {
    Scratch::puppet(
        json!([must("GET /items")]),
        &fault("busy", "items", "times = 1", "{ do = 'respond', status = 503 }"),
    )
}

fn files_of(run: &std::path::Path) -> Vec<String> {
    let mut files: Vec<_> = std::fs::read_dir(run)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    files.sort();
    files
}

#[test]
fn runs_at_once_each_get_a_whole_folder_and_the_same_result() {
    let folder = reader();
    let start = |jobs| {
        command(&folder, &format!("fix --slo 0.9 --json --jobs {jobs}"))
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    };
    let outputs = [1, 2, 5].map(start).map(|child| child.wait_with_output().unwrap());
    assert!(outputs.iter().all(|output| output.status.success() && output.stdout == outputs[0].stdout));
    let expected = "after.json badge.svg before.json fix.patch headline.json journal.json postmortems proof.json pull-request.md regressions remaining-risk.md report.html result.json run.json";
    assert_eq!(
        run_folders(&folder).iter().map(|run| files_of(run).join(" ")).collect::<Vec<_>>(),
        [expected; 3]
    );
}

#[test]
fn a_killed_run_leaves_earlier_runs_and_memory_whole() {
    let folder = reader();
    bulwark(&folder, "fix --slo 0.9").expect(0);
    let (runs, memory) = (run_folders(&folder), folder.read(".bulwark/memory.json"));
    let mut doomed = command(&folder, "fix --slo 0.999999").stdout(Stdio::piped()).spawn().unwrap();
    // Once the attack is shown, the Judge has millions of trials ahead of it.
    assert!(
        BufReader::new(doomed.stdout.as_mut().unwrap())
            .lines()
            .any(|line| line.unwrap().contains("Resilience"))
    );
    doomed.kill().unwrap();
    doomed.wait().unwrap();
    assert_eq!((run_folders(&folder), folder.read(".bulwark/memory.json")), (runs, memory));
}

#[test]
fn a_damaged_memory_is_reported_and_left_alone() {
    let folder = reader();
    folder.write(".bulwark/memory.json", "{ half");
    assert!(bulwark(&folder, "fix --slo 0.9").expect(0).stderr.contains("going on without strategy memory"));
    assert_eq!(folder.read(".bulwark/memory.json"), "{ half");
}

#[test]
fn the_patch_applies_to_a_manifest_however_it_was_saved() {
    let windows = |text: String| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let no_last_newline = |text: String| text.trim_end().to_owned();
    for save in [windows, no_last_newline] {
        let folder = reader();
        folder.write("bulwark.toml", save(folder.read("bulwark.toml")));
        bulwark(&folder, "fix --slo 0.9").expect(0);
        apply_latest_patch(&folder);
        bulwark(&folder, "check").expect(0);
    }
}

#[test]
fn the_printed_command_applies_the_patch_in_a_subfolder_of_a_repository() {
    let (repository, target) = (Scratch::empty(), reader());
    git(repository.path(), &["init", "--quiet"]);
    for file in ["bulwark.toml", "puppet.wasm"] {
        repository.write(&format!("agents/reader/{file}"), std::fs::read(target.path().join(file)).unwrap());
    }
    let shown = bulwark(&repository, "fix --slo 0.9 --target agents/reader").expect(0).stdout;
    let apply = shown.lines().find_map(|line| line.trim().strip_prefix("To keep the fixes: ")).unwrap();
    finish(std::process::Command::new("sh").args(["-c", apply]).current_dir(repository.path())).expect(0);
    bulwark(&repository, "check --target agents/reader").expect(0);
}

#[test]
fn a_regression_test_whose_fault_no_longer_fires_fails() {
    let folder = reader();
    bulwark(&folder, "check").expect(2);
    bulwark(&folder, "fix --slo 0.9").expect(0);
    apply_latest_patch(&folder);
    folder.write("bulwark.toml", folder.read("bulwark.toml").replace("times = 1", "times = 0"));
    let report = bulwark(&folder, "check --json").expect(1).json();
    assert!(
        items(&report["tests"][0]["failures"])
            .all(|failure| failure["rules"] == json!(["The fault still fires."]))
    );
}

#[test]
fn a_baseline_that_fails_is_reported_first() {
    let shown = bulwark(&Scratch::puppet(json!([must("GET /items"), "panic"]), ""), "chaos --trials 3")
        .expect(1)
        .stdout;
    assert!(shown.find("The baseline already fails").unwrap() < shown.find("slow-read").unwrap());
}

#[test]
fn a_broken_fault_is_exit_3_with_no_verdict() {
    let ran = bulwark(
        &Scratch::puppet(json!([must("GET /items")]), &rogue("faults", "any", "'trap'")),
        "chaos --json",
    )
    .expect(3);
    assert!(
        ran.stdout.is_empty() && ran.stderr.contains("the fault `rogue-fault` trapped"),
        "{}",
        ran.stderr
    );
}

#[test]
fn hostile_text_cannot_drive_the_terminal() {
    let planted =
        fault("f", "items", "", r#"{ do = 'respond', status = 200, body = "\u001b[2J\u0007gotcha" }"#);
    let shown = bulwark(&Scratch::puppet(json!([must("GET /items")]), &planted), "replay --fault f --seed 1")
        .expect(1)
        .stdout;
    assert!(shown.contains("gotcha") && !shown.contains(['\x1b', '\x07']), "{shown}");
}
