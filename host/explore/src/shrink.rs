//! Shrinks a failure to the fewest and simplest injections. It knows only their sites, not their faults.

use std::collections::BTreeSet;
use std::iter::once;

use anyhow::Result;
use bulwark_core::choice::Site;

use crate::pool::Injection;

/// The most trials to spend on shrinking one failure.
const MAX_TRIALS: usize = 2_000;

/// Returns the key to minimise: fewer injections first, then simpler parameters, then earlier chances.
fn size(injections: &[Injection]) -> (usize, usize, u64) {
    let sites = || injections.iter().filter_map(|injection| injection.site.as_ref());
    let picks = sites().flat_map(|site| site.picks.values()).sum();
    (injections.len(), picks, sites().map(|site| site.chance).sum())
}

fn edited(injection: &Injection, edit: impl FnOnce(&mut Site)) -> Injection {
    let mut injection = injection.clone();
    injection.site.as_mut().map(edit);
    injection
}

fn endpoint(injection: &Injection) -> Option<&String> {
    injection.site.as_ref()?.endpoint.as_ref()
}

/// Yields smaller lists of injections to try, the largest reductions first.
fn candidates(all: &[Injection]) -> impl Iterator<Item = Vec<Injection>> {
    let without =
        move |start: usize, count: usize| [&all[..start], &all[all.len().min(start + count)..]].concat();
    // Most failures have one cause, and it is often the last strike, however many retries led up to it.
    let alone = all.iter().rev().take(4).map(|injection| vec![edited(injection, |site| site.chance = 1)]);
    let counts =
        std::iter::successors(Some(all.len().max(1)), |count| (*count > 1).then(|| count.div_ceil(2)));
    let cuts =
        counts.flat_map(move |count| (0..all.len()).step_by(count).map(move |start| without(start, count)));
    // A strike causes a retry or hides a call from later faults, so removing it renumbers later chances.
    let renumbered = (0..all.len()).flat_map(move |gone| {
        let is_moved = move |index: usize| index > gone && endpoint(&all[index]) == endpoint(&all[gone]);
        let only = (gone + 1..all.len()).filter(move |index| is_moved(*index)).map(Some);
        once(None).chain(only).flat_map(move |only| {
            [-1, 1].map(move |shift| {
                let shifted = |site: &mut Site| site.chance = site.chance.saturating_add_signed(shift).max(1);
                let moved = |index: usize| match is_moved(index) && only.is_none_or(|only| only == index) {
                    true => edited(&all[index], shifted),
                    false => all[index].clone(),
                };
                (0..all.len()).filter(|index| *index != gone).map(moved).collect()
            })
        })
    });
    let edits: [fn(&mut Site); 3] =
        [|site| site.picks.clear(), |site| site.chance = 1, |site| site.chance = (site.chance - 1).max(1)];
    let plainer = (0..all.len()).flat_map(move |index| {
        edits.map(|edit| [&all[..index], &[edited(&all[index], edit)], &all[index + 1..]].concat())
    });
    alone.chain(cuts).chain(renumbered).chain(plainer)
}

/// Shrinks `failure`. `fails` runs a trial, and returns any failure with the injections that struck in it.
pub fn shrink<F>(
    mut failure: F,
    injections: impl Fn(&F) -> &[Injection],
    mut fails: impl FnMut(&[Injection]) -> Result<Option<F>>,
) -> Result<F> {
    let mut tried = BTreeSet::new();
    'again: loop {
        let current = injections(&failure).to_vec();
        for candidate in candidates(&current).filter(|candidate| size(candidate) < size(&current)) {
            if tried.len() == MAX_TRIALS || !tried.insert(candidate.clone()) {
                continue;
            }
            let is_smaller = |other: &F| size(injections(other)) < size(&current);
            if let Some(better) = fails(&candidate)?.filter(is_smaller) {
                failure = better;
                continue 'again;
            }
        }
        return Ok(failure);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const FAULTS: usize = 4;

    /// An agent that calls three endpoints in turn, and retries each until no fault strikes. As in a trial,
    /// a fault counts only the calls that reach it. Returns what struck.
    fn simulate(ordered: &[Injection]) -> Vec<Injection> {
        let mut struck = Vec::new();
        for name in ["a", "b", "c"] {
            let mut chances = [0; FAULTS];
            let mut call = || {
                (0..FAULTS).find_map(|part| {
                    chances[part] += 1;
                    let is_here =
                        |site: &Site| site.endpoint.as_deref() == Some(name) && site.chance == chances[part];
                    ordered.iter().find(|injection| {
                        injection.part == part && injection.site.as_ref().is_some_and(is_here)
                    })
                })
            };
            while let Some(injection) = call() {
                struck.push(injection.clone());
            }
        }
        struck
    }

    fn kind(injection: &Injection) -> (usize, String) {
        (injection.part, endpoint(injection).unwrap().clone())
    }

    fn any_injection() -> impl Strategy<Value = Injection> {
        (0..FAULTS, "[abc]", 1u64..4, 0usize..3).prop_map(|(part, endpoint, chance, pick)| Injection {
            part,
            site: Some(Site { endpoint: Some(endpoint), chance, picks: [("status".into(), pick)].into() }),
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// The bug needs some of the strikes, in their order. The rest is noise, which also moves their chances.
        #[test]
        fn a_failure_shrinks_to_exactly_the_strikes_that_it_needs(
            ordered in prop::collection::vec(any_injection(), 0..24),
            wanted in prop::collection::vec(any::<prop::sample::Index>(), 0..4),
        ) {
            let struck = simulate(&ordered);
            let places: BTreeSet<_> = wanted.iter().filter(|_| !struck.is_empty()).map(|index| index.index(struck.len())).collect();
            let needed: Vec<_> = places.iter().map(|place| kind(&struck[*place])).collect();
            let fails = |ordered: &[Injection]| {
                let struck = simulate(ordered);
                let mut rest = struck.iter().map(kind);
                Ok(needed.iter().all(|need| rest.any(|found| found == *need)).then_some(struck))
            };
            let shrunk = shrink(struck, |struck| struck, fails).unwrap();
            prop_assert_eq!(shrunk.iter().map(kind).collect::<Vec<_>>(), needed.clone());
            prop_assert_eq!(size(&shrunk).1, 0);
        }
    }
}
