//! What a session is opened with.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulwark_common::InputError;
use bulwark_core::fault::Group;
use bulwark_llm::{ModelConfig, ModelRole};
use bulwark_report::command::SuggestedCommands;
use bulwark_runner::RunEvent;
use bulwark_sim::WasmCompiler;
use bulwark_store::{DEFAULT_OUT, GENERATED, Store};
use serde_json::Value;

use crate::targets;

pub const DEFAULT_TRIALS: u64 = 200;

type EventSink = fn(&Value);
type SharedObserver = Arc<dyn Fn(&RunEvent) + Send + Sync>;

/// A field with no comment holds the flag of the same name.
#[derive(Clone, Default)]
pub struct SessionOptions {
    pub target: PathBuf,
    pub packs: Vec<PathBuf>,
    pub generated: bool,
    pub out: Option<PathBuf>,
    pub json: bool,
    /// `None` chooses by `expected_trials`.
    pub compiler: Option<WasmCompiler>,
    pub build: bool,
    pub as_built: bool,
    pub offline: bool,
    pub live: bool,
    pub max_live_calls: u64,
    pub max_spend: f64,
    pub run_model_code: bool,
    pub allow_network: bool,
    pub real_time: bool,
    pub jobs: Option<u16>,
    pub faults: Vec<String>,
    pub seed: u64,
    /// The groups of opt-in faults to use.
    pub groups: Vec<Group>,
    /// Packs that the command adds itself, and that suggested commands do not name.
    pub extra_packs: Vec<PathBuf>,
    /// More words for the `fix` command that a report suggests, so that it asks for what this one did.
    pub fix_flags: Vec<String>,
    /// About how many trials each fault will get, if more than a few.
    pub expected_trials: u64,
    pub runs_no_trial: bool,
    /// Whether to hide Red's table.
    pub is_quiet: bool,
    /// Whether a rule may still lack its check.
    pub defers_rules: bool,
    /// For a run of the dashboard's: starts the feed, and returns what takes each event.
    pub start_feed: Option<fn() -> EventSink>,
    /// Gets the events in place of the terminal, the journal and the trace.
    pub observer: Option<SharedObserver>,
}

impl SessionOptions {
    pub fn out(&self) -> &Path {
        self.out.as_deref().unwrap_or(Path::new(DEFAULT_OUT))
    }

    /// Returns the folder of the target's generated faults, if it has any.
    pub(crate) fn generated_pack(&self) -> Result<Option<PathBuf>, InputError> {
        let name = targets::name_of(&self.target)?;
        let folder = Store::open(self.out()).map(|store| store.target_folder(GENERATED, &name).path());
        Ok(folder.filter(|folder| folder.read_dir().is_ok_and(|mut entries| entries.next().is_some())))
    }

    /// Lists the packs that `--pack` and `--generated` add.
    pub(crate) fn named_packs(&self) -> Result<Vec<PathBuf>, InputError> {
        let mut packs = self.packs.clone();
        if self.generated {
            let none = format!("{} holds no generated fault for this target", self.out().display());
            packs.push(self.generated_pack()?.ok_or(InputError::new(none).hint("run `bulwark generate`"))?);
        }
        Ok(packs)
    }

    pub(crate) fn commands(&self) -> Result<SuggestedCommands, InputError> {
        let mut commands = targets::suggested_commands(&self.target);
        (commands.real_time, commands.live) = (self.real_time, self.live);
        commands.out = self.out.as_ref().map(|out| out.to_string_lossy().into());
        let named = self.faults.iter().flat_map(|name| ["--fault".into(), name.clone()]);
        commands.selection =
            named.chain(self.groups.iter().map(|group| format!("--{}", group.name()))).collect();
        commands.selection.extend(self.fix_flags.iter().cloned());
        Ok(commands.with_packs(&self.named_packs()?))
    }

    /// Finds the model for a command that cannot do without one. `name` is the user's choice.
    pub fn require_model(&self, role: ModelRole, name: Option<&str>) -> Result<ModelConfig, InputError> {
        if self.offline {
            return Err(InputError::new("this needs a model, and the run is `--offline`")
                .hint("leave out `--offline`"));
        }
        ModelConfig::for_role(role, name)?.ok_or_else(ModelConfig::not_set_up_error)
    }
}
