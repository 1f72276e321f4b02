//! `bulwark-proof.json`: which fixes a run proved, so that shield can tell whether it is running those.

use std::collections::BTreeMap;
use std::sync::Arc;

use bulwark_common::seed::Digest;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::Target;
use bulwark_core::target::{Endpoint, Layer, PROOF_FILE, Service};
use bulwark_manifest::criteria::Criteria;
use bulwark_redact::without_secrets;
use bulwark_runner::{LoadedStack, Scorecard};
use bulwark_sim::LoadedLayer;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::claim::CLAIM_VERSION;
use crate::result::FixResult;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
pub struct Proof {
    schema: u32,
    target: String,
    bulwark: String,
    proven: bool,
    /// The version of the claim that `proven` stands for.
    #[serde(default = "first_claim")]
    claim: u32,
    slo: f64,
    seed: u64,
    /// The faults that fired in the last run.
    faults: Vec<String>,
    fixes: Vec<PinnedFix>,
    #[serde(default)]
    judged_by: Criteria,
    /// The services and endpoints that the fixes were proven on. Empty in a proof from Bulwark 0.1.
    #[serde(default)]
    routing: Routing,
}

/// Each service's URL, and each endpoint's service, route and effect, keyed by a name for messages.
type Routing = BTreeMap<String, String>;

/// Describes the target's routing. It includes effects, since changing one can switch a fix off.
fn routing(target: &Target) -> Routing {
    let mut routing = Routing::new();
    for Service { name, url, .. } in &target.services {
        routing.insert(format!("the service `{name}`"), without_secrets(url.as_str()));
    }
    for Endpoint { name, service, route, effect, .. } in &target.endpoints {
        let parts = [&target.services[*service].name, &route.method, &route.path, effect.name()];
        routing.insert(format!("the endpoint `{name}`"), parts.join(" "));
    }
    routing
}

fn first_claim() -> u32 {
    1
}

#[derive(Serialize, Deserialize)]
struct PinnedFix {
    #[serde(flatten)]
    layer: Layer,
    digest: Digest,
}

/// Whether a target's proof covers its current fixes. Each string gives the reason why not.
pub enum ProofStatus {
    Proven,
    Unproven(String),
    /// The fixes have changed since they were proven.
    Drifted(String),
}

impl Proof {
    pub fn of(target: &Target, result: &FixResult, stack: &LoadedStack) -> Self {
        let faults = result.proof.iter().flat_map(Scorecard::fired);
        let pin = |fix: &Arc<LoadedLayer>| PinnedFix { layer: fix.spec.clone(), digest: fix.digest };
        Self {
            schema: SCHEMA,
            target: result.before.target.clone(),
            bulwark: VERSION.into(),
            proven: result.proven,
            claim: CLAIM_VERSION,
            judged_by: result.before.judged_by.clone(),
            routing: routing(target),
            slo: result.slo,
            seed: result.before.seed,
            faults: faults.map(|fault| fault.name.clone()).collect(),
            fixes: stack.fixes.iter().map(pin).collect(),
        }
    }

    fn difference(&self, target: &Target, fixes: &[Arc<LoadedLayer>]) -> Option<String> {
        if self.target != target.name {
            return Some(format!("{PROOF_FILE} is of the target `{}`", self.target));
        }
        let proven = self.fixes.iter().map(|fix| fix.layer.label()).join(", ");
        let now = fixes.iter().map(|fix| fix.spec.label()).join(", ");
        if proven != now || self.fixes.len() != fixes.len() {
            return Some(format!("the proof is of the fixes [{proven}], and the manifest has [{now}]"));
        }
        self.fixes.iter().zip(fixes).find_map(|(proven, now)| {
            let is_upgraded = now.spec.component.is_none() && self.bulwark != VERSION;
            let is_changed = proven.layer != now.spec || (proven.digest != now.digest && !is_upgraded);
            let what = if proven.layer == now.spec { "component" } else { "configuration" };
            is_changed
                .then(|| format!("the {what} of the fix `{}` is not the one in the proof", now.spec.label()))
        })
    }
}

/// Compares the target and its loaded `fixes` with its proof file.
pub fn status(target: &Target, fixes: &[Arc<LoadedLayer>]) -> Result<ProofStatus, InputError> {
    if !target.files.has(PROOF_FILE) {
        let file = target.files.display(PROOF_FILE);
        return Ok(ProofStatus::Unproven(format!("there is no {file}, so nothing is proven")));
    }
    let proof: Proof = target.files.read_source(PROOF_FILE)?.parse_json()?;
    let is_same = |(proven, now): (&PinnedFix, &Arc<LoadedLayer>)| proven.digest == now.digest;
    let edits = proof.judged_by.changed_in(&Criteria::with_all_faults(target));
    let now = routing(target);
    let names = proof.routing.keys().chain(now.keys());
    let rerouted =
        names.filter(|name| proof.routing.get(*name) != now.get(*name)).sorted().dedup().join(", ");
    let version = &proof.bulwark;
    Ok(ProofStatus::Unproven(match proof.difference(target, fixes) {
        _ if !proof.proven => format!("{PROOF_FILE} is of a run that was not proven"),
        Some(difference) => return Ok(ProofStatus::Drifted(difference)),
        None if proof.claim < CLAIM_VERSION => format!(
            "{PROOF_FILE} holds the old claim of Bulwark {version}, that no rule broke, and not that the goal was met"
        ),
        None if !rerouted.is_empty() => format!(
            "the fixes were proven on other endpoints or services; these are new, changed or gone: {rerouted}"
        ),
        None if !edits.is_empty() => {
            format!("what judged the fixes has changed since the proof: {}", edits.join(", "))
        }
        None if proof.fixes.iter().zip(fixes).all(is_same) => return Ok(ProofStatus::Proven),
        None => format!("the fixes were proven on the playbook of Bulwark {version}, and this is {VERSION}"),
    }))
}
