//! A reply as a manifest or a cassette writes it.

use std::collections::BTreeMap;

use bulwark_common::InputError;
use bulwark_common::http::{Head, Reply};
use bulwark_common::json::to_text;
use bulwark_common::limits::MAX_LATENCY_MS;
use bulwark_common::text::one_line;
use bulwark_expr::{EvalError, Expression, Scope};
use bulwark_protocols::sse;
use bytes::Bytes;
use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

const DEFAULT_EVENT_GAP_MS: u64 = 10;

/// `V` is the file's kind of value.
#[derive(Deserialize, Clone, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Reply", description = "A reply. `{ expr = \"…\" }` may stand for any value.")]
pub struct Written<V = Value> {
    pub status: Option<V>,
    pub headers: Option<BTreeMap<String, V>>,
    pub json: Option<V>,
    pub body: Option<V>,
    pub sse: Option<Vec<V>>,
    pub event_gap_ms: Option<u64>,
}

impl<V> Written<V> {
    pub fn try_map<U, E>(self, mut convert: impl FnMut(V, String) -> Result<U, E>) -> Result<Written<U>, E> {
        let mut field =
            |value: Option<V>, name: &str| value.map(|value| convert(value, format!("/{name}"))).transpose();
        let (status, json, body) =
            (field(self.status, "status")?, field(self.json, "json")?, field(self.body, "body")?);
        let header =
            |(name, value): (String, V)| Ok((name.clone(), convert(value, format!("/headers/{name}"))?));
        let headers = self.headers.map(|headers| headers.into_iter().map(header).collect()).transpose()?;
        let event = |(index, event)| convert(event, format!("/sse/{index}"));
        let sse = self.sse.map(|events| events.into_iter().enumerate().map(event).collect()).transpose()?;
        Ok(Written { status, headers, json, body, sse, event_gap_ms: self.event_gap_ms })
    }
}

/// Encodes one server-sent event, which is written as its data or as a table of `data` and `event`.
fn encode_event(written: &Value) -> Result<Bytes, InputError> {
    let is_known = |key: &String| key == "event" || key == "data";
    let (name, data) = match written {
        Value::Object(fields) if fields.contains_key("data") && fields.keys().all(is_known) => {
            (fields.get("event"), &fields["data"])
        }
        Value::Object(_) => {
            return Err(InputError::new("an event is a string, or a table of `data` and `event`"));
        }
        data => (None, data),
    };
    Ok(sse::encode(name.map(|name| one_line(&to_text(name))).as_deref(), &to_text(data)).into())
}

impl Written {
    pub fn reply(&self, delay_ms: u64) -> Result<Reply, InputError> {
        let gap_ms = self.event_gap_ms.unwrap_or(DEFAULT_EVENT_GAP_MS);
        if gap_ms.max(delay_ms) > MAX_LATENCY_MS {
            return Err(InputError::new(format!("a wait is at most {MAX_LATENCY_MS} ms")));
        }
        let whole = |text: String| vec![(0, Bytes::from(text))];
        let timed = |event| encode_event(event).map(|bytes| (gap_ms, bytes));
        let (content_type, chunks) = match (&self.json, &self.body, &self.sse) {
            (Some(json), None, None) => ("application/json", whole(json.to_string())),
            (None, body, None) => ("text/plain; charset=utf-8", whole(body.iter().map(to_text).collect())),
            (None, None, Some(events)) => (sse::CONTENT_TYPE, events.iter().map(timed).try_collect()?),
            _ => return Err(InputError::new("a reply has only one of `json`, `body` and `sse`")),
        };
        // Cookies cannot be joined into one value, as other repeated headers can.
        let fields = |(name, value): (&String, &Value)| match value.as_array() {
            Some(cookies) if name.eq_ignore_ascii_case("set-cookie") => {
                cookies.iter().map(|cookie| (name.clone(), to_text(cookie))).collect()
            }
            _ => vec![(name.clone(), to_text(value))],
        };
        let mut headers: Vec<_> = self.headers.iter().flatten().flat_map(fields).collect();
        if !headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("content-type")) {
            headers.push(("content-type".into(), content_type.into()));
        }
        let status = self.status.as_ref().map_or(Some(200), |status| status.as_u64()?.try_into().ok());
        let status = status.ok_or_else(|| InputError::new("a status is a whole number, from 200 to 999"))?;
        let head =
            Head::new(status, headers).map_err(|flaw| InputError::new(format!("the reply has {flaw}")))?;
        Ok(Reply { delay_ms, head, chunks, repeat: false })
    }
}

/// A value in which `{ expr = "…" }` may stand for any part.
#[derive(Clone)]
pub enum ValueTemplate {
    Plain(Value),
    Computed(Expression),
    List(Vec<ValueTemplate>),
    Table(Vec<(String, ValueTemplate)>),
}

impl ValueTemplate {
    pub fn fill(&self, scope: &Scope) -> Result<Value, EvalError> {
        match self {
            Self::Plain(value) => Ok(value.clone()),
            Self::Computed(expression) => scope.evaluate(expression),
            Self::List(items) => items.iter().map(|item| item.fill(scope)).collect(),
            Self::Table(fields) => {
                fields.iter().map(|(name, field)| Ok((name, field.fill(scope)?))).collect()
            }
        }
    }
}

impl Written<ValueTemplate> {
    /// Fills in the expressions, and builds the reply.
    pub fn compute(&self, scope: &Scope, delay_ms: u64) -> Result<Reply, InputError> {
        let filled = self.clone().try_map(|value, _| value.fill(scope));
        filled.map_err(|error| InputError::new(error.to_string()))?.reply(delay_ms)
    }
}

/// An endpoint's `reply`.
#[derive(Clone)]
pub enum EndpointReply {
    Fixed(Reply),
    /// A reply that is computed for each request, and a list of every expression in it.
    Computed(Box<Written<ValueTemplate>>, Vec<Expression>),
}
