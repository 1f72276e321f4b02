//! What tokens cost. No list of prices is built in, since one would go stale without saying so.

use std::collections::BTreeMap;

use bulwark_core::InputError;
use serde::{Deserialize, Serialize};

use crate::variable;

pub const PRICES_VARIABLE: &str = "BULWARK_PRICES";
const MAX_PRICE: f64 = 1e6;

/// Dollars for a million tokens.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Price {
    pub input: f64,
    pub output: f64,
    /// Nobody said what the model costs.
    pub assumed: bool,
}

impl Price {
    /// That of a dear model, so that the cap errs towards stopping.
    pub const ASSUMED: Self = Self { input: 5.0, output: 25.0, assumed: true };

    pub fn set((input, output): (f64, f64)) -> Self {
        Self { input, output, assumed: false }
    }

    /// As the environment has it, under the first of the model's names that it lists.
    pub fn of(names: &[&str]) -> Result<Self, InputError> {
        Self::find(&variable(PRICES_VARIABLE).unwrap_or_default(), names)
    }

    fn find(list: &str, names: &[&str]) -> Result<Self, InputError> {
        let mut listed = BTreeMap::new();
        for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let number =
                |text: &str| text.trim().parse().ok().filter(|price| (0.0..=MAX_PRICE).contains(price));
            let parsed = entry.rsplit_once('=').and_then(|(name, both)| {
                let (input, output) = both.split_once('/')?;
                Some((name.trim(), Self::set((number(input)?, number(output)?))))
            });
            let (name, price) = parsed.ok_or_else(|| {
                InputError::new(format!("{PRICES_VARIABLE} holds `{entry}`, which is no price"))
                    .hint("write MODEL=IN/OUT in dollars for a million tokens, as in small=0/0,large=3/15")
            })?;
            listed.insert(name, price);
        }
        Ok(names.iter().chain(&["*"]).find_map(|name| listed.get(name).copied()).unwrap_or(Self::ASSUMED))
    }

    /// In millionths of a dollar, rounded up.
    pub fn microdollars(&self, [input, output]: [u64; 2]) -> i64 {
        (input as f64 * self.input + output as f64 * self.output).ceil() as i64
    }

    pub fn dollars(&self, tokens: [u64; 2]) -> f64 {
        self.microdollars(tokens) as f64 / 1e6
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_wins_over_the_star_and_a_slip_is_refused() {
        let prices = ["org/a:8b", "b"].map(|model| Price::find("org/a:8b = 3/15, *=0/0", &[model]).unwrap());
        assert_eq!(prices, [Price::set((3.0, 15.0)), Price::set((0.0, 0.0))]);
        assert_eq!(Price::find("a=1/2", &["b"]).unwrap(), Price::ASSUMED);
        assert_eq!(Price::find("0g:a=1/2,a=3/4", &["0g:a", "a"]).unwrap(), Price::set((1.0, 2.0)));
        assert!(["a=3", "a=-1/2", "a=NaN/1", "a"].iter().all(|list| Price::find(list, &["b"]).is_err()));
    }
}
