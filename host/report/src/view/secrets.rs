//! Keeps keys out of whatever a browser is given.

use std::sync::LazyLock;

use bulwark_core::scrub::{SECRET, holds_a_secret, names_a_secret, without_keys};
use serde_json::Value;

/// No key is shorter, and hiding a shorter value would garble text.
const MIN_KEY_CHARS: usize = 8;

static OWN_KEYS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let keys = variables.filter(|(name, value)| names_a_secret(name) && value.trim().len() >= MIN_KEY_CHARS);
    keys.map(|(_, value)| value.trim().into()).collect()
});

/// Hides a key by its field's name, by its shape, or because Bulwark's own environment holds it.
pub fn conceal(value: &mut Value) {
    within("", value);
}

fn within(place: &str, value: &mut Value) {
    match value {
        Value::String(text) if text.len() >= MIN_KEY_CHARS => {
            *text = without_keys(
                &OWN_KEYS.iter().fold(std::mem::take(text), |text, key| text.replace(key, SECRET)),
            );
        }
        Value::Array(items) => items.iter_mut().for_each(|item| within(place, item)),
        Value::Object(fields) => {
            let is_outer = matches!(place, "headers" | "query");
            for (name, field) in fields {
                match field.as_str() {
                    Some(text) if holds_a_secret(name, text) || (is_outer && names_a_secret(name)) => {
                        *field = SECRET.into()
                    }
                    _ => within(name, field),
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn keys_go_and_the_rest_stays() {
        let mut call = json!({
            "headers": {"x-api-key": "k", "idempotency-key": "order-12345678"},
            "body": {"password": "p", "note": "use sk-abcdefgh12345", "sort_key": "date"},
        });
        conceal(&mut call);
        assert_eq!(call["headers"], json!({"x-api-key": SECRET, "idempotency-key": "order-12345678"}));
        assert_eq!(
            call["body"],
            json!({"password": SECRET, "note": format!("use {SECRET}"), "sort_key": "date"})
        );
    }
}
