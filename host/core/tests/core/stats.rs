//! The expected values are SciPy 1.17.1's, from the call named in each test.

use bulwark_core::stats::*;

#[track_caller]
fn assert_close(ours: f64, scipy: f64) {
    assert!((ours - scipy).abs() <= 1e-8 * scipy.abs(), "{ours} against SciPy's {scipy}");
}

/// `binomtest(k, n).proportion_ci(method="wilson")`
#[test]
fn wilson_intervals() {
    for (passed, trials, low, high) in [
        (119, 200, 0.525797100813387, 0.6606222871749323),
        (0, 20, 0.0, 0.16112515805281935),
        (20, 20, 0.8388748419471808, 1.0),
        (1, 3, 0.06149194472039626, 0.7923403991979523),
        (1212, 2000, 0.5844013923106882, 0.6271921936656862),
        (999999, 1000000, 0.9999943350881957, 0.9999998234754233),
    ] {
        assert_close(wilson(passed, trials)[0], low);
        assert_close(wilson(passed, trials)[1], high);
    }
}

/// `binomtest(k, n, alternative="greater").proportion_ci(1 - alpha, method="exact").low`
#[test]
fn clopper_pearson_bounds() {
    for (passed, trials, alpha, low) in [
        (299, 299, 0.05, 0.990030853207042),
        (298, 298, 0.05, 0.9899975675622699),
        (368, 368, 0.025, 0.9900259451730189),
        (293, 299, 0.05, 0.960779486593692),
        (1, 10, 0.05, 0.005116196892304599),
        (0, 10, 0.05, 0.0),
        (29956, 29956, 0.05, 0.9999000005849701),
    ] {
        assert_close(lower_bound(passed, trials, alpha), low);
    }
}

/// `fisher_exact([[n - a, a], [n - b, b]], alternative="greater").pvalue`
#[test]
fn fisher_exact_tests() {
    for (first_failed, second_failed, trials, p) in [
        (0, 4, 299, 0.06187238714581309),
        (0, 5, 299, 0.030727869037062056),
        (0, 0, 299, 1.0),
        (0, 120, 299, 2.1228817474462277e-43),
        (3, 9, 29, 0.05133718005785002),
        (9, 3, 29, 0.9896978525611263),
        (0, 5, 50000, 0.03124687501562656),
        (0, 20, 20, 7.254444551924844e-12),
    ] {
        assert_close(fisher(first_failed, second_failed, trials), p);
    }
}

/// `binomtest(b, b + c, alternative="greater").pvalue`
#[test]
fn mcnemar_exact_tests() {
    for (worse, better, p) in [
        (4, 0, 0.0625),
        (5, 0, 0.03125),
        (0, 7, 1.0),
        (12, 4, 0.0384063720703125),
        (60, 41, 0.03637850343876212),
        (299, 0, 9.818186930595453e-91),
    ] {
        assert_close(mcnemar(worse, better), p);
    }
}

#[test]
fn holm_steps_down_and_never_falls() {
    for (ours, expected) in
        holm(&[0.01, 0.04, 0.03, 0.005, 0.9]).into_iter().zip([0.04, 0.09, 0.09, 0.025, 0.9])
    {
        assert_close(ours, expected);
    }
}

#[test]
fn trial_counts_are_the_fewest_that_reach_the_bound() {
    for (slo, alpha, trials) in
        [(0.99, 0.05, 299), (0.99, 0.025, 368), (0.9, 0.05, 29), (0.9999, 0.05, 29_956)]
    {
        assert_eq!(trials_needed(slo, alpha), trials);
        assert!(lower_bound(trials, trials, alpha) >= slo);
        assert!(lower_bound(trials - 1, trials - 1, alpha) < slo);
    }
}
