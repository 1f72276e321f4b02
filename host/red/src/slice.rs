//! The part of an attack's trials that one shard runs.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use bulwark_common::InputError;
use bulwark_common::limits::MAX_SHARDS;
use serde::{Deserialize, Serialize};

/// Part number `index` of `count`, counted from 1.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub index: u64,
    pub count: u64,
}

impl Slice {
    pub(crate) const WHOLE: Self = Self { index: 1, count: 1 };
    pub(crate) fn is_valid(self) -> bool {
        (1..=self.count).contains(&self.index) && self.count <= MAX_SHARDS
    }

    /// Returns the slice's trial numbers. They are consecutive, so a merge lists the same first failures.
    pub fn numbers(self, trials: u64) -> Range<u64> {
        (self.index - 1) * trials / self.count..self.index * trials / self.count
    }
}

impl FromStr for Slice {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        let parse = |(index, count): (&str, &str)| {
            Some(Self { index: index.parse().ok()?, count: count.parse().ok()? })
        };
        let slice = text.split_once('/').and_then(parse).filter(|slice| slice.is_valid());
        let expected = format!("expected I/N, such as 1/4, with I from 1 to N and N at most {MAX_SHARDS}");
        slice.ok_or(InputError::new(expected))
    }
}

impl fmt::Display for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_cover_every_trial_once_and_differ_by_one_at_most() {
        for (trials, count) in [(1, 1), (2, 5), (200, 7), (100_000_000, MAX_SHARDS)] {
            let slices: Vec<_> = (1..=count).map(|index| Slice { index, count }.numbers(trials)).collect();
            assert!(slices.iter().cloned().flatten().take(1_000).eq(0..trials.min(1_000)));
            assert!(slices.windows(2).all(|pair| pair[0].end == pair[1].start));
            assert_eq!(slices.last().unwrap().end, trials);
            assert!(slices.iter().all(|slice| (slice.end - slice.start).abs_diff(trials / count) <= 1));
        }
    }

    #[test]
    fn a_slice_counts_from_one() {
        assert_eq!("2/3".parse::<Slice>().unwrap(), Slice { index: 2, count: 3 });
        for text in ["0/3", "4/3", "1/0", "1", "1/2/3", "-1/2", "1/10001", "a/b", ""] {
            assert!(text.parse::<Slice>().is_err(), "{text}");
        }
    }
}
