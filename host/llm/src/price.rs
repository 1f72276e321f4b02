//! Reads model prices from the environment. None are built in, since a list would silently go stale.

use std::collections::BTreeMap;

use bulwark_common::{InputError, env};
use bulwark_core::usage::Rates;
use serde::{Deserialize, Serialize};

const PRICES_VARIABLE: &str = "BULWARK_PRICES";
const MAX_PRICE: f64 = 1e6;

/// What a model costs, in dollars for a million tokens.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Price {
    #[serde(flatten)]
    pub rates: Rates,
    /// Whether the price is a guess, because the user set none.
    pub assumed: bool,
}

/// Parses `MODEL=IN/OUT`, which the prices of reading from a cache and of writing to one may follow.
fn parse_entry(entry: &str) -> Option<(&str, Rates)> {
    let (name, prices) = entry.rsplit_once('=')?;
    let number = |text: &str| text.trim().parse().ok().filter(|price| (0.0..=MAX_PRICE).contains(price));
    let prices: Vec<f64> = prices.split('/').map(number).collect::<Option<_>>()?;
    let (cached, cache_write) = (prices.get(2).copied(), prices.get(3).copied());
    let rates = Rates { input: prices[0], output: *prices.get(1)?, cached, cache_write };
    (prices.len() <= 4).then_some((name.trim(), rates))
}

impl Price {
    /// The price used when none is set. It is high, so that the cap errs towards stopping.
    pub const ASSUMED: Self = Self { rates: Rates::new(5.0, 25.0), assumed: true };

    pub fn known(rates: Rates) -> Self {
        Self { rates, assumed: false }
    }

    /// Looks up the first of these names that `BULWARK_PRICES` lists, then `*`, or else assumes a price.
    pub fn from_env(names: &[&str]) -> Result<Self, InputError> {
        Self::from_list(&env::var(PRICES_VARIABLE).unwrap_or_default(), names)
    }

    fn from_list(list: &str, names: &[&str]) -> Result<Self, InputError> {
        let mut listed = BTreeMap::new();
        for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (name, rates) = parse_entry(entry).ok_or_else(|| {
                InputError::new(format!("{PRICES_VARIABLE} holds `{entry}`, which is not a price"))
                    .hint("write MODEL=IN/OUT or MODEL=IN/OUT/CACHED, in dollars for a million tokens, as in small=0/0,large=3/15/0.3")
            })?;
            listed.insert(name, Self::known(rates));
        }
        Ok(names.iter().chain(&["*"]).find_map(|name| listed.get(name).copied()).unwrap_or(Self::ASSUMED))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_wins_over_the_star_and_a_slip_is_refused() {
        let prices =
            ["org/a:8b", "b"].map(|model| Price::from_list("org/a:8b = 3/15, *=0/0", &[model]).unwrap());
        assert_eq!(prices, [Price::known(Rates::new(3.0, 15.0)), Price::known(Rates::new(0.0, 0.0))]);
        assert_eq!(Price::from_list("a=1/2", &["b"]).unwrap(), Price::ASSUMED);
        assert_eq!(
            Price::from_list("0g:a=1/2,a=3/4", &["0g:a", "a"]).unwrap(),
            Price::known(Rates::new(1.0, 2.0))
        );
        let rates = Price::from_list("a=2/10/0.1/2.5", &["a"]).unwrap().rates;
        assert_eq!((rates.cached, rates.cache_write), (Some(0.1), Some(2.5)));
        assert!(
            ["a=1/2/3/4/5", "a=3", "a=-1/2", "a=NaN/1", "a"].iter().all(|list| Price::from_list(
                list,
                &["b"]
            )
            .is_err())
        );
    }
}
