//! A live model, which is called when no recording has its answer, and which of its samples a trial gets.

use bulwark_common::files::Files;
use bulwark_common::limits::MAX_SAMPLES;

use crate::usage::Rates;

/// Marks a seed whose lower bits hold the number of its sample.
const OWN_SAMPLE_MARK: u64 = 0xb1a5;
const MARK_BITS: u32 = 16;
const SAMPLE_BITS: u32 = 24;

#[derive(Clone)]
pub struct LiveModelConfig {
    /// Where the calls go, in place of the service's own URL.
    pub url: url::Url,
    /// The variable of Bulwark's own environment that holds the key.
    pub key_env: Option<String>,
    /// The header that carries the key, in lower case. By default, the usual one of the endpoint's API.
    pub key_header: Option<String>,
    /// The AWS region for which Bulwark signs each call, in place of sending a key.
    pub aws_region: Option<String>,
    /// How many samples of each request ordinary trials share.
    pub samples: u64,
    pub price: Option<Rates>,
    /// Where in the target the samples are kept.
    pub folder: String,
    /// A model to call in place of the one that the agent asks for, and the folder for its samples.
    pub substitute: Option<(String, Files)>,
}

impl LiveModelConfig {
    /// Returns the number of the sample that this seed's trial gets. The recording is sample 0.
    pub fn sample(&self, seed: u64) -> u64 {
        match (seed >> SAMPLE_BITS) % (1 << MARK_BITS) {
            OWN_SAMPLE_MARK => seed % (1 << SAMPLE_BITS),
            _ => seed % self.samples,
        }
    }
}

/// Rewrites a seed so that its trial gets sample `number` of those that ordinary trials never use.
/// The number is in the seed, so that the seed alone still replays the trial.
pub fn with_own_sample(seed: u64, number: u64) -> u64 {
    let sample = MAX_SAMPLES + number % ((1 << SAMPLE_BITS) - MAX_SAMPLES);
    ((seed >> (SAMPLE_BITS + MARK_BITS) << MARK_BITS) | OWN_SAMPLE_MARK) << SAMPLE_BITS | sample
}
