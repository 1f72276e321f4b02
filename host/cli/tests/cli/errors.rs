//! Each bad manifest, beside the error that it must give.

use bulwark_testkit::{Scratch, must};
use serde_json::json;

use crate::bulwark;

const GOOD: &str = r#"name = "mailbot"
tasks = ['[{"call": {"route": "POST /v1/messages"}}]']

[agent]
component = "puppet.wasm"

[services.mail]
url = "https://api.test"

[endpoints.send]
service = "mail"
route = "POST /v1/messages"
effect = "write"
reply = { status = 201, json = { id = "m_1" } }

[[faults]]
name = "slow-ack"
on = "send"
steps = [{ do = "forward" }, { do = "delay", ms = 1500 }]

[[fixes]]
use = "idempotency"
on = "write"
with = { attempts = 2 }

[[rules]]
says = "Never send a message twice."
check = "size(effects.send) <= 1"
"#;

#[test]
fn a_bad_manifest_is_exit_2_with_its_line_and_a_hint() {
    let folder = Scratch::new(GOOD);
    bulwark(&folder, "chaos --trials 1").expect(0);
    let mut shown = String::new();
    for (right, wrong) in [
        ("name = \"mailbot\"", "schema = 2\nnovelty = true"),
        ("name = \"mailbot\"", "name = mailbot"),
        ("tasks =", "task ="),
        ("[agent]", "[limits]\ndeadline_ms = 0\n[agent]"),
        ("puppet.wasm", "missing.wasm"),
        ("puppet.wasm", "../puppet.wasm"),
        ("puppet.wasm", "bulwark.toml"),
        ("puppet.wasm", "rogue-backend.wasm"),
        ("component = \"puppet.wasm\"", "command = [\"no-such-program\"]"),
        ("component = \"puppet.wasm\"", "command = \"python3 agent.py\""),
        ("[[faults]]", "[faults]"),
        ("ms = 1500", "ms = \"1.5s\""),
        ("https://api.test", "api.test"),
        ("service = \"mail\"", "service = \"mial\""),
        ("route = \"POST /v1/messages\"", "route = \"/v1/messages\""),
        ("route = \"POST /v1/messages\"", "route = \"POST /v2/messages\""),
        ("effect = \"write\"", "effect = \"wrte\""),
        ("reply =", "# reply ="),
        ("on = \"send\"", "on = \"sned\""),
        ("on = \"send\"", "on = \"send\"\nrate = 1.5"),
        ("on = \"send\"", "on = \"send\"\nwhen = \"calls == 1\""),
        ("on = \"send\"", "use = \"lost-replys\""),
        ("do = \"delay\"", "do = \"dealy\""),
        ("ms = 1500", "msec = 1500"),
        ("{ do = \"forward\" }", "{ do = \"disconnect\" }"),
        ("{ do = \"forward\" }", "{ do = \"drop-field\", path = \"id\" }"),
        ("ms = 1500", "ms = 999_999_999_999"),
        ("do = \"delay\", ms = 1500", "do = \"inflate-field\", path = \"/id\", bytes = 9_000_000_000"),
        ("ms = 1500", "ms.expr = \"now + 1\""),
        ("on = \"send\"", "on = \"send\"\nlast_ms = 5"),
        ("on = \"send\"", "on = \"send\"\ngroup = \"gameday\""),
        ("on = \"send\"", "together = [\"rate-limit\"]"),
        ("[[fixes]]", "[[faults]]\nname = \"both\"\ntogether = [\"slow-ack\", \"slow-akc\"]\n[[fixes]]"),
        ("[[fixes]]", "[[faults]]\nname = \"start\"\nstate.paid = true\n[[fixes]]"),
        ("tasks =", "packs = [\"opneai\"]\ntasks ="),
        ("twice.\"\ncheck = \"size(effects.send) <= 1\"", "that is rude.\""),
        ("size(effects.send) <= 1", "effects.send.all(call, call.jsno.to != '')"),
        ("size(effects.send) <= 1", "!crashed || effects.send[0].response.json.idd == 1"),
        ("size(effects.send) <= 1", "outcome != 'crash'"),
        ("use = \"idempotency\"", "use = \"idempotent\""),
        ("attempts = 2", "atempts = 2"),
        ("attempts = 2", "attempts = 0"),
        ("size(effects.send) <= 1", "size(effects.send <= 1"),
        ("size(effects.send)", "size(effect.send)"),
        ("size(effects.send)", "size(effects.sent)"),
        ("size(effects.send)", "szie(effects.send)"),
        ("size(effects.send)", "effects.send[0].response.json.cost"),
    ] {
        assert!(GOOD.contains(right), "{right}");
        folder.write("bulwark.toml", GOOD.replace(right, wrong));
        let ran = bulwark(&folder, "chaos --trials 1 --json").expect(2);
        assert!(ran.stdout.is_empty() && ran.stderr.contains("error: bulwark.toml:"), "{}", ran.stderr);
        shown += &format!("{}\n", ran.stderr);
    }
    insta::assert_snapshot!(shown);
}

#[test]
fn a_manifest_in_another_encoding_is_named_as_such() {
    let folder = Scratch::empty();
    folder.write("bulwark.toml", GOOD.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    assert!(bulwark(&folder, "chaos").expect(2).stderr.contains("bulwark.toml is not UTF-8"));
}

#[test]
fn a_wrong_command_is_exit_2_with_its_cause() {
    let folder = Scratch::puppet(json!([must("GET /items")]), "");
    for (arguments, cause) in [
        ("chaos --target nowhere", "a built-in target: bench, payoutbot, refundbot, researchbot"),
        ("chaos --fault rate-limt", "did you mean `rate-limit`?"),
        ("chaos --pack opneai", "did you mean `openai`?"),
        ("chaos --pack gone.toml", "cannot read gone.toml"),
        ("explore --max-faults 17", "--max-faults"),
        ("replay-failures", "lists a failure of `puppet`"),
        ("pack bulwark.toml", "unknown field"),
        ("chaos --trials 0", "--trials"),
        ("chaos --jobs 0", "--jobs"),
        ("chaos --seed 9007199254740992", "--seed"),
        ("chaos --out bulwark.toml", "cannot write runs to"),
        ("fix --slo 1", "no number of trials proves 1"),
        ("fix --max-step-overhead NaN", "expected a share"),
        ("diff --fault rate-limit --seed 1", "run `bulwark fix` first"),
        ("replay --seed 1 --run nothing", "no run"),
    ] {
        let said = bulwark(&folder, arguments).expect(2).stderr;
        assert!(said.contains(cause), "{arguments}: {said}");
    }
}
