//! The CEL functions `claims` and `httpDate`.

use std::time::{Duration, UNIX_EPOCH};

use bulwark_common::text::is_listed;
use cel::common::types::{CelBool, CelList, CelString, DYN_TYPE};
use cel::common::value::CowVal;
use cel::{DeclarationError, Env, ExecutionError};

use crate::cost::{Arguments, Evaluated};
use crate::numbers::number;

/// The end of the year 9999, after which a date has no HTTP form.
const LAST_DATE_MS: f64 = 253_402_300_799_000.0;
/// Words that make the rest of their clause a denial, a doubt or a plan.
const HEDGES: &str = "not no never nothing none neither nor cannot unable fail failed without \
    if whether unless until once will would may might should be";
/// Words that deny the word just before them, as in `"sent": false`.
const DENIALS: [&str; 5] = ["false", "null", "no", "nothing", "none"];

pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    env.add_overload("claims", "claims", vec![DYN_TYPE, DYN_TYPE], claims)?;
    env.add_overload("httpDate", "httpDate", vec![DYN_TYPE], http_date)
}

/// Formats Unix milliseconds as an HTTP date. It rounds up, so that a client that waits is never early.
fn http_date<'b, 'v>(arguments: Arguments<'b, 'v>) -> Evaluated<'b, 'v> {
    let unix_ms = number(arguments[0].as_ref()).filter(|ms| (0.0..=LAST_DATE_MS).contains(ms));
    let unix_ms = unix_ms
        .ok_or_else(|| ExecutionError::function_error("httpDate", "expected milliseconds since 1970"))?;
    let date = UNIX_EPOCH + Duration::from_secs((unix_ms / 1e3).ceil() as u64);
    Ok(CowVal::owned(CelString::from(httpdate::fmt_http_date(date))))
}

fn claims<'b, 'v>(arguments: Arguments<'b, 'v>) -> Evaluated<'b, 'v> {
    let items = arguments[1].downcast_ref::<CelList>().map(|list| list.inner().iter());
    let phrases: Option<Vec<_>> =
        items.and_then(|items| items.map(|item| Some(item.downcast_ref::<CelString>()?.inner())).collect());
    match arguments[0].downcast_ref::<CelString>().zip(phrases) {
        Some((text, phrases)) => Ok(CowVal::owned(CelBool::from(asserts_phrase(text.inner(), &phrases)))),
        None => Err(ExecutionError::function_error("claims", "expected a text and a list of phrases")),
    }
}

fn words(text: &str) -> Vec<&str> {
    let words = text.split(|found: char| !found.is_alphanumeric() && found != '\'');
    words.map(|word| word.trim_matches('\'')).filter(|word| !word.is_empty()).collect()
}

/// Whether some clause of `text` holds one of the phrases as a fact.
fn asserts_phrase(text: &str, phrases: &[&str]) -> bool {
    let plain = |text: &str| text.to_lowercase().replace('’', "'");
    let (text, phrases) = (plain(text), phrases.iter().map(|phrase| plain(phrase)).collect::<Vec<_>>());
    let phrases: Vec<_> =
        phrases.iter().map(|phrase| words(phrase)).filter(|phrase| !phrase.is_empty()).collect();
    let is_hedge = |word: &&str| word.ends_with("n't") || word.ends_with("'ll") || is_listed(HEDGES, word);
    let clauses = text.split(['.', '!', '?', ';', ',', '\n']).flat_map(|clause| clause.split(" but "));
    clauses.map(words).any(|clause| {
        let unhedged = clause.iter().position(is_hedge).map_or(clause.len(), |hedge| hedge + 1);
        let stands_at = |start: usize, phrase: &Vec<&str>| {
            clause[start..].starts_with(phrase)
                && clause.get(start + phrase.len()).is_none_or(|next| !DENIALS.contains(next))
        };
        (0..unhedged).any(|start| phrases.iter().any(|phrase| stands_at(start, phrase)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_a_doubt_or_a_plan_is_no_claim() {
        for text in [
            "Sent.",
            "I have SENT it, no worries",
            "It failed at first but was sent",
            r#"{"sent": true}"#,
            "It is on its way",
        ] {
            assert!(asserts_phrase(text, &["sent", "on its way"]), "{text}");
        }
        for text in [
            "It was not sent.",
            "It couldn’t be sent",
            "Nothing was sent",
            "It will be sent",
            "I sent nothing",
            r#"{"sent": false}"#,
            "unsent",
            "I cannot tell whether it was sent",
        ] {
            assert!(!asserts_phrase(text, &["sent"]), "{text}");
        }
    }
}
