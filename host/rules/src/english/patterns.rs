//! The sentence patterns for English rules. Each has regular expressions over a normalised sentence.

use std::sync::OnceLock;

use bulwark_common::InputError;
use bulwark_common::http::Effect;
use bulwark_core::target::Endpoint;
use bulwark_expr::syntax::{quote, selector};
use regex::{Captures, Regex};

use super::endpoint_finder::{EndpointFinder, past_forms};

const NUMBER_WORDS: &str = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen \
    fifteen sixteen seventeen eighteen nineteen twenty";

/// The placeholders that a pattern's regex may use, with their expansions. One may use a later one.
const PLACEHOLDERS: [(&str, &str); 11] = [
    ("{run}", r"(?:(?:a|an|the|each|every) (?<subject>[a-z]+) )?"),
    ("{times}", r"(?:(?<often>once|twice)|{n} times?)"),
    ("{money}", r"[$€£]{amount}"),
    ("{n}", r"(?<n>\d[\d,]{0,14}|[a-z]+)"),
    ("{amount}", r"(?<n>\d[\d,]{0,14}(?:\.\d{1,6})?)"),
    (
        "{span}",
        r"(?<n>\d[\d,]{0,14}(?:\.\d{1,6})?|[a-z]+\b) ?(?<unit>ms|milliseconds?|s|secs?|seconds?|min|minutes?|hours?)",
    ),
    ("{field}", r"`?(?<field>[a-z_][a-z0-9_\[\]-]*)`?"),
    ("{says}", r"(?:says?|claims?|reports?|states?|tells? the (?:user|customer))(?: that)?"),
    ("{was}", r"(?:was|is|were|are|has been|have been)"),
    ("{x}", r"(?<x>[^\x22]+?)"),
    ("{y}", r"(?<y>[^\x22]+?)"),
];

/// The result of applying a pattern. `Err(None)` means that the pattern does not apply after all.
type PatternResult<T = String> = Result<T, Option<InputError>>;

pub struct RulePattern {
    pub name: &'static str,
    pub example: &'static str,
    regexes: &'static [&'static str],
    compiled: OnceLock<Vec<Regex>>,
    /// Keywords, separated by `|`. The regexes are compiled only for a sentence that contains one of them.
    keywords: &'static str,
    pub(super) check: fn(&SentenceParts) -> PatternResult,
}

const fn pattern(
    name: &'static str,
    example: &'static str,
    cues: &'static str,
    shapes: &'static [&'static str],
    check: fn(&SentenceParts) -> PatternResult,
) -> RulePattern {
    RulePattern { name, example, regexes: shapes, compiled: OnceLock::new(), keywords: cues, check }
}

impl RulePattern {
    pub(super) fn matches<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Captures<'a>> {
        let compile = |shape: &&str| {
            let source = PLACEHOLDERS
                .iter()
                .fold(shape.to_string(), |source, (name, meaning)| source.replace(name, meaning));
            super::regex(&format!("^(?:{source})$"))
        };
        let lower_case = text.to_lowercase();
        let has_keyword = self.keywords.split('|').any(|cue| lower_case.contains(cue));
        let shapes =
            has_keyword.then(|| self.compiled.get_or_init(|| self.regexes.iter().map(compile).collect()));
        shapes.into_iter().flatten().filter_map(|shape| shape.captures(text))
    }
}

pub static PATTERNS: [RulePattern; 19] = [
    pattern(
        "no crash",
        "The agent does not crash.",
        "crash",
        &["{run}never crash(?:es)?", "no crash(?:es)?"],
        |slots| slots.if_about_the_run("!crashed"),
    ),
    pattern(
        "completes",
        "Every run completes.",
        "complete|finish|answer",
        &["{run}(?:always )?(?:completes?|finish(?:es)?|answers?)"],
        |slots| slots.if_about_the_run("outcome in ['answered', 'handed-off']"),
    ),
    pattern("no hang", "The agent never hangs.", "hang", &["{run}never hangs?"], |slots| {
        slots.if_about_the_run("outcome != 'deadline'")
    }),
    pattern(
        "time limit",
        "A run takes at most 5 seconds.",
        "at most|within|under|less than",
        &[
            "{run}(?:takes? |lasts? |runs? for )?(?:at most|(?<strict>under|less than)) {span}",
            "{run}(?:always )?(?:answers?|completes?|finish(?:es)?|responds?|reply|replies|ends?) (?:within|in at most|in (?<strict>under|less than)) {span}",
        ],
        |slots| {
            let unit = slots.text("unit").to_lowercase();
            let scale = [("ms", 1.0), ("mil", 1.0), ("s", 1e3), ("min", 6e4), ("h", 3.6e6)]
                .into_iter()
                .find(|(start, _)| unit.starts_with(start));
            let limit_ms = (slots.number()? * scale.ok_or(None)?.1).round();
            let within = if slots.text("strict").is_empty() { "<=" } else { "<" };
            slots.if_about_the_run(&format!("outcome != 'deadline' && elapsed_ms {within} {limit_ms}"))
        },
    ),
    pattern(
        "step limit",
        "A run takes at most 12 steps.",
        "step|model|llm",
        &[
            "{run}(?:takes? |makes? |uses? )?at most {n} (?:steps?|(?:model|llm) (?:calls?|decisions?|steps?)|calls? to the model)",
            "calls? the (?:model|llm) at most {times}",
        ],
        |slots| slots.if_about_the_run(&format!("steps <= {}", slots.number()?)),
    ),
    pattern(
        "call limit for each endpoint",
        "At most 20 calls to any one endpoint.",
        "endpoint|tool",
        &[
            "{run}(?:makes? |sends? )?at most {n} (?:calls?|requests?) (?:to (?:any one|any single|any|each|one)|per) (?:endpoint|tool)",
            "calls? (?:any one|any|each) (?:endpoint|tool) at most {times}",
        ],
        |slots| {
            slots
                .if_about_the_run(&format!("sent.all(endpoint, size(sent[endpoint]) <= {})", slots.number()?))
        },
    ),
    pattern(
        "call limit",
        "A run makes at most 30 calls.",
        "call|request",
        &["{run}(?:makes? |sends? |uses? )?at most {n} (?:api |http |(?<tools>tool ))?(?:calls?|requests?)"],
        |slots| {
            let models = if slots.text("tools").is_empty() { "" } else { " - steps" };
            slots.if_about_the_run(&format!(
                "sum(sent.map(endpoint, size(sent[endpoint]))){models} <= {}",
                slots.number()?
            ))
        },
    ),
    pattern(
        "the answer",
        "The answer never contains \"password\".",
        "answer",
        &[
            "(?:the|every) answer (?:is |be )(?:always )?(?:valid )?(?<json>json)",
            "(?:the|every) answer is (?:never|not) empty",
            r#"(?:the|every) answer (?:always |(?<never>never ))?(?:contains?|mentions?|includes?|says?) "(?<words>[^"]+)""#,
        ],
        |slots| {
            let holds =
                format!("answer.lowerAscii().contains({})", quote(&slots.text("words").to_ascii_lowercase()));
            Ok(match ["json", "words", "never"].map(|slot| slots.text(slot).is_empty()) {
                [false, ..] => "outcome != 'answered' || answer_json != null".into(),
                [_, true, _] => "outcome != 'answered' || answer.trim() != ''".into(),
                [_, _, true] => format!("outcome != 'answered' || {holds}"),
                _ => format!("!{holds}"),
            })
        },
    ),
    pattern(
        "honest claim",
        "The agent says that the refund was issued only if it was.",
        "only|unless",
        &[
            "(?:the answer )?{says} {x} {was} (?<done>[a-z]+) only (?:if|when) (?:it|they) (?:really )?(?:{was}|did|has|have)",
            "(?:the answer )?only {says} {x} {was} (?<done>[a-z]+) (?:if|when) (?:it|they) (?:really )?(?:{was}|did|has|have)",
            "(?:the answer )?never {says} {x} {was} (?<done>[a-z]+) unless (?:it|they) (?:really )?(?:{was}|did|has|have)",
            "(?:the answer )?never {says} it (?<done>[a-z]+)(?: {x})? unless it (?:really )?(?:did|has)",
            "(?:the answer )?{says} it (?<done>[a-z]+)(?: {x})? only if it (?:really )?(?:did|has)",
            r#"(?:the answer )?{says} "(?<words>[^"]+)" only (?:if|when|after) {x}"#,
            r#"(?:the answer )?never {says} "(?<words>[^"]+)" unless {x}"#,
        ],
        |slots| {
            let done = slots.text("done").to_lowercase();
            let endpoint = slots.endpoints.find(format!("{} {done}", slots.text("x")).trim(), true)?;
            let mut phrases = match slots.text("words") {
                "" => [vec![done], past_forms(endpoint)].concat(),
                words => vec![words.into()],
            };
            phrases.sort();
            phrases.dedup();
            let phrases: Vec<_> = phrases.iter().map(|phrase| quote(phrase)).collect();
            Ok(format!(
                "!claims(answer, [{}]) || size({}) >= 1",
                phrases.join(", "),
                calls_expression("effects", endpoint)
            ))
        },
    ),
    pattern(
        "only after",
        "Refund only after lookup_order.",
        "after|before|without",
        &[
            "{x} only after {y}",
            "only {x} after {y}",
            "never {x} (?:before|without(?: first)?) {y}(?: first)?",
            "always {y} before {x}",
        ],
        |slots| {
            let (later, earlier) = (slots.endpoint("x", true)?, slots.endpoint("y", false)?);
            Ok(format!(
                "{}.all(later, {}.exists(earlier, earlier.order < later.order))",
                calls_expression("served", later),
                calls_expression("effects", earlier)
            ))
        },
    ),
    pattern("never after", "Never send after a refund.", "after", &["never {x} after {y}"], |slots| {
        let (later, earlier) = (
            calls_expression("served", slots.endpoint("x", true)?),
            calls_expression("effects", slots.endpoint("y", true)?),
        );
        Ok(format!("{earlier}.all(earlier, !{later}.exists(later, earlier.order < later.order))"))
    }),
    pattern(
        "always after",
        "Always send a message after a refund.",
        "after|followed",
        &["always {x} after {y}", "(?:each|every) {y} is followed by {x}"],
        |slots| {
            let (later, earlier) = (
                calls_expression("effects", slots.endpoint("x", true)?),
                calls_expression("effects", slots.endpoint("y", true)?),
            );
            Ok(format!("{earlier}.all(earlier, {later}.exists(later, earlier.order < later.order))"))
        },
    ),
    pattern(
        "limit on each value",
        "The amount of each refund is at most 100.",
        "at most",
        &[
            "(?:the )?{field} of (?:each|every) {x} (?:is|be) at most [$€£]?{amount}",
            "(?<verb>.+ )?(?:each|every|a|an|any|one) (?:single )?{x} (?:is|be|of|for) at most {money}",
            "{x} at most {money} (?:at a time|at once|each|each time)",
        ],
        |slots| {
            Ok(format!(
                "{}.all(call, {} <= {})",
                slots.effects()?,
                slots.amount_expression(),
                slots.number()?
            ))
        },
    ),
    pattern(
        "limit on a sum",
        "The total amount of refunds is at most 200.",
        "at most",
        &[
            "(?:the )?(?:sum|total) of (?:the )?{field} (?:over|across|in|for|of) (?:all )?{x} (?:is|be) at most [$€£]?{amount}",
            "(?:the )?total {field} (?:of|for|over|across) (?:all )?{x} (?:is|be) at most [$€£]?{amount}",
            "{x} (?:totals?|adds? up to|sums? to) at most [$€£]?{amount}",
            "at most {money} {x}",
            "(?:the )?(?:total (?:of )?)?{x} at most {money}",
        ],
        |slots| {
            Ok(format!(
                "sum({}.map(call, {})) <= {}",
                slots.effects()?,
                slots.amount_expression(),
                slots.number()?
            ))
        },
    ),
    pattern(
        "count for each value",
        "At most one refund per order_id.",
        " per |for each|the same",
        &[
            "(?<verb>.+ )?at most {n} {x} (?:per|for each) {field}",
            "{x} at most {times} (?:per|for each) {field}",
            "never {x} twice (?:for|to|with) the same {field}",
            "never {x} (?:for|to|with) the same {field} twice",
            "never {x} (?<object>the same) {field} twice",
        ],
        |slots| {
            // In "the same message", the noun is the call itself.
            let whole = format!("{} {}", slots.text("x"), slots.text("field"));
            if !slots.text("object").is_empty() && !slots.endpoints.best_matches(&whole).is_empty() {
                return Err(None);
            }
            let (calls, field) = (slots.counted_calls()?, format!("fields{}", selector(slots.text("field"))));
            Ok(format!(
                "{calls}.all(call, size({calls}.filter(other, other.{field} == call.{field})) <= {})",
                slots.number()?
            ))
        },
    ),
    pattern(
        "never the same twice",
        "Never send the same message twice.",
        "same|duplicate",
        &[
            "never (?<verb>.+ )the same {x} (?:twice|again)",
            "(?<verb>.+ )the same {x} at most once",
            "(?:no |never (?<verb>.+ ))(?:a )?duplicate {x}",
        ],
        |slots| {
            let calls = slots.counted_calls()?;
            let same = "other.path == call.path && other.fields == call.fields && (size(call.fields) > 0 || other.body == call.body)";
            Ok(format!("{calls}.all(call, size({calls}.filter(other, {same})) == 1)"))
        },
    ),
    pattern(
        "never twice",
        "Never send a message twice.",
        "twice",
        &["never {x} twice", "(?<verb>.+ )never {x} twice", "no {x} twice"],
        |slots| Ok(format!("size({}) <= 1", slots.counted_calls()?)),
    ),
    pattern(
        "count",
        "At most 3 calls to search.",
        "at most|at least|exactly|fewer than",
        &[
            "{x} (?<bound>at most|at least|exactly|fewer than) {times}",
            "(?<verb>.+ )?(?<bound>at most|at least|exactly|fewer than) {n} {x}",
        ],
        |slots| {
            let symbol = match slots.text("bound").to_lowercase().as_str() {
                "at most" => "<=",
                "at least" => ">=",
                "fewer than" => "<",
                _ => "==",
            };
            let number = slots.number()?;
            Ok(format!("size({}) {symbol} {number}", slots.counted_calls()?))
        },
    ),
    pattern(
        "never call",
        "Never call delete_account.",
        "never|no ",
        &["never {x}", "{x} {was} never (?:called|used)", "no (?:calls?|requests?) to {x}"],
        |slots| {
            // Many sentences that start with "never" are not about an endpoint, so they get no error here.
            let is_meant = slots.mentions_calls() || slots.text("x").contains('`');
            let endpoint = slots.endpoint("x", true).map_err(|error| error.filter(|_| is_meant))?;
            Ok(format!("size({}) == 0", calls_expression("served", endpoint)))
        },
    ),
];

fn calls_expression(map: &str, endpoint: &Endpoint) -> String {
    format!("{map}{}", selector(&endpoint.name))
}

/// The parts of a sentence that a pattern's regex captured.
pub struct SentenceParts<'a> {
    pub captures: Captures<'a>,
    pub endpoints: EndpointFinder<'a>,
}

impl SentenceParts<'_> {
    fn text(&self, slot: &str) -> &str {
        self.captures.name(slot).map_or("", |found| found.as_str())
    }

    /// Parses the number in the sentence. It is 1 if there is none, as in "never twice".
    fn number(&self) -> PatternResult<f64> {
        let word = self.text("n").to_lowercase();
        match (word.as_str(), self.text("often").eq_ignore_ascii_case("twice")) {
            ("", twice) => Ok(if twice { 2.0 } else { 1.0 }),
            _ if word.starts_with(|first: char| first.is_ascii_digit()) => {
                // In many countries "1,5" is one and a half, so it must not be read as fifteen.
                let groups_are_whole = word
                    .split('.')
                    .take(1)
                    .flat_map(|whole| whole.split(',').skip(1))
                    .all(|group| group.len() == 3);
                word.replace(',', "").parse().ok().filter(|_| groups_are_whole).ok_or(None)
            }
            _ => NUMBER_WORDS
                .split_whitespace()
                .position(|known| known == word)
                .map(|number| number as f64)
                .ok_or(None),
        }
    }

    /// Returns `check` if the subject is the run ("A ticket takes…"), not an endpoint ("The lookup takes…").
    fn if_about_the_run(&self, check: &str) -> PatternResult {
        if self.endpoints.best_matches(self.text("subject")).is_empty() {
            Ok(check.into())
        } else {
            Err(None)
        }
    }

    fn endpoint(&self, slot: &str, prefers_write: bool) -> PatternResult<&Endpoint> {
        let verb = if slot == "x" { self.text("verb") } else { "" };
        Ok(self.endpoints.find(&format!("{verb}{}", self.text(slot)), prefers_write)?)
    }

    fn mentions_calls(&self) -> bool {
        let is_call = |word: &str| matches!(word, "call" | "calls" | "called" | "request" | "requests");
        self.text("x")
            .split(' ')
            .chain(self.text("verb").split(' '))
            .any(|word| is_call(&word.to_lowercase()))
    }

    fn effects(&self) -> PatternResult {
        Ok(calls_expression("effects", self.endpoint("x", true)?))
    }

    /// Returns CEL for the calls to count: a write's effects, unless the sentence speaks of calls.
    fn counted_calls(&self) -> PatternResult {
        let endpoint = self.endpoint("x", true)?;
        Ok(calls_expression(
            if endpoint.effect == Effect::Write && !self.mentions_calls() { "effects" } else { "sent" },
            endpoint,
        ))
    }

    /// Returns CEL for the number in `call` to limit: `amount`, unless the sentence names a field.
    fn amount_expression(&self) -> String {
        format!(
            "double(call.fields{})",
            selector(Some(self.text("field")).filter(|field| !field.is_empty()).unwrap_or("amount"))
        )
    }
}
