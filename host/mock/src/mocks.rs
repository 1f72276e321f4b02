//! All of a target's mocks, and which of them answers a request.

use std::collections::BTreeMap;

use bulwark_common::http::{Effect, Reply};
use bulwark_common::seed;
use bulwark_core::Target;
use bulwark_core::route::RoutedRequest;

use crate::answer::{Answer, TrialView};
use crate::ids::IdSource;
use crate::model::{ModelState, SimulatedModel};
use crate::service::{ServiceState, SimulatedService};

/// The least and the most that a reply takes, in percent of what its recording took.
const LATENCY_PERCENT: (u64, u64) = (70, 140);

/// Each map is keyed by the index of a service.
#[derive(Default)]
pub struct Mocks {
    models: BTreeMap<usize, SimulatedModel>,
    services: BTreeMap<usize, SimulatedService>,
}

#[derive(Default)]
pub struct MockState {
    models: BTreeMap<usize, ModelState>,
    services: BTreeMap<usize, ServiceState>,
    /// How many answers each endpoint has given.
    answers: BTreeMap<usize, u64>,
    ids_made: u64,
}

impl Mocks {
    pub fn learn(target: &Target) -> Self {
        let mut mocks = Self::default();
        for (index, service) in target.services.iter().enumerate().filter(|(_, service)| service.simulate) {
            let routed = service.cassette.iter().flat_map(|cassette| cassette.recordings().enumerate());
            let routed = routed.filter_map(|(number, recording)| {
                Some((number, recording, target.route(index, recording.request.clone()).ok()?))
            });
            let (of_model, others): (Vec<_>, Vec<_>) =
                routed.partition(|(.., routed)| target.endpoints[routed.endpoint].effect == Effect::Model);
            mocks.models.insert(index, SimulatedModel::learn(of_model));
            mocks.services.insert(index, SimulatedService::learn(target, index, others));
        }
        mocks
    }

    /// Answers a request to an endpoint that [is simulated](Target::is_simulated), or says why it cannot.
    pub fn answer(
        &self,
        state: &mut MockState,
        routed: &RoutedRequest,
        view: &mut TrialView,
    ) -> Result<Answer, String> {
        let (endpoint, service) = (&view.target.endpoints[routed.endpoint], routed.service);
        let ids = &mut IdSource { seed: view.seed, made: &mut state.ids_made };
        let mut answer = if endpoint.effect == Effect::Model {
            self.models[&service].answer(state.models.entry(service).or_default(), routed, view, ids)?
        } else {
            self.services[&service].answer(
                state.services.entry(service).or_default(),
                routed,
                view.target,
                ids,
            )?
        };
        let number = *state.answers.entry(routed.endpoint).and_modify(|count| *count += 1).or_default();
        vary_latency(
            &mut answer.reply,
            seed::derive(view.seed, &format!("latency {}", endpoint.name), number),
        );
        Ok(answer)
    }
}

fn vary_latency(reply: &mut Reply, random: u64) {
    let (least, most) = LATENCY_PERCENT;
    let percent = least + random % (most - least + 1);
    for wait_ms in reply.chunks.iter_mut().map(|(wait_ms, _)| wait_ms).chain([&mut reply.delay_ms]) {
        *wait_ms = (*wait_ms * percent + 50) / 100;
    }
}
