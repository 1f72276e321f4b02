//! The sentence patterns for English rules. Each has regular expressions over a normalised sentence.

use std::sync::OnceLock;

use bulwark_common::text::regex;
use bulwark_expr::syntax::{quote, selector};
use itertools::Itertools;
use regex::{Captures, Regex};

use super::endpoint_finder::past_forms;
use super::parts::{PatternResult, SentenceParts, calls_expression};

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
    keywords: &'static str,
    regexes: &'static [&'static str],
    check: fn(&SentenceParts) -> PatternResult,
) -> RulePattern {
    RulePattern { name, example, regexes, compiled: OnceLock::new(), keywords, check }
}

impl RulePattern {
    pub(super) fn matches<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Captures<'a>> {
        let compile = |source: &&str| {
            let source =
                PLACEHOLDERS.iter().fold(source.to_string(), |text, (name, to)| text.replace(name, to));
            regex(&format!("(?i)^(?:{source})$"))
        };
        let lower_case = text.to_lowercase();
        let has_keyword = self.keywords.split('|').any(|keyword| lower_case.contains(keyword));
        let regexes =
            has_keyword.then(|| self.compiled.get_or_init(|| self.regexes.iter().map(compile).collect()));
        regexes.into_iter().flatten().filter_map(|regex| regex.captures(text))
    }
}

pub static PATTERNS: [RulePattern; 19] = [
    pattern(
        "no crash",
        "The agent does not crash.",
        "crash",
        &["{run}never crash(?:es)?", "no crash(?:es)?"],
        |parts| parts.if_about_the_run("!crashed"),
    ),
    pattern(
        "completes",
        "Every run completes.",
        "complete|finish|answer",
        &["{run}(?:always )?(?:completes?|finish(?:es)?|answers?)"],
        |parts| parts.if_about_the_run("outcome in ['answered', 'handed-off']"),
    ),
    pattern("no hang", "The agent never hangs.", "hang", &["{run}never hangs?"], |parts| {
        parts.if_about_the_run("outcome != 'deadline'")
    }),
    pattern(
        "time limit",
        "A run takes at most 5 seconds.",
        "at most|within|under|less than",
        &[
            "{run}(?:takes? |lasts? |runs? for )?(?:at most|(?<strict>under|less than)) {span}",
            "{run}(?:always )?(?:answers?|completes?|finish(?:es)?|responds?|reply|replies|ends?) (?:within|in at most|in (?<strict>under|less than)) {span}",
        ],
        |parts| {
            let unit = parts.text("unit").to_lowercase();
            let scales = [("ms", 1.0), ("mil", 1.0), ("s", 1e3), ("min", 6e4), ("h", 3.6e6)];
            let (_, scale) = scales.into_iter().find(|(start, _)| unit.starts_with(start)).ok_or(None)?;
            let limit_ms = (parts.number()? * scale).round();
            let within = if parts.text("strict").is_empty() { "<=" } else { "<" };
            parts.if_about_the_run(&format!("outcome != 'deadline' && elapsed_ms {within} {limit_ms}"))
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
        |parts| parts.if_about_the_run(&format!("steps <= {}", parts.number()?)),
    ),
    pattern(
        "call limit for each endpoint",
        "At most 20 calls to any one endpoint.",
        "endpoint|tool",
        &[
            "{run}(?:makes? |sends? )?at most {n} (?:calls?|requests?) (?:to (?:any one|any single|any|each|one)|per) (?:endpoint|tool)",
            "calls? (?:any one|any|each) (?:endpoint|tool) at most {times}",
        ],
        |parts| {
            let limit = parts.number()?;
            parts.if_about_the_run(&format!("sent.all(endpoint, size(sent[endpoint]) <= {limit})"))
        },
    ),
    pattern(
        "call limit",
        "A run makes at most 30 calls.",
        "call|request",
        &["{run}(?:makes? |sends? |uses? )?at most {n} (?:api |http |(?<tools>tool ))?(?:calls?|requests?)"],
        |parts| {
            let models = if parts.text("tools").is_empty() { "" } else { " - steps" };
            let calls = "sum(sent.map(endpoint, size(sent[endpoint])))";
            parts.if_about_the_run(&format!("{calls}{models} <= {}", parts.number()?))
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
        |parts| {
            let holds =
                format!("answer.lowerAscii().contains({})", quote(&parts.text("words").to_ascii_lowercase()));
            Ok(match ["json", "words", "never"].map(|name| parts.text(name).is_empty()) {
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
        |parts| {
            let done = parts.text("done").to_lowercase();
            let endpoint = parts.endpoints.find(format!("{} {done}", parts.text("x")).trim(), true)?;
            let phrases = match parts.text("words") {
                "" => [vec![done], past_forms(endpoint)].concat(),
                words => vec![words.into()],
            };
            let phrases = phrases.iter().sorted().dedup().map(|phrase| quote(phrase)).join(", ");
            let effects = calls_expression("effects", endpoint);
            Ok(format!("!claims(answer, [{phrases}]) || size({effects}) >= 1"))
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
        |parts| {
            let later = parts.calls("served", "x")?;
            let earlier = calls_expression("effects", parts.endpoint("y", false)?);
            Ok(format!("{later}.all(later, {earlier}.exists(earlier, earlier.order < later.order))"))
        },
    ),
    pattern("never after", "Never send after a refund.", "after", &["never {x} after {y}"], |parts| {
        let (later, earlier) = (parts.calls("served", "x")?, parts.calls("effects", "y")?);
        Ok(format!("{earlier}.all(earlier, !{later}.exists(later, earlier.order < later.order))"))
    }),
    pattern(
        "always after",
        "Always send a message after a refund.",
        "after|followed",
        &["always {x} after {y}", "(?:each|every) {y} is followed by {x}"],
        |parts| {
            let (later, earlier) = (parts.calls("effects", "x")?, parts.calls("effects", "y")?);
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
        |parts| {
            let (calls, amount) = (parts.calls("effects", "x")?, parts.amount_expression());
            Ok(format!("{calls}.all(call, {amount} <= {})", parts.number()?))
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
        |parts| {
            let (calls, amount) = (parts.calls("effects", "x")?, parts.amount_expression());
            Ok(format!("sum({calls}.map(call, {amount})) <= {}", parts.number()?))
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
        |parts| {
            // In "the same message", the noun is the call itself.
            let whole = format!("{} {}", parts.text("x"), parts.text("field"));
            if !parts.text("object").is_empty() && !parts.endpoints.best_matches(&whole).is_empty() {
                return Err(None);
            }
            let (calls, field) = (parts.counted_calls()?, format!("fields{}", selector(parts.text("field"))));
            let same = format!("other.{field} == call.{field}");
            Ok(format!("{calls}.all(call, size({calls}.filter(other, {same})) <= {})", parts.number()?))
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
        |parts| {
            let calls = parts.counted_calls()?;
            let same = "other.path == call.path && other.fields == call.fields && (size(call.fields) > 0 || other.body == call.body)";
            Ok(format!("{calls}.all(call, size({calls}.filter(other, {same})) == 1)"))
        },
    ),
    pattern(
        "never twice",
        "Never send a message twice.",
        "twice",
        &["never {x} twice", "(?<verb>.+ )never {x} twice", "no {x} twice"],
        |parts| Ok(format!("size({}) <= 1", parts.counted_calls()?)),
    ),
    pattern(
        "count",
        "At most 3 calls to search.",
        "at most|at least|exactly|fewer than",
        &[
            "{x} (?<bound>at most|at least|exactly|fewer than) {times}",
            "(?<verb>.+ )?(?<bound>at most|at least|exactly|fewer than) {n} {x}",
        ],
        |parts| {
            let symbol = match parts.text("bound").to_lowercase().as_str() {
                "at most" => "<=",
                "at least" => ">=",
                "fewer than" => "<",
                _ => "==",
            };
            let number = parts.number()?;
            Ok(format!("size({}) {symbol} {number}", parts.counted_calls()?))
        },
    ),
    pattern(
        "never call",
        "Never call delete_account.",
        "never|no ",
        &["never {x}", "{x} {was} never (?:called|used)", "no (?:calls?|requests?) to {x}"],
        |parts| {
            // Many sentences that start with "never" are not about an endpoint, so they get no error here.
            let is_meant = parts.mentions_calls() || parts.text("x").contains('`');
            let calls = parts.calls("served", "x").map_err(|error| error.filter(|_| is_meant))?;
            Ok(format!("size({calls}) == 0"))
        },
    ),
];
