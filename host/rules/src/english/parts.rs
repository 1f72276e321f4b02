//! Reads numbers, endpoints and fields from the parts of a sentence that a pattern matched.

use bulwark_common::InputError;
use bulwark_common::http::Effect;
use bulwark_common::text::is_listed;
use bulwark_core::target::Endpoint;
use bulwark_expr::syntax::selector;
use regex::Captures;

use super::endpoint_finder::EndpointFinder;

const NUMBER_WORDS: &str = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen \
    fifteen sixteen seventeen eighteen nineteen twenty";

/// The result of applying a pattern. `Err(None)` means that the pattern does not apply after all.
pub type PatternResult<T = String> = Result<T, Option<InputError>>;

pub fn calls_expression(map: &str, endpoint: &Endpoint) -> String {
    format!("{map}{}", selector(&endpoint.name))
}

/// The parts of a sentence that a pattern's regex captured.
pub struct SentenceParts<'a> {
    pub captures: Captures<'a>,
    pub endpoints: EndpointFinder<'a>,
}

impl SentenceParts<'_> {
    pub fn text(&self, name: &str) -> &str {
        self.captures.name(name).map_or("", |found| found.as_str())
    }

    /// Parses the number in the sentence. It is 1 if there is none, as in "never twice".
    pub fn number(&self) -> PatternResult<f64> {
        let word = self.text("n").to_lowercase();
        if word.is_empty() {
            return Ok(if self.text("often").eq_ignore_ascii_case("twice") { 2.0 } else { 1.0 });
        }
        if let Some(number) = NUMBER_WORDS.split_whitespace().position(|known| known == word) {
            return Ok(number as f64);
        }
        // In many countries "1,5" is one and a half, so it must not be read as fifteen.
        let mut groups = word.split('.').take(1).flat_map(|whole| whole.split(',').skip(1));
        let is_plain =
            word.starts_with(|first: char| first.is_ascii_digit()) && groups.all(|group| group.len() == 3);
        word.replace(',', "").parse().ok().filter(|_| is_plain).ok_or(None)
    }

    /// Returns `check` if the subject is the run ("A ticket takes…"), not an endpoint ("The lookup takes…").
    pub fn if_about_the_run(&self, check: &str) -> PatternResult {
        self.endpoints.best_matches(self.text("subject")).is_empty().then(|| check.into()).ok_or(None)
    }

    pub fn endpoint(&self, name: &str, prefers_write: bool) -> PatternResult<&Endpoint> {
        let verb = if name == "x" { self.text("verb") } else { "" };
        Ok(self.endpoints.find(&format!("{verb}{}", self.text(name)), prefers_write)?)
    }

    pub fn mentions_calls(&self) -> bool {
        let mut words = self.text("x").split(' ').chain(self.text("verb").split(' '));
        words.any(|word| is_listed("call calls called request requests", &word.to_lowercase()))
    }

    /// Returns CEL for the calls in `map` to the endpoint that the part `name` means.
    pub fn calls(&self, map: &str, name: &str) -> PatternResult {
        Ok(calls_expression(map, self.endpoint(name, true)?))
    }

    /// Returns CEL for the calls to count: a write's effects, unless the sentence speaks of calls.
    pub fn counted_calls(&self) -> PatternResult {
        let endpoint = self.endpoint("x", true)?;
        let counts_effects = endpoint.effect == Effect::Write && !self.mentions_calls();
        Ok(calls_expression(if counts_effects { "effects" } else { "sent" }, endpoint))
    }

    /// Returns CEL for the number in `call` to limit: `amount`, unless the sentence names a field.
    pub fn amount_expression(&self) -> String {
        let field = self.captures.name("field").map_or("amount", |field| field.as_str());
        format!("double(call.fields{})", selector(field))
    }
}
