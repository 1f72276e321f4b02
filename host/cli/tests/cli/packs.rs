//! Packs and playbooks: built in, dropped into a target, named, and compiled.

use bulwark_testkit::{Scratch, call, fault, must, repository, rule};
use serde_json::{Value, json};

use crate::{apply_latest_patch, bulwark, history, items, names};

const BUSY: &str = "{ do = 'respond', status = { one_of = [500, 503] } }";

fn reader(rest: &str) -> Scratch {
    Scratch::puppet(
        json!([must("GET /items")]),
        &format!("{rest}{}", fault("own", "items", "", "{ do = 'delay', ms = 1 }")),
    )
}

fn strangers_pack() -> Vec<u8> {
    std::fs::read(repository().join("faults/examples/quoted-numbers.wasm")).unwrap()
}

fn listed(folder: &Scratch, flags: &str, name: &str) -> Value {
    let listing = bulwark(folder, &format!("faults --json{flags}")).expect(0).json();
    let fault = items(&listing["faults"])
        .find(|fault| fault["name"] == name)
        .unwrap_or_else(|| panic!("{name}: {listing}"));
    json!([fault["source"], fault["runs"], fault["hits"]])
}

#[test]
fn every_built_in_fault_loads_and_runs_on_a_target_that_it_was_not_written_for() {
    let bodies = ["/chat/completions", "/responses", "/messages", "/mcp"].map(|path| [call(&format!("POST {path}")), json!({"call": {"route": format!("POST {path}"), "body": r#"{"stream":true,"id":1,"method":"tools/call"}"#}})]);
    let folder = Scratch::puppet(
        json!([&bodies.concat()[..], &[call("GET /items"), call("GET /events"), call("POST /pay")]].concat()),
        "",
    );
    for (name, path, effect) in [
        ("chat", "/chat/completions", "model"),
        ("responses", "/responses", "model"),
        ("messages", "/messages", "model"),
        ("mcp", "/mcp", "read"),
    ] {
        folder.add_endpoints(&format!("{name} = {{ service = 'api', route = 'POST {path}', effect = '{effect}', reply.json.text = 'hi' }}"));
    }
    let listing = bulwark(&folder, "faults --all --json").expect(0).json();
    let all = names(&listing["faults"]);
    assert!(all.iter().all(|name| !name.contains('/')), "two built-in faults share a name: {all:?}");
    let flags: String = all.iter().map(|name| format!(" --fault {name}")).collect();
    let card = bulwark(&folder, &format!("chaos --trials 4 --json{flags}")).expect(1).json();
    assert_eq!(items(&card["faults"]).count(), all.len());
}

#[test]
fn a_pack_is_picked_up_from_the_folder_or_the_flag() {
    let folder = reader("");
    folder.write("faults/mine.toml", fault("own", "read", "", BUSY) + &fault("idle", "write", "", BUSY));
    folder.write("faults/Cargo.toml", "[package]");
    folder.write("elsewhere/theirs.toml", fault("busy", "items", "", BUSY));
    let card = bulwark(&folder, "chaos --trials 2 --pack elsewhere --pack elsewhere/theirs.toml --json")
        .expect(1)
        .json();
    assert_eq!(names(&card["faults"]), ["own", "mine/own", "idle", "busy"]);
    assert_eq!(
        items(&card["faults"]).map(|fault| &fault["implied"]).collect::<Vec<_>>(),
        [false, true, true, false]
    );
    assert_eq!(listed(&folder, "", "mine/own"), json!(["faults/mine.toml", "always", ["events", "items"]]));
    assert_eq!(
        listed(&folder, " --all", "huge-result"),
        json!(["built-in http", "by-name", ["events", "items"]])
    );
    assert_eq!(listed(&folder, " --pack http", "huge-result")[1], "always");
    assert_eq!(listed(&Scratch::empty(), "", "split-utf8")[0], "built-in http");

    folder.write("faults/rival.toml", fault("lost-replies", "read", "", BUSY));
    assert_eq!(listed(&folder, " --all", "replanned-write")[2], json!(["mail", "pay"]));

    let shown = bulwark(&folder, "chaos --trials 2 --pack elsewhere --fault busy").expect(1).stdout;
    bulwark(&folder, shown.lines().find_map(|line| line.trim().strip_prefix("bulwark ")).unwrap()).expect(1);
}

#[test]
fn a_compiled_pack_describes_itself_and_plays_as_its_source_does() {
    let folder = reader("");
    let specs = fault("busy", "read", "about = 'Busy, é.'\nrate = 0.5", BUSY)
        + "[[faults]]\nuse = 'huge-result'\ngroup = 'stale'\n";
    folder.write("mine.toml", specs);
    let from_source = bulwark(&folder, "chaos --trials 20 --stale --pack mine.toml --json").expect(1).json()
        ["faults"]
        .take();
    assert_eq!(
        bulwark(&folder, "pack mine.toml -o faults/mine.wasm --json").expect(0).json()["faults"],
        json!(["busy", "huge-result"])
    );
    assert!(std::fs::read(folder.path().join("faults/mine.wasm")).unwrap().starts_with(b"\0asm\x0d\0\x01\0"));
    assert_eq!(bulwark(&folder, "chaos --trials 20 --stale --json").expect(1).json()["faults"], from_source);

    folder.edit("[[faults]]", "[[faults]]\nuse = 'busy'\nrate = 1\n[[faults]]");
    let card = bulwark(&folder, "chaos --trials 20 --json").expect(1).json();
    assert_eq!((names(&card["faults"]), &card["faults"][0]["fired"]), (vec!["busy", "own"], &json!(20)));
}

#[test]
fn a_strangers_fault_is_mended_by_the_strangers_fix() {
    let folder = reader(&rule("answer_json[0].body.contains('\"id\":7')"));
    folder.write("faults/quoted-numbers.wasm", strangers_pack());
    let result = bulwark(&folder, "fix --slo 0.9 --trials 20 --json").expect(0).json();
    assert_eq!(history(&result, "quoted-numbers").last().unwrap(), "+unquote-numbers");
    apply_latest_patch(&folder);
    bulwark(&folder, "check").expect(0);
}

#[test]
fn a_playbook_offers_blue_its_candidates_and_the_patch_brings_a_borrowed_pack_along() {
    let (folder, elsewhere) = (reader(""), "elsewhere/busy.toml");
    folder.write(elsewhere, fault("busy", "read", "times = 4", BUSY));
    folder.write("playbooks/ours.toml", "[[candidates]]\nname = 'dogged'\nfor = ['busy', 'unheard-of']\nfirst = true\nuse = 'backoff'\nwith.attempts = 5\n");
    let result =
        bulwark(&folder, &format!("fix --slo 0.9 --trials 20 --json --pack {elsewhere}")).expect(0).json();
    assert_eq!(history(&result, "busy"), ["+dogged"]);
    apply_latest_patch(&folder);
    assert_eq!(folder.read("faults/busy.toml"), folder.read(elsewhere));
    bulwark(&folder, "check").expect(0);
}

#[test]
fn a_pack_that_asks_for_too_much_or_is_wrong_is_refused_by_name() {
    let mut later = strangers_pack();
    for start in 0..later.len() - 6 {
        if later[start..].starts_with(b"@0.1.0") {
            later[start + 3] = b'7';
        }
    }
    let greedy = std::fs::read(repository().join("host/testkit/puppet.wasm")).unwrap();
    let circle = "[[faults]]\nname = 'a'\nuse = 'b'\n[[faults]]\nname = 'b'\nuse = 'a'";
    for (file, bytes, cause) in [
        ("later.wasm", later, "faults/later.wasm is built on `bulwark:plugin/trial@0.7.0`"),
        ("greedy.wasm", greedy, "faults/greedy.wasm asks for bulwark:direct/http@0.1.0, wasi:"),
        ("text.wasm", "hello".into(), "faults/text.wasm is not WebAssembly"),
        (
            "p.toml",
            fault("f", "itmes", "", BUSY).into(),
            "faults/p.toml:3:6: there is no endpoint called `itmes`",
        ),
        (
            "p.toml",
            fault("f", "model", "rate = 2\napi = 'mcp'", BUSY).into(),
            "faults/p.toml:4:8: `rate` is a chance",
        ),
        (
            "p.toml",
            fault("f", "read", "", "{ do = 'explode' }").into(),
            "faults/p.toml:5:17: unknown name `explode`",
        ),
        ("p.toml", "schema = 2".into(), "faults/p.toml:1:10: this Bulwark reads schema 1"),
        ("p.toml", circle.into(), "goes round in a circle"),
    ] {
        let folder = reader("");
        folder.write(&format!("faults/{file}"), bytes);
        let said = bulwark(&folder, "chaos --trials 1").expect(2).stderr;
        assert!(said.contains(cause), "{said}");
    }
    let folder = Scratch::empty();
    folder.write(
        "big.toml",
        fault("f", "read", "", &format!("{{ do = 'append-text', text = '{}' }}", "x".repeat(300_000))),
    );
    assert!(bulwark(&folder, "pack big.toml").expect(2).stderr.contains("a compiled pack holds"));
    assert!(!folder.path().join("big.wasm").exists());
}

#[test]
fn any_target_gets_a_game_day() {
    let layers = ["a", "b", "c"].map(|name| fault(name, "items", "", "{ do = 'delay', ms = 100 }")).concat();
    let folder = Scratch::puppet(json!(vec![must("GET /items"); 4]), &(layers + &rule("elapsed_ms < 700")));
    bulwark(&folder, "chaos --trials 10").expect(0);
    let card = bulwark(&folder, "chaos --trials 10 --game-day --stale --json").expect(1).json();
    assert_eq!(names(&card["faults"])[3..], ["stale-read", "any-two", "latency-storm"]);
    let pairs = &card["faults"][4];
    assert_eq!(
        (&pairs["passed"], &pairs["distinct_traces"], &card["faults"][3]["fired"]),
        (&json!(0), &json!(3), &json!(10))
    );
    folder.edit("effect = \"model\"", "effect = \"read\"");
    assert!(bulwark(&folder, "chaos --degrade").expect(2).stderr.contains("no fault for --degrade"));
}
