//! The `bulwark` command: its flags and its exit codes. What each command does is in `bulwark_session`.

mod commands;
mod exit;
mod flags;
mod help;
mod reference;

use std::process::ExitCode;

use anyhow::Result;
use bulwark_report::terminal;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands::*;
use crate::flags::TrialFlags;

/// Chaos engineering for AI agents: attack, fix, prove.
#[derive(Parser)]
#[command(name = "bulwark", version)]
struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run your agent against its real services, and write a target from its calls
    ///
    /// The calls are real: the agent has your whole environment, including its keys. Bulwark removes secrets
    /// and personal data from what it writes.
    Record(record::Record),
    /// Create a project from a template, a HAR file or an OpenAPI document
    ///
    /// This command makes no network call and runs nothing.
    Init(init::Init),
    /// Build the target's WebAssembly components from source
    Build(build::Build),
    /// Check that the machine and the target have what Bulwark needs
    Doctor(doctor::Doctor),
    /// Run the agent with no fault, then under each fault, and report what fails
    Chaos(chaos::Chaos),
    /// Combine the results of `chaos --shard` into one scorecard
    ///
    /// The scorecard is the same as one machine would give. This command needs no target.
    Merge(merge::Merge),
    /// Find failures, find fixes for them, and prove the pass rate
    ///
    /// The fixes are saved as fix.patch in the run's folder. Only `--fixer none` writes to your own files;
    /// `--apply` and `--pr` commit to a branch.
    Fix(fix::Fix),
    /// Search for failures that need several faults at once
    ///
    /// By default, the search tries random mixes of faults. If those find nothing, it tries every combination
    /// of up to two injections. Each failure is reduced to the fewest injections that cause it.
    Explore(explore::Explore),
    /// Ask a model for new faults, and keep those that break a rule
    ///
    /// To use the kept faults, pass `--generated` to another command. The exit code is 1 if a fault is kept.
    Generate(generate::Generate),
    /// Search for failures in six passes, and report those that it can confirm
    ///
    /// The passes are: 1 run every fault, 2 ask models for suspected bugs, 3 test each suspicion, 4 try
    /// random mixes of faults, 5 try every combination, and 6 have a model review the findings. Passes 2 and
    /// 6 are skipped if no model is set up. A stopped audit resumes where it was.
    ///
    /// If the target is a Foundry project, its contracts are audited with Forge, Slither and Halmos.
    Audit(audit::Audit),
    /// Rank models by how well your agent does with each
    ///
    /// This command calls the real models, and needs no `--live`.
    Leaderboard(leaderboard::Leaderboard),
    /// Report what the stored runs cost in CPU time and model calls
    Costs(costs::Costs),
    /// Test that Bulwark recovers when its own dependencies fail
    ///
    /// This command needs no target and no API key.
    SelfChaos(self_chaos::SelfChaos),
    /// Run one trial again from its seed, and show its timeline
    Replay(replay::Replay),
    /// Compare one trial without and with the fixes
    ///
    /// The exit code is 0 if the trial passes with the fixes.
    Diff(TrialFlags),
    /// Run the target's regression tests, and compare it with its saved baseline
    Check(check::Check),
    /// Test whether your change makes the agent worse than a base commit
    Gate(gate::Gate),
    /// Apply the target's fixes to your agent's calls in production
    ///
    /// With a command after `--`, shield starts your agent and exits with the agent's exit code. Without a
    /// command, shield is a server that agents send their calls through.
    Shield(shield::Shield),
    /// Serve the web dashboard, to start runs and inspect trials
    Serve(serve::Serve),
    /// List or delete stored runs
    Runs(runs::Runs),
    /// Watch agents in production, pause one that violates its policy, and prove a fix
    Watch(watch::Watch),
    /// Post a Markdown file as a pull request comment, or update that comment
    ///
    /// This works on GitHub and GitLab. Use it in a CI job that holds the token and runs no agent.
    Comment(comment::Comment),
    /// Show the commit, and any recorded prompt, that last changed a line
    Provenance(provenance::Provenance),
    /// Fetch a run's trace from neatlogs, and list its failed trials
    Readback(readback::Readback),
    /// Run the failed trials of earlier runs again, against the current target
    ///
    /// The failures come from this target's stored `chaos`, `merge`, `fix` and `explore` runs, taking each
    /// fault of a run in turn. Each seed runs with the packs that it had then.
    ///
    /// The exit code is 0 only if every one of them runs and passes. A trial whose fault does not fire shows
    /// nothing, and so does not pass. A trial is unavailable if its fault, its pack or a rule that it broke
    /// is gone, or if it makes a request that the simulation cannot answer. If all are unavailable, the exit
    /// code is 2.
    ReplayFailures(replay_failures::ReplayFailures),
    /// List the target's faults, their sources, and the endpoints they affect
    ///
    /// Outside a target, this lists the faults of the packs.
    Faults(faults::Faults),
    /// Show how each rule is checked, and whether trials exercise it
    ///
    /// A broken rule does not make this command exit 1. Use `bulwark chaos` for that.
    Rules(rules::Rules),
    /// Compile TOML files of faults into one WebAssembly pack
    ///
    /// This command needs no target.
    Pack(pack::Pack),
    /// Wrap a stdio MCP server, so that Bulwark can intercept its tool calls
    Mcp(mcp::Mcp),
    /// Print the JSON Schema of a manifest or a pack
    Schema(schema::Schema),
    /// Print a shell completion script
    Completions(completions::Completions),
    /// Print docs/reference/commands.md
    #[command(hide = true)]
    Reference,
    #[command(name = bulwark_sandbox::SUPERVISE_COMMAND, hide = true)]
    Supervise,
    #[command(name = bulwark_sandbox::MOUNTED_COMMAND, hide = true)]
    Mounted { mounts: String, program: String, arguments: Vec<String> },
}

/// Runs a command, and returns its exit code. One that gives no verdict holds unless it fails.
fn run(command: Command) -> Result<u8> {
    let held = match command {
        Command::Record(args) => record::run(args),
        Command::Init(args) => init::run(args).map(|()| true),
        Command::Build(args) => build::run(args).map(|()| true),
        Command::Doctor(args) => doctor::run(args),
        Command::Chaos(args) => chaos::run(args),
        Command::Merge(args) => merge::run(args),
        Command::Fix(args) => fix::run(args),
        Command::Explore(args) => explore::run(args),
        Command::Generate(args) => generate::run(args),
        Command::Audit(args) => audit::run(args),
        Command::Leaderboard(args) => leaderboard::run(args).map(|()| true),
        Command::Costs(args) => costs::run(args).map(|()| true),
        Command::SelfChaos(args) => self_chaos::run(args),
        Command::Replay(args) => replay::run(args),
        Command::Diff(args) => diff::run(args),
        Command::Check(args) => check::run(args),
        Command::Gate(args) => gate::run(args),
        Command::Shield(args) => return shield::run(args),
        Command::Serve(args) => serve::run(args).map(|()| true),
        Command::Runs(args) => runs::run(args).map(|()| true),
        Command::Watch(args) => watch::run(args),
        Command::Comment(args) => comment::run(args).map(|()| true),
        Command::Provenance(args) => provenance::run(args).map(|()| true),
        Command::Readback(args) => readback::run(args).map(|()| true),
        Command::ReplayFailures(args) => replay_failures::run(args),
        Command::Faults(args) => faults::run(args).map(|()| true),
        Command::Rules(args) => rules::run(args),
        Command::Pack(args) => pack::run(args).map(|()| true),
        Command::Mcp(args) => mcp::run(args),
        Command::Schema(args) => schema::run(args).map(|()| true),
        Command::Completions(args) => completions::run(args, &Args::command()).map(|()| true),
        Command::Reference => {
            terminal::print(&reference::render(&Args::command()));
            Ok(true)
        }
        Command::Supervise => bulwark_sandbox::supervise().map(|()| true),
        Command::Mounted { mounts, program, arguments } => {
            bulwark_sandbox::run_mounted(&mounts, &program, &arguments).map(|never| match never {})
        }
    };
    held.map(exit::of_verdict)
}

fn parse_arguments() -> Result<Args, clap::Error> {
    let matches = help::with_groups(Args::command()).try_get_matches();
    let subcommand = || std::env::args_os().nth(1)?.into_string().ok();
    Args::from_arg_matches_mut(&mut matches.map_err(|error| help::with_tip(error, subcommand().as_deref()))?)
}

fn main() -> ExitCode {
    let command = parse_arguments().unwrap_or_else(|error| error.exit()).command;
    ExitCode::from(match std::panic::catch_unwind(|| run(command)) {
        Ok(result) => result.unwrap_or_else(|error| exit::report_error(&error)),
        // The panic has printed its own message.
        Err(_) => exit::OWN_FAILURE,
    })
}
