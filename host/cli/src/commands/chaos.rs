//! `bulwark chaos`.

use std::io::Write;

use anyhow::{Context, Result};
use bulwark_common::limits::MAX_TRIALS;
use bulwark_red::shard::Slice;
use bulwark_session::{DEFAULT_TRIALS, Session, SessionOptions, attack};
use bulwark_store::{RunId, is_run_id};
use clap::value_parser;
use serde_json::Value;

use crate::exit::OWN_FAILURE;
use crate::flags::{AttackFlags, NotifyFlags};

#[derive(clap::Args)]
pub struct Chaos {
    #[command(flatten)]
    pub attack: AttackFlags,
    /// Trials per fault [default: 200; native agent: 100, 50 or 20]
    ///
    /// As many trials run with no fault. A fault gets more trials if it has more calls to strike than this.
    /// In `fix`, the size of the proof depends on `--slo` and not on this flag.
    ///
    /// For a native agent, the default is 100 in virtual time if Bulwark can fork its process, 50 in virtual
    /// time otherwise, and 20 in real time.
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIALS))]
    pub trials: Option<u64>,
    /// Run only slice I of N, for `bulwark merge` (`chaos` only)
    ///
    /// I counts from 1, and N is at most 10,000. Give every shard the same seed, trials and faults.
    #[arg(long, value_name = "I/N", conflicts_with_all = ["notify", "dry_run_notify"])]
    pub shard: Option<Slice>,
    /// For the dashboard: name the run, print its events, and end when stdin does
    #[arg(long, hide = true, requires = "json", value_parser = run_id)]
    pub feed: Option<String>,
    #[command(flatten)]
    pub notify: NotifyFlags,
}

fn run_id(text: &str) -> Result<String> {
    is_run_id(text).then(|| text.into()).context("expected letters, digits and `-`")
}

/// Returns what prints events for the dashboard that started this process, which now ends when that does.
fn start_feed() -> fn(&Value) {
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(OWN_FAILURE.into());
    });
    |event| drop(writeln!(std::io::stdout(), "{event}"))
}

impl Chaos {
    /// Returns the session's options. Each fault gets about `further_trials` after Red's attack.
    pub fn options(self, further_trials: u64) -> SessionOptions {
        let mut options = self.attack.options(self.trials.unwrap_or(DEFAULT_TRIALS) + further_trials);
        if self.feed.is_some() {
            options.start_feed = Some(start_feed);
        }
        options
    }
}

pub fn run(args: Chaos) -> Result<bool> {
    let (notifier, trials, shard) = (args.notify.notifier()?, args.trials, args.shard);
    let id = RunId::new("chaos").with_name(args.feed.as_ref());
    let session = Session::open(args.options(0))?;
    match shard {
        Some(slice) => attack::run_shard(&session, id, session.trials(trials), slice),
        None => attack::run(&session, id, session.trials(trials), &notifier),
    }
}
