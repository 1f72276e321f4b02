//! Tests of an agent's environment, and of how its end is described. None starts a process.

use std::ffi::{OsStr, OsString};
use std::net::TcpListener;
use std::path::Path;

use bulwark_common::files::Files;
use bulwark_core::Target;
use bulwark_http::ServiceListener;
use bulwark_manifest::PackSources;

use crate::Launcher;
use crate::NetworkAccess::{self, Isolated, Open, Recording, Shielded};
use crate::environment::{Environment, listener_services, no_proxy};
use crate::support_files::SupportFiles;
use crate::tool_link::ProxyLink;

/// A target with the service `pay` at `url`.
fn target(url: &str) -> Target {
    let manifest = format!(
        r#"
        name = "shop"
        tasks = ["refund"]
        rules = [{{ says = "None.", check = "true" }}]
        agent.command = ["agent"]
        agent.env = {{ KEY = "scrubbed-secret-1", MODE = "test", SELF = "localhost:{{port}}" }}
        agent.pass_env = ["PASSED"]
        services.mail.url = "https://10.1.2.3"
        services.pay = {{ url = "{url}", env = "PAY_URL" }}
        "#
    );
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("bulwark.toml"), manifest).unwrap();
    bulwark_manifest::load(Files::open(folder.path()).unwrap(), PackSources::NONE).unwrap()
}

pub fn shop() -> Target {
    target("https://api.pay.invalid/v1")
}

fn launcher(network: NetworkAccess) -> Launcher {
    Launcher::new(&std::env::current_exe().unwrap(), Path::new("."), network).unwrap()
}

fn inherit(network: NetworkAccess, port: Option<u16>) -> Environment {
    let names = ["PATH", "MODE", "PASSED", "SECRET", "all_proxy", "SSL_CERT_FILE"];
    Environment::inherit(&shop(), network, port, names.into_iter().map(|name| (name.into(), "own".into())))
}

fn listed(environment: &Environment) -> String {
    let entry = |(name, value): (&OsString, &OsString)| format!("{}={}", name.display(), value.display());
    Vec::from_iter(environment.0.iter().map(entry)).join(" ")
}

#[test]
fn a_trial_gets_only_the_variables_that_are_named() {
    let expected = "KEY=scrubbed-secret-1 MODE=test PASSED=own PATH=own SELF=localhost:80";
    assert_eq!(listed(&inherit(Isolated, Some(80))), expected);
    assert_eq!(listed(&inherit(Open, Some(80))), expected);
}

#[test]
fn a_real_run_gets_the_users_variables_and_no_stand_in() {
    let expected = "MODE=own PASSED=own PATH=own SECRET=own SELF=localhost:{port}";
    assert_eq!(listed(&inherit(Recording, None)), expected);
    assert_eq!(listed(&inherit(Shielded, None)), expected);
}

#[test]
fn every_client_is_led_to_the_proxy() {
    let (target, files) = (shop(), SupportFiles::new(&std::env::current_exe().unwrap(), false).unwrap());
    assert_eq!(listener_services(&target), [None, Some(1)]);
    let sockets = [(1, None), (2, Some(1))].map(|(port, service)| ServiceListener {
        socket: TcpListener::bind("127.0.0.1:0").unwrap(),
        port,
        service,
    });
    let (proxy, pay) = ("127.0.0.1:1", "127.0.0.1:2");
    for network in [Isolated, Recording, Shielded] {
        let mut environment = inherit(network, None);
        environment.route_to_proxy(&target, network, &files, &sockets);
        let get = |name: &str| environment.0.get(OsStr::new(name)).map(|value| value.to_str().unwrap());
        assert_eq!(get("https_proxy").unwrap(), format!("http://{proxy}"));
        assert_eq!(get("PAY_URL").unwrap(), format!("http://{pay}/v1"));
        assert_eq!(std::fs::read_to_string(get("SSL_CERT_FILE").unwrap()).unwrap(), files.authority.pem());
        assert!(Path::new(get("PYTHONPATH").unwrap()).join("sitecustomize.py").is_file());
        let path = get("PATH").unwrap();
        assert!(path.starts_with(files.path("bin").to_str().unwrap()) && path.ends_with("own"), "{path}");
        let link = ProxyLink::in_path(path).map(|link| (link.port, link.network));
        assert!(link == (network != Shielded).then_some((1, network)));
        assert_eq!(get("BULWARK_RECORDING").is_some(), network == Recording);
    }
}

#[test]
fn loopback_bypasses_the_proxy_unless_its_calls_must_be_seen() {
    assert_eq!(no_proxy(&shop(), Isolated, "db.invalid"), "127.0.0.1,localhost,::1");
    assert_eq!(no_proxy(&shop(), Recording, "db.invalid"), "");
    assert_eq!(no_proxy(&target("http://[::1]:8000"), Isolated, ""), "");
}

#[test]
fn shield_keeps_only_the_entries_of_no_proxy_that_cover_no_service() {
    let covering = [
        "*",
        "PAY.invalid",
        ".pay.invalid",
        "*.invalid",
        "i.pay.invalid",
        "pay.invalid:443",
        "10.0.0.0/8",
        "https://api",
    ];
    for entry in covering {
        assert_eq!(no_proxy(&shop(), Shielded, entry), "127.0.0.1,localhost,::1", "{entry}");
    }
    assert_eq!(
        no_proxy(&shop(), Shielded, "db.invalid, pay.invalid,,192.168.0.0/16 db.invalid"),
        "127.0.0.1,localhost,::1,192.168.0.0/16,db.invalid"
    );
}

#[cfg(unix)]
#[test]
fn an_exit_is_described_with_the_last_line_that_names_an_error() {
    use std::os::unix::process::ExitStatusExt;

    let launcher = launcher(Isolated);
    let describe =
        |raw, log: &str| launcher.describe_exit(std::process::ExitStatus::from_raw(raw), log.as_bytes());
    assert_eq!(describe(9, " \n"), "the agent was killed by signal 9");
    for (log, line) in [
        ("one\ntwo\n\n", "two"),
        ("KeyError: a\nTypeError: b\n    at Error.run (x.js)\nNode.js v22\n", "TypeError: b"),
        (&format!("RetryError: c\n{}}}\n\nNode.js v22\n", "  field: 1,\n".repeat(99)), "RetryError: c"),
        ("adk.QuotaError: \nslow down\n\n429\n", "adk.QuotaError: slow down 429"),
        ("httpx.ReadTimeout: slow\nsee the file.Log: here\n", "httpx.ReadTimeout: slow"),
    ] {
        assert_eq!(describe(1 << 8, log), format!("the agent exited with code 1: {line}"));
    }
}

#[test]
fn an_error_names_the_innermost_line_of_the_agents_own_code() {
    let python = "Traceback (most recent call last):\n  File \"/app/main.py\", line 9, in <module>\n    run()\n  File \"/app/my tools/pay.py\", line 4, in run\n    get()\n  File \"/v/site-packages/httpx/a.py\", line 7, in get\n  File \"<frozen os>\", line 1\n";
    let stack = "    at get (/app/node_modules/x/a.js:1:2)\n    at async run (file:///app/pay.mts:4:11)\n    at file:///app/main.mjs:9:1\n";
    let header = "file:///app/main.mjs:2\nimport { no } from 'node:fs';\n         ^^\n";
    for (log, described) in [
        (format!("{python}KeyError: a\n"), "KeyError: a (at pay.py:4)"),
        (format!("{python}handled\nKeyError: a\n"), "KeyError: a"),
        (format!("TypeError: b\n{stack}\nNode.js v22\n"), "TypeError: b (at pay.mts:4)"),
        (
            format!("{header}SyntaxError: c\n    at link (node:internal/a.js:1:2)\n"),
            "SyntaxError: c (at main.mjs:2)",
        ),
    ] {
        let said = launcher(Open).with_error_line("it crashed".into(), log.as_bytes());
        assert_eq!(said, format!("it crashed: {described}"));
    }
}

#[test]
fn a_failed_lookup_is_explained_only_in_isolation() {
    let describe = |network| launcher(network).with_error_line("it crashed".into(), b"Error: ENOTFOUND");
    assert_eq!(describe(Open), "it crashed: Error: ENOTFOUND");
    assert_eq!(
        describe(Isolated),
        "it crashed: Error: ENOTFOUND (a client in it ignores HTTPS_PROXY, and a trial has no other network)"
    );
}
