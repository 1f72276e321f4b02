//! `build`, `doctor` and stale components, with a shell script for a compiler.

use std::fs;
use std::time::Duration;

use bulwark_testkit::{API, Scratch, fault, must};
use serde_json::json;

use crate::{bulwark, history, items};

const BUILD: &str = r#"command = ["sh", "src/compile.sh", "{out}"]
sources = ["src"]"#;

fn project(build: &str) -> Scratch {
    let task = json!(json!([must("GET /items")]).to_string());
    let folder = Scratch::new(&format!(
        "name = 'made'\ntasks = [{task}]\nagent.component = 'build/agent.wasm'\n\
         [[builds]]\ncomponent = 'build/agent.wasm'\n{build}\n{API}{}",
        fault("down", "items", "", "{ do = 'respond', status = 503 }")
    ));
    folder.write("src/compile.sh", "cp puppet.wasm \"$1\"\n");
    folder
}

fn is_rebuilt(folder: &Scratch) -> bool {
    bulwark(folder, "build --json").expect(0).json()["components"][0]["rebuilt"] == true
}

#[track_caller]
fn refusal(folder: &Scratch, arguments: &str, words: &str) {
    let said = bulwark(folder, arguments).expect(2).stderr;
    assert!(said.contains(words), "{said}");
}

#[test]
fn nothing_is_built_unasked_and_nothing_stale_is_run() {
    let folder = project(BUILD);
    refusal(&folder, "chaos", "build/agent.wasm has not been built");
    refusal(&folder, "replay --seed 1 --as-built", "run `bulwark build`");
    assert!(!folder.path().join("build").exists());
    assert!(is_rebuilt(&folder) && !is_rebuilt(&folder));
    bulwark(&folder, "replay --seed 1").expect(0);

    folder.write("src/new.h", "a");
    refusal(&folder, "fix", "is stale: src/new.h is new");
    assert!(
        bulwark(&folder, "replay --seed 1 --as-built")
            .expect(0)
            .stderr
            .contains("warning: build/agent.wasm is stale")
    );
    bulwark(&folder, "replay --seed 1 --build").expect(0);
    folder.write("src/new.h", "b");
    refusal(&folder, "chaos", "is stale: src/new.h has changed");
    assert!(is_rebuilt(&folder));
    fs::remove_file(folder.path().join("src/new.h")).unwrap();
    refusal(&folder, "chaos", "is stale: src/new.h is gone");
    assert!(is_rebuilt(&folder));
    folder.edit("\"{out}\"", "\"{out}\", \"-O2\"");
    refusal(&folder, "chaos", "its [[builds]] table changed");
}

#[test]
fn dates_line_ends_and_absent_sources_make_nothing_stale() {
    let folder = project(BUILD);
    assert!(is_rebuilt(&folder));
    folder.write("src/compile.sh", folder.read("src/compile.sh").replace('\n', "\r\n"));
    assert!(!is_rebuilt(&folder));
    fs::remove_dir_all(folder.path().join("src")).unwrap();
    bulwark(&folder, "replay --seed 1").expect(0);
}

#[test]
fn a_failed_build_shows_the_compilers_words_and_keeps_the_old_component() {
    let folder = project(BUILD);
    assert!(is_rebuilt(&folder));
    for (script, words) in [
        ("echo 'main.c:3: oops' >&2; exit 1", "main.c:3: oops"),
        ("true", "is missing"),
        ("date >\"$1\"", "is not WebAssembly"),
    ] {
        folder.write("src/compile.sh", script);
        refusal(&folder, "build", words);
        bulwark(&folder, "replay --seed 1 --as-built").expect(0);
    }
    folder.write("src/compile.sh", "cp rogue-backend.wasm \"$1\"");
    refusal(&folder, "build", "build/agent.wasm asks for bulwark:plugin/");
}

#[test]
fn a_bad_build_table_is_named() {
    for (table, words) in [
        ("", "either `from` or a `command`"),
        ("from = 'agent.rb'", "`from` is a .ts"),
        ("from = 'gone.py'", "gone.py does not exist"),
        ("from = 'a.py'\nsources = ['src']", "`sources` is for"),
        ("command = ['cc', '{out}']", "needs `sources`"),
        ("command = ['cc']\nsources = ['src']", "where its output goes"),
        ("command = ['cc', '{out}']\nsources = ['lib']", "lib does not exist"),
        ("command = ['no-such-cc', '{out}']\nsources = ['src']", "needs no-such-cc"),
        ("from = 'a.py'\n[[builds]]\ncomponent = './build/agent.wasm'", "two builds write"),
        ("from = 'a.py'\n[[builds]]\ncomponent = 'a.py'", "ends in .wasm"),
        ("from = 'a.py'\n[[builds]]\ncomponent = '../a.wasm'", "leads outside"),
    ] {
        let said = bulwark(&project(table), "build").expect(2).stderr;
        assert!(said.contains("bulwark.toml:") && said.contains(words), "{said}");
    }
}

#[test]
fn a_slip_in_a_name_is_found_by_build_and_by_doctor() {
    let folder = project("from = 'agnet.py'");
    assert!(bulwark(&folder, "doctor").expect(1).stdout.contains("agnet.py does not exist"));
    folder.edit("]]\ncomponent = 'build/agent", "]]\ncomponent = 'build/agnet");
    refusal(&folder, "build", "did you mean `build/agent.wasm`?");
}

#[test]
fn a_component_that_something_else_builds_is_judged_by_its_date() {
    let folder = Scratch::puppet(json!([]), "");
    folder.write("agent.rs", "");
    assert_eq!(bulwark(&folder, "replay --seed 1").expect(0).stderr, "");
    let source = fs::File::options().write(true).open(folder.path().join("agent.rs")).unwrap();
    source.set_modified(source.metadata().unwrap().modified().unwrap() + Duration::from_secs(3_600)).unwrap();
    assert!(
        bulwark(&folder, "replay --seed 1").expect(0).stderr.contains("puppet.wasm is older than agent.rs")
    );
}

#[test]
fn the_judge_builds_a_proposal_that_edits_the_source_but_only_with_consent() {
    let folder = project(BUILD);
    folder.edit("agent.component", "agent.editable = ['src']\nagent.component");
    folder.write("other.sh", "cp program.wasm \"$1\"\n");
    let candidate =
        "[[candidates]]\nname = 'swap'\nfirst = true\nreplace = { 'src/compile.sh' = 'other.sh' }\n";
    folder.write("bulwark.toml", folder.read("bulwark.toml") + candidate);
    assert!(is_rebuilt(&folder));
    let built = fs::read(folder.path().join("build/agent.wasm")).unwrap();
    let reasons = |flags: &str| {
        let result = bulwark(&folder, &format!("fix --json --no-memory --trials 10 --slo 0.5{flags}")).json();
        assert!(history(&result, "down")[0].ends_with("swap"));
        result["attempts"][0]["reasons"].to_string()
    };
    assert!(reasons("").contains("only with `--build`"));
    // The other program makes no call, so the fault no longer strikes.
    let judged = reasons(" --build");
    assert!(!judged.contains("--build") && !judged.contains("still fail"), "{judged}");
    assert_eq!(fs::read(folder.path().join("build/agent.wasm")).unwrap(), built);
}

#[test]
fn doctor_names_what_the_target_lacks_with_a_command_that_mends_it() {
    let lacks = |folder: &Scratch, code| {
        let checkup = bulwark(folder, "doctor --json").expect(code).json();
        let failed =
            items(&checkup["checks"]).filter(|check| check["needed"] == true && check["ok"] == false);
        failed
            .map(|check| format!("{}: {}", check["name"], check["mend"]).replace('"', ""))
            .collect::<Vec<_>>()
    };
    let folder = project(BUILD);
    assert_eq!(lacks(&folder, 1), ["build/agent.wasm: bulwark build"]);
    assert!(is_rebuilt(&folder));
    assert_eq!(lacks(&folder, 0), [""; 0]);
    folder.edit("effect = \"model\"", "effect = \"modle\"");
    assert_eq!(lacks(&folder, 1), ["the target: did you mean `model`?"]);

    let folder = project(BUILD);
    folder.edit("agent.component = 'build/agent.wasm'", "agent.command = ['no-such-agent']");
    assert_eq!(lacks(&folder, 1), ["no-such-agent: install `no-such-agent`, or put it on PATH"]);
    assert_eq!(lacks(&Scratch::empty(), 0), [""; 0]);
}
