//! `init`, from HAR files and OpenAPI documents as people save them.

use bulwark_testkit::Scratch;
use serde_json::{Value, json};

use crate::{as_saved, bulwark, command, everything_in, finish, items};

const HAR: &str = include_str!("samples/shop.har");
const OPENAPI: &str = include_str!("samples/shop.yaml");

/// Imports a file into a target whose agent reads an order and refunds it. Returns the two bodies that it got.
fn import(flag: &str, file: &[u8]) -> (Scratch, [Value; 2]) {
    let form = json!({"route": "POST https://api.shop.test/v1/refunds", "body": r#"{"order": "1042", "password": "other-1"}"#});
    let acts =
        json!([{"call": {"route": "GET https://api.shop.test/v1/orders/1042?token=mine"}}, {"call": form}]);
    let (folder, elsewhere) = (
        Scratch::new(&format!(
            "name = 'shop'\ntasks = [{}]\nagent.component = 'puppet.wasm'\n",
            json!(acts.to_string())
        )),
        Scratch::empty(),
    );
    elsewhere.write("my thé export", file);
    let drafted =
        finish(command(&folder, &format!("init --json {flag}")).arg(elsewhere.path().join("my thé export")))
            .expect(0)
            .json();
    let described = |endpoint: &Value| {
        format!("{} {} {}", endpoint["name"], endpoint["effect"], endpoint["idempotency_header"])
    };
    assert_eq!(
        Vec::from_iter(items(&drafted["endpoints"]).map(described)),
        [r#""create_refund" "write" "idempotency-key""#, r#""get_order" "read" null"#]
    );
    let replay = bulwark(&folder, "replay --seed 1 --json").expect(0).json();
    let results: Value = serde_json::from_str(replay["answer"].as_str().unwrap()).unwrap();
    (folder, [0, 1].map(|index| serde_json::from_str(results[index]["body"].as_str().unwrap()).unwrap()))
}

#[test]
fn a_har_file_becomes_scrubbed_cassettes() {
    let loosely_typed = HAR.replace("120.4", "\"120.4\"").replace("201,", "201.0,");
    for file in as_saved(HAR).into_iter().chain([loosely_typed.into()]) {
        let (folder, [order, refund]) = import("--from-har", &file);
        assert_eq!((&order["item"], refund), (&json!("thé 🫖"), json!({"id": "re_1"})));
        let written = everything_in(&folder.path().join("cassettes")) + &folder.read("bulwark.toml");
        assert!(!written.contains("planted") && written.contains("latency_ms = 120"), "{written}");
    }
}

#[test]
fn an_openapi_document_becomes_replies() {
    let swagger = json!({"swagger": "2.0", "host": "api.shop.test", "basePath": "/v1", "paths": {
        "/orders/{id}": {"get": {"responses": {"200": {"examples": {"application/json": {"item": "thé 🫖", "country": "NO"}}}}}},
        "/refunds": {"post": {"parameters": [{"in": "header", "name": "Idempotency-Key"}], "responses": {"201": {"schema": {"example": {"id": "re_1", "reason": null}}}}}},
    }});
    for file in as_saved(OPENAPI).into_iter().chain([swagger.to_string().into()]) {
        let (_, [order, refund]) = import("--from-openapi", &file);
        assert_eq!(
            (&order["item"], &order["country"], refund),
            (&json!("thé 🫖"), &json!("NO"), json!({"id": "re_1", "reason": null}))
        );
    }
}

#[test]
fn a_file_that_cannot_be_used_is_refused_with_its_cause() {
    let relative = OPENAPI.replace("https://{region}.shop.test", "");
    for (flags, file, cause) in [
        ("--from-har", &HAR.as_bytes()[..400], "not valid JSON"),
        ("--from-har", b"{}", "no `log.entries`"),
        ("--from-har", b"PK\x03\x04", "zip archive"),
        ("--from-har", b"{\"caf\xe9\": 1}", "neither UTF-8 nor UTF-16"),
        ("--only nowhere --from-har", HAR.as_bytes(), "no API call among its 4 entries"),
        ("--from-openapi", HAR.as_bytes(), "not an OpenAPI document"),
        ("--from-openapi", b"a: [", "not valid YAML"),
        ("--from-openapi", relative.as_bytes(), "--url"),
    ] {
        let folder = Scratch::empty();
        folder.write("file", file);
        let stderr = bulwark(&folder, &format!("init {flags} file")).expect(2).stderr;
        assert!(
            stderr.contains(cause)
                && !stderr.contains("planted")
                && !folder.path().join("bulwark.toml").exists(),
            "{stderr}"
        );
    }
}

#[test]
fn an_operation_keeps_its_own_server_and_loses_its_secrets() {
    let folder = Scratch::empty();
    let example = json!({"content": {"application/json": {"example": {"api_key": "planted"}}}});
    let document = json!({"openapi": "3.0.0", "servers": [{"url": "https://api.shop.test"}], "paths": {
        "/files/{name}.{type}": {"servers": [{"url": "https://up.files.test"}], "get": {"responses": {"200": example}}},
        "/lost": {"get": {"responses": {"200": {"$ref": "other.yaml#/a"}}}},
    }});
    folder.write("api.json", document.to_string());
    let drafted = bulwark(&folder, "init --from-openapi api.json --json").expect(0).json();
    assert_eq!(
        (&drafted["endpoints"][0]["service"], &drafted["endpoints"][0]["route"]),
        (&json!("files"), &json!("GET /files/{name}"))
    );
    assert!(
        drafted["notes"][0].as_str().unwrap().contains("other.yaml")
            && !folder.read("bulwark.toml").contains("planted")
    );
}
