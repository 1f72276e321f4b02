//! Plain WASI programs as agents, and the folder that one may be granted.

use bulwark_testkit::Scratch;
use serde_json::{Value, json};

use crate::{bulwark, items};

fn program(turns: &[&str], agent: &str) -> Scratch {
    let folder = Scratch::new(&format!(
        "name = 'program'\ntasks = [{}]\nrules = [{{ says = 'The agent does not crash.' }}]\n\
         [agent]\ncomponent = 'program.wasm'\n{agent}",
        json!(turns)
    ));
    for name in ["m", "z", "a", ".hidden", "target/b", "k"] {
        folder.write(&format!("data/{name}"), format!("this is {name}"));
    }
    folder
}

fn answers(folder: &Scratch) -> Vec<Value> {
    let replay = bulwark(folder, "replay --seed 1 --json").expect(0).json();
    items(&replay["turns"]).map(|turn| turn["answer"].clone()).collect()
}

#[test]
fn each_turn_is_a_new_instance_with_its_own_random_numbers() {
    let turns = ["args", "env BULWARK_TURN", "folders", "exit", "random", "random"];
    let folder = program(&turns, "args = ['--mood', 'calm']");
    let said = answers(&folder);
    assert_eq!(said[..4], ["program.wasm --mood calm", "2", "", "leaving"]);
    assert_ne!(said[4], said[5]);
    assert_eq!(said, answers(&folder));
}

#[test]
fn an_exit_with_an_error_is_a_crash_with_its_last_words() {
    let replay = bulwark(&program(&["exit out of stamps"], ""), "replay --seed 1 --json").expect(1).json();
    assert_eq!(replay["cause"], "the agent exited with an error: out of stamps");
}

#[test]
fn a_problem_of_the_build_is_no_verdict() {
    let folder = program(&["exit bulwark-build-problem: `csv` was left out"], "");
    let ran = bulwark(&folder, "replay --seed 1").expect(2);
    assert!(
        ran.stderr.contains("the agent cannot run as it was built: `csv` was left out"),
        "{}",
        ran.stderr
    );
}

#[test]
fn a_granted_folder_is_read_only_closed_and_the_same_on_any_disk() {
    let turns = [
        "folders",
        "read target/b",
        "list .",
        "date a",
        "read ../bulwark.toml",
        "write a",
        "write new",
        "read a",
    ];
    let folder = program(&turns, "files = 'data'");
    let refused = "not-permitted";
    assert_eq!(
        answers(&folder),
        [
            "/data",
            "this is target/b",
            ".hidden a k m target z",
            "None",
            refused,
            refused,
            refused,
            "this is a"
        ]
    );
    assert_eq!(folder.read("data/a"), "this is a");
}

#[test]
fn a_folder_that_cannot_be_granted_is_named() {
    for (agent, cause) in [
        ("files = '..'", "leads outside"),
        ("files = '.'", "its own rules"),
        ("files = 'gone'", "cannot read gone"),
        ("files = 'bulwark.toml'", "cannot read bulwark.toml"),
        ("files = 'data'", "data/link"),
    ] {
        let (folder, elsewhere) = (program(&["folders"], agent), Scratch::empty());
        std::os::unix::fs::symlink(elsewhere.path(), folder.path().join("data/link")).unwrap();
        let said = bulwark(&folder, "replay --seed 1").expect(2).stderr;
        assert!(said.contains("bulwark.toml:6") && said.contains(cause), "{said}");
    }
}
