//! Spreads trials over threads, with results in the order of their inputs.
//! It is not rayon, whose workers would start a second trial while the first waits for a compilation.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;

/// Each worker's stack size. Checks recurse over JSON, and a debug build's frames are large.
const STACK_BYTES: usize = 16 << 20;

/// Maps `work` over the inputs on `jobs` threads. If several fail, returns the earliest input's error.
pub fn map<I: Sync, T: Send>(
    inputs: &[I],
    jobs: usize,
    work: impl Fn(&I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let mut done = Vec::new();
        loop {
            let index = next.fetch_add(1, Relaxed);
            let Some(input) = inputs.get(index) else { return done };
            let result = work(input);
            if result.is_err() {
                next.store(inputs.len(), Relaxed);
            }
            done.push((index, result));
        }
    };
    let joined = std::thread::scope(|scope| {
        let spawn = |_| std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, worker);
        let workers: Vec<_> =
            (0..jobs.min(inputs.len())).map(spawn).try_collect().context("cannot start a worker")?;
        // Join them all before looking at any, since the scope panics if a panicked thread was not joined.
        anyhow::Ok(workers.into_iter().map(|worker| worker.join()).collect_vec())
    })?;
    let done: Vec<_> = joined.into_iter().try_collect().map_err(|_| anyhow!("a worker panicked"))?;
    done.into_iter().flatten().sorted_by_key(|(index, _)| *index).map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_keep_the_order_of_their_inputs() {
        let inputs = Vec::from_iter(0..500);
        assert_eq!(map(&inputs, 4, |number| Ok(*number)).unwrap(), inputs);
    }

    #[test]
    fn the_earliest_error_wins() {
        let work = |number: &u32| if *number < 7 { Ok(()) } else { Err(anyhow!("input {number}")) };
        assert_eq!(map(&Vec::from_iter(0..500), 4, work).unwrap_err().to_string(), "input 7");
    }

    #[test]
    fn a_panic_is_an_error() {
        let result: Result<Vec<()>> = map(&[1, 2], 2, |_| panic!("planted"));
        assert_eq!(result.unwrap_err().to_string(), "a worker panicked");
    }
}
