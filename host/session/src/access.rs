//! What a run may reach beyond its trials: the network, and live models.

use anyhow::{Result, bail};
use bulwark_core::Target;
use bulwark_core::target::Network;
use bulwark_native::NetworkAccess;
use bulwark_report::terminal;
use bulwark_sandbox::{Isolation, best_isolation};

use crate::machine::own_program;
use crate::options::SessionOptions;

/// Returns how a native agent is isolated. Where the system cannot do that, it runs only with the user's consent.
pub fn isolation(target: &Target, options: &SessionOptions) -> Result<(NetworkAccess, Isolation)> {
    const RISK: &str = "a client that ignores the proxy could reach production";
    if options.runs_no_trial || target.is_sandboxed() {
        return Ok((NetworkAccess::Isolated, Isolation::default()));
    }
    match best_isolation(&own_program()?) {
        Ok(isolation) if target.agent.network == Some(Network::Open) => {
            terminal::warn(&format!(
                "the agent is not isolated (the manifest leaves its network open), so {RISK}"
            ));
            Ok((NetworkAccess::Open, isolation))
        }
        Ok(isolation) => Ok((NetworkAccess::Isolated, isolation)),
        Err(cause) if options.allow_network => {
            terminal::warn(&format!(
                "the agent is not isolated ({cause}), so {RISK}, and it can change your files"
            ));
            Ok((NetworkAccess::Open, Isolation::None))
        }
        Err(cause) => {
            let message =
                format!("the agent cannot be isolated ({cause}), so {RISK}, and it could change your files");
            let hint =
                "to run it anyway, put its real keys where it cannot read them, and add `--allow-network`";
            bail!(target.agent.origin.key("network").error(message).hint(hint))
        }
    }
}

/// Says why the target may not call its live models, if it may not.
pub fn offline_reason(target: &Target, options: &SessionOptions) -> Option<&'static str> {
    if options.offline {
        return Some("this run is `--offline`");
    }
    // A swapped model is the user's own choice, and it replaces every one that the manifest names.
    let mut models = target.services.iter().flat_map(|service| &service.live);
    let is_allowed = options.live || models.any(|live| live.substitute.is_some());
    // A stranger's component is safe to run, so its manifest must not be able to send a variable anywhere.
    (target.is_sandboxed() && !is_allowed).then_some("a component's target goes live only with `--live`")
}
