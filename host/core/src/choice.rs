//! Seeded random choices. Each draw has its own key, so a retry or a reordered call cannot shift another.
//!
//! # Steering
//!
//! A fault decides to fire with a draw labelled `fires`, and the host may overrule that draw: with another
//! rate, a list of chances, or a call to strike first. That one mechanism serves Red's aim, the swarm, the
//! exhaustive search, the shrinker and a finding's `at`, for specs and third-party components alike. None of
//! them knows what a fault does.
//!
//! `aim` puts the call to strike into a seed. `runner::aims` finds the calls, and `runner::schedule` makes
//! each trial's seed a pure function of its number, so that shards and the dashboard agree on it. A seed also
//! picks its trial's sample of a live model, as `live` describes, so a seed alone always replays its trial.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::seed::{Digest, Hasher};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::aim::Aim;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Choice {
    pub chooser: String,
    /// The endpoint that the choice is about. Empty for a choice about the whole trial.
    pub endpoint: String,
    pub label: String,
    /// How many times the same chooser, endpoint and label were drawn before.
    pub occurrence: u64,
    pub options: usize,
    pub chosen: usize,
    /// The indexes of the options whose weight is zero.
    #[serde(skip)]
    pub impossible: Vec<usize>,
}

/// The label of the draw by which a fault decides whether to strike.
pub const FIRES_LABEL: &str = "fires";

/// The label of the draw by which a spec with `one_endpoint` decides whether to pick an endpoint in advance.
pub const PICKS_ENDPOINT_LABEL: &str = "picks an endpoint";
const TASK_CHOOSER: &str = "target";

/// Returns the chooser name under which a fault's draws are keyed.
pub fn fault_chooser(name: &str) -> String {
    format!("fault {name}")
}

/// The option chosen for each parameter of a strike, by label. The first possible option needs no entry.
pub type Picks = BTreeMap<String, usize>;

/// One of a fault's chances to strike.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Site {
    /// `None` for a draw about the whole trial, or the task.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// Which of its chances there, from 1.
    pub chance: u64,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub picks: Picks,
}

/// How a search or an aimed seed overrules a fault's own rate.
#[derive(Debug, Clone)]
pub enum Steer {
    Rate(f64),
    /// The fault strikes at these sites and nowhere else.
    At(Vec<Site>),
    /// The fault strikes at the aimed call first, and at its own rate afterwards.
    Aim(Aim),
}

/// The override for each steered fault, by chooser name.
pub type Steering = BTreeMap<String, Steer>;

/// Makes and records all the random choices of one trial.
#[derive(Default)]
pub struct Choices {
    seed: u64,
    occurrences: BTreeMap<Digest, u64>,
    steering: Steering,
    /// The parameters of the latest strike of each steered fault that has struck.
    picks: BTreeMap<String, Picks>,
    /// The aimed faults that have reached the call they were aimed at.
    reached_aim: BTreeSet<String>,
    pub record: Vec<Choice>,
}

impl Choice {
    pub fn is_possible(&self, option: usize) -> bool {
        option < self.options && !self.impossible.contains(&option)
    }

    /// Whether this draw picked the trial's task.
    pub fn is_task_choice(&self) -> bool {
        self.chooser == TASK_CHOOSER && self.label == "task"
    }

    /// Returns the chance to strike that this draw decided, or `None` for any other kind of draw.
    pub fn site(&self) -> Option<Site> {
        let endpoint = Some(self.endpoint.clone()).filter(|endpoint| !endpoint.is_empty());
        let site = Site { endpoint, chance: self.occurrence + 1, picks: Picks::new() };
        (self.label == FIRES_LABEL && self.options == 2).then_some(site)
    }
}

fn draw(key: &Hasher, weights: &[f64]) -> usize {
    let bits = ChaCha8Rng::from_seed(key.finish()).next_u64() >> 11;
    let mut point = bits as f64 / (1u64 << 53) as f64 * weights.iter().sum::<f64>();
    let passes_point = |weight: &f64| {
        point -= weight;
        point < 0.0
    };
    let last_possible = || weights.iter().rposition(|weight| *weight > 0.0);
    weights.iter().position(passes_point).or_else(last_possible).unwrap_or_default()
}

/// Returns the option that leads a fault to its aim, or `None` where the fault should draw for itself.
fn steer_to(aim: &Aim, choice: &Choice, arrived: &mut BTreeSet<String>) -> Option<usize> {
    let Some(site) = choice.site() else {
        return (choice.label == PICKS_ENDPOINT_LABEL && aim.endpoint.is_some()).then_some(0);
    };
    let is_there = site.endpoint == aim.endpoint;
    if arrived.contains(&choice.chooser) || (is_there && aim.call == 0) {
        return None;
    }
    let has_arrived = is_there && site.chance == aim.call;
    if has_arrived {
        arrived.insert(choice.chooser.clone());
    }
    Some((has_arrived && choice.is_possible(1)).into())
}

impl Choices {
    pub fn new(seed: u64) -> Self {
        Self::steered(seed, Steering::new())
    }

    pub fn steered(seed: u64, steering: Steering) -> Self {
        Self { seed, steering, ..Self::default() }
    }

    /// Picks an index in proportion to `weights`. Returns `None` if they are not a valid distribution.
    pub fn choose(&mut self, chooser: &str, endpoint: &str, label: &str, weights: &[f64]) -> Option<usize> {
        let first_possible = weights.iter().position(|weight| *weight > 0.0)?;
        if !weights.iter().sum::<f64>().is_finite() || weights.iter().any(|weight| *weight < 0.0) {
            return None;
        }
        let mut key = Hasher::default();
        key.number(self.seed).bytes(chooser).bytes(endpoint).bytes(label);
        let occurrence = *self.occurrences.entry(key.digest()).and_modify(|count| *count += 1).or_default();
        key.number(occurrence);
        let mut choice = Choice {
            chooser: chooser.into(),
            endpoint: endpoint.into(),
            label: label.into(),
            occurrence,
            options: weights.len(),
            chosen: first_possible,
            impossible: (0..weights.len()).filter(|index| weights[*index] == 0.0).collect(),
        };
        choice.chosen = self.steer(&choice, &key, weights).unwrap_or_else(|| draw(&key, weights));
        self.record.push(choice);
        self.record.last().map(|choice| choice.chosen)
    }

    /// Picks which of the manifest's tasks the trial gets. Returns `None` if it lists none.
    pub fn task(&mut self, tasks: usize) -> Option<usize> {
        self.choose(TASK_CHOOSER, "", "task", &vec![1.0; tasks])
    }

    /// Returns the option that steering forces, if any. On entry `choice.chosen` is the first possible one.
    fn steer(&mut self, choice: &Choice, key: &Hasher, weights: &[f64]) -> Option<usize> {
        let strike = match (self.steering.get(&choice.chooser)?, choice.site()) {
            (Steer::Aim(aim), _) => return steer_to(aim, choice, &mut self.reached_aim),
            (steer, None) => {
                let Some(picks) = self.picks.get_mut(&choice.chooser) else { return Some(choice.chosen) };
                let fresh = || if let Steer::Rate(_) = steer { draw(key, weights) } else { choice.chosen };
                let picked = *picks.entry(choice.label.clone()).or_insert_with(fresh);
                return Some(if choice.is_possible(picked) { picked } else { choice.chosen });
            }
            _ if !choice.is_possible(1) => None,
            (Steer::Rate(rate), _) => (draw(key, &[1.0 - rate, *rate]) == 1).then(Picks::new),
            (Steer::At(sites), Some(here)) => {
                let is_here = |site: &&Site| site.endpoint == here.endpoint && site.chance == here.chance;
                sites.iter().find(is_here).map(|site| site.picks.clone())
            }
        };
        let Some(picks) = strike else { return Some(0) };
        self.picks.insert(choice.chooser.clone(), picks);
        Some(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_their_weights() {
        let mut choices = Choices::new(1);
        let mut counts = [0; 4];
        (0..20_000).for_each(|_| counts[choices.choose("a", "", "x", &[6.0, 0.0, 3.0, 1.0]).unwrap()] += 1);
        assert_eq!(counts[1], 0);
        for (count, expected) in [(counts[0], 12_000i32), (counts[2], 6_000), (counts[3], 2_000)] {
            assert!((count - expected).abs() < 250, "{counts:?}");
        }
    }

    #[test]
    fn a_draw_is_not_shifted_by_other_draws() {
        let weights = [1.0; 1000];
        let (mut quiet, mut busy) = (Choices::new(7), Choices::new(7));
        for _ in 0..20 {
            for (chooser, endpoint, label) in [("other", "e", "x"), ("a", "other", "x"), ("a", "e", "other")]
            {
                busy.choose(chooser, endpoint, label, &weights);
            }
            assert_eq!(quiet.choose("a", "e", "x", &weights), busy.choose("a", "e", "x", &weights));
        }
    }

    #[test]
    fn a_steered_fault_strikes_where_it_is_told_with_the_picks_that_it_is_given() {
        let site = |endpoint: &str| Site {
            endpoint: Some(endpoint.into()),
            chance: 2,
            picks: [("status".into(), 2)].into(),
        };
        let mut choices =
            Choices::steered(1, [("f".into(), Steer::At(vec![site("e"), site("never")]))].into());
        let mut fires = |endpoint, weights| {
            [(); 3].map(|()| choices.choose("f", endpoint, FIRES_LABEL, weights).unwrap())
        };
        assert_eq!(
            [fires("other", &[0.0, 1.0]), fires("e", &[1.0, 1e-9]), fires("never", &[1.0, 0.0])],
            [[0, 0, 0], [0, 1, 0], [0, 0, 0]]
        );
        assert_eq!(
            ["status", "body"].map(|label| choices.choose("f", "e", label, &[1.0; 3])),
            [Some(2), Some(0)]
        );
    }

    #[test]
    fn an_aimed_fault_waits_for_its_call_and_then_follows_its_rate() {
        let aim = Aim { endpoint: Some("e".into()), call: 2 };
        let mut choices = Choices::steered(1, [("f".into(), Steer::Aim(aim))].into());
        let (always, seldom) = ([0.0, 1.0], [1.0, 1e-9]);
        let draws = [("other", always), ("e", always), ("e", seldom), ("e", seldom), ("other", always)];
        assert_eq!(
            draws.map(|(endpoint, weights)| choices.choose("f", endpoint, FIRES_LABEL, &weights).unwrap()),
            [0, 0, 1, 0, 1]
        );
    }

    #[test]
    fn weights_that_are_no_distribution_are_refused() {
        for weights in [&[][..], &[0.0], &[1.0, -0.5], &[1.0, f64::NAN], &[f64::INFINITY]] {
            assert_eq!(Choices::new(1).choose("a", "", "x", weights), None);
        }
    }
}
