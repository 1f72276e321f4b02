//! The `bulwark` command.

mod args;
mod attack;
mod audit;
mod building;
mod check;
mod compile;
mod delivery;
mod describe;
mod disk;
mod doctor;
mod drafting;
mod errors;
mod explore;
mod fixers;
mod gate;
mod generate;
mod init;
mod leaderboard;
mod listing;
mod model_code;
mod opening;
mod outside;
mod pack;
mod provenance;
mod record;
mod rehearsal;
mod rerun;
mod runs;
mod scaffold;
mod self_chaos;
mod serve;
mod session;
mod shards;
mod shield;
mod ship;
mod traces;
mod trial;
mod watch;

use std::process::ExitCode;

use anyhow::Result;
use bulwark_common::InputError;
use clap::Parser;

use crate::args::{Args, Command};

/// A trial makes thousands of small allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const HELD: u8 = 0;
const BROKE: u8 = 1;
const BAD_INPUT: u8 = 2;
const OWN_FAILURE: u8 = 3;

/// The exit code.
fn run(command: Command) -> Result<u8> {
    let held = match command {
        Command::Shield(args) => return shield::shield(&args),
        Command::Record(args) => record::record(&args),
        Command::Init(args) => init::init(&args),
        Command::Build(args) => building::build(&args),
        Command::Doctor(args) => doctor::doctor(&args),
        Command::Schema(args) => describe::schema(&args),
        Command::Completions(args) => describe::completions(&args),
        Command::Mcp(args) => {
            bulwark_native::wrap_mcp_server(&args.name, &args.command).map(|never| match never {})
        }
        Command::Chaos(args) => attack::chaos(&args),
        Command::Merge(args) => shards::merge(&args),
        Command::Fix(args) => attack::fix(&args),
        Command::Check(args) => check::check(&args),
        Command::Gate(args) => gate::gate(&args),
        Command::Serve(args) => serve::serve(&args),
        Command::Runs(args) => runs::runs(&args),
        Command::Watch(args) => watch::watch(&args),
        Command::Comment(args) => delivery::comment(&args),
        Command::Provenance(args) => provenance::provenance(&args),
        Command::Readback(args) => traces::readback(&args),
        Command::Explore(args) => explore::explore(&args),
        Command::ReplayFailures(args) => rerun::replay_failures(&args),
        Command::Faults(args) => listing::faults(&args),
        Command::Generate(args) => generate::generate(&args),
        Command::Audit(args) => audit::audit(&args),
        Command::Leaderboard(args) => leaderboard::leaderboard(&args),
        Command::Costs(args) => leaderboard::costs(&args),
        Command::SelfChaos(args) => self_chaos::self_chaos(&args),
        Command::Rules(args) if args.compile => compile::compile(&args),
        Command::Rules(args) => listing::rules(&args),
        Command::Pack(args) => pack::pack(&args),
        Command::Replay(args) => trial::replay(&args),
        Command::Diff(args) => trial::diff(&args),
        Command::Mounted { mounts, program, arguments } => {
            bulwark_native::run_mounted(&mounts, &program, &arguments).map(|never| match never {})
        }
        Command::Supervise => bulwark_native::supervise().map(|()| true),
    };
    Ok(if held? { HELD } else { BROKE })
}

fn main() -> ExitCode {
    let command = Args::parse().command;
    ExitCode::from(match std::panic::catch_unwind(|| run(command)) {
        Ok(Ok(code)) => code,
        Ok(Err(error)) => {
            errors::report(&error);
            if error.is::<InputError>() { BAD_INPUT } else { OWN_FAILURE }
        }
        // The panic has printed its own message.
        Err(_) => OWN_FAILURE,
    })
}
