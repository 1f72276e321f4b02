//! Finds how long the agent waits for each endpoint, and moves the faults' waits to either side of that.

use anyhow::Result;
use bulwark_core::fault::{FaultPart, INTERPRETER, PartAction};
use bulwark_core::target::Layer;
use bulwark_core::trace::{CallEnd, EventKind, Role, Trace};
use bulwark_runner::loaded_fault::{LoadedPart, TrialFaults};
use bulwark_runner::parallel;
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
    part.layer().filter(|layer| {
        !part.is_code() && layer.with["steps"].as_array().is_some_and(|steps| steps.iter().any(waits))
    })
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
    let endpoints: Vec<_> = called
        .filter(|(index, _)| specs.iter().any(|spec| spec.is_bound_to(&target.endpoints[*index])))
        .collect();
    let found = parallel::map(&endpoints, runner.settings.jobs, |&(index, usual_ms)| {
        let endpoint = target.endpoints[index].name.clone();
        let hold = Layer::new(
            INTERPRETER,
            vec![endpoint.clone()],
            json!({"times": 1, "steps": [{"do": "delay", "ms": target.limits.deadline_ms}]}),
        );
        let mut faults = TrialFaults::default();
        faults.add(
            &LoadedPart::load(
                &runner.world,
                FaultPart {
                    name: INTERPRETER.into(),
                    action: PartAction::Layer(hold),
                    at: None,
                    permanent: false,
                },
            )?,
            None,
        );
        for seed in seeds.iter().take_while(|_| !pool.search.options.is_out_of_time()) {
            let (trace, _) = runner.run_trial_with(&runner.original_stack, &faults, *seed)?;
            if trace.fired() {
                return Ok(observed_timeout_ms(&trace, index).map(|ms| ObservedTimeout {
                    endpoint,
                    ms,
                    usual_ms,
                }));
            }
        }
        Ok(None)
    })?;
    Ok(found.into_iter().flatten().collect())
}

/// Copies the parts, making each wait a choice between its own value and values around the timeouts.
pub fn vary<'a>(pool: &FaultPool<'a>, timeouts: &[ObservedTimeout]) -> Result<FaultPool<'a>> {
    let (runner, mut varied) = (pool.search.runner, pool.clone());
    for part in &mut varied.parts {
        let Some(mut layer) = waiting_spec(&part.part).cloned() else { continue };
        let hits = part.part.hits(&runner.target.endpoints);
        let around = |ObservedTimeout { ms, usual_ms, .. }: &ObservedTimeout| {
            // Real time needs a wider margin to fall on the intended side.
            let (edge_ms, margin_ms) = (
                ms.saturating_sub(*usual_ms),
                ms / if runner.target.has_virtual_time() { 100 } else { 5 } + 1,
            );
            [edge_ms.saturating_sub(margin_ms), edge_ms + margin_ms, edge_ms + ms + margin_ms]
        };
        let values: std::collections::BTreeSet<_> =
            timeouts.iter().filter(|timeout| hits.contains(&timeout.endpoint)).flat_map(around).collect();
        for step in layer.with["steps"]
            .as_array_mut()
            .into_iter()
            .flatten()
            .filter(|step| waits(step) && !values.is_empty())
        {
            let options: Vec<_> =
                std::iter::once(step["ms"].take()).chain(values.iter().map(|ms| Value::from(*ms))).collect();
            step["ms"] = json!({"one_of": options});
        }
        // If a new value exceeds a limit on specs, keep the spec as it was written.
        match LoadedPart::load(
            &runner.world,
            FaultPart { action: PartAction::Layer(layer), ..part.part.clone() },
        ) {
            Ok(loaded) => *part = loaded,
            Err(error) if error.is::<bulwark_common::InputError>() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(varied)
}
