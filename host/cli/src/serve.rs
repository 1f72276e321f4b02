//! `serve`, and what its children do for it.

use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_core::target::MANIFEST;
use bulwark_dashboard::{DashboardOptions, ServedTarget, TOKEN_VARIABLE};
use bulwark_llm::{ModelConfig, ModelRole};
use bulwark_report::terminal;
use bulwark_runner::packs;
use bulwark_sim::Simulator;
use serde_json::Value;

use crate::{OWN_FAILURE, args, session};

/// Prints events for the server that started this process, and ends the process if that server ends.
pub fn feed() -> fn(&Value) {
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(OWN_FAILURE.into());
    });
    |event| drop(writeln!(std::io::stdout(), "{event}"))
}

fn paths(args: &args::Serve) -> Vec<PathBuf> {
    match &args.targets[..] {
        [] if Path::new(MANIFEST).exists() => vec![".".into()],
        [] => session::built_in()
            .filter_map(
                |files| if let Files::BuiltIn { name, .. } = files { Some(name.into()) } else { None },
            )
            .collect(),
        named => named.into(),
    }
}

fn offer(simulator: Arc<Simulator>, path: PathBuf, is_public: bool) -> Result<ServedTarget> {
    let own_path = path.clone();
    let load = move |packs: &[PathBuf]| {
        let target = packs::load_target(&simulator, Some(session::find(&own_path)?), packs)?;
        if is_public && !target.is_sandboxed() {
            let error = InputError::new(format!(
                "`{}` runs a native program, and `--public` allows only components",
                target.name
            ));
            return Err(error.into());
        }
        Ok(Arc::new(target))
    };
    Ok(ServedTarget { name: load(&[])?.name.clone(), path, load: Box::new(load) })
}

pub fn serve(args: &args::Serve) -> Result<bool> {
    let simulator = session::simulator()?;
    let mut targets: Vec<ServedTarget> = Vec::new();
    for path in paths(args) {
        let served = offer(simulator.clone(), path, args.public)?;
        if targets.iter().any(|other| other.name == served.name) {
            return Err(InputError::new(format!(
                "two of the targets are called `{}`, and runs are kept by name",
                served.name
            ))
            .into());
        }
        targets.push(served);
    }
    let settings = DashboardOptions {
        address: SocketAddr::new(args.host, args.port),
        token: session::secret(TOKEN_VARIABLE),
        origins: args.origins.clone(),
        cors: args.cors.clone(),
        is_public: args.public,
        max_trials: args.max_trials.unwrap_or(if args.public { session::DEFAULT_TRIALS } else { 1_000_000 }),
        max_runs: args.max_runs.unwrap_or(if args.public { 1 } else { 2 }).into(),
        targets,
        model: if args.public {
            None
        } else {
            ModelConfig::for_role(ModelRole::Blue, None)?.map(|model| model.label())
        },
        out: if args.public { args.out.join("public") } else { args.out.clone() },
        program: session::own_program()?,
    };
    bulwark_dashboard::serve(settings, |address| {
        terminal::print(&format!("The dashboard is at http://{address}\n"))
    })?;
    Ok(true)
}
