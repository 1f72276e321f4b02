//! `bulwark shield`.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use bulwark_common::limits::MAX_RUN_ID_CHARS;
use bulwark_common::text::is_valid_run_id;
use bulwark_common::{InputError, env};
use bulwark_report::terminal;
use bulwark_session::shield::{LoadedFixes, control_api, load_fixes, state_file};
use bulwark_session::{disk, own_program};
use bulwark_shield::limits::MAX_SHIELD_RUNS;
use bulwark_shield::{ShieldServerOptions, ShieldSettings, TOKEN_VARIABLE};
use clap::value_parser;

use crate::exit;
use crate::flags::DAY_SECONDS;

const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 5318);
const DEFAULT_SERVE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8000);
const DEFAULT_IDLE_SECONDS: u64 = 900;
const DEFAULT_MAX_RUNS: u32 = 1_000;

#[derive(clap::Args)]
pub struct Shield {
    /// A folder with a bulwark.toml
    #[arg(long, default_value = ".")]
    target: PathBuf,
    /// Start only if bulwark-proof.json proves exactly these fixes
    #[arg(long)]
    require_proof: bool,
    /// Start even if the fixes differ from the proven ones
    #[arg(long, conflicts_with = "require_proof")]
    unproven: bool,
    /// Forward requests that match no endpoint, without fixes
    ///
    /// This applies only to requests to a service that the manifest declares.
    #[arg(long)]
    pass_unmatched: bool,
    /// How long unfinished work gets at shutdown
    ///
    /// On SIGTERM or Ctrl-C, a shield server opens no new run. Runs that are still open after this time are
    /// closed as crashed, and the exit code is 1. A second signal ends the wait. Around a command, this is
    /// how long its requests in flight get to finish.
    #[arg(long, value_name = "SECONDS", default_value_t = 25, value_parser = value_parser!(u64).range(..=DAY_SECONDS))]
    drain_seconds: u64,
    /// Shield's own address [default: 127.0.0.1:5318]
    ///
    /// Port 0 takes any free port. The first line of stdout is `Shield is listening on http://ADDRESS`. An
    /// address other than loopback needs a token in BULWARK_SHIELD_TOKEN.
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
    /// Where callers reach an agent that is a server [default: 127.0.0.1:8000]
    #[arg(long, value_name = "ADDRESS", requires = "command")]
    serve: Option<SocketAddr>,
    /// The database of writes already sent [default: .bulwark/shield.sqlite]
    ///
    /// The default is in the target's folder. Fixes use this file to recognize a repeated write across runs
    /// and restarts. In a container, put it on a volume.
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// Write the certificates that an agent needs to use shield as HTTPS_PROXY
    ///
    /// The file holds shield's certificate, which is new at each start, and the system's root certificates.
    #[arg(long, value_name = "FILE", conflicts_with = "command")]
    ca_file: Option<PathBuf>,
    /// Keep recent traffic in memory for `bulwark watch`
    ///
    /// This needs a token in BULWARK_SHIELD_CONTROL_TOKEN.
    #[arg(long)]
    tap: bool,
    /// Close a run that has been idle this long [default: 900]
    ///
    /// The run is closed as crashed, so a fix that hands the task to a person still does so.
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u64).range(1..=30 * DAY_SECONDS))]
    idle_seconds: Option<u64>,
    /// The most runs open at once [default: 1000]
    ///
    /// The highest value is 10,000.
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_SHIELD_RUNS)))]
    max_runs: Option<u32>,
    /// Where the watchdog's pauses, quarantines and guards are stored [default: .bulwark/holds]
    ///
    /// The default is in the target's folder. Shield reads these files when it restarts. In a container, put
    /// the folder on a volume.
    #[arg(long, value_name = "FOLDER")]
    holds: Option<PathBuf>,
    /// The ID that idempotency keys derive from [default: random]
    ///
    /// Give a job that may be restarted the same ID each time, and never reuse an ID for another job. An ID
    /// is 1 to 128 letters, digits, `-`, `_` or `.`.
    #[arg(long, value_name = "ID", requires = "command", value_parser = check_run_id)]
    run_id: Option<String>,
    /// The command that starts your agent
    ///
    /// The command is one run, unless the manifest describes a server under `[agent.server]`. Without a
    /// command, shield waits for agents to open runs.
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn check_run_id(id: &str) -> Result<String> {
    let rule = || format!("an id is 1 to {MAX_RUN_ID_CHARS} letters, digits, `-`, `_` or `.`");
    is_valid_run_id(id).then(|| id.into()).with_context(rule)
}

/// Refuses a flag that would do nothing around this kind of agent.
fn check_flags(args: &Shield, is_one_run: bool) -> Result<(), InputError> {
    let for_servers = [
        ("--listen", args.listen.is_some()),
        ("--serve", args.serve.is_some()),
        ("--tap", args.tap),
        ("--idle-seconds", args.idle_seconds.is_some()),
        ("--max-runs", args.max_runs.is_some()),
        ("--holds", args.holds.is_some()),
    ];
    if let Some((flag, _)) = for_servers.into_iter().find(|(_, is_set)| *is_set && is_one_run) {
        let error = InputError::new(format!("`{flag}` cannot be used with a command that is one run"));
        return Err(error.hint("if the command is a server, describe it under [agent.server]"));
    } else if args.run_id.is_some() && !is_one_run {
        return Err(InputError::new("`--run-id` cannot be used with a server, where each request is a run"));
    }
    Ok(())
}

/// Returns the exit code, which is the agent's own if there is a command.
pub fn run(args: Shield) -> Result<u8> {
    let LoadedFixes { target, world, fixes, is_proven } =
        load_fixes(&args.target, args.require_proof, args.unproven)?;
    let is_one_run = !args.command.is_empty() && target.agent.server.is_none();
    check_flags(&args, is_one_run)?;
    let shield = bulwark_shield::Shield::new(ShieldSettings {
        target: target.clone(),
        fixes: fixes.clone(),
        pass_unmatched: args.pass_unmatched,
        drain_limit: Duration::from_secs(args.drain_seconds),
        state_file: state_file(&target, &fixes, args.state),
        log: terminal::shield_line,
    })?;
    if is_one_run {
        return bulwark_shield::wrap(shield, &own_program()?, &args.command, args.run_id);
    }
    let options = ShieldServerOptions {
        control: control_api(&target, world, args.tap, args.holds)?,
        address: args.listen.unwrap_or(DEFAULT_LISTEN),
        token: env::server_token(TOKEN_VARIABLE)?,
        idle: Duration::from_secs(args.idle_seconds.unwrap_or(DEFAULT_IDLE_SECONDS)),
        max_runs: args.max_runs.unwrap_or(DEFAULT_MAX_RUNS) as usize,
        is_proven,
    };
    if !args.command.is_empty() {
        let (address, command) = (args.serve.unwrap_or(DEFAULT_SERVE), (&*own_program()?, &args.command[..]));
        return bulwark_shield::wrap_server(shield, options, address, command, &|own, agent| {
            terminal::shield_line(&format!(
                "serving the agent on http://{agent}, and /metrics on http://{own}"
            ));
        });
    }
    let has_drained = bulwark_shield::serve(shield, options, &|address, certificates| {
        if let Some(path) = &args.ca_file {
            disk::write(path, certificates())?;
        }
        terminal::print(&format!("Shield is listening on http://{address}\n"));
        Ok(())
    })?;
    Ok(exit::of_verdict(has_drained))
}
