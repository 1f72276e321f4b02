use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::source::SourceFile;
use bulwark_core::Target;
use bulwark_core::reply::EndpointReply;
use serde_json::json;

use crate::{PackSources, compile_pack};

const BASE: &str = r#"
name = "shop"
tasks = ["pay"]
agent.command = ["true"]
rules = [{ says = "No crashes." }]
services.api = { url = "https://api.test", env = "API_URL" }
endpoints.pay = { service = "api", route = "POST /pay", effect = "write", reply = {} }
"#;

/// Loads a small manifest with `more` after it.
fn load(more: &str) -> Result<Target, InputError> {
    let text: &'static str = format!("{BASE}{more}").leak();
    let files = vec![("bulwark.toml", text.as_bytes())].leak();
    crate::load(Files::BuiltIn { name: "shop", files }, PackSources::NONE)
}

#[test]
fn a_mistake_is_named() {
    for (more, message) in [
        ("agent.env.API_URL = 'x'", "`API_URL` already holds the URL of the service `api`"),
        ("limits.steps = 0", "`steps` must be from 1 to "),
        ("faults = [{ name = 'a' }]", "the fault needs `on`"),
        ("faults = [{ name = 'a', on = 'pay' }, { name = 'a', on = 'pay' }]", "two faults are called `a`"),
        ("faults = [{ name = 'a', on = 'pay', with = {} }]", "`with` configures a `component`"),
        ("faults = [{ name = 'a', use = 'b' }]", "no pack has a fault called `b`"),
        ("faults = [{ name = 'a', together = [] }]", "`together` lists from 1 to "),
        ("fixes = [{ use = 'retry', on = 'play' }]", "there is no endpoint called `play`"),
    ] {
        let error = load(more).err().expect(more);
        assert!(error.message.starts_with(message), "{more}: {error}");
    }
}

#[test]
fn a_fault_has_a_part_for_each_member_of_together() {
    let target =
        load("faults = [{ name = 'a', on = 'pay' }, { name = 'b', together = ['a', { on = 'any' }] }]");
    let target = target.unwrap();
    let names: Vec<_> = target.faults[1].parts.iter().map(|part| part.name.as_str()).collect();
    assert_eq!(names, ["a", "b 2"]);
}

#[test]
fn a_reply_is_computed_if_any_part_of_it_is() {
    let reply = "reply.json.times = [1, { expr = 'now_ms' }]";
    let more =
        format!("endpoints.read_time = {{ service = 'api', route = 'GET /t', effect = 'read', {reply} }}");
    let target = load(&more).unwrap();
    assert!(matches!(target.endpoints[0].reply, Some(EndpointReply::Fixed(_))));
    assert!(matches!(&target.endpoints[1].reply, Some(EndpointReply::Computed(_, all)) if all.len() == 1));
}

#[test]
fn only_a_plain_spec_is_packed() {
    let pack = |text: &str| compile_pack(&[SourceFile::new("pack.toml", text)], PackSources::NONE);
    let packed =
        pack("faults = [{ name = 'a', on = 'read', nth = 2 }, { name = 'b', use = 'a', times = 3 }]");
    assert_eq!(packed.unwrap()[1].spec, json!({"nth": 2, "times": 3}));
    let error = pack("faults = [{ name = 'a', on = 'read', permanent = true }]").err().unwrap();
    assert_eq!(error.message, "a fault with `permanent` is no plain spec, and cannot be compiled");
}
