//! What a run may reach beyond its trials: the network, and live models.

use std::path::Path;
use std::sync::Arc;

use bulwark_core::target::Network;
use bulwark_core::{InputError, Target};
use bulwark_llm::{LiveModels, Policy};
use bulwark_report::terminal::{self, Live};
use bulwark_wire::{Reach, check_isolation};

use crate::args::Outside;

pub fn reach(target: &Target, supervisor: &Path, args: &Outside) -> Result<Reach, InputError> {
    const RISK: &str = "a client that ignores the proxy could reach production";
    if target.is_hermetic() {
        return Ok(Reach::Isolated);
    }
    let cause = match target.agent.network {
        Some(Network::Open) => "the manifest leaves its network open".into(),
        _ => match check_isolation(supervisor) {
            Ok(()) => return Ok(Reach::Isolated),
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
    Ok(Reach::Open)
}

pub fn models(target: &Target, args: &Outside, view: Arc<Live>) -> Option<Arc<LiveModels>> {
    let offline = match args {
        Outside { offline: true, .. } => Some("this run is `--offline`"),
        // A stranger's component is safe to run, so its manifest must not be able to send a variable anywhere.
        Outside { live: false, .. } if target.is_hermetic() => {
            Some("a component's target goes live only with `--live`")
        }
        _ => None,
    };
    let policy =
        Policy { offline, max_calls: args.max_live_calls, tell: Box::new(move |line| view.note(line)) };
    target.has_live_model().then(|| Arc::new(LiveModels::new(policy)))
}

/// Models that answer only from the samples that are kept.
pub fn offline_models(reason: &'static str) -> LiveModels {
    LiveModels::new(Policy { offline: Some(reason), max_calls: 0, tell: Box::new(|_| {}) })
}
