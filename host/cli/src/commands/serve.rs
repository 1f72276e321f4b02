//! `bulwark serve`.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result};
use bulwark_common::env;
use bulwark_common::limits::MAX_TRIALS;
use bulwark_dashboard::{DashboardOptions, TOKEN_VARIABLE};
use bulwark_llm::{ModelConfig, ModelRole};
use bulwark_report::terminal;
use bulwark_session::{DEFAULT_OUT, DEFAULT_TRIALS, dashboard, own_program, stores};
use clap::value_parser;
use url::Url;

#[derive(clap::Args)]
pub struct Serve {
    /// A folder or a built-in target to offer; may be repeated [default: this folder if it is a target, or else the built-in ones]
    #[arg(long = "target", value_name = "TARGET")]
    targets: Vec<PathBuf>,
    /// 0 takes any that is free
    #[arg(long, value_name = "P", default_value_t = 5317)]
    port: u16,
    /// The address to listen on; one beyond loopback needs BULWARK_SERVE_TOKEN
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: IpAddr,
    /// Where runs are kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
    /// Where a reverse proxy offers the dashboard, as https://HOST; may be repeated
    #[arg(long = "origin", value_name = "URL", value_parser = origin)]
    origins: Vec<String>,
    /// Another site whose pages may call the API; may be repeated
    #[arg(long, value_name = "URL", value_parser = origin)]
    cors: Vec<String>,
    /// For strangers: only component targets, small runs, no model, and a history of its own
    #[arg(long)]
    public: bool,
    /// The most trials for each fault that a run may ask for [default: 1000000, or 200 with --public]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIALS))]
    max_trials: Option<u64>,
    /// How many runs may be under way at once [default: 2, or 1 with --public]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=64))]
    max_runs: Option<u8>,
}

/// Parses an origin, and spells it as a browser does.
fn origin(text: &str) -> Result<String> {
    let is_origin = |url: &Url| matches!(url.scheme(), "http" | "https") && url.path() == "/";
    let url = Url::parse(text).ok().filter(|url| is_origin(url) && !text.contains('*'));
    url.map(|url| url.origin().ascii_serialization())
        .context("expected a scheme and a host with no path, such as https://bulwark.example.com")
}

pub fn run(args: Serve) -> Result<()> {
    if let Err(error) = stores::open(&args.out) {
        terminal::note(&format!("{}, so the dashboard starts with no runs", error.message));
        error.hint.iter().for_each(|hint| terminal::hint(hint));
    }
    let targets = dashboard::served_targets(&args.targets, args.public)?;
    let model = if args.public { None } else { ModelConfig::for_role(ModelRole::Blue, None)? };
    let options = DashboardOptions {
        address: SocketAddr::new(args.host, args.port),
        token: env::server_token(TOKEN_VARIABLE)?,
        origins: args.origins,
        cors: args.cors,
        is_public: args.public,
        max_trials: args.max_trials.unwrap_or(if args.public { DEFAULT_TRIALS } else { 1_000_000 }),
        max_runs: args.max_runs.unwrap_or(if args.public { 1 } else { 2 }).into(),
        targets,
        shows_all_runs: args.targets.is_empty() && !args.public,
        model: model.map(|model| model.label()),
        out: if args.public { args.out.join("public") } else { args.out },
        program: own_program()?,
    };
    bulwark_dashboard::serve(options, |address| {
        terminal::print(&format!("The dashboard is at http://{address}\n"))
    })
}
