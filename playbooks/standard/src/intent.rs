//! What a request means to do, apart from how this attempt happens to spell it.

use std::collections::BTreeMap;

use bulwark_sdk::http::{Request, is_form};
use serde_json::Value;
use serde_json::value::RawValue;

pub type Intent = [u8; 32];

/// Hashes the method, the path and the body. Headers, spacing and the order of fields do not count.
/// With `fields`, only those JSON Pointers of a JSON or form body count.
pub fn of(request: &Request, fields: &[String]) -> Intent {
    let body = match parsed_body(request) {
        None => request.body.clone(),
        Some(mut body) => {
            // These number the attempt, and differ on every retry.
            if let Some(call) = body.as_object_mut().filter(|call| call.contains_key("jsonrpc")) {
                call.remove("id");
                call.get_mut("params").and_then(Value::as_object_mut).map(|params| params.remove("_meta"));
            }
            let picked: Vec<_> = fields.iter().map(|field| body.pointer(field)).collect();
            // A body with none of the fields must not be mistaken for every other such body.
            let picked = picked.iter().any(Option::is_some).then(|| serde_json::json!(picked));
            picked.unwrap_or(body).to_string().into_bytes()
        }
    };
    hash(&[request.service.as_bytes(), request.method.as_bytes(), request.path.as_bytes(), &body])
}

/// The reply to one attempt, made fit for another: a JSON-RPC client takes only a reply with its own id.
pub fn readdress(body: Vec<u8>, request: &Request) -> Vec<u8> {
    let Some(call) = request.json().filter(|call| call.get("jsonrpc").is_some()) else { return body };
    let with_id = |text: &str| {
        let mut fields: BTreeMap<String, Box<RawValue>> = serde_json::from_str(text).ok()?;
        let is_result = !fields.contains_key("method");
        *fields.get_mut("id").filter(|_| is_result)? = serde_json::value::to_raw_value(&call["id"]).ok()?;
        serde_json::to_string(&fields).ok()
    };
    let line = |line: &str| {
        line.strip_prefix("data:").and_then(with_id).map_or(line.to_owned(), |data| format!("data: {data}\n"))
    };
    let Ok(text) = str::from_utf8(&body) else { return body };
    with_id(text).unwrap_or_else(|| text.split_inclusive('\n').map(line).collect()).into()
}

pub fn hash(parts: &[&[u8]]) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize().into()
}

fn parsed_body(request: &Request) -> Option<Value> {
    if !is_form(&request.headers) {
        return request.json();
    }
    let mut form = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in form_urlencoded::parse(&request.body) {
        form.entry(name).or_default().push(value);
    }
    // urllib labels any body as a form, so JSON is tried first here too.
    request.json().or_else(|| Some(serde_json::json!(form)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn post(content_type: &str, body: &str) -> Request {
        let headers = vec![("content-type".into(), content_type.into())];
        Request {
            service: "pay".into(),
            method: "POST".into(),
            path: "/refunds".into(),
            headers,
            body: body.into(),
        }
    }

    #[test]
    fn spelling_does_not_change_the_intent_but_values_do() {
        let json = |body| of(&post("application/json", body), &[]);
        assert_eq!(json(r#"{"a":1,"b":2}"#), json(r#"{ "b": 2, "a": 1 }"#));
        assert_ne!(json(r#"{"a":1,"b":2}"#), json(r#"{"a":1,"b":3}"#));
        let form = |body| of(&post("application/x-www-form-urlencoded", body), &[]);
        assert_eq!(form("a=x+y&b=2"), form("b=2&a=x%20y"));
        assert_ne!(form("a=1&a=2"), form("a=2"));
    }

    #[test]
    fn named_fields_alone_decide() {
        let json = |body| of(&post("application/json", body), &["/order".into()]);
        assert_eq!(json(r#"{"order":7,"at":1}"#), json(r#"{"order":7,"at":2}"#));
        assert_ne!(json(r#"{"order":7}"#), json(r#"{"order":8}"#));
        assert_ne!(json(r#"{"id":7}"#), json(r#"{"id":8}"#));
    }
}
