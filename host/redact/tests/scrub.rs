//! What is scrubbed, what is left, and that a scrubbed request still matches.

use bulwark_common::http::{Headers, Request};
use bulwark_core::matching::RequestMatcher;
use bulwark_redact::{Scrubber, without_secrets};
use serde_json::json;

fn request(path: &str, headers: &[(&str, &str)], body: &str) -> Request {
    let headers =
        Headers::new(headers.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect());
    Request {
        method: "POST".into(),
        path: path.into(),
        headers: headers.unwrap(),
        body: body.to_owned().into(),
    }
}

#[test]
fn each_kind_goes_and_the_request_still_matches() {
    let form = [("content-type", "application/x-www-form-urlencoded")];
    for (real, gone) in [
        (request("/a?key=p%2Flanted", &[], r#"{"note": "p/lanted"}"#), "lanted"),
        (request("/a", &[("x-api-key", "planted")], "it is planted."), "planted"),
        (request("/a", &[("authorization", "Basic cGxhbnRlZDo=")], "it is planted."), "planted"),
        (request("/a", &form, "card[cvc]=987&client_secret=planted"), "987"),
        (request("/a", &[], r#"{"arguments": "{\"password\": \"planted\"}"}"#), "planted"),
        (request("/bot123456789:AAplantedAAAAAAAAAAAAAAAAAAAAAAAAAA/send", &[], ""), "planted"),
        (request("/users/ada%40planted.test", &[], ""), "planted"),
        (request("/a", &[], r#"{"customer": {"name": "Zoë Planted"}, "text": "Dear Zo\u00eb,"}"#), "Zo"),
        (request("/a", &[], "Error: DB_PASSWORD=planted123"), "planted"),
        (request("/a", &[], "<a><x:password>planted</x:password></a>"), "planted"),
        (request("/a", &[], r#"[{"name": "api_key", "value": "planted"}]"#), "planted"),
        (request("/cb?code=planted1234567890", &[], ""), "planted"),
        (request("/a", &[], r#"{"full_name": "Maria Planted", "label": "MARIA PLANTED"}"#), "PLANTED"),
        (request("/a", &[], r#"{"zip": "94107", "prompt": "Ship to 94107."}"#), "94107"),
        (request("/a", &[], r#"{"phone": 4155552671, "prompt": "Call 4155552671."}"#), "4155552671"),
        (request("/a", &[], "Card 4111 1111 1111 1111, please"), "4111"),
        (request("/a", &[], "Call +44 20 7946 0958 or pay GB82 WEST 1234 5698 7654 32"), "WEST"),
        (request("/a", &[], "postgres://me:planted@db/x and sk-planted12345"), "planted"),
    ] {
        let (scrubbed, matcher) = (Scrubber::for_request(&real).request(&real), RequestMatcher::default());
        assert!(!format!("{scrubbed:?}").contains(gone), "{scrubbed:?}");
        assert_eq!(matcher.loose_key(&scrubbed), matcher.loose_key(&real));
    }
}

#[test]
fn what_an_agent_works_with_is_left() {
    let body = json!({"max_tokens": 5, "next_page_token": "abc123def456", "name": "Green Tea", "amount": 4900, "id": "ch_3Qx1", "at": 1_767_225_600});
    let real = request(
        "/v1/orders/1234567890123456?page_token=abc123def456",
        &[("idempotency-key", "ch_3Qx1")],
        &body.to_string(),
    );
    let scrubbed = Scrubber::for_request(&real).request(&real);
    assert_eq!((scrubbed.path, scrubbed.body), (real.path, real.body));
}

#[test]
fn half_of_a_surrogate_pair_is_left_and_the_address_beside_it_goes() {
    let body = r#"{"\udc00": "cut \ud83d", "list": ["\ud83d for ada@corp-mail.com"]}"#;
    let real = request("/notes", &[], body);
    let scrubbed = String::from_utf8(Scrubber::for_request(&real).request(&real).body.into()).unwrap();
    assert!(scrubbed.starts_with(&body[..body.find("ada@").unwrap()]), "{scrubbed}");
    assert!(!scrubbed.contains("ada@corp-mail.com"), "{scrubbed}");
}

#[test]
fn an_address_that_is_split_over_a_stream_goes() {
    let event = |piece| format!("data: {}\n\n", json!({"choices": [{"delta": {"content": piece}}]}));
    let stream = ["To ada", "@plan", "ted.test", " now"].map(event).concat();
    let scrubbed = Scrubber::default().body(&Headers::content_type("text/event-stream"), stream.as_bytes());
    let whole = Scrubber::default().text("To ada@planted.test");
    assert_eq!(String::from_utf8(scrubbed).unwrap(), [&*whole, "", "", " now"].map(event).concat());
}

#[test]
fn a_kept_domain_keeps_its_addresses_and_no_others() {
    let mut scrubber = Scrubber::default();
    scrubber.keep("@planted.test");
    let scrubbed = scrubber.text("ada@Planted.test, eve@notplanted.test");
    assert!(scrubbed.starts_with("ada@Planted.test, ") && !scrubbed.contains("eve@"), "{scrubbed}");
}

#[test]
fn code_loses_its_passwords_and_nothing_else() {
    for code in [
        r#"smtp_password = "planted""#,
        r#"const TOKEN: &str = "planted";"#,
        "connect(user='ada', passwd='planted')",
        r#"{"client_secret": "planted"}"#,
        r#"settings["api_key"] = "planted""#,
        r#"secret := "planted""#,
    ] {
        assert_eq!(without_secrets(code), code.replace("planted", "scrubbed-secret"));
    }
    for code in [
        r#"password = os.environ["DB_PASSWORD"]"#,
        r#"cache_key = "orders""#,
        r#"page_token = "first""#,
        r#"{"Authorization": "Bearer " + key}"#,
    ] {
        assert_eq!(without_secrets(code), code);
    }
}

fn recorded(kind: &str, body: &[u8]) -> Vec<u8> {
    let (mut scrubber, headers) = (Scrubber::default(), Headers::content_type(kind));
    scrubber.learn_response(&headers, body);
    scrubber.body(&headers, body)
}

#[test]
fn a_secret_goes_from_every_container() {
    for (kind, body) in [
        ("application/json", r#"{"PAGERDUTY_API_KEY": "planted99"}"#),
        ("application/json", r#"{"page_access_token": "planted99", "recovery_codes": ["planted98"]}"#),
        ("application/json", r#"{"secret": {"value": "planted99"}, "SecretString": "planted98"}"#),
        ("application/json", r#"{"tokens": {"access": "Zq81planted73kdl20vm48"}}"#),
        ("application/x-ndjson", "{\"id\": 1}\n{\"password\": \"planted99\"}\n"),
        ("text/csv", "user,password\r\nsvc,\"planted,99\"\r\n"),
        ("text/xml", r#"<r key="1" api_key="planted98"><Token><![CDATA[planted99]]></Token></r>"#),
        ("text/plain", "See https://shop.example/cb?next=%2Fa%3Fapi_key%3Dplanted99"),
        (
            "multipart/form-data",
            "--x\r\nContent-Disposition: form-data; name=\"password\"\r\n\r\nplanted99\r\n--x--\r\n",
        ),
    ] {
        let scrubbed = String::from_utf8(recorded(kind, body.as_bytes())).unwrap();
        assert!(!scrubbed.contains("planted") && scrubbed.contains("scrubbed-secret"), "{scrubbed}");
    }
}

#[test]
fn a_body_keeps_its_charset_and_a_number_stays_a_number() {
    let scrubbed = recorded(
        "application/json; charset=iso-8859-1",
        b"{\"last_name\": \"M\xfcller\", \"drink\": \"caf\xe9\"}",
    );
    assert!(
        scrubbed.starts_with(b"{\"last_name\": \"Anon") && scrubbed.ends_with(b"caf\xe9\"}"),
        "{}",
        scrubbed.escape_ascii()
    );
    let scrubbed: serde_json::Value =
        serde_json::from_slice(&recorded("application/json", br#"{"pin": 482913}"#)).unwrap();
    assert!(scrubbed["pin"].as_u64().is_some_and(|pin| pin != 482_913), "{scrubbed}");
}

#[test]
fn tokens_of_text_and_ids_are_no_secrets() {
    for body in [
        r#"{"text": "Refund approved", "logprobs": [{"token": " approved", "logprob": -0.1}, {"token": "Refund2024", "logprob": -1}]}"#,
        r#"[{"sid": "SM0123456789abcdef0123456789abcdef"}, {"sid": "SMfedcba9876543210fedcba9876543210"}]"#,
        r#"{"errors": {"password": "is too short"}, "token_type": "bearer", "key": "PROJ-1042"}"#,
    ] {
        assert_eq!(String::from_utf8(recorded("application/json", body.as_bytes())).unwrap(), body);
    }
}

#[test]
fn an_address_goes_from_the_stream_of_every_model_api() {
    let sse = |event: serde_json::Value| format!("data: {event}\n\n");
    let events: [&dyn Fn(&str) -> String; 5] = [
        &|piece| {
            sse(
                json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": piece}}),
            )
        },
        &|piece| sse(json!({"type": "response.output_text.delta", "output_index": 0, "delta": piece})),
        &|piece| {
            sse(
                json!({"choices": [{"delta": {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}}]}),
            )
        },
        &|piece| sse(json!({"candidates": [{"content": {"parts": [{"text": piece}]}}]})),
        &|piece| format!("{}\n", json!({"message": {"content": piece}, "done": false})),
    ];
    for event in events {
        let stream = ["To grace", ".hopper", "@corp", "-mail.com now"].map(event).concat();
        let whole = Scrubber::default().text("To grace.hopper@corp-mail.com");
        let scrubbed = String::from_utf8(recorded("text/event-stream", stream.as_bytes())).unwrap();
        assert_eq!(scrubbed, [&*whole, "", "", " now"].map(event).concat());
    }
}

#[test]
fn an_empty_form_matches_its_recording() {
    let (form, stored) =
        (request("/a", &[("content-type", "application/x-www-form-urlencoded")], ""), request("/a", &[], ""));
    assert_eq!(RequestMatcher::default().exact_key(&form), RequestMatcher::default().exact_key(&stored));
}

#[test]
fn personal_data_goes_as_real_apis_spell_it() {
    for (body, gone) in [
        (r#"{"Password__c": "plum-Otter-4471"}"#, "Otter"),
        (r#"{"SSN__c": "412783956"}"#, "412783956"),
        (r#"{"last_name": {"S": "Abernathy"}}"#, "Abernathy"),
        (r#"[{"property": "firstname", "value": "Casimir"}]"#, "Casimir"),
        (r#"{"mobilephone": "0612349911"}"#, "0612349911"),
        (r#"{"email": "hans@bücher.de", "passwort": "hans77!"}"#, "hans"),
        (r#"{"values": [["Id", "Last Name"], [7, "Throckmorton"]]}"#, "Throckmorton"),
        ("individual[dob][day]=17&individual[dob][month]=11", "17"),
        (r#"From: "Smith, John" <j@corp-mail.com>"#, "Smith"),
        ("To: Maria de la Cruz <m@corp-mail.com>, 王小明 <w@corp-mail.com>", "Maria"),
        ("To: 王小明 <w@corp-mail.com>", "王"),
        ("Content-Transfer-Encoding: quoted-printable\n\nWrite to maria.lopez@g=\nmx.de now", "lopez"),
        ("Call me on 06 12 34 98 76.", "34 98"),
        (r#"{"phone": "+1 415 867 2931", "to": "14158672931"}"#, "8672931"),
    ] {
        let scrubbed = String::from_utf8(recorded("text/plain", body.as_bytes())).unwrap();
        assert!(!scrubbed.contains(gone), "{scrubbed}");
    }
}

#[test]
fn what_only_looks_like_personal_data_is_left() {
    for (body, left) in [
        (
            r#"[{"last_name": "Price"}, {"Price": 120, "text": "Refund the Price"}]"#,
            r#"{"Price": 120, "text": "Refund the Price"}"#,
        ),
        (r#"[{"first_name": "Bill"}, {"type": "Bill"}]"#, r#"{"type": "Bill"}"#),
        (r#"{"zip": "10425", "id": 10425, "text": "Order 10425"}"#, "Order 10425"),
        (r#"{"dob": {"day": 17, "month": 4, "year": 1983}}"#, r#"{"day": 1, "month": 1, "year": 1983}"#),
        (r#"{"name": "payments", "full_name": "acme/payments"}"#, r#""name": "payments""#),
        (
            r#"{"order_id": "4111111111111111", "phone": "iPhone 15"}"#,
            r#"4111111111111111", "phone": "iPhone 15"#,
        ),
        (
            "Buy 2 Google Drive seats from git@github.com:acme/app.git",
            "2 Google Drive seats from git@github.com",
        ),
    ] {
        let scrubbed = String::from_utf8(recorded("text/plain", body.as_bytes())).unwrap();
        assert!(scrubbed.contains(left), "{scrubbed}");
    }
}

#[test]
fn a_phone_number_has_one_stand_in_with_or_without_its_country() {
    let scrubber = Scrubber::default();
    assert_eq!(scrubber.text("(415) 867-2931"), scrubber.text("+14158672931"));
}
