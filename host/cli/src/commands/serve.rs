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
    /// A target to offer; repeatable [default: this folder, or the built-in targets]
    ///
    /// Give a folder, or the name of a built-in target.
    #[arg(long = "target", value_name = "TARGET")]
    targets: Vec<PathBuf>,
    /// The port, or 0 for any free port
    #[arg(long, value_name = "P", default_value_t = 5317)]
    port: u16,
    /// The address to listen on
    ///
    /// An address other than loopback needs a token in BULWARK_SERVE_TOKEN.
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: IpAddr,
    /// Where runs are stored
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
    /// The dashboard's URL behind a reverse proxy; repeatable
    ///
    /// Write it as `https://HOST`. This flag needs BULWARK_SERVE_TOKEN or `--public`.
    #[arg(long = "origin", value_name = "URL", value_parser = origin)]
    origins: Vec<String>,
    /// Another site whose pages may call the API; repeatable
    #[arg(long, value_name = "URL", value_parser = origin)]
    cors: Vec<String>,
    /// Restrict the dashboard for anonymous visitors
    ///
    /// Only targets whose agent is a WebAssembly component are served. Runs are small, use no model, and are
    /// stored apart from your own, in public/ under `--out`.
    #[arg(long)]
    public: bool,
    /// The most trials per fault [default: 1000000; with --public: 200]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIALS))]
    max_trials: Option<u64>,
    /// The most runs at once [default: 2; with --public: 1]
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
