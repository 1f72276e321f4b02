//! Shield: a target's fixes in front of an agent in production, as a proxy around one command or as a server.

mod api;
mod control;
mod egress;
mod holds;
pub mod limits;
mod originals;
mod refusal;
mod runs;
mod serve;
mod services;
mod signals;
mod tap;
mod wrap;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bulwark_core::Target;
use bulwark_http::authority::random;
use bulwark_sim::{LoadedLayer, ProductionRun};

pub use self::control::{CONTROL_TOKEN_VARIABLE, ControlApi};
use self::egress::ShieldRun;
use self::originals::Originals;
pub use self::serve::{ShieldServerOptions, TOKEN_VARIABLE, serve};
use self::services::RealServices;
pub use self::wrap::wrap;

pub struct ShieldSettings {
    pub target: Arc<Target>,
    /// The loaded fixes. The first is nearest the agent.
    pub fixes: Vec<Arc<LoadedLayer>>,
    /// Lets through, with no fix, a request to a declared service that matches no endpoint.
    pub pass_unmatched: bool,
    /// How long shutdown waits for open runs and requests in flight.
    pub drain_limit: Duration,
    /// Logs a line for the operator.
    pub log: fn(&str),
}

pub struct Shield {
    settings: ShieldSettings,
    services: Arc<RealServices>,
}

impl Shield {
    /// Creates a shield. Refuses a fix that is bound to a non-HTTP tool, whose calls shield cannot see.
    pub fn new(settings: ShieldSettings) -> Result<Self> {
        let target = &settings.target;
        if let Some((fix, endpoint)) =
            target.fixes.iter().find_map(|fix| Some((fix, target.non_http_endpoint(fix)?)))
        {
            let (label, name) = (fix.label(), &endpoint.name);
            let flaw = format!(
                "the fix `{label}` is bound to `{name}`, which is not HTTP, so shield cannot apply it"
            );
            let remedy = "bind it to the other endpoints, and make the same fix in the tool's code";
            return Err(fix.error("on", &flaw).hint(remedy).into());
        }
        Ok(Self { services: Arc::new(RealServices::new(target.clone(), settings.log)?), settings })
    }

    fn target(&self) -> &Target {
        &self.settings.target
    }

    fn log(&self, line: &str) {
        (self.settings.log)(line);
    }

    /// The name of the first fix that needs the task.
    fn fix_needing_task(&self) -> Option<&str> {
        self.settings.fixes.iter().find(|fix| fix.needs_task).map(|fix| fix.spec.label())
    }

    fn fix_needing_outcome(&self) -> Option<&str> {
        self.settings.fixes.iter().find(|fix| fix.needs_outcome).map(|fix| fix.spec.label())
    }

    /// Opens a run. `guards` go before the target's own fixes.
    fn open_run(&self, id: Option<String>, guards: &[Arc<LoadedLayer>]) -> ShieldRun {
        let ShieldSettings { target, fixes, .. } = &self.settings;
        let id = id.unwrap_or_else(|| format!("{:032x}", random()));
        let originals = Arc::new(Originals::new(self.services.clone()));
        let production = ProductionRun::open(
            target.clone(),
            &[guards, fixes].concat(),
            originals.clone(),
            id,
            random() as u64,
        );
        ShieldRun { production, originals }
    }
}

/// Runs `work` on a single-threaded runtime, which the layers need.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start shield")?;
    let done = runtime.block_on(work);
    runtime.shutdown_background();
    done
}
