//! The `bulwark` command: its flags and its exit codes. What each command does is in `bulwark_session`.

mod commands;
mod exit;
mod flags;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::*;
use crate::flags::TrialFlags;

/// Chaos engineering for AI agents: attack, fix, prove.
#[derive(Parser)]
#[command(name = "bulwark", version, after_help = exit::HELP)]
struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run an agent against its real services, and write a target from what it does
    Record(record::Record),
    /// Start a target, a pack or a playbook; or write a target from a HAR file or an OpenAPI document
    Init(init::Init),
    /// Build the target's components from their sources
    Build(build::Build),
    /// Say what this machine or the target lacks, and how to mend it
    Doctor(doctor::Doctor),
    /// Attack the target: a clean baseline, then every fault
    Chaos(chaos::Chaos),
    /// Put the shards of one attack together, as the scorecard that one machine gives
    Merge(merge::Merge),
    /// Attack the target, find fixes, and prove them
    Fix(fix::Fix),
    /// Search for failures that take several faults, and shrink them
    Explore(explore::Explore),
    /// Have a model invent faults, and keep those that break a rule
    Generate(generate::Generate),
    /// Look for failures in six passes, and report those that trials confirm
    Audit(audit::Audit),
    /// Rank models as the agent's brain
    Leaderboard(leaderboard::Leaderboard),
    /// Give unit costs from the stored runs
    Costs(costs::Costs),
    /// Run the loop while Bulwark's own dependencies fail
    SelfChaos(self_chaos::SelfChaos),
    /// Show the timeline of one trial
    Replay(replay::Replay),
    /// Show one seed before and after the fixes, and where they diverge
    Diff(TrialFlags),
    /// Run the target's regression tests, and compare it with its baseline
    Check(check::Check),
    /// Compare the working tree with a base commit, before a merge
    Gate(gate::Gate),
    /// Run the target's fixes in production: around a command, or as a server
    Shield(shield::Shield),
    /// Open the dashboard: start runs, watch them, and look into any trial
    Serve(serve::Serve),
    /// List the stored runs, or prune them
    Runs(runs::Runs),
    /// Watch running agents, stop one that breaks policy, and prove a fix
    Watch(watch::Watch),
    /// Keep a Markdown file as one comment on a pull or merge request
    Comment(comment::Comment),
    /// Find the commit, and any prompt, behind a line
    Provenance(provenance::Provenance),
    /// Read a run's trace back from neatlogs
    Readback(readback::Readback),
    /// Run recorded failures again, against the target as it is now
    ReplayFailures(replay_failures::ReplayFailures),
    /// List the faults, where each came from, and what it would hit
    Faults(faults::Faults),
    /// Show each rule's check, what it means, and whether trials exercise it
    Rules(rules::Rules),
    /// Compile fault specs into one component
    Pack(pack::Pack),
    /// Wrap a stdio MCP server, so that its tools can be recorded, faulted and fixed
    Mcp(mcp::Mcp),
    /// Print the JSON Schema of a manifest or a pack
    Schema(schema::Schema),
    /// Print a shell's completions
    Completions(completions::Completions),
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
        Command::Supervise => bulwark_sandbox::supervise().map(|()| true),
        Command::Mounted { mounts, program, arguments } => {
            bulwark_sandbox::run_mounted(&mounts, &program, &arguments).map(|never| match never {})
        }
    };
    held.map(exit::of_verdict)
}

fn main() -> ExitCode {
    let command = Args::parse().command;
    ExitCode::from(match std::panic::catch_unwind(|| run(command)) {
        Ok(result) => result.unwrap_or_else(|error| exit::report_error(&error)),
        // The panic has printed its own message.
        Err(_) => exit::OWN_FAILURE,
    })
}
