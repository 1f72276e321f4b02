//! The commands that reports tell a user to run, quoted for a shell.

use std::path::{Path, PathBuf};

use bulwark_runner::Score;
use bulwark_store::DEFAULT_OUT;
use itertools::Itertools;

/// What a command needs in order to find the target and the run again.
#[derive(Debug, Clone, Default)]
pub struct SuggestedCommands {
    pub target: String,
    pub out: Option<String>,
    pub packs: Vec<String>,
    /// The `--traffic` file with the run's tasks. `None` if the run used the target's own tasks.
    pub traffic: Option<String>,
    pub real_time: bool,
    pub live: bool,
    /// The words that chose the run's faults and its size, such as `--fault` and a name.
    pub selection: Vec<String>,
}

pub(crate) fn quote(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.replace('\0', ""), Into::into)
}

pub fn check(target: &str) -> String {
    format!("bulwark check --target {}", quote(target))
}

/// Returns the command that posts a Markdown file on a pull or merge request.
pub fn comment(file: &Path) -> String {
    format!("bulwark comment {}", quote(&file.to_string_lossy()))
}

/// Returns the command of GitHub's CLI that opens a pull request with this file as its body.
pub fn open_pull_request(body: &Path) -> String {
    format!("gh pr create --body-file {}", quote(&body.to_string_lossy()))
}

impl SuggestedCommands {
    /// Returns the command that replays a trial, with the fixes of `run` if one is given.
    pub fn replay(&self, fault: Option<&str>, seed: u64, run: Option<&str>) -> String {
        self.trial_command("replay", fault, seed, run)
    }

    /// Like `replay`, but names each `--part`, since the target's faults may have changed since the trial.
    pub(crate) fn replay_parts(&self, fault: Option<&str>, seed: u64, parts: &[String]) -> String {
        let parts = parts.iter().map(|part| format!(" --part {}", quote(part)));
        self.replay(fault, seed, None) + &parts.collect::<String>()
    }

    /// Returns the command that replays a failure on the real model, if a weak link rests on the simulated one.
    pub(crate) fn live_replay(
        &self,
        fault: Option<&str>,
        score: &Score,
        run: Option<&str>,
    ) -> Option<String> {
        let rests_on_model = score.weak_links.iter().any(|found| found.link.if_model.is_some());
        let first = score.failures.first().filter(|_| rests_on_model)?;
        Some(Self { live: true, ..self.clone() }.replay(fault, first.seed, run))
    }

    pub(crate) fn diff(&self, fault: &str, seed: u64, run: &str) -> String {
        self.trial_command("diff", Some(fault), seed, Some(run))
    }

    pub(crate) fn fix(&self) -> String {
        self.command("fix", &[("--out", self.out_flag())]) + &self.trial_flags()
    }

    /// Returns the `fix` command for the faults that this run had.
    pub(crate) fn fix_same_faults(&self) -> String {
        self.selection.iter().fold(self.fix(), |command, word| format!("{command} {}", quote(word)))
    }

    pub(crate) fn prove(&self) -> String {
        self.fix_same_faults() + " --fixer none"
    }

    pub(crate) fn faults(&self) -> String {
        self.command("faults", &[])
    }

    pub(crate) fn check(&self, flag: &str) -> String {
        format!("{} {flag}", self.command("check", &[]))
    }

    /// Returns the command that runs the test of an audit's finding again.
    pub fn rerun_finding(&self, id: &str) -> String {
        self.command("audit", &[("--out", self.out_flag()), ("--replay", Some(id))])
    }

    pub fn build(&self) -> String {
        Self { packs: Vec::new(), ..self.clone() }.command("build", &[])
    }

    /// Returns the command that starts shield as a server. It needs no `--pack`: the patch adds the packs.
    pub(crate) fn shield(&self, is_proven: bool) -> String {
        let command = Self { packs: Vec::new(), ..self.clone() }.command("shield", &[]);
        if is_proven { command + " --require-proof" } else { command }
    }

    /// Returns the command that runs the agent under shield, in the folder that its trials ran in.
    pub(crate) fn shield_around(&self, is_proven: bool, workdir: Option<&str>, words: &[String]) -> String {
        let below: Vec<_> =
            workdir.unwrap_or_default().split('/').filter(|part| !["", "."].contains(part)).collect();
        let folder: Vec<_> =
            [&*self.target].into_iter().filter(|part| *part != ".").chain(below.clone()).collect();
        let enter =
            if folder.is_empty() { String::new() } else { format!("cd {} && ", quote(&folder.join("/"))) };
        let target = if below.is_empty() { ".".into() } else { vec![".."; below.len()].join("/") };
        let words = words.iter().map(|word| quote(word)).join(" ");
        format!("{enter}{} -- {words}", Self { target, ..Self::default() }.shield(is_proven))
    }

    /// Returns the first `chaos` command to try. A native agent gets few trials, so that it ends in seconds.
    pub fn first_chaos(&self, is_native: bool) -> String {
        self.command("chaos", &[("--trials", is_native.then_some("2"))])
    }

    pub fn with_packs(&self, packs: &[PathBuf]) -> Self {
        let more = packs.iter().map(|pack| pack.to_string_lossy().into_owned());
        Self { packs: self.packs.iter().cloned().chain(more).collect(), ..self.clone() }
    }

    /// Returns the command that applies a run's patch, from the folder where Bulwark was run.
    pub fn apply(&self, folder: &Path, patch: &Path) -> String {
        let patch = quote(&patch.to_string_lossy());
        match folder.to_string_lossy().as_ref() {
            "." => format!("git apply {patch}"),
            folder => format!("git -C {} apply < {patch}", quote(folder)),
        }
    }

    fn trial_command(&self, subcommand: &str, fault: Option<&str>, seed: u64, run: Option<&str>) -> String {
        let seed = seed.to_string();
        let trial = [("--fault", fault), ("--seed", Some(&seed)), ("--traffic", self.traffic.as_deref())];
        let run = [("--run", run), ("--out", run.and(self.out_flag()))];
        self.command(subcommand, &[&trial[..], &run].concat()) + &self.trial_flags()
    }

    /// Returns the value for `--out`, unless the store is where a command looks by default.
    fn out_flag(&self) -> Option<&str> {
        self.out.as_deref().filter(|out| Path::new(out) != Path::new(DEFAULT_OUT))
    }

    fn trial_flags(&self) -> String {
        [(self.real_time, " --real-time"), (self.live, " --live")]
            .iter()
            .filter_map(|(is_set, flag)| is_set.then_some(*flag))
            .collect()
    }

    fn command(&self, subcommand: &str, options: &[(&str, Option<&str>)]) -> String {
        let target = ("--target", Some(self.target.as_str()).filter(|target| *target != "."));
        let packs = self.packs.iter().map(|pack| ("--pack", Some(pack.as_str())));
        let options = std::iter::once(target).chain(packs).chain(options.iter().copied());
        let words = options.filter_map(|(option, value)| Some(format!(" {option} {}", quote(value?))));
        format!("bulwark {subcommand}{}", words.collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shield_starts_the_agent_where_its_trials_did() {
        let words = ["python3".into(), "my agent.py".into()];
        let around = |target: &str, workdir| {
            SuggestedCommands { target: target.into(), ..SuggestedCommands::default() }
                .shield_around(true, workdir, &words)
        };
        assert_eq!(around(".", None), "bulwark shield --require-proof -- python3 'my agent.py'");
        assert_eq!(
            around("bot", Some("./src")),
            "cd bot/src && bulwark shield --target .. --require-proof -- python3 'my agent.py'"
        );
    }

    #[test]
    fn the_default_store_needs_no_flag() {
        let fix = |out: &str| {
            SuggestedCommands { target: ".".into(), out: Some(out.into()), ..SuggestedCommands::default() }
                .fix()
        };
        assert_eq!([fix(DEFAULT_OUT), fix("runs")], ["bulwark fix", "bulwark fix --out runs"]);
    }

    #[test]
    fn names_stay_single_words() {
        let commands = SuggestedCommands {
            target: "my bot".into(),
            out: Some("$(out)".into()),
            ..SuggestedCommands::default()
        };
        let words = shlex::split(&commands.replay(Some("it's; rm"), 7, Some("r1"))).unwrap();
        assert_eq!(
            words,
            [
                "bulwark", "replay", "--target", "my bot", "--fault", "it's; rm", "--seed", "7", "--run",
                "r1", "--out", "$(out)"
            ]
        );
    }
}
