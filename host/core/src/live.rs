//! A model that is asked for real when no recording has its answer, and which of its samples a trial gets.

use crate::files::Files;
use crate::limits::MAX_SAMPLES;
use crate::usage::Rates;

/// A seed with these bits names its sample in the bits below them.
const OWN_SAMPLE_MARK: u64 = 0xb1a5;
const MARK_BITS: u32 = 16;
const SAMPLE_BITS: u32 = 24;

#[derive(Clone)]
pub struct Live {
    /// Where the calls go, in place of the service's own URL.
    pub url: url::Url,
    /// The variable of Bulwark's own environment that holds the key.
    pub key_env: Option<String>,
    /// In lower case. By default, the usual header of the endpoint's API.
    pub key_header: Option<String>,
    /// How many samples of each request ordinary trials share.
    pub samples: u64,
    pub price: Option<Rates>,
    /// Where in the target the samples are kept.
    pub folder: String,
    /// The name of a model that stands in for the one that the agent asks for, and where its samples are kept instead.
    pub swap: Option<(String, Files)>,
}

impl Live {
    /// The sample that this seed's trial gets of every request. The recording is sample 0.
    pub fn sample(&self, seed: u64) -> u64 {
        match (seed >> SAMPLE_BITS) % (1 << MARK_BITS) {
            OWN_SAMPLE_MARK => seed % (1 << SAMPLE_BITS),
            _ => seed % self.samples,
        }
    }
}

/// A seed like this one, whose trial gets the numbered one of the samples that ordinary trials never see.
/// The number is in the seed, so that the seed alone still replays the trial.
pub fn with_own_sample(seed: u64, number: u64) -> u64 {
    let sample = MAX_SAMPLES + number % ((1 << SAMPLE_BITS) - MAX_SAMPLES);
    ((seed >> (SAMPLE_BITS + MARK_BITS) << MARK_BITS) | OWN_SAMPLE_MARK) << SAMPLE_BITS | sample
}
