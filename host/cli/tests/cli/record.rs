//! `record`, on a Bash agent that takes its service from a variable and honours the proxy.

use bulwark_testkit::Scratch;
use serde_json::json;

use crate::upstream::Upstream;
use crate::{Ran, command, everything_in, finish, items};

const PRELUDE: &str = r#"
task=$(cat)
ask() {
  exec 3<>"/dev/tcp/127.0.0.1/${HTTP_PROXY##*:}"
  printf '%s %s HTTP/1.1\r\nconnection: close\r\nauthorization: Bearer %s\r\ncontent-length: %s\r\n\r\n%s' "$1" "$SHOP_URL$2" "$SHOP_TOKEN" "${#3}" "$3" >&3
  tail -n 1 <&3
}
"#;
const REFUND: &str = r#"
order=$(ask GET "/orders/${task##* }?api_key=$SEARCH_CODE")
ask POST /refunds "{\"order\": $order, \"password\": \"$VAULT\", \"at\": \"$(date -u +%FT%T.%N)Z\"}"
"#;
const PLANTED: [(&str, &str); 3] =
    [("SHOP_TOKEN", "plantedHeader"), ("SEARCH_CODE", "plantedQuery"), ("VAULT", "plantedBody")];

fn shop() -> Upstream {
    Upstream::start(|request, _| {
        match request.split([' ', '?']).nth(1).unwrap().strip_prefix("/v1/orders/") {
            Some(id) => (
                "200 OK\r\nset-cookie: session=plantedCookie123",
                json!({"id": id, "customer": {"name": "Ada Lovelace", "email": "ada@planted.test"}})
                    .to_string(),
            ),
            None => ("201 Created", json!({"id": "re_1", "echo": request}).to_string()),
        }
    })
}

fn agent(script: &str) -> Scratch {
    let folder = Scratch::empty();
    folder.write("agent.sh", format!("{PRELUDE}{script}"));
    folder
}

fn record(folder: &Scratch, shop: &Upstream, task: &str, flags: &str) -> Ran {
    let stdin = Scratch::empty();
    stdin.write("task", task);
    let mut command = command(folder, &format!("record {flags} -- bash agent.sh"));
    command.envs(PLANTED).env("SHOP_URL", format!("{}/v1", shop.url)).env("TMPDIR", folder.path());
    finish(command.stdin(std::fs::File::open(stdin.path().join("task")).unwrap()))
}

fn chaos(folder: &Scratch, flags: &str) -> Ran {
    finish(&mut command(folder, &format!("chaos --allow-network --json --trials 4 {flags}")))
}

#[test]
fn a_recording_is_a_working_target_with_no_secret_in_it() {
    let (folder, shop) = (agent(REFUND), shop());
    let ran = record(&folder, &shop, "Refund ada@planted.test for 1042\n", "--json").expect(0);
    assert!(ran.stderr.contains("REAL calls"));
    assert!(PLANTED.iter().all(|(_, key)| shop.requests().concat().contains(key)));
    let endpoints: Vec<_> = items(&ran.json()["endpoints"])
        .map(|endpoint| format!("{} {} {}", endpoint["name"], endpoint["route"], endpoint["effect"]))
        .collect();
    assert_eq!(
        endpoints,
        [r#""create_refund" "POST /v1/refunds" "write""#, r#""get_order" "GET /v1/orders/{id}" "read""#]
    );

    let card = chaos(&folder, "--fault timeout-after-commit").expect(1).json();
    assert_eq!(card["baseline"]["goal_met"], 4);
    assert_eq!(card["faults"][0]["weak_links"][0]["kind"], "no-timeout");
    assert_eq!(shop.requests().len(), 2);
    let on_disk = everything_in(folder.path()) + &ran.stdout + &ran.stderr;
    assert!(!on_disk.contains("planted") && !on_disk.contains("Lovelace"), "{on_disk}");
}

#[test]
fn recording_again_adds_a_task_and_keeps_what_the_user_wrote() {
    let (folder, shop) = (agent(REFUND), shop());
    record(&folder, &shop, "Refund 1042", "--target chaos/shop").expect(0);
    let edited = folder
        .read("chaos/shop/bulwark.toml")
        .replace("[limits]", "# Mine.\n[limits]")
        .replace("create_refund", "pay_back");
    folder.write("chaos/shop/bulwark.toml", format!("\u{feff}{}", edited.replace('\n', "\r\n")));
    let second = record(&folder, &shop, "Refund 1043", "--target chaos/shop --json").expect(0).json();
    assert_eq!(second["written"], json!(["chaos/shop/cassettes/shop/002.json", "chaos/shop/bulwark.toml"]));
    let expected = edited.replace(r#"["Refund 1042"]"#, r#"["Refund 1042", "Refund 1043"]"#);
    assert_eq!(folder.read("chaos/shop/bulwark.toml"), expected.replace('\n', "\r\n"));
    assert_eq!(
        chaos(&folder, "--target chaos/shop --fault write-unavailable").expect(0).json()["baseline"]["goal_met"],
        4
    );
}

#[test]
fn a_run_that_shows_nothing_writes_nothing() {
    for (script, task, cause) in [
        (
            "ask GET /orders/1; echo \"Error: $SHOP_TOKEN\" >&2; exit 4",
            "x",
            "code 4: Error: scrubbed-secret, after 1 real call",
        ),
        ("echo hello", "x", "no call that Bulwark saw"),
        (REFUND, "", "no task to record"),
    ] {
        let folder = agent(script);
        let stderr = record(&folder, &shop(), task, "--json").expect(2).stderr;
        assert!(stderr.contains(cause) && !folder.path().join("bulwark.toml").exists(), "{stderr}");
    }
}

#[test]
fn what_varies_needs_a_mask_only_for_an_exact_replay() {
    let folder = agent("ask POST /refunds \"{\\\"nonce\\\": \\\"n$RANDOM$RANDOM\\\"}\"");
    let drafted = record(&folder, &shop(), "x", "--json").json();
    if drafted["replays"].is_null() {
        return assert!(drafted["notes"][0].as_str().unwrap().contains("cannot be isolated"));
    }
    assert!(drafted["replays"] == true && drafted["first_attack"]["gaps"] == json!([]), "{drafted}");
    folder.edit("simulate = true", "");
    assert!(chaos(&folder, "--fault write-unavailable").expect(2).stderr.contains("nonce"));
    folder.edit("cassettes =", "mask.fields = ['/nonce']\ncassettes =");
    chaos(&folder, "--fault write-unavailable").expect(0);
}

#[test]
fn trouble_during_the_recording_does_not_become_normal() {
    let flaky = || {
        Upstream::start(|_, number| {
            (if number == 0 { "503 Busy" } else { "201 Created" }, json!({"try": number}).to_string())
        })
    };
    let folder = agent("ask POST /refunds {} | grep -q 1 || ask POST /refunds {}");
    record(&folder, &flaky(), "x", "--json").expect(0);
    assert!(!folder.read("cassettes/shop/001.json").contains("\"status\": 503"));

    let twice =
        record(&agent("ask POST /refunds {}; ask POST /refunds {}"), &shop(), "x", "--json").expect(0).json();
    assert!(twice["notes"][0].as_str().unwrap().contains("TOOK EFFECT TWICE"));
}

#[test]
fn a_key_in_a_dotenv_file_is_known_by_its_name() {
    let folder = agent(r#"SHOP_TOKEN=$(. ./.env; echo $LLM_API_KEY); ask POST /chat/completions {}"#);
    folder.write(".env", "# Mine.\nexport LLM_API_KEY='plantedInFile'\n");
    let drafted = record(&folder, &shop(), "x", "--json").expect(0).json();
    assert!(folder.read("bulwark.toml").contains(r#"live = { key_env = "LLM_API_KEY" }"#));
    assert!(drafted["notes"].to_string().contains("export LLM_API_KEY"));
}
