//! Recorded choices. Each draw has a key of its own, so a retry or a reordered call elsewhere cannot shift it.

use std::collections::BTreeMap;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use serde::Serialize;

use crate::seed::{Digest, Hasher};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Choice {
    pub chooser: String,
    /// Empty for a choice about the whole trial.
    pub endpoint: String,
    pub label: String,
    /// How many times the same chooser, endpoint and label were drawn before.
    pub occurrence: u64,
    pub options: usize,
    pub chosen: usize,
}

pub struct Choices {
    seed: u64,
    occurrences: BTreeMap<Digest, u64>,
    pub record: Vec<Choice>,
}

impl Choices {
    pub fn new(seed: u64) -> Self {
        Self { seed, occurrences: BTreeMap::new(), record: Vec::new() }
    }

    /// Picks an index in proportion to `weights`. `None` if they are no distribution.
    pub fn choose(&mut self, chooser: &str, endpoint: &str, label: &str, weights: &[f64]) -> Option<usize> {
        let total: f64 = weights.iter().sum();
        let last_possible = weights.iter().rposition(|weight| *weight > 0.0)?;
        if !total.is_finite() || weights.iter().any(|weight| *weight < 0.0) {
            return None;
        }
        let mut key = Hasher::default();
        key.number(self.seed).bytes(chooser).bytes(endpoint).bytes(label);
        let occurrence = *self.occurrences.entry(key.digest()).and_modify(|count| *count += 1).or_default();
        let bits = ChaCha8Rng::from_seed(key.number(occurrence).finish()).next_u64() >> 11;
        let mut point = bits as f64 / (1u64 << 53) as f64 * total;
        let passes_point = |weight: &f64| {
            point -= weight;
            point < 0.0
        };
        let chosen = weights.iter().position(passes_point).unwrap_or(last_possible);
        let (chooser, endpoint, label) = (chooser.into(), endpoint.into(), label.into());
        self.record.push(Choice { chooser, endpoint, label, occurrence, options: weights.len(), chosen });
        Some(chosen)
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
    fn weights_that_are_no_distribution_are_refused() {
        for weights in [&[][..], &[0.0], &[1.0, -0.5], &[1.0, f64::NAN], &[f64::INFINITY]] {
            assert_eq!(Choices::new(1).choose("a", "", "x", weights), None);
        }
    }
}
