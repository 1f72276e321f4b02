//! Finds how long the agent waits for each endpoint, and moves the faults' waits to either side of that.

use std::collections::BTreeSet;
use std::iter::once;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::json::items;
use bulwark_core::fault::{FaultPart, INTERPRETER, PartAction};
use bulwark_core::target::Layer;
use bulwark_core::trace::{CallEnd, EventKind, Role, Trace};
use bulwark_runner::{LoadedPart, TrialFaults};
use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value, json};

use crate::pool::FaultPool;

const WAITING_STEPS: [&str; 2] = ["delay", "sse-stall"];

#[derive(Debug, Clone, Serialize)]
pub struct ObservedTimeout {
    pub endpoint: String,
    /// After this long the agent, or one of its fixes, gave up on a reply.
    pub ms: u64,
    /// How long a reply takes with no fault. A delay adds to this.
    #[serde(skip)]
    usual_ms: u64,
}

fn waits(step: &Value) -> bool {
    step["do"].as_str().is_some_and(|name| WAITING_STEPS.contains(&name))
}

/// Returns the part's layer if it is a spec with a waiting step. A component's steps cannot be seen.
fn waiting_spec(part: &FaultPart) -> Option<&Layer> {
    part.layer().filter(|layer| !part.is_code() && items(&layer.with["steps"]).any(waits))
}

fn observed_timeout_ms(trace: &Trace, endpoint: usize) -> Option<u64> {
    let call = trace.sent.iter().find(|call| call.endpoint() == endpoint)?;
    let stepped_in = trace.events.iter().find(|event| {
        matches!(&event.kind, EventKind::Acted { by, endpoint: at, .. } if by.role == Role::Fix && *at == Some(endpoint)) && event.at_ms > call.at_ms
    });
    let gave_up_ms = (call.end == CallEnd::GaveUp).then_some(call.ended_ms);
    Some(gave_up_ms.into_iter().chain(stepped_in.map(|event| event.at_ms)).min()? - call.at_ms)
}

/// Finds the timeouts, by holding back one reply of each endpoint that a fault may delay.
pub fn probe(pool: &FaultPool, seeds: &[u64]) -> Result<Vec<ObservedTimeout>> {
    let (runner, target) = (pool.search.runner, &pool.search.runner.target);
    let specs: Vec<_> = pool.parts.iter().filter_map(|part| waiting_spec(&part.part)).collect();
    let called = pool.search.profile.endpoints.iter().map(|(index, stats)| (*index, stats.slowest_ms));
    let may_wait = |index: usize| specs.iter().any(|spec| spec.is_bound_to(&target.endpoints[index]));
    let endpoints = called.filter(|(index, _)| may_wait(*index)).collect_vec();
    let found = runner.in_parallel(&endpoints, |&(index, usual_ms)| {
        let endpoint = target.endpoints[index].name.clone();
        let hold = json!({"times": 1, "steps": [{"do": "delay", "ms": target.limits.deadline_ms}]});
        let action = PartAction::Layer(Layer::new(INTERPRETER, vec![endpoint.clone()], hold));
        let part = FaultPart {
            name: INTERPRETER.into(),
            action,
            at: None,
            permanent: false,
            ignored_by_model: false,
        };
        let mut faults = TrialFaults::default();
        faults.add(&LoadedPart::load(&runner.world, part)?, None);
        for seed in seeds.iter().take_while(|_| !pool.search.is_out_of_time()) {
            let (trace, _) = runner.run_trial_with(&runner.original_stack, &faults, *seed)?;
            if trace.fired() {
                let timeout_ms = observed_timeout_ms(&trace, index);
                return Ok(timeout_ms.map(|ms| ObservedTimeout { endpoint, ms, usual_ms }));
            }
        }
        Ok(None)
    })?;
    Ok(found.into_iter().flatten().collect())
}

/// Copies the parts, making each wait a choice between its own value and values around the timeouts.
/// Those values make the reply arrive just before a timeout, just after it, or just after twice its length.
pub fn vary<'a>(pool: &FaultPool<'a>, timeouts: &[ObservedTimeout]) -> Result<FaultPool<'a>> {
    let (runner, mut varied) = (pool.search.runner, pool.clone());
    for part in &mut varied.parts {
        let Some(mut layer) = waiting_spec(&part.part).cloned() else { continue };
        let hits = part.part.hits(&runner.target.endpoints);
        let around = |ObservedTimeout { ms, usual_ms, .. }: &ObservedTimeout| {
            // Real time needs a wider margin to fall on the intended side.
            let margin_ms = ms / if runner.target.has_virtual_time() { 100 } else { 5 } + 1;
            let edge_ms = ms.saturating_sub(*usual_ms);
            [edge_ms.saturating_sub(margin_ms), edge_ms + margin_ms, edge_ms + ms + margin_ms]
        };
        let values: BTreeSet<_> =
            timeouts.iter().filter(|timeout| hits.contains(&timeout.endpoint)).flat_map(around).collect();
        let steps = layer.with["steps"].as_array_mut().into_iter().flatten();
        for step in steps.filter(|step| waits(step) && !values.is_empty()) {
            let options = once(step["ms"].take()).chain(values.iter().map(|ms| json!(ms))).collect_vec();
            step["ms"] = json!({"one_of": options});
        }
        // If a new value exceeds a limit on specs, keep the spec as it was written.
        let changed = FaultPart { action: PartAction::Layer(layer), ..part.part.clone() };
        match LoadedPart::load(&runner.world, changed) {
            Ok(loaded) => *part = loaded,
            Err(error) if error.is::<InputError>() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(varied)
}
