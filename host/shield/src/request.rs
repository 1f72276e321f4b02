//! Checks and reads the requests to shield's own routes.

use bulwark_common::limits::MAX_RUN_ID_CHARS;
use bulwark_common::seed::Digest;
use bulwark_common::text::is_valid_run_id;
use bytes::Bytes;
use http::{HeaderMap, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use serde_json::{Map, Value};

use crate::refusal::{RefusalCode, ShieldResult};

pub fn check_id(id: &str) -> ShieldResult<()> {
    let rule = || format!("an id is 1 to {MAX_RUN_ID_CHARS} letters, digits, `-`, `_` or `.`");
    if is_valid_run_id(id) { Ok(()) } else { Err(RefusalCode::BAD_REQUEST.because(rule())) }
}

/// Hashes the `Authorization` header that has this token. Comparing hashes gives nothing away by its timing.
pub fn credential(token: &str) -> Digest {
    Digest::of(format!("Bearer {token}"))
}

pub fn authorise(headers: &HeaderMap, credential: Option<&Digest>) -> ShieldResult<()> {
    if headers.contains_key(header::ORIGIN) {
        return Err(RefusalCode::FOREIGN_ORIGIN.because("a web page cannot call this route"));
    }
    let shown = headers.get(header::AUTHORIZATION).map(Digest::of);
    if credential.is_some() && shown.as_ref() != credential {
        return Err(RefusalCode::UNAUTHORIZED.because("send shield's token as `Authorization: Bearer TOKEN`"));
    }
    Ok(())
}

/// Reads a body of up to `max_bytes`. `name` is what the refusal calls that limit.
pub async fn read_body(body: Incoming, max_bytes: u64, name: &str) -> ShieldResult<Bytes> {
    match Limited::new(body, max_bytes as usize).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => {
            Err(RefusalCode::TOO_LARGE.because(format!("the body is over {name}")))
        }
        Err(_) => Err(RefusalCode::BAD_REQUEST.because("the body was cut short")),
    }
}

/// Reads the named string fields, each of up to `max_bytes`, from a JSON object that may have no others.
pub fn parse_fields<const N: usize>(
    body: &[u8],
    names: [&str; N],
    max_bytes: u64,
) -> ShieldResult<[Option<String>; N]> {
    let malformed = || {
        let message =
            format!("the body is a JSON object, whose only fields are the strings {}", names.join(" and "));
        RefusalCode::BAD_REQUEST.because(message)
    };
    let mut fields: Map<String, Value> = match body.trim_ascii() {
        [] => Map::new(),
        body => serde_json::from_slice(body).map_err(|_| malformed())?,
    };
    let mut found = [const { None }; N];
    for (name, slot) in names.iter().zip(&mut found) {
        *slot = match fields.remove(*name) {
            None | Some(Value::Null) => None,
            Some(Value::String(text)) if text.len() as u64 <= max_bytes => Some(text),
            Some(Value::String(_)) => {
                let message = format!("`{name}` is over {max_bytes} bytes (limits.output_bytes)");
                return Err(RefusalCode::TOO_LARGE.because(message));
            }
            Some(_) => return Err(malformed()),
        };
    }
    if fields.is_empty() { Ok(found) } else { Err(malformed()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_needs_the_whole_token_and_no_origin() {
        let code = |fields: &[(&'static str, &str)], token: Option<&str>| {
            let headers = fields.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            authorise(&headers.collect(), token.map(credential).as_ref()).map_err(|refusal| refusal.code)
        };
        assert_eq!(code(&[], None), Ok(()));
        assert_eq!(code(&[("authorization", "Bearer t0")], Some("t0")), Ok(()));
        assert_eq!(code(&[], Some("t0")), Err("unauthorized"));
        for wrong in ["t0", "Bearer t", "Bearer t00", "Basic t0"] {
            assert_eq!(code(&[("authorization", wrong)], Some("t0")), Err("unauthorized"), "{wrong}");
        }
        assert_eq!(code(&[("origin", "null")], None), Err("foreign_origin"));
        assert_eq!(
            code(&[("authorization", "Bearer t0"), ("origin", "null")], Some("t0")),
            Err("foreign_origin")
        );
    }

    #[test]
    fn an_id_is_short_and_plain() {
        assert!(check_id("Run-1_a.b").is_ok() && check_id(&"a".repeat(MAX_RUN_ID_CHARS)).is_ok());
        for id in ["", "a/b", "a b", "é", &"a".repeat(MAX_RUN_ID_CHARS + 1)] {
            assert_eq!(check_id(id).unwrap_err().code, "bad_request", "{id}");
        }
    }

    #[test]
    fn a_body_has_only_the_named_strings() {
        let parse = |body: &str| {
            parse_fields(body.as_bytes(), ["id", "task"], 3).map_err(|refusal| refusal.to_string())
        };
        assert_eq!(parse(" \n"), Ok([None, None]));
        assert_eq!(parse(r#"{"task": "a\u0062c", "id": null}"#), Ok([None, Some("abc".into())]));
        assert_eq!(parse(r#"{"task": "abcd"}"#).unwrap_err(), "`task` is over 3 bytes (limits.output_bytes)");
        for body in ["{", "[]", "null", r#"{"id": 1}"#, r#"{"other": "a"}"#] {
            let expected = "the body is a JSON object, whose only fields are the strings id and task";
            assert_eq!(parse(body).unwrap_err(), expected, "{body}");
        }
    }
}
