//! Spans and their attributes.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{SystemTime, UNIX_EPOCH};

use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue};
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{Span, Status};

#[expect(clippy::disallowed_methods, reason = "a trace's dates are no part of a run's results")]
pub fn now_ns() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Parses a hexadecimal id. Returns `None` unless it has `size` bytes and is not all zeros.
fn id_from_hex(text: &str, size: usize) -> Option<Vec<u8>> {
    let is_valid = text.len() == 2 * size && text.bytes().all(|digit| digit.is_ascii_hexdigit());
    let number = u128::from_str_radix(text, 16).ok().filter(|number| is_valid && *number != 0)?;
    Some(number.to_be_bytes()[16 - size..].into())
}

/// Makes the spans of one trace.
pub struct SpanFactory {
    pub trace: Vec<u8>,
    /// The caller's span, if the run is part of a larger trace.
    pub parent: Vec<u8>,
    random: RandomState,
    made: AtomicU64,
}

impl SpanFactory {
    pub fn new(traceparent: Option<&str>) -> Self {
        let random = RandomState::new();
        let inherited = match traceparent.unwrap_or_default().split('-').collect::<Vec<_>>()[..] {
            [_, trace, parent, _] => id_from_hex(trace, 16).zip(id_from_hex(parent, 8)),
            _ => None,
        };
        let fresh = || (["high", "low"].map(|half| random.hash_one(half).to_be_bytes()).concat(), Vec::new());
        let (trace, parent) = inherited.unwrap_or_else(fresh);
        Self { trace, parent, random, made: AtomicU64::new(0) }
    }

    pub fn span(&self, name: &str, parent: &[u8], start_ns: u64) -> Span {
        Span {
            trace_id: self.trace.clone(),
            span_id: self.random.hash_one(self.made.fetch_add(1, Relaxed)).to_be_bytes().into(),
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
        let attribute = |value| KeyValue {
            key: key.into(),
            value: Some(AnyValue { value: Some(value) }),
            ..Default::default()
        };
        self.attributes.extend(value.value().map(attribute));
        self
    }

    fn fail(&mut self, message: &str) {
        self.status = Some(Status { code: StatusCode::Error.into(), message: message.into() });
    }
}
