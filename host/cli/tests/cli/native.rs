//! Native agents. These are Bash scripts, since its `/dev/tcp` needs nothing else installed.

use bulwark_testkit::{API, Scratch, fault};
use serde_json::{Value, json};

use crate::{apply_latest_patch, bulwark, command, finish, items};

/// `send ROUTE` opens a connection and sends a request on it. `ask ROUTE` also prints the whole response.
pub const PRELUDE: &str = r#"
send() { exec 3<>"/dev/tcp/127.0.0.1/${API_URL##*:}"; printf '%s HTTP/1.1\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{}' "$1" >&3; }
ask() { send "$1"; cat <&3; }
"#;

pub fn agent(script: &str, rest: &str) -> Scratch {
    let folder = Scratch::new(&format!(
        "name = 'script'\ntasks = ['the task']\nagent.command = ['bash', 'agent.sh']\n{rest}\n{API}"
    ));
    folder.write("agent.sh", format!("{PRELUDE}{script}\n"));
    folder
}

fn replay(folder: &Scratch, code: i32) -> Value {
    bulwark(folder, "replay --seed 1 --json").expect(code).json()
}

#[test]
fn the_task_goes_in_and_the_answer_comes_out() {
    let folder = agent("cat; ask 'GET /items' | tail -n 1; echo", "");
    let card = bulwark(&folder, "chaos --trials 8 --fault server-error --json").expect(0).json();
    let is_virtual = cfg!(all(target_os = "linux", target_env = "gnu"));
    assert_eq!((&card["hermetic"], card["digest"].is_string()), (&json!(is_virtual), is_virtual));
    assert_eq!(card["resilience"], 1.0);
    assert_eq!(replay(&folder, 0)["answer"], r#"the task{"id":7,"name":"tea"}"#);
}

#[test]
fn a_crash_is_reported_with_its_error() {
    let replay = replay(&agent("echo 'KeyError: x' >&2; echo 'Runtime v1' >&2; exit 3", ""), 1);
    assert_eq!(
        (&replay["outcome"], &replay["cause"]),
        (&json!("crashed"), &json!("the agent exited with code 3: KeyError: x"))
    );
}

#[test]
fn the_agent_inherits_only_what_is_documented_or_named() {
    let folder = agent(
        "echo \"$SECRET_KEY|${https_proxy%:*}|$NAMED|$SET|${PATH:+path}\"",
        "agent.pass_env = ['NAMED']\nagent.env.SET = 'set'",
    );
    let variables = [("SECRET_KEY", "sk-live"), ("https_proxy", "http://proxy.test"), ("NAMED", "named")];
    assert_eq!(
        finish(command(&folder, "replay --seed 1 --json").envs(variables)).json()["answer"],
        "|http://127.0.0.1|named|set|path"
    );
}

#[test]
fn start_up_has_a_limit_of_its_own() {
    assert_eq!(
        replay(&agent("sleep 3; ask 'GET /items'", "limits.deadline_ms = 2500"), 0)["outcome"],
        "answered"
    );
    for (script, limit) in
        [("sleep 600", "limits.startup_ms"), ("ask 'GET /items'; sleep 600", "limits.deadline_ms")]
    {
        let replay = replay(&agent(script, &format!("{limit} = 200")), 1);
        assert!(
            replay["outcome"] == "deadline" && replay["cause"].as_str().unwrap().contains(limit),
            "{replay}"
        );
    }
}

#[test]
fn floods_are_cut_off() {
    for (script, cause) in [
        ("yes", "limits.output_bytes"),
        ("yes >&2", "limits.output_bytes"),
        ("while ask 'GET /items'; do :; done", "limits.requests"),
    ] {
        let replay = replay(&agent(script, "limits.requests = 5"), 1);
        assert!(
            replay["outcome"] == "limit" && replay["cause"].as_str().unwrap().contains(cause),
            "{replay}"
        );
    }
}

#[test]
fn a_request_sent_as_the_agent_exits_still_lands() {
    let held = fault("held", "mail", "", "{ do = 'delay', ms = 86400000 }, { do = 'forward' }");
    let folder = agent(
        "send 'POST /mail'",
        &format!("{held}[[rules]]\nsays = 'Sent.'\ncheck = 'size(effects.mail) == 1'"),
    );
    bulwark(&folder, "chaos --trials 30").expect(0);
}

#[test]
fn a_cut_stream_delivers_what_came_before_the_cut() {
    let folder =
        agent("ask 'GET /events'; true", &fault("cut", "events", "", "{ do = 'sse-cut', after = 2 }"));
    let answer =
        bulwark(&folder, "replay --fault cut --seed 1 --json").expect(0).json()["answer"].to_string();
    assert!(
        answer.contains("data: b") && !answer.contains("data: c") && !answer.ends_with("\\n0\""),
        "{answer}"
    );
}

#[test]
fn a_stream_keeps_its_chunks_and_their_order_in_time() {
    let steps = "{ do = 'rechunk', bytes = 6, gap_ms = 20 }, { do = 'sse-stall', after = 1, ms = 300, heartbeat = ':', every_ms = 200 }";
    let folder = agent("ask 'GET /events' | tr -d '\\n' | tr '\\r' '|'", &fault("cut", "events", "", steps));
    let replay = bulwark(&folder, "replay --fault cut --seed 1 --json").expect(0).json();
    assert!(
        replay["answer"].as_str().unwrap().ends_with("||6|data: |3|a|1|:|6|data: |3|b|6|data: |3|c|0||"),
        "{}",
        replay["answer"]
    );
    // A busy machine can only make it later.
    assert!(replay["elapsed_ms"].as_u64() >= Some(150 + 20 + 300 + 2 * 20));
}

#[test]
fn a_search_places_its_faults_in_a_native_agent_too() {
    let script = "for try in 1 2; do ask 'GET /items' | grep -q tea && exit 0; done; exit 1";
    let folder = agent(script, &fault("busy", "items", "rate = 0.01", "{ do = 'respond', status = 503 }"));
    let search = bulwark(&folder, "explore --max-faults 2 --json").expect(1).json();
    assert_eq!((&search["schedules"], items(&search["findings"][0]["injections"]).count()), (&json!(3), 2));
}

#[test]
fn a_candidates_edit_is_judged_in_a_workspace_and_shipped_in_the_patch() {
    let fragile = "ask 'GET /items' | grep -q ' 404 ' && exit 1; true";
    let candidate = "[[candidates]]\nreplace = { 'agent.sh' = 'patient.sh' }\n";
    let folder = agent(
        fragile,
        &format!(
            "agent.editable = ['agent.sh']\n{candidate}{}",
            fault("gone", "items", "times = 1", "{ do = 'respond', status = 404 }")
        ),
    );
    let (before, patient) =
        (folder.read("agent.sh"), format!("{PRELUDE}ask 'GET /items' | grep -q tea || ask 'GET /items'\n"));
    folder.write("patient.sh", &patient);
    let result = bulwark(&folder, "fix --slo 0.8 --trials 2 --overhead-policy flag --json").expect(0).json();
    assert_eq!(
        items(&result["attempts"]).map(|attempt| &attempt["fix"]).collect::<Vec<_>>(),
        ["edit agent.sh"]
    );
    assert_eq!(folder.read("agent.sh"), before);
    apply_latest_patch(&folder);
    assert_eq!(folder.read("agent.sh"), patient);
}

#[test]
fn a_replay_says_how_many_tries_failed() {
    let script = "ask 'GET /items' >/dev/null; echo >> kept/tries; [ $(wc -l < kept/tries) != 2 ]";
    let busy = fault("busy", "items", "", "{ do = 'respond', status = 503 }");
    let folder = agent(script, &format!("agent.keep = ['kept']\n{busy}"));
    let replay = bulwark(&folder, "replay --fault busy --seed 1 --real-time --json").expect(1).json();
    assert_eq!(
        (&replay["tries"], &replay["reproduced"], &replay["outcome"]),
        (&json!(3), &json!(1), &json!("crashed"))
    );
}

#[test]
fn each_turn_is_a_process_of_one_conversation() {
    let folder = agent(
        "echo $BULWARK_CONVERSATION >> ids; echo \"$BULWARK_TURN $(cat) $(wc -c < ids) $(sort -u ids | wc -l)\"",
        "",
    );
    folder.edit("['the task']", "[['first', 'again']]");
    assert_eq!(
        replay(&folder, 0)["turns"],
        json!([{"task": "first", "answer": "1 first 37 1"}, {"task": "again", "answer": "2 again 74 1"}])
    );
    assert!(!folder.path().join("ids").exists());
}

/// Only Linux has subreapers.
#[cfg(target_os = "linux")]
mod descendants {
    use std::process::Stdio;
    use std::time::Duration;

    use super::*;

    /// Leaves a child, and a grandchild that has left the session and emptied its environment.
    /// Each has the target's own path in its command line, by which it is found from outside its sandbox.
    fn spawning(ending: &str, rest: &str) -> Scratch {
        let folder = agent("", &format!("agent.keep = ['kept']\n{rest}"));
        let sleep = format!("bash -c 'exec -a \"{}\" sleep 600'", folder.path().display());
        let script =
            format!("{sleep} & (setsid env -i {sleep} >/dev/null 2>&1 &); touch kept/ready; {ending}");
        folder.write("agent.sh", format!("{PRELUDE}{script}\n"));
        folder
    }

    fn survivors(folder: &Scratch) -> usize {
        let name = format!("{}\0", folder.path().display());
        let processes = std::fs::read_dir("/proc").unwrap().flatten();
        let command_lines =
            processes.filter_map(|process| std::fs::read(process.path().join("cmdline")).ok());
        command_lines.filter(|line| line.starts_with(name.as_bytes())).count()
    }

    #[test]
    fn end_with_their_trial() {
        for (ending, code) in [("sleep 0.1", 0), ("ask 'GET /items'; sleep 600", 1)] {
            let folder = spawning(ending, "limits.deadline_ms = 200");
            replay(&folder, code);
            assert!(folder.path().join("kept/ready").exists());
            assert_eq!(survivors(&folder), 0);
        }
    }

    #[track_caller]
    fn eventually(condition: impl Fn() -> bool) {
        let held = (0..3_000).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            condition()
        });
        assert!(held);
    }

    #[test]
    fn end_when_bulwark_is_killed() {
        let folder = spawning("sleep 600", "");
        let mut bulwark =
            command(&folder, "replay --seed 1 --real-time").stdout(Stdio::null()).spawn().unwrap();
        eventually(|| survivors(&folder) == 2);
        bulwark.kill().unwrap();
        bulwark.wait().unwrap();
        eventually(|| survivors(&folder) == 0);
    }
}
