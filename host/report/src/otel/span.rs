//! Spans and their attributes.

use std::time::{SystemTime, UNIX_EPOCH};

use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue};
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{Span, Status};
use uuid::Uuid;

#[expect(clippy::disallowed_methods, reason = "a trace's dates are no part of a run's results")]
pub fn now_ns() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

/// Parses a hexadecimal id. Returns `None` unless it has `size` bytes and is not all zeros.
fn id_from_hex(text: &str, size: usize) -> Option<Vec<u8>> {
    hex::decode(text).ok().filter(|id| id.len() == size && id.iter().any(|byte| *byte != 0))
}

/// Makes the spans of one trace.
pub struct SpanFactory {
    pub trace: Vec<u8>,
    /// The caller's span, if the run is part of a larger trace.
    pub parent: Vec<u8>,
}

impl SpanFactory {
    pub fn new(traceparent: Option<&str>) -> Self {
        let inherited = match traceparent.unwrap_or_default().split('-').collect::<Vec<_>>()[..] {
            [_, trace, parent, _] => id_from_hex(trace, 16).zip(id_from_hex(parent, 8)),
            _ => None,
        };
        let (trace, parent) = inherited.unwrap_or_else(|| (Uuid::new_v4().into_bytes().into(), Vec::new()));
        Self { trace, parent }
    }

    pub fn span(&self, name: &str, parent: &[u8], start_ns: u64) -> Span {
        Span {
            trace_id: self.trace.clone(),
            span_id: Uuid::new_v4().as_bytes()[8..].into(),
            parent_span_id: parent.into(),
            name: name.into(),
            kind: SpanKind::Internal.into(),
            start_time_unix_nano: start_ns,
            end_time_unix_nano: start_ns,
            ..Default::default()
        }
    }
}

pub trait IntoAttribute {
    /// Converts to an attribute's value. Returning `None` leaves the attribute out.
    fn value(self) -> Option<Value>;
}

impl IntoAttribute for &str {
    fn value(self) -> Option<Value> {
        Some(Value::StringValue(self.into()))
    }
}

impl IntoAttribute for bool {
    fn value(self) -> Option<Value> {
        Some(Value::BoolValue(self))
    }
}

impl IntoAttribute for u64 {
    fn value(self) -> Option<Value> {
        Some(Value::IntValue(self as i64))
    }
}

impl IntoAttribute for &[String] {
    fn value(self) -> Option<Value> {
        let values = self.iter().map(|item| AnyValue { value: item.as_str().value() }).collect();
        (!self.is_empty()).then_some(Value::ArrayValue(ArrayValue { values }))
    }
}

impl<T: IntoAttribute> IntoAttribute for Option<T> {
    fn value(self) -> Option<Value> {
        self?.value()
    }
}

pub trait SpanExt {
    fn set(&mut self, key: &str, value: impl IntoAttribute) -> &mut Self;
    fn fail(&mut self, message: &str);
}

impl SpanExt for Span {
    fn set(&mut self, key: &str, value: impl IntoAttribute) -> &mut Self {
        if let value @ Some(_) = value.value() {
            let value = Some(AnyValue { value });
            self.attributes.push(KeyValue { key: key.into(), value, ..Default::default() });
        }
        self
    }

    fn fail(&mut self, message: &str) {
        self.status = Some(Status { code: StatusCode::Error.into(), message: message.into() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_traceparent_is_continued() {
        let (trace, parent) = ("0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331");
        let ids = SpanFactory::new(Some(&format!("00-{trace}-{parent}-01")));
        assert_eq!([hex::encode(ids.trace), hex::encode(ids.parent)], [trace, parent]);
        for bad in ["0000000000000000", "b7ad", "+7ad6b7169203331"] {
            let ids = SpanFactory::new(Some(&format!("00-{trace}-{bad}-01")));
            assert_eq!((ids.trace.len(), ids.parent.len()), (16, 0));
        }
    }
}
