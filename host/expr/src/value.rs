//! Converts between JSON and CEL values.

use cel::common::types::{CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString};
use cel::common::value::Val;
use serde_json::Value;

use crate::error::EvalError;

// CEL's maps are hash maps. Macros see their keys sorted (`cost::range`), so the order never shows.
#[allow(clippy::disallowed_types)]
type Fields = std::collections::HashMap<CelMapKey<'static>, Box<dyn Val>>;

pub fn from_json(json: Value) -> Box<dyn Val> {
    match json {
        Value::Null => Box::new(CelNull),
        Value::Bool(flag) => Box::new(CelBool::from(flag)),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => Box::new(CelInt::from(whole)),
            None => Box::new(CelDouble::from(number.as_f64().unwrap_or(f64::NAN))),
        },
        Value::String(text) => Box::new(CelString::from(text)),
        Value::Array(items) => Box::new(CelList::from(items.into_iter().map(from_json).collect::<Vec<_>>())),
        Value::Object(fields) => Box::new(CelMap::from(
            fields.into_iter().map(|(key, field)| (key.into(), from_json(field))).collect::<Fields>(),
        )),
    }
}

pub fn to_json(value: &cel::Value) -> Result<Value, EvalError> {
    Ok(match value {
        cel::Value::Null => Value::Null,
        cel::Value::Bool(flag) => (*flag).into(),
        cel::Value::Int(number) => (*number).into(),
        cel::Value::UInt(number) => (*number).into(),
        cel::Value::Float(number) if number.is_finite() => (*number).into(),
        cel::Value::String(text) => text.as_str().into(),
        cel::Value::List(items) => items.iter().map(to_json).collect::<Result<_, _>>()?,
        cel::Value::Map(fields) => {
            return fields.map.iter().map(|(key, field)| Ok((key.to_string(), to_json(field)?))).collect();
        }
        other => return Err(EvalError::NotJson(other.type_of().to_string())),
    })
}
