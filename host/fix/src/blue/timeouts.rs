//! Chooses the timeouts of Blue's fixes. A recording does not show how long a healthy call may take, so
//! each timeout is a share of the spare time before the deadline, and longer ones are tried first.

use bulwark_common::http::Effect;
use bulwark_core::Target;
use bulwark_runner::{Profile, WeakLinkKind};

use super::fixer::FaultEvidence;

/// The shares of spare time to try, in order. The first leaves room for one timeout, the second for three.
pub const TIMEOUT_SHARES: [f64; 4] = [0.8, 0.25, 0.12, 0.06];
/// If the agent's own timeout is the problem, the last share is halved repeatedly, down to this limit.
const SHORTEST_HALVED_MS: u64 = 1_000;
/// The shortest timeout for a model call. A long answer takes this long: 6,000 tokens at 50 a second.
const MODEL_CALL_MS: u64 = 120_000;
const ROUNDING_MS: u64 = 50;

#[derive(Clone, Copy)]
pub struct Timeouts<'a> {
    pub target: &'a Target,
    pub profile: &'a Profile,
    pub share: f64,
}

impl<'a> Timeouts<'a> {
    /// Lists the sets of timeouts to try, longest first.
    pub fn all(target: &'a Target, profile: &'a Profile, evidence: &FaultEvidence) -> Vec<Self> {
        let of_share = |share| Self { target, profile, share };
        let gives_up = evidence.flaws().contains(&WeakLinkKind::GivesUpOnTimeout);
        let halved = (1..).map(|times| of_share(TIMEOUT_SHARES[TIMEOUT_SHARES.len() - 1] / 2f64.powi(times)));
        let halved = halved.take_while(|timeouts| gives_up && timeouts.spare_ms() >= SHORTEST_HALVED_MS);
        TIMEOUT_SHARES.map(of_share).into_iter().chain(halved).collect()
    }

    /// Returns this share of the time between the end of the slowest clean run and the deadline.
    pub fn spare_ms(&self) -> u64 {
        let run_ms = self.profile.slowest_run_ms;
        let spare_ms = self.target.limits.planned_deadline_ms(run_ms).saturating_sub(run_ms);
        (spare_ms as f64 * self.share) as u64 / ROUNDING_MS * ROUNDING_MS
    }

    pub fn timeout_ms(&self, index: usize) -> u64 {
        let endpoint = &self.target.endpoints[index];
        let least_ms = if endpoint.effect == Effect::Model { MODEL_CALL_MS } else { 0 };
        self.spare_ms().max(least_ms).max(self.profile.timeout_ms(index, endpoint.latency_ms))
    }

    /// Whether a call to this endpoint can time out and still leave time for a run before the deadline.
    pub fn fits_deadline(&self, index: usize) -> bool {
        self.timeout_ms(index) + self.profile.slowest_run_ms < self.target.limits.deadline_ms
    }
}

/// Explains that the deadline is too short for a timeout on a hanging model call, if that is the case.
pub fn why_no_timeout(target: &Target, profile: &Profile, evidence: &FaultEvidence) -> Option<String> {
    let timeouts = Timeouts { target, profile, share: TIMEOUT_SHARES[0] };
    let hangs = |name: &str| evidence.links_at(name).any(|link| link.flaw == WeakLinkKind::NoTimeout);
    let mut models =
        target.endpoints.iter().enumerate().filter(|(_, endpoint)| endpoint.effect == Effect::Model);
    let (index, model) =
        models.find(|(index, endpoint)| hangs(&endpoint.name) && !timeouts.fits_deadline(*index))?;
    let needed_ms = (timeouts.timeout_ms(index) + 2 * profile.slowest_run_ms).next_multiple_of(10_000);
    Some(format!(
        "A healthy call to `{}` can take {} s, and Blue sets no shorter timeout; raise limits.deadline_ms to {needed_ms} to leave room for one.",
        model.name,
        timeouts.timeout_ms(index) / 1_000
    ))
}
