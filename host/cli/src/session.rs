//! What every command starts with: the target found and loaded, and a view of its events.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bulwark_campaign::arena::Build;
use bulwark_campaign::{Arena, Reach, Settings, packs};
use bulwark_core::fault::Group;
use bulwark_core::files::{Embedded, Files};
use bulwark_core::limits::MAX_JOBS;
use bulwark_core::seed::Digest;
use bulwark_core::target::MANIFEST;
use bulwark_core::{InputError, SCHEMA};
use bulwark_llm::LiveModels;
use bulwark_report::command::Commands;
use bulwark_report::folder;
use bulwark_report::store::{RunId, RunRecord, Store};
use bulwark_report::terminal::{self, Live};
use bulwark_sim::{Compiler, Options, Simulator};
use serde::Serialize;

use crate::args::{self, Common};
use crate::{building, outside};

/// Up to this many for each fault, slower code costs less than a slower compiler.
const FEW_TRIALS: u64 = 50;
pub const DEFAULT_OUT: &str = ".bulwark";
const BUILT_IN: &[(&str, Embedded)] = include!(concat!(env!("OUT_DIR"), "/built_in.rs"));

pub struct Session {
    pub arena: Arena,
    pub commands: Commands,
    pub out: PathBuf,
    packs: Vec<PathBuf>,
    json: bool,
    progress: Progress,
}

/// On every way out it clears the progress bar, so that an error starts on a clean line, and says what was spent.
struct Progress(Arc<Live>, Option<Arc<LiveModels>>);

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish();
        self.1.iter().filter_map(|models| models.spending()).for_each(|spent| terminal::note(&spent));
    }
}

/// What a run is to use of the target's faults. By default, those that always run.
#[derive(Default)]
pub struct Selection {
    pub jobs: Option<u16>,
    pub faults: Vec<String>,
    pub groups: Vec<Group>,
    /// Beyond those on the command line.
    pub packs: Vec<PathBuf>,
    /// Red's table is not shown as it comes.
    pub is_quiet: bool,
    pub runs_no_trial: bool,
    /// About how many trials each fault will get, if more than a few.
    pub trials: u64,
}

impl Selection {
    pub fn of(args: &args::Attack, trials: u64) -> Self {
        Self {
            trials,
            jobs: args.run.jobs,
            faults: args.faults.clone(),
            groups: args.groups(),
            ..Self::default()
        }
    }
}

/// For a command that runs one trial at most.
pub fn simulator() -> Result<Arc<Simulator>> {
    simulator_for(1, Compiler::ForFewTrials)
}

fn simulator_for(jobs: usize, compiler: Compiler) -> Result<Arc<Simulator>> {
    let on_slow_compile = |file: &str, waited: Duration| {
        terminal::note(&format!("compiling {file}, once for each build of it: {} s so far", waited.as_secs()))
    };
    let cache_dir = cache_dir().map(|cache| cache.join("compiled"));
    Simulator::new(Options { jobs, compiler, cache_dir, on_slow_compile })
}

/// Prints a command's result: as JSON, or as the text that `render` gives.
pub fn print<T: Serialize>(json: bool, result: &T, render: impl FnOnce(&T) -> String) -> Result<()> {
    terminal::print(&if json { folder::json(result)? } else { render(result) });
    Ok(())
}

/// Prints text that is no part of the result, and so must not go to stdout beside JSON.
fn mention(json: bool, text: &str) {
    if json { eprint!("{text}") } else { terminal::print(text) }
}

/// Saves a run, and says where.
pub fn keep(json: bool, store: &Store, record: &RunRecord, files: folder::Files) -> Result<PathBuf> {
    let path = store.save(record, files)?;
    mention(json, &format!("\n  Saved in {}\n", path.display()));
    Ok(path)
}

/// For a run's record, since a later command may run in another folder.
pub fn whole_paths(packs: &[impl AsRef<Path>]) -> std::io::Result<Vec<PathBuf>> {
    let whole =
        |pack: &Path| if packs::is_built_in(pack) { Ok(pack.into()) } else { std::path::absolute(pack) };
    packs.iter().map(|pack| whole(pack.as_ref())).collect()
}

impl Session {
    pub fn open(common: &Common, selection: Selection) -> Result<Self> {
        Self::over(Some(find(&common.target)?), common, selection)
    }

    /// With no files, the target is a blank one that has only the packs.
    pub fn over(files: Option<Files>, common: &Common, selection: Selection) -> Result<Self> {
        let text = |path: &PathBuf| path.to_string_lossy().into_owned();
        let commands =
            Commands { target: text(&common.target), out: common.out.as_ref().map(text), packs: Vec::new() }
                .with_packs(&common.packs);
        let live = Arc::new(Live::new((!common.json && !selection.is_quiet).then(|| commands.clone())));
        let mut progress = Progress(live.clone(), None);
        let cores = || std::thread::available_parallelism().map_or(1, usize::from).min(MAX_JOBS);
        let jobs = selection.jobs.map_or_else(cores, usize::from);
        let compiler = match common.compiler {
            args::Compiler::Auto if selection.trials <= FEW_TRIALS => Compiler::ForFewTrials,
            args::Compiler::Auto | args::Compiler::Cranelift => Compiler::Cranelift,
            args::Compiler::Winch => Compiler::Winch,
        };
        let (simulator, packs) =
            (simulator_for(jobs, compiler)?, [&common.packs[..], &selection.packs].concat());
        files.iter().try_for_each(|files| building::freshen(files, common.freshness, &commands))?;
        let target = packs::load_target(&simulator, files, &packs)?;
        building::warn_by_date(&target)?;
        let supervisor = own_program()?;
        let reach = if selection.runs_no_trial {
            Reach::Isolated
        } else {
            outside::reach(&target, &supervisor, &common.outside)?
        };
        progress.1 = outside::models(&target, &common.outside, live.clone());
        let (faults, groups) = (selection.faults, selection.groups);
        let settings = Settings {
            jobs,
            faults,
            groups,
            supervisor,
            reach,
            models: progress.1.clone().map(|models| models as _),
            rebuild: building::rebuild(&target.files, common.freshness)?,
            observer: Box::new(move |event| live.show(event)),
        };
        Ok(Self {
            arena: Arena::new(simulator, target, settings)?,
            commands,
            out: common.out.clone().unwrap_or_else(|| DEFAULT_OUT.into()),
            packs,
            json: common.json,
            progress,
        })
    }

    /// The first for a hermetic agent, and the second for a native one, whose trials each take real time.
    pub fn by_speed<T>(&self, hermetic: T, native: T) -> T {
        if self.arena.target.is_hermetic() { hermetic } else { native }
    }

    pub fn print<T: Serialize>(&self, result: &T, render: impl FnOnce(&T) -> String) -> Result<()> {
        self.progress.0.finish();
        print(self.json, result, render)
    }

    pub fn mention(&self, text: &str) {
        mention(self.json, text);
    }

    /// Keeps a run that used `build`, and says where.
    pub fn save(
        &self,
        store: &Store,
        id: RunId,
        seed: u64,
        build: &Build,
        files: folder::Files,
    ) -> Result<PathBuf> {
        let arena = &self.arena;

        let record = RunRecord {
            schema: SCHEMA,
            id: id.name,
            command: id.command.into(),
            started: id.started,
            target: arena.target.name.clone(),
            seed,
            bulwark: env!("CARGO_PKG_VERSION").into(),
            engine: bulwark_sim::ENGINE.into(),
            manifest: Digest::of(&arena.target.manifest.text),
            components: arena.pins(build),
            packs: whole_paths(&self.packs)?,
        };
        keep(self.json, store, &record, files)
    }
}

/// A folder wins over a built-in target of the same name.
pub fn find(target: &Path) -> Result<Files, InputError> {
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
    let hint = format!(
        "`--target` takes a folder with a {MANIFEST}, or a built-in target: {}; `bulwark init` or `bulwark record` writes one",
        names.join(", ")
    );
    Err(InputError::new(format!("there is no {MANIFEST} in {place}")).hint(hint))
}

/// Holds compiled code and toolchains.
pub fn cache_dir() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let windows = || variable("LOCALAPPDATA").filter(|_| cfg!(windows));
    let caches =
        || variable("XDG_CACHE_HOME").or_else(windows).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    std::path::absolute(variable("BULWARK_CACHE_DIR").or_else(|| Some(caches()?.join("bulwark")))?).ok()
}

pub fn own_program() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find Bulwark's own program")
}
