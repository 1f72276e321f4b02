//! Tests of whole imports, from a HAR file or an OpenAPI document to a manifest.

use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::source::SourceFile;
use serde_json::{Value, json};

use crate::{DraftManifest, ImportContext, from_har, from_openapi};

/// Imports a HAR file, or else an OpenAPI document. Returns the manifest and the notes.
fn import(document: Value) -> Result<(DraftManifest, Vec<String>), InputError> {
    let folder = tempfile::tempdir().unwrap();
    let (files, file) = (Files::open(folder.path())?, SourceFile::new("api.json", document.to_string()));
    let (manifest, environment, source) = (DraftManifest::new("shop"), Default::default(), String::new());
    let context = ImportContext { files: &files, manifest, environment, source, keep: &[], scrub: &[] };
    let beside = |path: &str| Err(InputError::new(format!("there is no {path}")));
    let draft = match document.get("log") {
        Some(_) => from_har(context, &file, &beside, &[])?,
        None => from_openapi(context, &file, &beside, None, &[])?,
    };
    Ok((DraftManifest::read(&SourceFile::new("bulwark.toml", draft.manifest))?, draft.notes))
}

fn entry(method: &str, path: &str, status: u16) -> Value {
    let headers = json!([{"name": "Idempotency-Key", "value": "1"}]);
    json!({
        "request": {"method": method, "url": format!("https://api.shop.example{path}"), "headers": headers},
        "response": {"status": status, "content": {}},
    })
}

#[test]
fn a_har_file_gives_endpoints_rules_and_notes() {
    let entries = [
        entry("GET", "/orders/12", 503),
        entry("GET", "/orders/12", 200),
        entry("GET", "/orders/12", 304),
        entry("GET", "/orders/13", 304),
        entry("OPTIONS", "/refunds", 204),
        entry("POST", "/refunds", 201),
        entry("PUT", "/orders/12", 200),
    ];
    let (manifest, notes) = import(json!({"log": {"entries": entries}})).unwrap();
    let field = |endpoint, key| manifest.get(&["endpoints", endpoint, key]);
    assert_eq!(field("get_order", "route"), "GET /orders/{id}");
    assert_eq!(field("get_order", "idempotency_header"), Value::Null);
    assert_eq!(field("create_refund", "idempotency_header"), "idempotency-key");
    let rules = manifest.get(&["rules"]);
    assert_eq!([&rules[0]["check"], &rules[1]["check"]], ["!crashed", "size(effects.create_refund) <= 1"]);
    assert_eq!(rules[2]["says"], "`update_order` sets at most 1 different state.");
    let expected = [
        "left out 1 transient error that a retry got past; trials inject such errors as faults",
        "left out 1 call made as a preflight: OPTIONS api.shop.example/refunds",
        "left out 1 call with a 304, whose cached body is not in the file: GET api.shop.example/orders/13",
    ];
    assert_eq!(notes, expected);
}

#[test]
fn a_bad_entry_is_named() {
    for (content, problem) in [
        (json!({"encoding": "base64", "text": "?"}), "a body that is not valid base64"),
        (json!({"_file": "a.bin"}), "a body in another file (there is no a.bin)"),
    ] {
        let mut bad = entry("GET", "/orders", 200);
        bad["response"]["content"] = content;
        let error = import(json!({"log": {"entries": [bad]}})).err().unwrap();
        assert_eq!(error.message, format!("api.json has {problem}, in entry 1"));
    }
}

#[test]
fn an_openapi_document_gives_replies_and_names_its_broken_refs() {
    let replying = |schema: &str| json!({"responses": {"201": {"schema": {"$ref": schema}}}});
    let refund =
        json!({"properties": {"amount": {"type": "integer", "minimum": 5}, "has_more": {"type": "boolean"}}});
    let paths = json!({
        "/refunds": {"post": replying("#/Refund"), "get": replying("#/Gone"), "options": {}},
        "/orders": {"$ref": "orders.json"},
    });
    let document = json!({"swagger": "2.0", "host": "api.shop.example", "paths": paths, "Refund": refund});
    let (manifest, notes) = import(document).unwrap();
    assert_eq!(manifest.get(&["services", "shop", "url"]), "https://api.shop.example");
    let reply = json!({"status": 201, "json": {"amount": 5, "has_more": false}});
    assert_eq!(manifest.get(&["endpoints", "create_refund", "reply"]), reply);
    assert_eq!(manifest.get(&["rules"])[1]["says"], "The same `create_refund` never takes effect twice.");
    let expected = [
        "left out 1 operation (an agent has no use for OPTIONS or TRACE): OPTIONS /refunds",
        "left out 1 operation (there is no orders.json): /orders",
        "the reply to GET /refunds is not whole: `#/Gone` is not in the file",
    ];
    assert_eq!(notes[..3], expected);
}
