//! Tests of what is sent to code hosts, chats, collectors and neatlogs, and of the errors.

use std::time::Duration;

use bulwark_common::encoding;
use opentelemetry_proto::tonic::trace::v1::{Span, TracesData};
use prost::Message;
use serde_json::json;

use super::fixtures::{Service, calls, set_variables};
use crate::chat::Webhook;
use crate::collector::Collector;
use crate::control::ControlClient;
use crate::neatlogs::{TraceLister, fetch_spans};
use crate::project::{HostedProject, PullRequest, check_key};

const TOKEN: &str = "q7Zk2mXw9Lr4Tb8Vn3Hc";
const COMMENTS: &str = "GET /repos/shop/agent/issues/7/comments?per_page=100&page=1";
const PULL: PullRequest = PullRequest { from: "fix", into: "main", title: "Fix", body: "Why" };

fn github(service: &Service) -> HostedProject {
    set_variables(&[("GITHUB_API_URL", &service.url), ("GH_TOKEN", TOKEN)]);
    HostedProject::find(Some("git@git.corp.example:shop/agent.git")).unwrap()
}

#[test]
fn a_remote_names_its_project_and_its_host() {
    set_variables(&[]);
    for (remote, message) in [
        ("https://GitHub.com/shop/agent.git", "there is no token for shop/agent in GITHUB_TOKEN or GH_TOKEN"),
        ("git@gitlab.com:shop/team/agent.git", "there is no token for shop/team/agent in GITLAB_TOKEN"),
        ("ssh://git@gitlab.com:22/shop/agent/", "there is no token for shop/agent in GITLAB_TOKEN"),
        ("https://git.corp.example/shop/agent", "cannot tell which project on GitHub or GitLab this is"),
        ("../agent", "cannot tell which project on GitHub or GitLab this is"),
    ] {
        assert_eq!(HostedProject::find(Some(remote)).err().unwrap().message, message);
    }
}

#[test]
fn only_our_own_comment_is_edited() {
    let comment =
        |id: u64, author: u64| json!({"id": id, "user": {"id": author}, "body": "<!-- bulwark:k -->"});
    let listing = json!([comment(10, 2), comment(11, 1)]).to_string();
    let service = Service::answering(&[(200, r#"{"id": 1}"#), (200, &listing), (200, "{}")]);
    github(&service).upsert_comment(Some(7), "k", "New").unwrap();
    let requests = service.requests();
    assert_eq!(calls(&requests), ["GET /user", COMMENTS, "PATCH /repos/shop/agent/issues/comments/11"]);
    assert_eq!(requests[2].json(), json!({"body": "<!-- bulwark:k -->\nNew"}));
    assert_eq!(requests[2].headers["authorization"], format!("Bearer {TOKEN}"));
}

#[test]
fn a_long_comment_is_cut_at_the_end_of_a_line() {
    let service = Service::answering(&[(403, ""), (200, "[]"), (201, "{}")]);
    github(&service).upsert_comment(Some(7), "k", &"A line.\n".repeat(10_000)).unwrap();
    let posted = service.requests()[2].json();
    let body = posted["body"].as_str().unwrap();
    assert!((65_000..=65_536).contains(&body.len()), "{}", body.len());
    assert!(body.ends_with("A line.\n\n*The rest did not fit. The run's folder has the whole report.*\n"));
}

#[test]
fn gitlab_gets_a_note_on_the_jobs_merge_request() {
    let service = Service::answering(&[(200, r#"{"id": 1}"#), (200, "[]"), (201, "{}")]);
    set_variables(&[
        ("CI_API_V4_URL", &service.url),
        ("CI_PROJECT_ID", "shop/agent"),
        ("CI_MERGE_REQUEST_IID", "3"),
        ("GITLAB_TOKEN", TOKEN),
    ]);
    HostedProject::find(None).unwrap().upsert_comment(None, "k", "New").unwrap();
    assert_eq!(service.requests()[2].call, "POST /projects/shop%2Fagent/merge_requests/3/notes");
}

#[test]
fn a_key_cannot_close_its_marker() {
    assert_eq!(check_key("gate-1.x").unwrap(), "gate-1.x");
    assert!(check_key("a -->").is_err() && check_key("").is_err());
}

#[test]
fn a_pull_request_that_may_exist_is_not_posted_twice() {
    let open = json!([{"head": {"ref": "fix"}, "base": {"ref": "main"}, "html_url": "link"}]).to_string();
    let service = Service::answering(&[(200, "[]"), (502, ""), (200, &open)]);
    assert_eq!(github(&service).open_pull_request(PULL).unwrap(), "link");
    let listing = "GET /repos/shop/agent/pulls?state=open&head=shop%3Afix&per_page=100&page=1";
    assert_eq!(calls(&service.requests()), [listing, "POST /repos/shop/agent/pulls", listing]);
}

#[test]
fn an_echoed_token_is_not_in_the_error() {
    let service = Service::answering(&[(401, &format!("you sent Bearer {TOKEN}"))]);
    let error = github(&service).open_pull_request(PULL).unwrap_err();
    assert!(
        error.message.starts_with("cannot open the pull request: GitHub answered 401 you sent"),
        "{error}"
    );
    assert!(!error.message.contains(TOKEN), "{error}");
    assert!(error.hint.unwrap().starts_with("the token must be valid for shop/agent"));
}

fn slack(service: &Service) -> Webhook {
    set_variables(&[("SLACK_WEBHOOK_URL", &format!("{}/hooks/W5rt8Yp2Qx6Km9Zd", service.url))]);
    Webhook::from_env().unwrap().remove(0)
}

#[test]
fn a_chat_message_is_sent_again_after_a_rate_limit() {
    let service = Service::answering(&[(429, ""), (200, "ok")]);
    slack(&service).send(&json!({"text": "Passed"})).unwrap();
    let requests = service.requests();
    assert_eq!(calls(&requests), ["POST /hooks/W5rt8Yp2Qx6Km9Zd"; 2]);
    assert_eq!(requests[1].json(), json!({"text": "Passed"}));
}

#[test]
fn retries_end_after_four_tries() {
    let service = Service::answering(&[(503, ""); 4]);
    let error = slack(&service).send(&json!({})).unwrap_err();
    assert_eq!(error.to_string(), "the summary was not sent: Slack answered 503");
    assert_eq!(service.requests().len(), 4);
}

#[test]
fn no_error_shows_a_webhooks_url() {
    let service = Service::answering(&[(404, "no hook W5rt8Yp2Qx6Km9Zd")]);
    let error = slack(&service).send(&json!({})).unwrap_err().to_string();
    assert!(error.contains("answered 404 no hook") && !error.contains("W5rt8Yp2Qx6Km9Zd"), "{error}");
    set_variables(&[("DISCORD_WEBHOOK_URL", "hooks/W5rt8Yp2Qx6Km9Zd")]);
    assert_eq!(Webhook::from_env().err().unwrap().message, "DISCORD_WEBHOOK_URL is not an http or https URL");
}

#[test]
fn an_order_has_its_key_and_is_not_retried() {
    let service = Service::answering(&[(503, "busy")]);
    let shield = ControlClient::shield(service.url.parse().unwrap(), TOKEN.into());
    let error = shield.call("PUT", "/control?from=2", Some("case-1"), Some(&json!({"a": 1}))).unwrap_err();
    assert_eq!(error.to_string(), "answered 503 busy");
    let requests = service.requests();
    assert_eq!(calls(&requests), ["PUT /control?from=2"]);
    assert_eq!((&*requests[0].headers["idempotency-key"], requests[0].json()), ("case-1", json!({"a": 1})));
}

fn export(spans: &[Span]) {
    Collector::from_env().remove(0).unwrap().export(spans).unwrap();
}

fn span(name: &str) -> Span {
    Span { name: name.into(), span_id: vec![1; 8], ..Default::default() }
}

#[test]
fn a_collector_follows_the_standard_variables() {
    let service = Service::answering(&[(200, "")]);
    set_variables(&[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("{}/base/", service.url)),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-team=k4Jd%20p8Wq"),
        ("OTEL_SERVICE_NAME", "shop"),
    ]);
    export(&[span("run")]);
    let request = service.requests().remove(0);
    assert_eq!((&*request.call, &*request.headers["x-team"]), ("POST /base/v1/traces", "k4Jd p8Wq"));
    let group = &request.json()["resourceSpans"][0];
    assert_eq!(group["resource"]["attributes"][0]["value"]["stringValue"], "shop");
    assert_eq!(group["scopeSpans"][0]["spans"][0]["name"], "run");
}

#[test]
fn a_collector_can_be_unusable_or_turned_off() {
    let service = Service::answering(&[]);
    let endpoint = ("OTEL_EXPORTER_OTLP_ENDPOINT", &*service.url);
    set_variables(&[endpoint, ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")]);
    let error = Collector::from_env().remove(0).err().unwrap();
    assert_eq!(error.message, "the protocol is `grpc`, and Bulwark speaks http/protobuf and http/json");
    set_variables(&[endpoint, ("OTEL_SDK_DISABLED", "TRUE")]);
    assert!(Collector::from_env().is_empty());
}

fn use_neatlogs(service: &Service) {
    set_variables(&[
        ("NEATLOGS_ENDPOINT", &format!("{}/v1/traces", service.url)),
        ("NEATLOGS_API_KEY", TOKEN),
    ]);
}

#[test]
fn neatlogs_gets_batches_and_then_a_completion_marker() {
    let service = Service::answering(&[(200, ""); 2]);
    use_neatlogs(&service);
    export(&[span(&"x".repeat(1 << 20)), span("small")]);
    let requests = service.requests();
    assert_eq!(calls(&requests), ["POST /v1/traces"; 2]);
    let plain = encoding::decompress("gzip", &requests[1].body, 1 << 20).unwrap();
    let spans = TracesData::decode(&plain[..]).unwrap().resource_spans.remove(0).scope_spans.remove(0).spans;
    assert_eq!(Vec::from_iter(spans.iter().map(|span| &*span.name)), ["small", "neatlogs.trace.complete"]);
    assert_eq!(spans[1].parent_span_id, [1; 8]);
}

#[test]
fn a_trace_is_read_back_or_the_hint_says_what_to_do() {
    let dead = r#"{"finalizationStatus": "dlq"}"#;
    let service = Service::answering(&[(202, ""), (401, ""), (409, dead), (200, r#"{"spans": [1]}"#)]);
    use_neatlogs(&service);
    let read = || fetch_spans(&"A".repeat(32), Duration::ZERO).map_err(|error| error.hint);
    assert_eq!(read(), Err(Some("try again, or raise `--neatlogs-wait`".into())));
    assert_eq!(read(), Err(Some("check NEATLOGS_API_KEY".into())));
    assert_eq!(read(), Err(None));
    assert_eq!(read(), Ok(vec![json!(1)]));
    assert_eq!(service.requests()[0].call, format!("GET /api/traces/v3/{}", "a".repeat(32)));
}

#[test]
fn a_custom_host_of_neatlogs_needs_a_custom_endpoint() {
    let service = Service::answering(&[]);
    let credentials = ["NEATLOGS_TOKEN", "NEATLOGS_PROJECT_ID", "NEATLOGS_API_KEY"].map(|name| (name, TOKEN));
    set_variables(&[&credentials[..], &[("NEATLOGS_HOST", &service.url)]].concat());
    assert_eq!(TraceLister::new().err().unwrap().message, "polling neatlogs needs NEATLOGS_ENDPOINT");
}
