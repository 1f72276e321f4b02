//! Explains a check in English. It reads only the check, so it reveals where a check and its rule differ.

use bulwark_common::InputError;
use bulwark_expr::syntax::Syntax;
use itertools::Itertools;

/// Each operator or function that relates two values, with its wording when it holds and when it does not.
const RELATIONS: [(&str, &str, &str); 12] = [
    ("==", "is", "is not"),
    ("!=", "is not", "is"),
    ("<=", "is at most", "is more than"),
    (">", "is more than", "is at most"),
    (">=", "is at least", "is less than"),
    ("<", "is less than", "is at least"),
    ("in", "is among", "is not among"),
    ("contains", "contains", "does not contain"),
    ("startsWith", "starts with", "does not start with"),
    ("endsWith", "ends with", "does not end with"),
    ("matches", "matches the pattern", "does not match the pattern"),
    ("claims", "states as a fact any of", "states as a fact none of"),
];

/// Explains a CEL check as one English sentence.
pub fn explain(source: &str) -> Result<String, InputError> {
    let clause = explain_condition(&Syntax::parse(source)?);
    let mut letters = clause.chars();
    Ok(format!("{}{}.", letters.next().unwrap_or_default().to_uppercase(), letters.as_str()))
}

/// Describes a condition as an English clause.
pub fn explain_condition(node: &Syntax) -> String {
    describe_condition(node, true)
}

/// Describes part of a longer condition, in brackets if it has parts of its own.
fn nested_clause(node: &Syntax) -> String {
    let is_compound =
        matches!(node.operation(), Some(("&&" | "||" | "?:", _))) || matches!(node, Syntax::Macro { .. });
    if is_compound { format!("({})", explain_condition(node)) } else { explain_condition(node) }
}

/// Describes a condition if `holds` is true, and its negation otherwise.
fn describe_condition(node: &Syntax, holds: bool) -> String {
    let either = |yes: &str, no: &str| if holds { yes } else { no }.to_owned();
    if let Some((name, [left, right])) = node.operation().or(node.call())
        && let Some((_, yes, no)) = RELATIONS.iter().find(|(known, ..)| *known == name)
    {
        return format!("{} {} {}", describe_value(left), either(yes, no), describe_value(right));
    }
    match (node, node.operation()) {
        (_, Some(("!", [negated]))) => describe_condition(negated, !holds),
        (_, Some(("&&" | "||" | "?:", _))) | (Syntax::Macro { name: "all" | "exists_one", .. }, _)
            if !holds =>
        {
            format!("it is not so that {}", nested_clause(node))
        }
        (_, Some(("&&", _))) => node.chain("&&").into_iter().map(nested_clause).join(", and "),
        (_, Some(("||", _))) => disjunction(&node.chain("||")),
        (_, Some(("?:", [condition, then, otherwise]))) => {
            let [condition, then, otherwise] = [condition, then, otherwise].map(nested_clause);
            format!("if {condition}, then {then}; otherwise {otherwise}")
        }
        (Syntax::Has(owner, name), _) => {
            format!("{} {} field `{name}`", describe_value(owner), either("has the", "has no"))
        }
        (Syntax::Macro { name, range, variable, body }, _) => {
            let which = match *name {
                "all" => "every".into(),
                "exists" => either("some", "no"),
                _ => "exactly one".into(),
            };
            format!("for {which} `{variable}` among {}, {}", describe_value(range), explain_condition(body))
        }
        (Syntax::Name(name), _) if name == "crashed" => {
            either("the agent crashes", "the agent does not crash")
        }
        _ if node.is_literal("true") => either("all is well", "the rule is broken"),
        _ if node.is_literal("false") => either("the rule is broken", "all is well"),
        _ => format!("{} is {}", describe_value(node), either("true", "false")),
    }
}

/// Describes a chain of `||`. It words `!a || b` as "if a, then b", which reads better.
fn disjunction(operands: &[&Syntax]) -> String {
    let is_premise = |operand: &Syntax| match operand.operation() {
        Some(("==", [_, other])) => other.is_literal("null"),
        other => matches!(other, Some(("!" | "!=", _))),
    };
    let premises = operands[..operands.len() - 1].iter().take_while(|operand| is_premise(operand)).count();
    let claim = operands[premises..].iter().map(|operand| nested_clause(operand)).join(", or ");
    let premises =
        operands[..premises].iter().map(|operand| describe_condition(operand, false)).join(" and ");
    if premises.is_empty() { claim } else { format!("if {premises}, then {claim}") }
}

/// Describes `node`, with no article, if it is one endpoint's calls in `sent`, `served` or `effects`.
fn describe_calls(node: &Syntax) -> Option<String> {
    let (map, endpoint) = match (node, node.operation()) {
        (Syntax::Field(map, endpoint), _) => (&**map, format!("`{endpoint}`")),
        (_, Some(("[]", [map, endpoint]))) => (map, describe_value(endpoint)),
        _ => return None,
    };
    let which = match map.to_string().as_str() {
        "sent" => "that the agent made",
        "served" => "that reached the backend",
        "effects" => "that took effect",
        _ => return None,
    };
    Some(format!("calls to {endpoint} {which}"))
}

/// Describes a value as a noun phrase.
fn describe_value(node: &Syntax) -> String {
    if let Some(calls) = describe_calls(node) {
        return format!("the {calls}");
    }
    let term = |node: &Syntax| {
        let is_compound = node.operation().is_some() && describe_calls(node).is_none();
        if is_compound { format!("({})", describe_value(node)) } else { describe_value(node) }
    };
    let listed = |items: &[Syntax]| items.iter().map(describe_value).join(", ");
    match (node, node.operation(), node.call()) {
        (Syntax::Text(_) | Syntax::Literal(_), ..) => node.to_string(),
        (Syntax::Name(name), ..) => match name.as_str() {
            "task" | "answer" | "outcome" | "ledger" => format!("the {name}"),
            "answer_json" => "the answer as JSON".into(),
            "task_json" => "the task as JSON".into(),
            "elapsed_ms" => "the run's time in ms".into(),
            "steps" => "the number of model calls".into(),
            "sent" | "served" | "effects" => "the endpoints".into(),
            _ => format!("`{name}`"),
        },
        (Syntax::List(items), ..) if !items.is_empty() => listed(items),
        (Syntax::Macro { name: "filter", range, variable, body }, ..) => {
            format!("those `{variable}` among {} for which {}", describe_value(range), nested_clause(body))
        }
        (Syntax::Macro { name: "map", range, variable, body }, ..) => {
            format!("{} for each `{variable}` among {}", describe_value(body), describe_value(range))
        }
        (_, _, Some(("size", [list]))) if let Some(calls) = describe_calls(list) => {
            format!("the number of {calls}")
        }
        (_, _, Some(("size", [list @ Syntax::Macro { .. }]))) => {
            format!("the number of {}", describe_value(list))
        }
        (_, _, Some(("size", [value]))) => format!("the size of {}", describe_value(value)),
        (_, _, Some(("sum", values))) => format!("the sum of {}", listed(values)),
        (_, _, Some(("min", values))) => format!("the least of {}", listed(values)),
        (_, _, Some(("max", values))) => format!("the greatest of {}", listed(values)),
        (_, _, Some(("double" | "int", [value]))) => format!("{} as a number", describe_value(value)),
        (_, _, Some(("lowerAscii", [value]))) => format!("{} in lower case", describe_value(value)),
        (_, _, Some(("trim", [value]))) => format!("{} without its outer spaces", describe_value(value)),
        (_, Some(("+", [a, b])), _) => format!("{} plus {}", term(a), term(b)),
        (_, Some(("-", [a, b])), _) => format!("{} minus {}", term(a), term(b)),
        (_, Some(("*", [a, b])), _) => format!("{} times {}", term(a), term(b)),
        (_, Some(("/", [a, b])), _) => format!("{} divided by {}", term(a), term(b)),
        (_, Some(("?:", [condition, then, otherwise])), _) => {
            format!("{} if {}, and otherwise {}", term(then), nested_clause(condition), term(otherwise))
        }
        _ => format!("`{node}`"),
    }
}
