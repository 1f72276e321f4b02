//! What a run may reach beyond its trials: the network, and live models.

use std::path::Path;
use std::sync::Arc;

use bulwark_common::InputError;
use bulwark_core::Target;
use bulwark_core::target::Network;
use bulwark_llm::{LiveModels, LiveOptions, ModelConfig, ModelRole, SpendLedger};
use bulwark_native::{NetworkAccess, check_isolation};
use bulwark_report::terminal::{self, TerminalProgress};

use crate::args::Outside;

pub fn reach(target: &Target, supervisor: &Path, args: &Outside) -> Result<NetworkAccess, InputError> {
    const RISK: &str = "a client that ignores the proxy could reach production";
    if target.is_sandboxed() {
        return Ok(NetworkAccess::Isolated);
    }
    let cause = match target.agent.network {
        Some(Network::Open) => "the manifest leaves its network open".into(),
        _ => match check_isolation(supervisor) {
            Ok(()) => return Ok(NetworkAccess::Isolated),
            Err(cause) => cause,
        },
    };
    if target.agent.network == Some(Network::Isolated) && !args.allow_network {
        let error = target
            .agent
            .origin
            .key("network")
            .error(format!("the agent cannot be isolated ({cause}), so {RISK}"));
        return Err(error.hint("take its real keys out of its reach, and add `--allow-network`"));
    }
    terminal::warn(&format!("the agent is not isolated ({cause}), so {RISK}"));
    Ok(NetworkAccess::Open)
}

pub fn models(
    target: &Target,
    args: &Outside,
    ledger: Arc<SpendLedger>,
    view: Arc<TerminalProgress>,
) -> Option<Arc<LiveModels>> {
    // A swapped model is the user's own choice, and it replaces every one that the manifest names.
    let is_swapped = target
        .services
        .iter()
        .any(|service| service.live.as_ref().is_some_and(|live| live.substitute.is_some()));
    let offline = match args {
        Outside { offline: true, .. } => Some("this run is `--offline`"),
        // A stranger's component is safe to run, so its manifest must not be able to send a variable anywhere.
        Outside { live: false, .. } if target.is_sandboxed() && !is_swapped => {
            Some("a component's target goes live only with `--live`")
        }
        _ => None,
    };
    let policy = LiveOptions {
        offline,
        max_calls: args.max_live_calls,
        ledger,
        notify: Box::new(move |line| view.note(line)),
    };
    target.has_live_model().then(|| Arc::new(LiveModels::new(policy)))
}

/// Models that answer only from the samples that are kept.
pub fn offline_models(reason: &'static str) -> LiveModels {
    LiveModels::new(LiveOptions {
        offline: Some(reason),
        max_calls: 0,
        ledger: Arc::new(SpendLedger::new(Path::new(""), 0.0)),
        notify: Box::new(|_| {}),
    })
}

/// For a command that cannot do without one. `chosen` is what the command line names.
pub fn require_model(
    role: ModelRole,
    chosen: Option<&str>,
    args: &Outside,
) -> Result<ModelConfig, InputError> {
    if args.offline {
        return Err(InputError::new("this needs a model, and the run is `--offline`"));
    }
    ModelConfig::for_role(role, chosen)?.ok_or_else(ModelConfig::not_set_up_error)
}
