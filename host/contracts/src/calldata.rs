//! Encodes the values that Halmos chose for a function's arguments, as the contract ABI says.

use std::collections::BTreeMap;

use itertools::Itertools;
use num_bigint::BigUint;
use serde_json::Value;

use crate::ast::{items, text};

pub const WORD: usize = 32;

/// The bytes of each value, by its name and type as Halmos joins them: `amount_uint256`, `list[1].to_address`, `list_length`.
#[derive(Clone, Default, PartialEq)]
pub struct Arguments(pub BTreeMap<String, Vec<u8>>);

pub fn left_padded(bytes: &[u8], size: usize) -> Vec<u8> {
    [&vec![0; size.saturating_sub(bytes.len())], bytes].concat()
}

pub fn right_padded(bytes: &[u8]) -> Vec<u8> {
    [bytes, &vec![0; bytes.len().next_multiple_of(WORD) - bytes.len()]].concat()
}

fn word(number: usize) -> Vec<u8> {
    left_padded(&number.to_be_bytes(), WORD)
}

/// Encodes what a function that returns these `bytes` answers.
pub fn returned_bytes(bytes: &[u8]) -> Vec<u8> {
    [word(WORD), word(bytes.len()), right_padded(bytes)].concat()
}

/// Encodes values as a tuple. Each comes with whether its size is dynamic, and so does the result.
fn tuple(parts: Vec<(Vec<u8>, bool)>) -> (Vec<u8>, bool) {
    let head_size: usize =
        parts.iter().map(|(bytes, is_dynamic)| if *is_dynamic { WORD } else { bytes.len() }).sum();
    let (mut head, mut tail) = (Vec::new(), Vec::new());
    for (bytes, is_dynamic) in parts {
        if is_dynamic {
            head.extend(word(head_size + tail.len()));
            tail.extend(bytes);
        } else {
            head.extend(bytes);
        }
    }
    let is_dynamic = !tail.is_empty();
    ([head, tail].concat(), is_dynamic)
}

/// Returns a list of parameters as a signature has it, such as `(uint256,(address,bool)[])`.
pub fn parameter_types(inputs: &Value) -> String {
    let type_of = |input: &Value| match text(input, "type").strip_prefix("tuple") {
        Some(dimensions) => parameter_types(&input["components"]) + dimensions,
        None => text(input, "type").into(),
    };
    format!("({})", items(inputs).iter().map(type_of).join(","))
}

/// Shows a value to people. `key` is its name and type.
pub fn describe(key: &str, bytes: &[u8]) -> String {
    let ((name, kind), number) = (key.rsplit_once('_').unwrap_or((key, "")), BigUint::from_bytes_be(bytes));
    match kind {
        "length" => format!("{name}.length = {number}"),
        "address" => format!("{name} = {number:#042x}"),
        "bool" => format!("{name} = {}", number != BigUint::ZERO),
        _ if kind.starts_with("uint") => format!("{name} = {number}"),
        _ if kind.starts_with("int") => {
            format!("{name} = {}", num_bigint::BigInt::from_signed_bytes_be(bytes))
        }
        _ => format!("{name} = 0x{}", bulwark_common::text::clip(&hex::encode(bytes), 2 * WORD + 2)),
    }
}

impl Arguments {
    /// Encodes one argument. Halmos leaves out a value that does not matter, and then it is zero or empty.
    fn encode_one(&self, name: &str, kind: &str, components: &Value) -> (Vec<u8>, bool) {
        let value = |suffix: &str| self.0.get(&format!("{name}_{suffix}")).cloned().unwrap_or_default();
        let length = || usize::from(u16::try_from(BigUint::from_bytes_be(&value("length"))).unwrap_or(0));
        if let Some((element, size)) = kind.strip_suffix(']').and_then(|kind| kind.rsplit_once('[')) {
            let elements = (0..size.parse().unwrap_or_else(|_| length()))
                .map(|index| self.encode_one(&format!("{name}[{index}]"), element, components));
            let encoded = tuple(elements.collect());
            return if size.is_empty() { ([word(length()), encoded.0].concat(), true) } else { encoded };
        }
        match kind {
            "tuple" => self.encode_fields(&format!("{name}."), components),
            "bytes" | "string" => {
                let mut bytes = value(kind);
                bytes.resize(length(), 0);
                ([word(length()), right_padded(&bytes)].concat(), true)
            }
            _ => (left_padded(&value(kind), WORD), false),
        }
    }

    fn encode_fields(&self, prefix: &str, inputs: &Value) -> (Vec<u8>, bool) {
        let encode = |input: &Value| {
            self.encode_one(
                &format!("{prefix}{}", text(input, "name")),
                text(input, "type"),
                &input["components"],
            )
        };
        tuple(items(inputs).iter().map(encode).collect())
    }

    /// Encodes the arguments of a function with these inputs in its ABI.
    pub fn encode(&self, inputs: &Value) -> Vec<u8> {
        self.encode_fields("", inputs).0
    }

    /// Whether each value belongs to one of these inputs.
    pub fn fit(&self, inputs: &Value) -> bool {
        let belongs = |key: &str, input: &Value| {
            key.strip_prefix(text(input, "name")).is_some_and(|rest| rest.starts_with(['_', '[', '.']))
        };
        self.0.keys().all(|key| items(inputs).iter().any(|input| belongs(key, input)))
    }

    pub fn describe(&self) -> String {
        self.0.iter().map(|(key, bytes)| describe(key, bytes)).join(", ")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nested_and_dynamic_arguments_are_encoded_as_the_abi_says() {
        let values = [
            ("big_one_uint256", vec![0xff; 32]),
            ("list_length", word(2)),
            ("list[1].to_address", word(0x77)),
            ("note_length", word(2)),
            ("note_bytes", vec![0, 1, 2]),
        ];
        let values = Arguments(values.into_iter().map(|(key, bytes)| (key.into(), bytes)).collect());
        let inputs = json!([
            {"name": "big_one", "type": "uint256"},
            {"name": "list", "type": "tuple[]", "components": [{"name": "to", "type": "address"}]},
            {"name": "note", "type": "bytes"},
        ]);
        let note = [vec![0, 1], vec![0; 30]].concat();
        let expected = [vec![0xff; 32], word(0x60), word(0xc0), word(2), word(0), word(0x77), word(2), note];
        assert_eq!(values.encode(&inputs), expected.concat());
        assert_eq!(parameter_types(&inputs), "(uint256,(address)[],bytes)");
        assert!(values.fit(&inputs) && !values.fit(&json!([{"name": "list"}])));
    }
}
