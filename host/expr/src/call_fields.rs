//! The CEL functions that read a call's fields: `texts`, `recipients`, `links` and `mentions`.

use bulwark_common::fields::{self, Leaf, normalise_text};
use cel::common::types::{CelBool, DYN_TYPE};
use cel::common::value::CowVal;
use cel::{DeclarationError, Env, ExecutionError};
use serde_json::Value;

use crate::cost::{Arguments, Evaluated};
use crate::value::{from_json, to_json};

pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    env.add_overload("texts", "texts", vec![DYN_TYPE], |arguments| {
        gather(arguments, |leaf| vec![leaf.normalised_text()])
    })?;
    env.add_overload("recipients", "recipients", vec![DYN_TYPE], |arguments| {
        gather(arguments, |leaf| leaf.recipients())
    })?;
    env.add_overload("links", "links", vec![DYN_TYPE], |arguments| {
        gather(arguments, |leaf| Vec::from_iter(fields::links(&leaf.raw_text())))
    })?;
    env.add_overload("mentions", "mentions", vec![DYN_TYPE, DYN_TYPE], mentions)
}

fn json(arguments: &Arguments, index: usize) -> Result<Value, ExecutionError> {
    to_json(&cel::Value::try_from(arguments[index].as_ref())?)
        .map_err(|flaw| ExecutionError::function_error("texts", flaw))
}

fn gather<'b, 'v>(arguments: Arguments<'b, 'v>, of: fn(&Leaf) -> Vec<String>) -> Evaluated<'b, 'v> {
    Ok(CowVal::Owned(from_json(fields::leaves(&json(&arguments, 0)?).iter().flat_map(of).collect())))
}

fn mentions<'b, 'v>(arguments: Arguments<'b, 'v>) -> Evaluated<'b, 'v> {
    let (Value::String(text), Value::String(value)) = (json(&arguments, 0)?, json(&arguments, 1)?) else {
        return Err(ExecutionError::function_error("mentions", "expected two texts"));
    };
    Ok(CowVal::owned(CelBool::from(fields::mentions(&normalise_text(&text), &normalise_text(&value)))))
}
