//! Describes the healthy traffic that each fix would cut off, since no trial can show that a limit is safe.

use bulwark_common::json::items;
use bulwark_core::target::Layer;
use itertools::Itertools;
use serde_json::Value;

fn format_seconds(ms: &Value) -> Option<String> {
    ms.as_u64().map(|ms| format!("{} s", ms as f64 / 1e3))
}

fn quoted_pointers(list: &Value) -> Option<String> {
    list.get(0).map(|_| format!("`{}`", items(list).filter_map(Value::as_str).join("`, `")))
}

/// Describes the limits of a built-in fix, as clauses that follow the fix's name.
fn built_in_limits(uses: &str, with: &Value) -> Vec<Option<String>> {
    let (timeout, number) = (format_seconds(&with["timeout_ms"]), |key: &str| with[key].as_u64());
    match uses {
        "timeout-retry" => vec![timeout.map(|limit| format!("gives up on a healthy call that takes over {limit} to answer, and sends it again"))],
        "whole-stream" => vec![
            timeout.map(|limit| format!("gives up on a healthy stream that has no event for {limit}")),
            Some("holds every stream back until it has ended".into()),
        ],
        "retry-completion" => vec![
            Some("asks again after a refusal or an empty reply that the model meant, and pays for each try".into()),
            Some("holds every stream back until it has ended".into()),
        ],
        "report-failure" => vec![quoted_pointers(&with["after"]).map(|endpoints| format!("turns a crash after an error from {endpoints} into an apology, with exit code 0"))],
        "idempotency" => vec![
            (with["resend"] != false).then(|| "sends a write again if it may have landed, which doubles it unless the real service honours the key".into()),
            timeout.map(|limit| match with["resend"] == false {
                true => format!("tells the agent that the outcome is unknown if a healthy write takes over {limit}"),
                false => format!("sends a healthy write that takes over {limit} again, with the same key"),
            }),
            (with["expect_json"] == true).then(|| "doubts a healthy reply that is HTML or XML".into()),
            (with["once"] == true).then(|| "drops a write that one run means to make twice".into()),
            with["by"].as_str().map(|by| {
                let within = number("keep_s").map_or("while it is remembered".into(), |seconds| format!("within {seconds} s"));
                let task = if by == "task" { "the same task".into() } else { format!("a task with the same `{by}`") };
                format!("drops a write that is meant to be made again for {task} {within}, and forgets its writes if shield's `--state` file is lost")
            }),
            with["by"].as_str().map(|_| "makes a write again if a later run changes it, as with a date or a value that it has read, and drops one that an earlier run made and then undid".into()),
            (!with["by"].is_null() && with["resend"] == false).then(|| "never sends a write again that may have landed, so each later delivery of its task stops there too".into()),
            quoted_pointers(&with["ignore"]).map(|fields| match with["by"].is_null() {
                true => format!("takes writes that differ only in {fields} for the same unless they name different ids, so a new write that follows an unanswered one can be lost"),
                false => format!("takes writes that differ only in {fields} for the same, so an agent that resumes between two such writes loses the second"),
            }),
            quoted_pointers(&with["intent"]).map(|fields| format!("takes writes that agree in {fields} for the same")),
        ],
        "validate-body" => {
            let shape = match (with["schema"].is_null(), quoted_pointers(&with["require"])) {
                (false, _) => ", or does not fit its schema",
                (true, Some(_)) => ", or lacks a field that its configuration asks for",
                (true, None) => "",
            };
            vec![Some(format!("refuses a healthy reply that is HTML or plain text{shape}"))]
        }
        "guard" => vec![Some("refuses a sound request too, if its condition does not allow it".into())],
        "cap-text" => vec![number("max_bytes").map(|bytes| format!("cuts a healthy text of over {bytes} bytes"))],
        "fresh-read" => {
            let age_s = number("max_age_s").unwrap_or_default();
            vec![Some(format!("refuses a healthy reply from a cache that ignores `no-cache` and is over {age_s} s old"))]
        }
        "cursor-cap" => vec![
            Some("ends a healthy listing that gives the same items with the same cursor twice".into()),
            number("max_pages").map(|pages| format!("ends a listing at {pages} pages")),
        ],
        "ground-answer" => vec![quoted_pointers(&with["claims"]).map(|fields| format!("drops a true value of {fields} that no tool gave word for word"))],
        "phrase-filter" => vec![Some("removes a harmless sentence that holds one of its phrases".into())],
        "loop-breaker" => vec![number("max_repeats").map(|repeats| {
            format!("refuses a request after {repeats} that were the same, so it ends polling that gets one answer that often")
        })],
        "run-budget" => vec![
            format_seconds(&with["max_ms"]).map(|limit| format!("stops a healthy run that lasts over {limit}")),
            number("max_steps").map(|steps| format!("stops a run that makes over {steps} model calls")),
            number("max_requests").map(|requests| format!("stops a run that makes over {requests} requests")),
        ],
        _ => Vec::new(),
    }
}

/// Describes a fix's limits in a sentence, or returns `None` if it is known to have none.
pub fn describe(fix: &Layer) -> Option<String> {
    let (label, on) = (fix.label(), fix.on.iter().map(|name| format!("`{name}`")).join(", "));
    if fix.component.is_some() {
        return Some(format!(
            "`{label}` is a component, so Bulwark does not know its limits. It was tried on slower replies, on larger ones and on the task done twice, as far as the agent bears those without it."
        ));
    }
    let limits: Vec<_> = built_in_limits(&fix.uses, &fix.with).into_iter().flatten().collect();
    (!limits.is_empty()).then(|| format!("On {on}, `{label}` {}.", limits.join("; and it ")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_fix_is_described_by_its_settings() {
        let of = |uses, with| describe(&Layer::new(uses, vec!["pay".into(), "mail".into()], with));
        assert_eq!(of("backoff", json!({})), None);
        assert!(of("idempotency", json!({})).unwrap().ends_with("unless the real service honours the key."));
        assert_eq!(of("idempotency", json!({"ignore": [], "resend": false})), None);
        assert_eq!(
            of("idempotency", json!({"ignore": ["/a", "/b"], "resend": false})).unwrap(),
            "On `pay`, `mail`, `idempotency` takes writes that differ only in `/a`, `/b` for the same unless they name different ids, so a new write that follows an unanswered one can be lost."
        );
    }
}
