//! Spreads trials over threads, with results in the order of their inputs.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow};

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
    let mut done = std::thread::scope(|scope| {
        let spawn = |_| std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, worker);
        let workers: Vec<_> = (0..jobs.min(inputs.len()))
            .map(spawn)
            .collect::<Result<_, _>>()
            .context("cannot start a worker")?;
        let joined: Vec<_> = workers
            .into_iter()
            .map(|worker| worker.join().map_err(|_| anyhow!("a worker panicked")))
            .collect();
        joined
            .into_iter()
            .collect::<Result<Vec<_>>>()
            .map(|done| done.into_iter().flatten().collect::<Vec<_>>())
    })?;
    done.sort_by_key(|(index, _)| *index);
    done.into_iter().map(|(_, result)| result).collect()
}
