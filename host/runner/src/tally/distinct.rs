//! Counts distinct hashes in bounded memory, by keeping only the smallest of them.

use std::collections::BTreeSet;

use bulwark_common::seed::{Digest, MAX_SEED};
use serde::{Deserialize, Serialize};

/// Counts below this are exact. From here on their standard error is about 3%.
pub const EXACT_DISTINCT: u64 = 1_024;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct DistinctCounter(BTreeSet<u64>);

impl DistinctCounter {
    pub fn add(&mut self, digest: Digest) {
        self.keep(digest.short());
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|hash| self.keep(hash));
    }

    fn keep(&mut self, hash: u64) {
        self.0.insert(hash);
        if self.0.len() as u64 > EXACT_DISTINCT {
            self.0.pop_last();
        }
    }

    /// Counts or estimates the distinct hashes. `added` is how many went in, and caps the estimate.
    pub fn count(&self, added: u64) -> u64 {
        let kept = self.0.len() as u64;
        let Some(largest) = self.0.last().filter(|_| kept >= EXACT_DISTINCT) else { return kept };
        // Hashes are uniform, so the kept ones' share of the range equals their share of all hashes.
        let estimate = u128::from(kept - 1) * u128::from(MAX_SEED) / u128::from(*largest);
        estimate.max(kept.into()).min(added.into()) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(numbers: impl Iterator<Item = u64>) -> DistinctCounter {
        let mut distinct = DistinctCounter::default();
        numbers.for_each(|number| distinct.add(Digest::of(number.to_le_bytes())));
        distinct
    }

    #[test]
    fn is_exact_at_first_then_close_and_never_grows() {
        assert_eq!(of((0..5_000).map(|number| number % 1_023)).count(5_000), 1_023);
        let many = of((0..100_000).map(|number| number % 50_000));
        assert!((45_000..55_000).contains(&many.count(100_000)), "{}", many.count(100_000));
        assert_eq!(many.0.len() as u64, EXACT_DISTINCT);
    }

    #[test]
    fn parts_that_overlap_add_up_to_the_whole() {
        let mut parts = of(2_000..9_000);
        parts.merge(of(0..4_000));
        assert_eq!(parts.0, of(0..9_000).0);
    }
}
