//! Intervals and exact tests. `tests/core/stats.rs` holds them to SciPy's values.

use statrs::distribution::{Beta, Binomial, ContinuousCDF, DiscreteCDF, Hypergeometric, Normal};

/// The significance level. Every test is one-sided at it, and every claim holds with confidence 1 − α.
pub const ALPHA: f64 = 0.05;

/// The chance that `gate` or `check` takes noise for a drop, over all its tests.
pub const GATE_ALPHA: f64 = 0.02;

/// The two-sided 95% Wilson interval of a pass rate.
pub fn wilson(passed: u64, trials: u64) -> [f64; 2] {
    if trials == 0 {
        return [0.0, 1.0];
    }
    let z = Normal::standard().inverse_cdf(1.0 - ALPHA / 2.0);
    let (rate, n) = (passed as f64 / trials as f64, trials as f64);
    let centre = rate + z * z / (2.0 * n);
    let spread = z * (rate * (1.0 - rate) / n + z * z / (4.0 * n * n)).sqrt();
    let scale = 1.0 + z * z / n;
    let lower = if passed == 0 { 0.0 } else { (centre - spread) / scale };
    [lower, if passed == trials { 1.0 } else { (centre + spread) / scale }]
}

/// The one-sided Clopper-Pearson lower bound of a pass rate, at confidence 1 − `alpha`.
pub fn lower_bound(passed: u64, trials: u64, alpha: f64) -> f64 {
    Beta::new(passed as f64, (trials - passed + 1) as f64).map_or(0.0, |beta| beta.inverse_cdf(alpha))
}

/// The fewest trials that, if all pass, put [`lower_bound`] at `slo` or above.
/// With no failure that bound is `alpha^(1/n)`.
pub fn trials_needed(slo: f64, alpha: f64) -> u64 {
    (alpha.ln() / slo.ln()).ceil().max(1.0) as u64
}

/// One-sided Fisher exact p-value that the first stack fails less often than the second, over `trials` each.
pub fn fisher(first_failed: u64, second_failed: u64, trials: u64) -> f64 {
    let failed = first_failed + second_failed;
    Hypergeometric::new(2 * trials, failed, trials).map_or(1.0, |table| table.cdf(first_failed).min(1.0))
}

/// One-sided exact McNemar p-value that pairs get worse more often than they get better.
pub fn mcnemar(worse: u64, better: u64) -> f64 {
    match worse {
        0 => 1.0,
        _ => Binomial::new(0.5, worse + better).expect("0.5 is a probability").sf(worse - 1),
    }
}

/// Holm's adjustment of p-values for the number of tests, in the order given.
pub fn holm(p_values: &[f64]) -> Vec<f64> {
    let mut order: Vec<usize> = (0..p_values.len()).collect();
    order.sort_by(|a, b| p_values[*a].total_cmp(&p_values[*b]));
    let mut adjusted = vec![1.0; p_values.len()];
    let mut floor = 0.0f64;
    for (rank, index) in order.into_iter().enumerate() {
        floor = floor.max(p_values[index] * (p_values.len() - rank) as f64).min(1.0);
        adjusted[index] = floor;
    }
    adjusted
}
