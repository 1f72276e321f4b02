//! What a request means to do, apart from how this attempt happens to spell it.

use std::collections::BTreeMap;

use bulwark_protocols::json::{Json, Kind, paths_below, segments, splice};
use bulwark_protocols::{is_idempotency_header, sse};
use bulwark_sdk::http::{Request, is_form};

pub type Intent = [u8; 32];

/// A header with one of these in its name differs between attempts, or says only how to talk. Every other header
/// counts, since it may name an account or an operation, and a write that is wrongly merged is lost.
const PER_ATTEMPT: &str = "accept attempt b3 baggage cache-control checksum content- correlation datadog digest dpop \
    expect hmac invocation langsmith last-event mcp-session newrelic nonce request-id requestid retry sentry \
    signature span stainless telemetry timeout timestamp trace user-agent amz-sdk security-token first-sent";
/// The headers that a new login changes.
pub const LOGIN_HEADERS: [&str; 2] = ["authorization", "cookie"];
/// The parameters of a signed `Authorization` that say who signed it.
const SIGNERS: [&str; 5] = ["credential", "keyid", "oauth_consumer_key", "oauth_token", "username"];
/// A cookie with one of these in its name may be a login. Others are set by proxies, even on an error page.
const LOGIN_COOKIES: [&str; 6] = ["account", "auth", "sess", "sid", "token", "user"];
/// The fields that carry an idempotency key in the body, as those of Square and AWS do.
const KEY_FIELDS: [&str; 4] = ["/idempotency_key", "/idempotencyKey", "/ClientToken", "/clientToken"];
/// These number a JSON-RPC attempt.
const ATTEMPT_FIELDS: [&str; 2] = ["/id", "/params/_meta"];
/// Anything deeper is compared as it is spelled.
const MAX_DEPTH: usize = 32;

/// Which fields of a body count, as the keys of JSON Pointers.
#[derive(Default)]
pub struct Fields {
    /// If there are any, only these.
    pub only: Vec<Vec<String>>,
    pub ignored: Vec<Vec<String>>,
}

pub struct Meaning {
    pub intent: Intent,
    /// The same, whoever is logged in.
    pub without_login: Intent,
}

/// Hashes the method, the path, the headers that matter and the body. Spacing and the order of fields do not count.
pub fn of(request: &Request, fields: &Fields) -> Meaning {
    let body = body(request, fields);
    let without = |left_out: &[&str]| {
        let kept = request.headers.iter().filter(|(name, _)| !left_out.contains(&name.as_str()));
        let mut headers: Vec<_> = kept.filter_map(|(name, value)| header(name, value)).collect();
        headers.sort();
        let headers = headers.join("\n");
        let parts = [&request.service, &request.method, &request.path, &headers].map(|part| part.as_bytes());
        hash(&[&hash(&parts), &body])
    };
    Meaning { intent: without(&[]), without_login: without(&LOGIN_HEADERS) }
}

pub fn is_signed(authorization: &str) -> bool {
    authorization.to_ascii_lowercase().contains("signature=")
}

/// What a header adds to a request's meaning, if anything.
fn header(name: &str, value: &str) -> Option<String> {
    let is_per_attempt = is_idempotency_header(name)
        || PER_ATTEMPT.split_whitespace().any(|word| name.contains(word))
        || name.split('-').any(|word| ["date", "time", "sign", "sig"].contains(&word));
    let pairs = || value.split([',', ';', ' ']).filter_map(|pair| pair.split_once('='));
    let meant = match name {
        _ if is_per_attempt => return None,
        "authorization" if is_signed(value) => {
            let signers = pairs().filter(|(key, _)| SIGNERS.contains(&&*key.to_ascii_lowercase()));
            // After its key, a SigV4 credential has the date.
            signers.filter_map(|(_, signer)| signer.split('/').next()).collect()
        }
        "cookie" => {
            let is_login =
                |key: &str| LOGIN_COOKIES.iter().any(|word| key.to_ascii_lowercase().contains(word));
            pairs().filter(|(key, _)| is_login(key)).map(|(_, login)| login).collect()
        }
        _ => value.to_owned(),
    };
    (!meant.is_empty()).then(|| format!("{name}: {meant}"))
}

fn body(request: &Request, fields: &Fields) -> Intent {
    // urllib labels any body as a form, so JSON is tried first.
    if let Some(json) = Json::parse(&request.body) {
        return document(json, fields);
    }
    match form(request).map(|form| serde_json::json!(form).to_string()) {
        Some(form) => document(Json::parse(form.as_bytes()).expect("it was written as JSON"), fields),
        None => hash(&[&request.body]),
    }
}

fn document(json: Json, fields: &Fields) -> Intent {
    let mut hasher = blake3::Hasher::new();
    let picked: Vec<_> =
        fields.only.iter().map(|path| path.iter().try_fold(json, |parent, key| parent.get(key))).collect();
    // A body with none of the fields must not be mistaken for every other such body.
    if picked.iter().any(Option::is_some) {
        for field in picked {
            hasher.update(b"field");
            field.into_iter().for_each(|field| add(&mut hasher, field, &[], 0));
        }
    } else {
        let per_attempt = if json.is_json_rpc() { &ATTEMPT_FIELDS[..] } else { &KEY_FIELDS };
        let per_attempt: Vec<_> = per_attempt.iter().map(|pointer| segments(pointer)).collect();
        let ignored: Vec<_> = fields.ignored.iter().chain(&per_attempt).map(Vec::as_slice).collect();
        add(&mut hasher, json, &ignored, 0);
    }
    hasher.finalize().into()
}

/// Hashes a value without the `ignored` paths below it. A number counts digit for digit.
fn add(hasher: &mut blake3::Hasher, json: Json, ignored: &[&[String]], depth: usize) {
    let add_text = |hasher: &mut blake3::Hasher, text: &str| {
        hasher.update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
    };
    hasher.update(&[json.kind() as u8]);
    let children = if depth < MAX_DEPTH { json.children() } else { Vec::new() };
    let is_empty =
        matches!(json.kind(), Kind::Array | Kind::Object) && json.text()[1..].trim_start().len() == 1;
    add_text(hasher, &if children.is_empty() && !is_empty { json.plain() } else { String::new() });
    for (key, child) in children {
        let below = paths_below(ignored, &key);
        if below.iter().all(|rest| !rest.is_empty()) {
            add_text(hasher.update(b":"), &key);
            add(hasher, child, &below, depth + 1);
        }
    }
    hasher.update(b".");
}

/// The fields of a form, URL-encoded or multipart. A file or any bytes that are no text stand as their hash.
pub fn form(request: &Request) -> Option<BTreeMap<String, Vec<String>>> {
    let mut form = BTreeMap::<_, Vec<_>>::new();
    if is_form(&request.headers) {
        form_urlencoded::parse(&request.body)
            .for_each(|(name, value)| form.entry(name.into()).or_default().push(value.into()));
        // Bytes that are no UTF-8 all decode to one character, which would make different values equal.
        return Some(form)
            .filter(|form| !form.values().flatten().any(|value: &String| value.contains('\u{fffd}')));
    }
    let (_, boundary) = request.header("content-type")?.split_once("boundary=")?;
    let delimiter = format!("--{}", boundary.split(';').next()?.trim().trim_matches('"'));
    let starts: Vec<_> =
        memchr::memmem::find_iter(&request.body, &delimiter).chain([request.body.len()]).collect();
    for part in starts.windows(2).map(|pair| &request.body[pair[0] + delimiter.len()..pair[1]]) {
        let (head, content) = part.split_at(memchr::memmem::find(part, b"\r\n\r\n").unwrap_or(0));
        let head = String::from_utf8_lossy(head);
        let name =
            head.split_once("; name=\"").and_then(|(_, rest)| rest.split('"').next()).unwrap_or_default();
        let text = str::from_utf8(content).ok().filter(|_| !head.contains("filename"));
        let field = text.and_then(|text| text.strip_prefix("\r\n\r\n")?.strip_suffix("\r\n"));
        let field = field.map_or_else(|| blake3::hash(part).to_string(), String::from);
        form.entry(name.into()).or_default().push(field);
    }
    (starts.len() > 1).then_some(form)
}

/// The reply to one attempt, made fit for another: a JSON-RPC client takes only a reply with its own id.
pub fn readdress(body: &[u8], request: &Request) -> Vec<u8> {
    let call = Json::parse(&request.body).filter(|call| call.is_json_rpc());
    let Some(id) = call.and_then(|call| call.get("id")) else { return body.into() };
    let events = sse::data_lines(body).filter_map(Json::parse);
    let results =
        Json::parse(body).into_iter().chain(events).filter(|message| message.get("method").is_none());
    splice(
        body,
        results.filter_map(|result| Some((result.get("id")?.span(body), id.text().into()))).collect(),
    )
}

pub fn hash(parts: &[&[u8]]) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize().into()
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");

    pub fn request(route: &str, headers: &[(&str, &str)], body: &str) -> Request {
        let (method, path) = route.split_once(' ').unwrap();
        let headers = headers.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
        Request {
            service: "pay".into(),
            method: method.into(),
            path: path.into(),
            headers,
            body: body.into(),
        }
    }

    fn meaning(headers: &[(&str, &str)], body: &str) -> Intent {
        of(&request("POST /refunds", headers, body), &Fields::default()).intent
    }

    #[test]
    fn spelling_does_not_change_the_intent_but_values_do() {
        let json = |body| meaning(&[], body);
        assert_eq!(json(r#"{"a":1,"b":["é"],"c":[]}"#), json(r#"{ "b": ["\u00e9"], "c": [ ], "a": 1 }"#));
        assert_ne!(json(r#"{"a":1,"b":2}"#), json(r#"{"a":1,"b":3}"#));
        assert_ne!(json(r#"{"a":1}"#), json(r#"{"a":"1"}"#));
        assert_ne!(json(r#"{"wei":100000000000000000000001}"#), json(r#"{"wei":100000000000000000000002}"#));
        assert_eq!(
            json(r#"{"jsonrpc":"2.0","id":1,"params":{}}"#),
            json(r#"{"jsonrpc":"2.0","id":2,"params":{}}"#)
        );
        assert_ne!(json(r#"{"id":1}"#), json(r#"{"id":2}"#));
        let form = |body| meaning(&[FORM], body);
        assert_eq!(form("a=x+y&b=2"), form("b=2&a=x%20y"));
        assert_ne!(form("a=1&a=2"), form("a=2"));
        assert_ne!(form("a=%e9"), form("a=%e8"));
    }

    #[test]
    fn a_multipart_boundary_is_no_part_of_the_meaning() {
        let multipart = |boundary: &str, file: &str| {
            let part = |head, content| {
                format!("--{boundary}\r\nContent-Disposition: form-data; {head}\r\n\r\n{content}\r\n")
            };
            let body = part("name=\"to\"", "ada")
                + &part("name=\"f\"; filename=\"a\"", file)
                + &format!("--{boundary}--\r\n");
            meaning(&[("content-type", &format!("multipart/form-data; boundary={boundary}"))], &body)
        };
        assert_eq!(multipart("aaa", "hi"), multipart("bbb", "hi"));
        assert_ne!(multipart("aaa", "hi"), multipart("aaa", "ho"));
        assert_ne!(multipart("aaa", "hi"), multipart("aaa", "hi "));
    }

    #[test]
    fn headers_count_unless_they_belong_to_one_attempt() {
        let signed = |key, date| {
            format!("AWS4-HMAC-SHA256 Credential={key}/{date}/eu/s3, SignedHeaders=host, Signature={date}")
        };
        for (name, one, other, is_same) in [
            ("stripe-account", "acct_A", "acct_B", false),
            ("x-amz-target", "Dynamo.GetItem", "Dynamo.DeleteItem", false),
            ("x-realm", "a", "b", false),
            ("authorization", "Bearer a", "Bearer b", false),
            ("authorization", &signed("A", 1), &signed("B", 1), false),
            ("authorization", &signed("A", 1), &signed("A", 2), true),
            ("cookie", "session=1", "session=2", false),
            ("cookie", "session=1", "session=1; __cf_bm=x", true),
            ("idempotency-key", "k1", "k2", true),
            ("x-amz-date", "1", "2", true),
            ("x-stainless-retry-count", "0", "1", true),
            ("x-stripe-client-telemetry", "1", "2", true),
        ] {
            assert_eq!(
                meaning(&[(name, one)], "{}") == meaning(&[(name, other)], "{}"),
                is_same,
                "{name}: {one}"
            );
        }
    }

    #[test]
    fn fields_can_be_picked_or_left_out() {
        let only = Fields { only: vec![segments("/order")], ..Fields::default() };
        let json = |body, fields| of(&request("POST /refunds", &[], body), fields).intent;
        assert_eq!(json(r#"{"order":7,"at":1}"#, &only), json(r#"{"order":7,"at":2}"#, &only));
        assert_ne!(json(r#"{"order":7}"#, &only), json(r#"{"order":8}"#, &only));
        assert_ne!(json(r#"{"id":7}"#, &only), json(r#"{"id":8}"#, &only));
        let ignored = Fields { ignored: vec![segments("/items/*/note")], ..Fields::default() };
        assert_eq!(
            json(r#"{"items":[{"n":1,"note":"a"}]}"#, &ignored),
            json(r#"{"items":[{"n":1}]}"#, &ignored)
        );
        assert_ne!(json(r#"{"items":[{"n":1}]}"#, &ignored), json(r#"{"items":[{"n":2}]}"#, &ignored));
    }
}
