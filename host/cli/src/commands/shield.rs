//! `bulwark shield`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use bulwark_common::env;
use bulwark_common::limits::MAX_RUN_ID_CHARS;
use bulwark_common::text::is_valid_run_id;
use bulwark_report::terminal;
use bulwark_session::shield::{LoadedFixes, control_api, load_fixes};
use bulwark_session::{disk, own_program};
use bulwark_shield::limits::MAX_SHIELD_RUNS;
use bulwark_shield::{ShieldServerOptions, ShieldSettings, TOKEN_VARIABLE};
use clap::value_parser;

use crate::exit;
use crate::flags::DAY_SECONDS;

#[derive(clap::Args)]
pub struct Shield {
    /// A folder with a bulwark.toml
    #[arg(long, default_value = ".")]
    target: PathBuf,
    /// Refuse to start unless bulwark-proof.json proves these very fixes
    #[arg(long)]
    require_proof: bool,
    /// Start even if the fixes differ from those that were proven
    #[arg(long, conflicts_with = "require_proof")]
    unproven: bool,
    /// Let through, with no fix, a request to a declared service that matches no endpoint
    #[arg(long)]
    pass_unmatched: bool,
    /// At the end, how long open runs and requests in flight get
    #[arg(long, value_name = "SECONDS", default_value_t = 25, value_parser = value_parser!(u64).range(..=DAY_SECONDS))]
    drain_seconds: u64,
    /// The server's address; one beyond loopback needs BULWARK_SHIELD_TOKEN
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:5318", conflicts_with = "command")]
    listen: SocketAddr,
    /// Write the certificates that an agent must trust, to use the server as its HTTPS_PROXY
    #[arg(long, value_name = "FILE", conflicts_with = "command")]
    ca_file: Option<PathBuf>,
    /// Hold the latest tasks, calls and responses in memory, for `bulwark watch`; needs BULWARK_SHIELD_CONTROL_TOKEN
    #[arg(long, conflicts_with = "command")]
    tap: bool,
    /// Close a run that has been idle this long
    #[arg(long, value_name = "SECONDS", default_value_t = 900, value_parser = value_parser!(u64).range(1..=30 * DAY_SECONDS), conflicts_with = "command")]
    idle_seconds: u64,
    /// How many runs may be open at once
    #[arg(long, value_name = "N", default_value_t = 1_000, value_parser = value_parser!(u32).range(1..=i64::from(MAX_SHIELD_RUNS)), conflicts_with = "command")]
    max_runs: u32,
    /// Where the watchdog's pauses, quarantines and guards are kept [default: .bulwark/holds in the target's folder]
    #[arg(long, value_name = "FOLDER", conflicts_with = "command")]
    holds: Option<PathBuf>,
    /// The run's id, from which idempotency keys derive; give a job that may be restarted the same one [default: random]
    #[arg(long, value_name = "ID", requires = "command", value_parser = check_run_id)]
    run_id: Option<String>,
    /// The agent, for one run [default: serve many]
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn check_run_id(id: &str) -> Result<String> {
    let rule = || format!("an id is 1 to {MAX_RUN_ID_CHARS} letters, digits, `-`, `_` or `.`");
    is_valid_run_id(id).then(|| id.into()).with_context(rule)
}

/// Returns the exit code, which is the agent's own if there is a command.
pub fn run(args: Shield) -> Result<u8> {
    let LoadedFixes { target, world, fixes, is_proven } =
        load_fixes(&args.target, args.require_proof, args.unproven)?;
    if target.agent.server.is_some() && !args.command.is_empty() {
        terminal::warn(
            "a command is one run, so all the tasks of a server would share the fixes' state; run shield as a server",
        );
    }
    let shield = bulwark_shield::Shield::new(ShieldSettings {
        target: target.clone(),
        fixes,
        pass_unmatched: args.pass_unmatched,
        drain_limit: Duration::from_secs(args.drain_seconds),
        log: terminal::shield_line,
    })?;
    if !args.command.is_empty() {
        return bulwark_shield::wrap(shield, &own_program()?, &args.command, args.run_id);
    }
    let options = ShieldServerOptions {
        control: control_api(&target, world, args.tap, args.holds)?,
        address: args.listen,
        token: env::var(TOKEN_VARIABLE),
        idle: Duration::from_secs(args.idle_seconds),
        max_runs: args.max_runs as usize,
        is_proven,
    };
    let has_drained = bulwark_shield::serve(shield, options, &|address, certificates| {
        if let Some(path) = &args.ca_file {
            disk::write(path, certificates())?;
        }
        terminal::print(&format!("Shield is listening on http://{address}\n"));
        Ok(())
    })?;
    Ok(exit::of_verdict(has_drained))
}
