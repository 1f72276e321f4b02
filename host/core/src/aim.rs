//! Seeds that tell a fault which call to strike. The call is in the seed, so the seed alone replays it.
//!
//! From its lowest bit, an aimed seed holds a random draw, the call's number, and a checksum over those and
//! the names of the fault and endpoint. Any other seed fails the checksum, and the fault keeps its own rate.

use bulwark_common::limits::MAX_AIMED_CALLS;
use bulwark_common::seed::{self, Hasher};
use serde::{Deserialize, Serialize};

use crate::live::with_own_sample;

const RANDOM_BITS: u32 = 28;
/// The random bits that a draw keeps when it has its own sample. The sample's number takes the others.
const SALT_BITS: u32 = 10;
const OWN_SAMPLE_FLAG: u64 = 1 << RANDOM_BITS;
const CALL_SHIFT: u32 = RANDOM_BITS + 1;
const CHECKSUM_SHIFT: u32 = CALL_SHIFT + (MAX_AIMED_CALLS + 1).ilog2();

/// The call at which a fault strikes first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Aim {
    /// The endpoint to strike, or `None` for a fault that decides once for the whole trial.
    pub endpoint: Option<String>,
    /// Which eligible call to strike there, from 1. With 0, the fault strikes that endpoint at its own rate.
    pub call: u64,
}

/// The random part of an aimed seed. It decides the task, the fixtures and the model's sample.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct AimedDraw(u64);

impl AimedDraw {
    /// Makes a draw. `own_sample` numbers a sample of the live model that no other trial of the fault gets.
    pub fn new(random: u64, own_sample: Option<u64>) -> Self {
        let Some(sample) = own_sample else { return Self(random % OWN_SAMPLE_FLAG) };
        Self(OWN_SAMPLE_FLAG | (((sample << SALT_BITS) | (random % (1 << SALT_BITS))) % OWN_SAMPLE_FLAG))
    }

    /// Returns the seed without an aim. Until the strike, the aimed trial matches that seed's clean trial.
    pub fn unaimed_seed(self) -> u64 {
        let seed = seed::derive(self.0, "aimed", 0);
        match self.0 & OWN_SAMPLE_FLAG {
            0 => seed,
            _ => with_own_sample(seed, (self.0 % OWN_SAMPLE_FLAG) >> SALT_BITS),
        }
    }
}

impl Aim {
    /// Builds the seed that aims `fault` at this call.
    pub fn seed(&self, fault: &str, draw: AimedDraw) -> u64 {
        let endpoint = self.endpoint.as_deref().unwrap_or_default();
        let checksum =
            Hasher::default().number(draw.0).number(self.call).bytes(fault).bytes(endpoint).digest();
        (checksum.short() >> CHECKSUM_SHIFT << CHECKSUM_SHIFT) | (self.call << CALL_SHIFT) | draw.0
    }

    /// Decodes the aim that a seed holds for this fault, at one of these endpoints or at the whole trial.
    pub fn from_seed(seed: u64, fault: &str, endpoints: &[String]) -> Option<(Self, AimedDraw)> {
        let (draw, call) = (AimedDraw(seed % (1 << CALL_SHIFT)), (seed >> CALL_SHIFT) & MAX_AIMED_CALLS);
        let places = endpoints.iter().cloned().map(Some).chain([None]);
        let aim = places.map(|endpoint| Self { endpoint, call }).find(|aim| aim.seed(fault, draw) == seed)?;
        Some((aim, draw))
    }
}

#[cfg(test)]
mod tests {
    use bulwark_common::seed::MAX_SEED;

    use super::*;

    #[test]
    fn an_aimed_seed_gives_back_its_aim_and_an_ordinary_one_gives_none() {
        let endpoints = ["order", "refund"].map(String::from);
        for number in 0..2_000 {
            let random = seed::derive(1, "test", number);
            let aim = Aim { endpoint: endpoints.get(number as usize % 3).cloned(), call: number % 128 };
            let draw = AimedDraw::new(random, (number % 2 == 0).then_some(number));
            let seed = aim.seed("slow", draw);
            assert!(seed <= MAX_SEED);
            assert_eq!(Aim::from_seed(seed, "slow", &endpoints), Some((aim, draw)));
            assert_eq!(Aim::from_seed(random, "slow", &endpoints), None);
        }
    }

    #[test]
    fn a_draw_keeps_the_number_of_its_own_sample() {
        let sample_bits = |seed: u64| seed % (1 << 40);
        let plain = AimedDraw::new(987_654_321, Some(41_000)).unaimed_seed();
        assert_eq!(sample_bits(plain), sample_bits(with_own_sample(0, 41_000)));
    }
}
