//! `bulwark-proof.json`: which fixes a run proved, so that shield can tell whether it is running those.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bulwark_common::seed::Digest;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::Target;
use bulwark_core::target::{Endpoint, Layer, PROOF_FILE};
use bulwark_manifest::criteria::Criteria;
use bulwark_redact::without_secrets;
use bulwark_runner::runner::LoadedStack;
use bulwark_sim::LoadedLayer;
use serde::{Deserialize, Serialize};

use crate::{CLAIM_VERSION, FixResult};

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
    let services = target
        .services
        .iter()
        .map(|service| (format!("the service `{}`", service.name), without_secrets(service.url.as_str())));
    let endpoints = target.endpoints.iter().map(|Endpoint { name, service, route, effect, .. }| {
        let service = &target.services[*service].name;
        (
            format!("the endpoint `{name}`"),
            format!("{service} {} {} {}", route.method, route.path, effect.name()),
        )
    });
    services.chain(endpoints).collect()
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
        let fired =
            result.proof.iter().flat_map(|last_run| &last_run.faults).filter(|fault| fault.score.fired > 0);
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
            faults: fired.map(|fault| fault.name.clone()).collect(),
            fixes: stack
                .fixes
                .iter()
                .map(|fix| PinnedFix { layer: fix.spec.clone(), digest: fix.digest })
                .collect(),
        }
    }

    fn difference(&self, target: &Target, fixes: &[Arc<LoadedLayer>]) -> Option<String> {
        if self.target != target.name {
            return Some(format!("{PROOF_FILE} is of the target `{}`", self.target));
        }
        let (proven, now): (Vec<_>, Vec<_>) = (
            self.fixes.iter().map(|fix| fix.layer.label()).collect(),
            fixes.iter().map(|fix| fix.spec.label()).collect(),
        );
        if proven != now {
            return Some(format!(
                "the proof is of the fixes [{}], and the manifest has [{}]",
                proven.join(", "),
                now.join(", ")
            ));
        }
        self.fixes.iter().zip(fixes).find_map(|(proven, now)| {
            let is_upgraded = now.spec.component.is_none() && self.bulwark != VERSION;
            let what = match () {
                () if proven.layer != now.spec => "configuration",
                () if proven.digest != now.digest && !is_upgraded => "component",
                () => return None,
            };
            Some(format!("the {what} of the fix `{}` is not the one in the proof", now.spec.label()))
        })
    }
}

/// Compares the target and its loaded `fixes` with its proof file.
pub fn status(target: &Target, fixes: &[Arc<LoadedLayer>]) -> Result<ProofStatus, InputError> {
    if !target.files.has(PROOF_FILE) {
        return Ok(ProofStatus::Unproven(format!(
            "there is no {}, so nothing is proven",
            target.files.display(PROOF_FILE)
        )));
    }
    let proof: Proof = target.files.read_source(PROOF_FILE)?.parse_json()?;
    let is_same = |(proven, now): (&PinnedFix, &Arc<LoadedLayer>)| proven.digest == now.digest;
    let edits = proof.judged_by.changed_in(&Criteria::with_all_faults(target));
    let now = routing(target);
    let names = proof.routing.keys().chain(now.keys());
    let rerouted: BTreeSet<_> =
        names.filter(|name| proof.routing.get(*name) != now.get(*name)).map(String::as_str).collect();
    Ok(match proof.difference(target, fixes) {
        _ if !proof.proven => ProofStatus::Unproven(format!("{PROOF_FILE} is of a run that was not proven")),
        Some(difference) => ProofStatus::Drifted(difference),
        None if proof.claim < CLAIM_VERSION => ProofStatus::Unproven(format!(
            "{PROOF_FILE} holds the old claim of Bulwark {}, that no rule broke, and not that the goal was met",
            proof.bulwark
        )),
        None if !rerouted.is_empty() => ProofStatus::Unproven(format!(
            "the fixes were proven on other endpoints or services; these are new, changed or gone: {}",
            Vec::from_iter(rerouted).join(", ")
        )),
        None if !edits.is_empty() => ProofStatus::Unproven(format!(
            "what judged the fixes has changed since the proof: {}",
            edits.join(", ")
        )),
        None if proof.fixes.iter().zip(fixes).all(is_same) => ProofStatus::Proven,
        None => ProofStatus::Unproven(format!(
            "the fixes were proven on the playbook of Bulwark {}, and this is {VERSION}",
            proof.bulwark
        )),
    })
}
