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

/// The same for a body, or a path with its query, before any of it is cut off. With no key, it stays as it is spelled.
pub fn concealed_text(text: &str) -> String {
    let json = serde_json::from_str::<Value>(text);
    let is_json = json.is_ok();
    let plain = json.unwrap_or_else(|_| {
        let field = |pair: &str| match pair
            .split_once('=')
            .filter(|(name, _)| !name.contains(' ') && names_a_secret(name))
        {
            Some((name, value)) => format!("{name}={SECRET}{}", if value.ends_with('&') { "&" } else { "" }),
            None => pair.into(),
        };
        text.split_inclusive(['?', '&']).map(field).collect::<String>().into()
    });
    let mut hidden = plain.clone();
    conceal(&mut hidden);
    match hidden {
        Value::String(hidden) if !is_json => hidden,
        hidden if hidden == plain => text.into(),
        hidden => hidden.to_string(),
    }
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
    fn a_text_loses_its_keys_and_keeps_its_spelling() {
        assert_eq!(concealed_text("/send?api_key=k&to=a"), format!("/send?api_key={SECRET}&to=a"));
        assert_eq!(concealed_text(r#"{"password": "p"}"#), json!({"password": SECRET}).to_string());
        for plain in [r#"{"b": 1, "a": 2}"#, "\"quoted\"", "Is it 2 & 2?"] {
            assert_eq!(concealed_text(plain), plain);
        }
    }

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
