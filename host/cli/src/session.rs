//! What every command starts with: the target found and loaded, and a view of its events.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use bulwark_campaign::{Arena, Settings};
use bulwark_core::files::{Embedded, Files};
use bulwark_core::limits::MAX_JOBS;
use bulwark_core::target::MANIFEST;
use bulwark_core::{InputError, Target};
use bulwark_report::command::Commands;
use bulwark_report::folder;
use bulwark_report::terminal::{self, Live};
use bulwark_sim::{Options, Simulator};
use serde::Serialize;

use crate::args::Common;

const BUILT_IN: &[(&str, Embedded)] = include!(concat!(env!("OUT_DIR"), "/built_in.rs"));

pub struct Session {
    pub arena: Arena,
    pub commands: Commands,
    pub out: PathBuf,
    json: bool,
    progress: Progress,
}

/// Clears the progress bar on every way out, so that an error starts on a clean line.
struct Progress(Arc<Live>);

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish();
    }
}

impl Session {
    pub fn open(common: &Common, jobs: Option<u16>, faults: &[String]) -> Result<Self> {
        let target = Target::load(find(&common.target)?)?;
        for service in target.services.iter().filter(|service| service.env.is_none() && !target.is_hermetic())
        {
            let name = &service.name;
            terminal::warn(&format!(
                "the service `{name}` has no `env`, so a native agent cannot find its stand-in, and may call the real one"
            ));
        }
        let text = |path: &PathBuf| path.to_string_lossy().into_owned();
        let commands = Commands { target: text(&common.target), out: common.out.as_ref().map(text) };
        let live = Arc::new(Live::new((!common.json).then(|| commands.clone())));
        let progress = Progress(live.clone());
        let jobs = jobs.map_or_else(
            || std::thread::available_parallelism().map_or(1, usize::from).min(MAX_JOBS),
            usize::from,
        );
        let settings = Settings {
            jobs,
            faults: faults.to_vec(),
            supervisor: own_program()?,
            observer: Box::new(move |event| live.show(event)),
        };
        let arena = Arena::new(Simulator::new(&Options { jobs, cache_dir: cache_dir() })?, target, settings)?;
        Ok(Self {
            arena,
            commands,
            out: common.out.clone().unwrap_or_else(|| ".bulwark".into()),
            json: common.json,
            progress,
        })
    }

    /// Prints a command's result: as JSON, or as the text that `render` gives.
    pub fn print<T: Serialize>(&self, result: &T, render: impl FnOnce(&T) -> String) -> Result<()> {
        self.progress.0.finish();
        terminal::print(&if self.json { folder::json(result)? } else { render(result) });
        Ok(())
    }

    /// Prints text that is no part of the result, and so must not go to stdout beside JSON.
    pub fn mention(&self, text: &str) {
        if self.json { eprint!("{text}") } else { terminal::print(text) }
    }
}

/// A folder wins over a built-in target of the same name.
fn find(target: &Path) -> Result<Files, InputError> {
    if target.join(MANIFEST).exists() {
        return Files::open(target);
    }
    if let Some((name, files)) = BUILT_IN.iter().find(|(name, _)| target == Path::new(name)) {
        return Ok(Files::BuiltIn { name, files });
    }
    if let Some(folder) = target.parent().filter(|_| target.is_file() && target.ends_with(MANIFEST)) {
        return Files::open(if folder == Path::new("") { Path::new(".") } else { folder });
    }
    let names: Vec<_> = BUILT_IN.iter().map(|(name, _)| *name).collect();
    let place = if target == Path::new(".") { "this folder".into() } else { target.display().to_string() };
    let hint =
        format!("`--target` takes a folder with a {MANIFEST}, or a built-in target: {}", names.join(", "));
    Err(InputError::new(format!("there is no {MANIFEST} in {place}")).hint(hint))
}

fn cache_dir() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("BULWARK_CACHE_DIR").or_else(|| Some(caches()?.join("bulwark").join("compiled")))
}

fn own_program() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find Bulwark's own program")
}
