//! `--help`, the reference that is generated from it, and the hints for a mistyped command.

use bulwark_testkit::{Scratch, repository};

use super::bulwark;

#[test]
fn the_help_groups_every_command_and_starts_with_the_main_ones() {
    let folder = Scratch::empty();
    let help = bulwark(&folder, "--help").expect(0).stdout;
    insta::assert_snapshot!(help);
    // The completions are made from clap's own list of commands, and not from the groups.
    let script = bulwark(&folder, "completions fish").expect(0).stdout;
    let offered = script.lines().filter(|line| line.contains("needs_command"));
    let names = Vec::from_iter(offered.filter_map(|line| line.split_once(" -a \"")?.1.split('"').next()));
    assert!(names.len() > 30, "{script}");
    for name in names.into_iter().filter(|name| *name != "help") {
        assert_eq!(help.matches(&format!("\n  {name} ")).count(), 1, "put `{name}` in one group, in help.rs");
    }
}

#[test]
fn the_reference_of_commands_is_that_of_the_help_texts() {
    let (page, path) =
        (bulwark(&Scratch::empty(), "reference").expect(0).stdout, "docs/reference/commands.md");
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        std::fs::write(repository().join(path), &page).unwrap();
    }
    let committed = std::fs::read_to_string(repository().join(path)).unwrap();
    assert!(committed == page, "{path} is stale; run the tests with INSTA_UPDATE=always");
}

#[test]
fn an_agents_command_with_no_dashes_before_it_gets_a_tip() {
    let ran = bulwark(&Scratch::empty(), "record python3 agent.py").expect(2);
    assert!(ran.stderr.contains("as in: bulwark record -- python3"), "{}", ran.stderr);
}

#[test]
fn a_misspelt_out_or_target_gets_a_hint_and_no_empty_list() {
    let folder = Scratch::empty();
    bulwark(&folder, "chaos --target bench --trials 1 --out results").expect(1);
    for (arguments, hint) in [
        ("runs --out resluts", "did you mean `--out results`?"),
        ("runs prune --keep 1 --out resluts", "did you mean `--out results`?"),
        ("costs --out resluts", "did you mean `--out results`?"),
        ("watch cases --out resluts", "did you mean `--out results`?"),
        ("audit status --target bench --out resluts", "did you mean `--out results`?"),
        ("replay-failures --target bench --out resluts", "did you mean `--out results`?"),
        ("runs --out results --target bnech", "did you mean `bench`?"),
        ("chaos --target refundbto", "did you mean `--target refundbot`?"),
    ] {
        let ran = bulwark(&folder, arguments).expect(2);
        assert!(ran.stderr.ends_with(&format!("hint: {hint}\n")), "{arguments}: {}", ran.stderr);
    }
}

#[test]
fn a_failed_run_ends_with_a_command_that_is_the_next_step() {
    let folder = Scratch::empty();
    let ran = bulwark(&folder, "chaos --target refundbot --fault timeout-after-commit --trials 20").expect(1);
    let next = ran.stdout.lines().last().unwrap().trim();
    assert_eq!(next, "bulwark fix --target refundbot --fault timeout-after-commit");
    let fixed = bulwark(&folder, &format!("{} --trials 20 --slo 0.5", &next["bulwark ".len()..])).expect(0);
    assert!(!fixed.stdout.contains("Next step"), "{}", fixed.stdout);
}
