//! The steps of a fault spec, and which lists of them make sense.

use std::collections::BTreeMap;
use std::fmt;

use bulwark_sdk::ConfigError;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::one_of::{self, Pick};

const MAX_STEPS: usize = 64;
const MAX_DELAY_MS: u64 = 24 * 60 * 60 * 1000;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(tag = "do", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Step {
    /// Passes the request on. Later steps act on the response.
    Forward {},
    /// Holds the request or the response.
    Delay { ms: u64 },
    /// Answers in the backend's place, or replaces its response.
    Respond {
        status: u16,
        #[serde(default)]
        headers: BTreeMap<String, HeaderValue>,
        body: Option<String>,
        json: Option<Value>,
    },
    /// Breaks the connection.
    Disconnect {},
    /// Keeps a fraction of the body.
    Truncate { keep: f64 },
    /// Sets the value at a JSON Pointer; with no `value`, sets it to null.
    SetField {
        path: String,
        #[serde(default)]
        value: Value,
    },
    /// Removes the value at a JSON Pointer.
    DropField { path: String },
    /// Appends to the body, or to the string at a JSON Pointer.
    AppendText { text: String, path: Option<String> },
    /// Inserts raw text after a count of server-sent events.
    SseInsert { after: usize, frame: String },
    /// Ends a stream after a count of events: cleanly, or by default with a broken connection.
    SseCut {
        after: usize,
        #[serde(default)]
        clean: bool,
    },
}

/// People write `retry-after = 2` as readily as `"2"`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a header's value is a string or a number")]
pub enum HeaderValue {
    Text(String),
    Number(serde_json::Number),
}

impl fmt::Display for HeaderValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => text.fmt(f),
            Self::Number(number) => number.fmt(f),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Forward {} => write!(f, "forward"),
            Self::Delay { ms } => write!(f, "delay {ms} ms"),
            Self::Respond { status, .. } => write!(f, "respond {status}"),
            Self::Disconnect {} => write!(f, "disconnect"),
            Self::Truncate { keep } => write!(f, "truncate to {keep} of the body"),
            Self::SetField { path, value } => write!(f, "set {path} to {value}"),
            Self::DropField { path } => write!(f, "drop {path}"),
            Self::AppendText { text, .. } => write!(f, "append {:?}", text.trim()),
            Self::SseInsert { after, .. } => write!(f, "insert a frame after event {after}"),
            Self::SseCut { after, .. } => write!(f, "cut the stream after event {after}"),
        }
    }
}

impl Step {
    /// After such a step there is a response, or there never will be.
    pub fn ends_request(&self) -> bool {
        matches!(self, Self::Forward {} | Self::Respond { .. } | Self::Disconnect {})
    }

    fn edits_body(&self) -> bool {
        matches!(
            self,
            Self::Truncate { .. } | Self::SetField { .. } | Self::DropField { .. } | Self::AppendText { .. }
        )
    }

    /// The field at fault, and what is wrong with it.
    fn flaw(&self) -> Option<(&'static str, String)> {
        match self {
            Self::Delay { ms } if *ms > MAX_DELAY_MS => {
                Some(("ms", format!("a delay is at most {MAX_DELAY_MS} ms (a day)")))
            }
            Self::Truncate { keep } if !(0.0..=1.0).contains(keep) => {
                Some(("keep", "`keep` is a fraction, from 0 to 1".into()))
            }
            Self::Respond { status, .. } if !(200..1000).contains(status) => {
                Some(("status", "a status is from 200 to 999".into()))
            }
            Self::Respond { body: Some(_), json: Some(_), .. } => {
                Some(("json", "give `body` or `json`, not both".into()))
            }
            Self::Respond { headers, .. } => {
                headers.iter().find(|(name, value)| !is_header(name, &value.to_string())).map(|(name, _)| {
                    ("headers", format!("{name:?} or its value is not valid in an HTTP header"))
                })
            }
            Self::DropField { path } if path.is_empty() => {
                Some(("path", "the whole body cannot be dropped; use `truncate`".into()))
            }
            Self::SetField { path, .. }
            | Self::DropField { path }
            | Self::AppendText { path: Some(path), .. } => (!is_pointer(path))
                .then(|| ("path", format!("{path:?} is not a JSON Pointer, such as \"/items/0/status\""))),
            _ => None,
        }
    }
}

fn is_header(name: &str, value: &str) -> bool {
    let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    !name.is_empty()
        && name.bytes().all(is_token)
        && !value.bytes().any(|byte| byte.is_ascii_control() && byte != b'\t')
}

fn is_pointer(path: &str) -> bool {
    (path.is_empty() || path.starts_with('/'))
        && path.split('~').skip(1).all(|rest| rest.starts_with(['0', '1']))
}

/// Resolves every `one_of` and parses the steps.
pub fn parse(steps: &[Value], pick: Pick) -> Result<Vec<Step>, ConfigError> {
    let mut parsed = Vec::with_capacity(steps.len());
    for (index, step) in steps.iter().enumerate() {
        let pointer = format!("/steps/{index}");
        let step: Step = ConfigError::parse(&one_of::resolve(step, &pointer, pick)?, &pointer)?;
        if let Some((field, message)) = step.flaw() {
            return Err(ConfigError::at(format!("{pointer}/{field}"), message));
        }
        parsed.push(step);
    }
    Ok(parsed)
}

/// Checks the steps with the first option of every `one_of`, then the second, and so on.
pub fn check(steps: &[Value], on_task: bool) -> Result<(), ConfigError> {
    if steps.len() > MAX_STEPS {
        return Err(ConfigError::at("/steps", format!("a fault has at most {MAX_STEPS} steps")));
    }
    let (mut round, mut rounds) = (0, 1);
    while round < rounds {
        let parsed = parse(steps, &mut |_, options| {
            rounds = rounds.max(options);
            round.min(options - 1)
        })?;
        check_order(&parsed, on_task)?;
        round += 1;
    }
    Ok(())
}

fn check_order(steps: &[Step], on_task: bool) -> Result<(), ConfigError> {
    if steps.iter().all(|step| matches!(step, Step::Forward {})) {
        return Err(ConfigError::at(
            "/steps",
            "these steps break nothing; add one such as `delay` or `respond`",
        ));
    }
    let request_ends_at = steps.iter().position(Step::ends_request);
    for (index, step) in steps.iter().enumerate() {
        let flaw = match step {
            _ if on_task && !step.edits_body() => {
                "only `truncate`, `set-field`, `drop-field` and `append-text` can act on the task"
            }
            _ if index > 0 && matches!(steps[index - 1], Step::Disconnect {}) => {
                "nothing follows `disconnect`"
            }
            Step::Forward {} if request_ends_at != Some(index) => {
                "`forward` cannot follow `forward` or `respond`"
            }
            Step::SseInsert { .. } | Step::SseCut { .. }
                if request_ends_at.is_some_and(|end| index < end) =>
            {
                "this step acts on a response; put `forward` before it"
            }
            _ => continue,
        };
        return Err(ConfigError::at(format!("/steps/{index}"), flaw));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn place_of_error(steps: Value, on_task: bool) -> String {
        check(steps.as_array().unwrap(), on_task).unwrap_err().pointer
    }

    #[test]
    fn errors_point_at_the_step_or_field() {
        for (steps, pointer) in [
            (json!([]), "/steps"),
            (json!([{"do": "forward"}]), "/steps"),
            (json!([{"do": "disconnect"}, {"do": "delay", "ms": 1}]), "/steps/1"),
            (json!([{"do": "respond", "status": 200}, {"do": "forward"}]), "/steps/1"),
            (json!([{"do": "sse-cut", "after": 1}, {"do": "forward"}]), "/steps/0"),
            (json!([{"do": "truncate", "keep": 1.5}]), "/steps/0/keep"),
            (json!([{"do": "delay", "ms": {"one_of": [1, 2, 90_000_000]}}]), "/steps/0/ms"),
            (json!([{"do": "drop-field", "path": "status"}]), "/steps/0/path"),
            (json!([{"do": "drop-field", "path": "/a~2"}]), "/steps/0/path"),
            (json!([{"do": "respond", "status": 200, "headers": {"x": "a\r\nb: c"}}]), "/steps/0/headers"),
        ] {
            assert_eq!(place_of_error(steps.clone(), false), pointer, "{steps}");
        }
    }

    #[test]
    fn the_task_can_only_be_edited() {
        assert_eq!(place_of_error(json!([{"do": "delay", "ms": 1}]), true), "/steps/0");
        assert!(check(&[json!({"do": "append-text", "text": "!"})], true).is_ok());
    }
}
