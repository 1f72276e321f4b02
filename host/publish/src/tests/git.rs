//! Tests of branches, base commits and provenance.

use std::path::{Path, PathBuf};
use std::process::Command;

use bulwark_common::atomic;
use bulwark_common::seed::Digest;
use tempfile::TempDir;

use crate::git::{CommitContents, LineProvenance, Repository};

const PATCH: &str = "--- a/agent.txt\n+++ b/agent.txt\n@@ -1,2 +1,2 @@\n one\n-two\n+fixed\n";

/// A repository with one commit, whose target is in the folder `app`.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        let scratch = Self(TempDir::new().unwrap());
        scratch.git(&["init", "--quiet", "--initial-branch=main"]);
        scratch.write("app/agent.txt", "one\ntwo\n");
        scratch.write("notes.txt", "note\n");
        scratch.commit("Start");
        scratch
    }

    fn git(&self, arguments: &[&str]) -> String {
        let mut command = Command::new("git");
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).current_dir(&self.0);
        command.args(["-c", "user.name=Ann", "-c", "user.email=ann@corp.example"]).args(arguments);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    }

    fn write(&self, file: &str, text: &str) {
        atomic::write(&self.0.path().join(file), text).unwrap();
    }

    fn commit(&self, message: &str) {
        self.git(&["add", "--all"]);
        self.git(&["commit", "--quiet", "--message", message]);
    }

    fn app(&self) -> PathBuf {
        self.0.path().join("app")
    }

    fn repository(&self) -> Repository {
        Repository::discover(&self.app()).unwrap()
    }
}

fn change(patch: &str) -> CommitContents<'_> {
    CommitContents { message: "Fix it", patch, binaries: vec![("fixes/a.wasm", &b"\0asm"[..])] }
}

#[test]
fn a_branch_leaves_the_users_files_index_and_branch_alone() {
    let scratch = Scratch::new();
    scratch.write("notes.txt", "staged\n");
    scratch.git(&["add", "notes.txt"]);
    scratch.write("app/agent.txt", "mine\n");
    let state = || [scratch.git(&["status", "--porcelain", "--branch"]), scratch.git(&["diff", "HEAD"])];
    let before = state();
    let branch = scratch.repository().commit_to_branch("fix".into(), &change(PATCH)).unwrap();
    assert_eq!(state(), before);
    assert_eq!(scratch.git(&["rev-parse", "fix"]), branch.commit);
    assert_eq!(scratch.git(&["diff", "--name-only", "main", "fix"]), "app/agent.txt\napp/fixes/a.wasm");
    assert_eq!(scratch.git(&["show", "fix:app/agent.txt"]), "one\nfixed");
    assert_eq!(scratch.git(&["worktree", "list"]).lines().count(), 1);
    let again = scratch.repository().commit_to_branch("fix".into(), &change("no patch")).unwrap();
    assert_eq!(again.commit, branch.commit);
}

#[test]
fn a_patch_that_does_not_apply_leaves_nothing_behind() {
    let scratch = Scratch::new();
    let patch = PATCH.replace("-two", "-other");
    let error = scratch.repository().commit_to_branch("fix".into(), &change(&patch)).err().unwrap();
    assert!(error.message.starts_with("cannot commit the fixes: ") && error.hint.is_some(), "{error}");
    assert_eq!(scratch.git(&["branch", "--list"]), "* main");
    assert_eq!(scratch.git(&["worktree", "list"]).lines().count(), 1);
}

#[test]
fn a_branch_is_named_by_its_fixes_and_its_parent() {
    let scratch = Scratch::new();
    let name = |fixes: &str| scratch.repository().branch_name("fix", Digest::of(fixes)).unwrap();
    let first = name("a");
    assert_eq!(name("a"), first);
    assert_ne!(name("b"), first);
    scratch.write("notes.txt", "more\n");
    scratch.commit("More");
    assert_ne!(name("a"), first);
}

#[test]
fn a_pushed_branch_is_found_at_its_remote() {
    let (scratch, remote) = (Scratch::new(), Scratch::new());
    let (repository, path) = (scratch.repository(), remote.0.path().to_str().unwrap());
    assert!(repository.remote_branch(path, "fix").unwrap().is_none());
    let branch = repository.commit_to_branch("fix".into(), &change(PATCH)).unwrap();
    repository.push(path, &branch).unwrap();
    assert_eq!(repository.remote_branch(path, "fix").unwrap().unwrap().commit, branch.commit);
}

#[test]
fn a_base_commit_is_unpacked_and_compared() {
    let scratch = Scratch::new();
    let repository = scratch.repository();
    scratch.write("notes.txt", "outside\n");
    assert!(!repository.has_uncommitted_changes());
    scratch.write("app/agent.txt", "one\n-- three\n");
    scratch.write("app/new.txt", "new\n");
    assert!(repository.has_uncommitted_changes());
    let base = repository.unpack("main").unwrap();
    assert_eq!(std::fs::read_to_string(base.folder.join("agent.txt")).unwrap(), "one\ntwo\n");
    assert!(base.tree.join("notes.txt").exists() && !base.folder.join("new.txt").exists());
    assert_eq!(repository.changed_files("main").unwrap(), ["app/agent.txt", "notes.txt"].map(Path::new));
    assert_eq!(repository.untracked().unwrap(), [Path::new("app/new.txt")]);
    let edited = ("app/agent.txt".to_owned(), vec!["two".to_owned(), "-- three".to_owned()]);
    assert_eq!(repository.changed_lines("main", &["."]).unwrap(), [edited, ("app/new.txt".into(), vec![])]);
    assert_eq!(repository.unpack("gone").err().unwrap().message, "the repository has no commit `gone`");
}

#[test]
fn a_line_leads_to_its_commit_and_its_prompts() {
    let scratch = Scratch::new();
    scratch.git(&["switch", "--quiet", "--orphan", "entire/checkpoints/v1"]);
    scratch.write("a1/b2c3d4e5f6/10/prompt.txt", "Then retry.\n");
    scratch.write("a1/b2c3d4e5f6/2/prompt.txt", "Add refunds.\n");
    scratch.commit("Checkpoint");
    scratch.git(&["switch", "--quiet", "main"]);
    scratch.write("app/agent.txt", "one\nrefund\n");
    let ids = ["a1b2c3d4e5f6", "a1b2c3d4e5f6", "../x", "ffffffffffff"];
    scratch.commit(&format!("Refund\n\n{}", ids.map(|id| format!("Entire-Checkpoint: {id}\n")).concat()));
    scratch.write("app/agent.txt", "one\nrefund\nnew\n");

    let of_line = |line| LineProvenance::of_line(&scratch.app(), "agent.txt", line);
    let found = of_line(2).unwrap();
    let commit = found.commit.unwrap();
    assert_eq!([found.code, commit.author, commit.subject], ["refund", "Ann", "Refund"]);
    assert_eq!(Vec::from_iter(found.checkpoints.iter().map(|checkpoint| checkpoint.found)), [true, false]);
    assert_eq!(found.checkpoints[0].prompts, ["Add refunds.", "Then retry."]);
    assert!(of_line(3).unwrap().commit.is_none());
    assert_eq!(of_line(4).unwrap_err().message, "agent.txt has no line 4; its lines are 1 to 3");
}
