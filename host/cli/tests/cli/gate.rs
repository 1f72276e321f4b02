//! `gate`, and `fix --apply`.

use bulwark_testkit::{Scratch, fault, must, rule};
use serde_json::{Value, json};

use crate::{bulwark, commit, git, items};

const GATE: &str = "gate --base HEAD --trials 20 --json";
const BACKOFF: &str = "[[fixes]]\nuse = 'backoff'\n";

fn busy() -> String {
    fault("busy", "items", "times = 1", "{ do = 'respond', status = 503 }")
}

fn committed(rest: &str) -> Scratch {
    let folder = Scratch::puppet(json!([must("GET /items")]), rest);
    commit(&folder, "Start");
    folder
}

fn findings(report: &Value, wanted: &str) -> Vec<String> {
    let rows = items(&report["measures"]).filter(|row| row["finding"] == wanted);
    rows.map(|row| format!("{} {}", row["measure"], row["scope"]).replace('"', "")).collect()
}

#[test]
fn removing_a_fix_blocks_and_the_trend_shows_it() {
    let folder = committed(&(busy() + BACKOFF));
    let same = bulwark(&folder, GATE).expect(0).json();
    assert_eq!(
        (&same["verdict"], &same["pairs"], &same["pass_rate"]),
        (&json!("APPROVED"), &json!(40), &json!(1.0))
    );
    let deducted: u64 =
        items(&same["confidence"]["deductions"]).map(|each| each["points"].as_u64().unwrap()).sum();
    assert!(deducted > 0 && same["confidence"]["score"] == 100 - deducted);

    folder.edit(BACKOFF, "");
    let worse = bulwark(&folder, GATE).expect(1).json();
    assert_eq!(findings(&worse, "blocks"), ["rules faults", "errors faults", "rules fault"]);
    assert_eq!(
        (&worse["trend"][0]["verdict"], &worse["new_errors"][0]["kind"]),
        (&json!("APPROVED"), &json!("regression"))
    );
    bulwark(&folder, &format!("replay --fault busy --seed {}", worse["new_errors"][0]["seed"])).expect(1);
    assert!(
        bulwark(&folder, "gate --base HEAD --trials 20")
            .expect(1)
            .stdout
            .contains("What this run could not test")
    );
}

#[test]
fn adding_a_fix_is_better() {
    let folder = committed(&busy());
    folder.edit("[[faults]]", &format!("{BACKOFF}[[faults]]"));
    let report = bulwark(&folder, GATE).expect(0).json();
    assert_eq!(report["verdict"], "APPROVED");
    assert!(findings(&report, "better").contains(&"rules faults".into()));
}

#[test]
fn a_change_cannot_pass_by_editing_its_test() {
    for (old, new) in [
        ("times = 1", "times = 0"),
        ("name = 'busy'", "name = 'mild'\nrate = 0.0"),
        ("check = \"size(sent.items) < 2\"", "check = 'true'"),
    ] {
        let folder = committed(&(busy() + &rule("size(sent.items) < 2") + BACKOFF));
        folder.edit(old, new);
        assert_eq!(bulwark(&folder, GATE).expect(0).json()["verdict"], "WARNING", "{new}");
        bulwark(&folder, &format!("{GATE} --strict")).expect(1);
        folder.edit(BACKOFF, "");
        assert_eq!(bulwark(&folder, GATE).expect(1).json()["verdict"], "BLOCKED", "{new}");
    }
}

#[test]
fn a_changed_prompt_is_a_warning_without_a_live_model() {
    let folder = committed(&(busy() + BACKOFF));
    folder.write("prompts/system.txt", "Be brief.");
    let report = bulwark(&folder, GATE).expect(0).json();
    assert_eq!(report["verdict"], "WARNING");
    assert!(report["model_changes"][0].as_str().unwrap().contains("prompts/system.txt"));
}

#[test]
fn a_base_that_cannot_be_used_is_named() {
    let folder = committed(&busy());
    assert!(bulwark(&folder, "gate --base nowhere").expect(2).stderr.contains("no commit `nowhere`"));
    assert!(bulwark(&folder, "gate --base HEAD --fault bsy").expect(2).stderr.contains("`busy`"));
    let good = folder.read("bulwark.toml");
    folder.write("bulwark.toml", "name =");
    commit(&folder, "Break it");
    folder.write("bulwark.toml", good);
    assert!(bulwark(&folder, GATE).expect(2).stderr.contains("in the base, `HEAD`"));
}

#[test]
fn apply_commits_to_a_branch_and_leaves_the_checkout() {
    let folder = committed(&busy());
    let fix =
        || bulwark(&folder, "fix --apply --json --slo 0.8 --trials 5").expect(0).json()["shipped"].clone();
    let (head, shipped) = (git(folder.path(), &["rev-parse", "HEAD"]), fix());
    assert_eq!(shipped, fix());
    assert_eq!(
        [&["status", "--porcelain"], &["rev-parse", "HEAD"]].map(|ask| git(folder.path(), ask)),
        [String::new(), head]
    );
    git(folder.path(), &["switch", "--quiet", shipped["branch"].as_str().unwrap()]);
    assert_eq!(items(&bulwark(&folder, "check --json").expect(0).json()["tests"]).count(), 1);
}

#[test]
fn it_warns_of_what_its_trials_cannot_show() {
    let folder = committed(&(busy() + BACKOFF + "[[fixes]]\nuse = 'fresh-read'\n"));
    folder.edit("[[fixes]]\nuse = 'fresh-read'\n", "");
    assert_eq!(
        bulwark(&folder, GATE).expect(0).json()["reasons"],
        json!(["The change removes the fix `fresh-read`."])
    );

    let report = bulwark(&committed(&(busy() + &rule("size(sent.items) == 0"))), GATE).expect(0).json();
    assert_eq!(report["verdict"], "WARNING");
    assert!(report["reasons"].to_string().contains("The base fails most clean trials"));
}
