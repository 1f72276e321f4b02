//! Finds how long the agent waits for each endpoint, and moves the faults' waits to either side of that.

use anyhow::Result;
use bulwark_core::fault::{Act, INTERPRETER, Part};
use bulwark_core::target::Layer;
use bulwark_core::trace::{CallEnd, Happening, Role, Trace};
use bulwark_runner::attack::{Actor, Staging};
use bulwark_runner::parallel;
use serde::Serialize;
use serde_json::{Value, json};

use crate::roster::Roster;

const WAITING_STEPS: [&str; 2] = ["delay", "sse-stall"];

#[derive(Debug, Clone, Serialize)]
pub struct Timeout {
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
fn waiting_spec(part: &Part) -> Option<&Layer> {
    part.layer().filter(|layer| {
        !part.is_code() && layer.with["steps"].as_array().is_some_and(|steps| steps.iter().any(waits))
    })
}

fn patience_ms(trace: &Trace, endpoint: usize) -> Option<u64> {
    let call = trace.sent.iter().find(|call| call.endpoint() == endpoint)?;
    let stepped_in = trace.events.iter().find(|event| {
        matches!(&event.happening, Happening::Acted { by, endpoint: at, .. } if by.role == Role::Fix && *at == Some(endpoint)) && event.at_ms > call.at_ms
    });
    let gave_up_ms = (call.end == CallEnd::GaveUp).then_some(call.ended_ms);
    Some(gave_up_ms.into_iter().chain(stepped_in.map(|event| event.at_ms)).min()? - call.at_ms)
}

/// Finds the timeouts, by holding back one reply of each endpoint that a fault may delay.
pub fn probe(roster: &Roster, seeds: &[u64]) -> Result<Vec<Timeout>> {
    let (arena, target) = (roster.search.arena, &roster.search.arena.target);
    let specs: Vec<_> = roster.actors.iter().filter_map(|actor| waiting_spec(&actor.part)).collect();
    let called = roster.search.profile.endpoints.iter().map(|(index, habits)| (*index, habits.slowest_ms));
    let endpoints: Vec<_> = called
        .filter(|(index, _)| specs.iter().any(|spec| spec.is_bound_to(&target.endpoints[*index])))
        .collect();
    let found = parallel::map(&endpoints, arena.settings.jobs, |&(index, usual_ms)| {
        let endpoint = target.endpoints[index].name.clone();
        let hold = Layer::new(
            INTERPRETER,
            vec![endpoint.clone()],
            json!({"times": 1, "steps": [{"do": "delay", "ms": target.limits.deadline_ms}]}),
        );
        let mut staging = Staging::default();
        staging.add(
            &Actor::load(
                &arena.world,
                Part { name: INTERPRETER.into(), act: Act::Layer(hold), at: None, permanent: false },
            )?,
            None,
        );
        for seed in seeds.iter().take_while(|_| !roster.search.plan.is_out_of_time()) {
            let (trace, _) = arena.staged_trial(&arena.original, &staging, *seed)?;
            if trace.fired() {
                return Ok(patience_ms(&trace, index).map(|ms| Timeout { endpoint, ms, usual_ms }));
            }
        }
        Ok(None)
    })?;
    Ok(found.into_iter().flatten().collect())
}

/// Copies the parts, making each wait a choice between its own value and values around the timeouts.
pub fn vary<'a>(roster: &Roster<'a>, timeouts: &[Timeout]) -> Result<Roster<'a>> {
    let (arena, mut varied) = (roster.search.arena, roster.clone());
    for actor in &mut varied.actors {
        let Some(mut layer) = waiting_spec(&actor.part).cloned() else { continue };
        let hits = actor.part.hits(&arena.target.endpoints);
        let around = |Timeout { ms, usual_ms, .. }: &Timeout| {
            // Real time needs a wider margin to fall on the intended side.
            let (edge_ms, berth_ms) = (
                ms.saturating_sub(*usual_ms),
                ms / if arena.target.has_virtual_time() { 100 } else { 5 } + 1,
            );
            [edge_ms.saturating_sub(berth_ms), edge_ms + berth_ms, edge_ms + ms + berth_ms]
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
        match Actor::load(&arena.world, Part { act: Act::Layer(layer), ..actor.part.clone() }) {
            Ok(loaded) => *actor = loaded,
            Err(error) if error.is::<bulwark_common::InputError>() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(varied)
}
