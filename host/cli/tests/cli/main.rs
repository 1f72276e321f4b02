//! The binary, run as a user runs it.

mod audit;
mod backends;
mod baseline;
mod builds;
mod by_hand;
mod command_blue;
mod compilers;
mod components;
mod dodo;
mod errors;
mod explore;
mod gate;
mod help;
mod init;
mod live;
mod model;
mod model_blue;
mod model_roles;
mod native;
mod packs;
mod programs;
mod provenance;
mod record;
mod refundbot;
mod rerun;
mod researchbot;
mod runs;
mod scaffold;
mod self_chaos;
mod shards;
mod shield;
mod spend;
mod upstream;
mod watch;

use std::path::{Path, PathBuf};
use std::process::Command;

use bulwark_testkit::Scratch;
use serde_json::Value;

struct Ran {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Ran {
    #[track_caller]
    fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        self
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// `arguments` are split at spaces.
fn command(folder: &Scratch, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bulwark"));
    command.args(arguments.split(' ')).current_dir(folder.path()).env_remove("CLICOLOR_FORCE");
    // The mock services are on loopback.
    command.env("NO_PROXY", "127.0.0.1").env("no_proxy", "127.0.0.1");
    command.env("BULWARK_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"));
    // A test must not call the model or the collector of whoever runs it.
    let outside =
        ["ANTHROPIC_", "OPENAI_", "ZG_ROUTER_", "BULWARK_MODEL", "BULWARK_PRICES", "OTEL_", "NEATLOGS_"];
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if outside.iter().any(|prefix| name.starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

fn finish(command: &mut Command) -> Ran {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let stderr = text(output.stderr);
    // Those depend on the machine.
    let stderr = stderr
        .split_inclusive('\n')
        .filter(|line| {
            !["the agent is not isolated", "note: compiling"].iter().any(|note| line.contains(note))
        })
        .collect();
    Ran { code: output.status.code().unwrap(), stdout: text(output.stdout), stderr }
}

fn bulwark(folder: &Scratch, arguments: &str) -> Ran {
    finish(&mut command(folder, arguments))
}

/// The oldest first.
fn run_folders(folder: &Scratch) -> Vec<PathBuf> {
    let mut runs: Vec<_> = std::fs::read_dir(folder.path().join(".bulwark/runs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    runs.sort();
    runs
}

fn git(folder: &Path, arguments: &[&str]) -> String {
    let settings = ["user.name=Ada", "user.email=ada@example.com", "commit.gpgsign=false"]
        .map(|setting| ["-c", setting]);
    finish(Command::new("git").args(settings.concat()).args(arguments).current_dir(folder))
        .expect(0)
        .stdout
        .trim_end()
        .into()
}

/// Commits every file, in a repository that it makes if there is none.
fn commit(folder: &Scratch, message: &str) {
    for arguments in
        [&["init", "--quiet"][..], &["add", "--all"], &["commit", "--quiet", "--message", message]]
    {
        git(folder.path(), arguments);
    }
}

fn apply_latest_patch(folder: &Scratch) {
    git(folder.path(), &["apply", run_folders(folder).last().unwrap().join("fix.patch").to_str().unwrap()]);
}

fn names(list: &Value) -> Vec<&str> {
    items(list).map(|item| item["name"].as_str().unwrap()).collect()
}

/// Each attempt against a fault, as `+name` if it was accepted, or `-name`.
fn history(result: &Value, fault: &str) -> Vec<String> {
    let attempts = items(&result["attempts"]).filter(|attempt| attempt["fault"] == fault);
    attempts
        .map(|attempt| {
            format!(
                "{}{}",
                if attempt["accepted"] == true { '+' } else { '-' },
                attempt["fix"].as_str().unwrap()
            )
        })
        .collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

/// The text of every file at or below a folder.
fn everything_in(folder: &Path) -> String {
    let read = |entry: std::fs::DirEntry| match std::fs::read(entry.path()) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(_) => everything_in(&entry.path()),
    };
    std::fs::read_dir(folder).unwrap().flatten().map(read).collect()
}

/// Plain, as Notepad saves it, and as PowerShell does.
fn as_saved(text: &str) -> [Vec<u8>; 3] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [text.into(), windows.clone().into(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect()]
}
