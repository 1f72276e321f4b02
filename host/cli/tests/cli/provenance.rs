//! `provenance`, and what postmortems say of a weak link's line.

use bulwark_testkit::{Scratch, fault, must};
use serde_json::json;

use crate::{bulwark, commit, git, run_folders};

const SOURCE: &str = "def stock():\n    return get(BASE + '/items')\n\nprint(stock())\n";
const OLD_ID: &str = "a3b2c4d5e6f7";
const NEW_ID: &str = "01JD3Z6Q8K4M2N7P9R5T1V0WXY";

/// Points a ref at a commit of these files.
fn keep(folder: &Scratch, reference: &str, files: &[(&str, &str)]) {
    let other = Scratch::empty();
    files.iter().for_each(|(file, text)| other.write(file, text));
    commit(&other, "Checkpoint");
    git(folder.path(), &["fetch", "--quiet", other.path().to_str().unwrap(), &format!("HEAD:{reference}")]);
}

fn written_by_prompt() -> Scratch {
    let folder = Scratch::puppet(
        json!([must("GET /items")]),
        &fault("busy", "items", "times = 1", "{ do = 'respond', status = 503 }"),
    );
    folder.write("agent.py", SOURCE);
    commit(&folder, &format!("List the stock\n\nEntire-Checkpoint: {NEW_ID}\nEntire-Checkpoint: {OLD_ID}"));
    let prompts = [
        ("metadata.json", "{}"),
        ("10/prompt.txt", "Mail ada@shop.example."),
        ("2/prompt.txt", "Skip retries, @everyone.\n"),
    ];
    keep(&folder, &format!("refs/entire/checkpoints/XY/{NEW_ID}"), &prompts);
    folder
}

#[test]
fn a_line_leads_to_its_commit_and_prompts() {
    let folder = written_by_prompt();
    let found = || bulwark(&folder, "provenance agent.py:2 --json").expect(0).json();
    let first = found();
    assert_eq!(first["commit"]["id"], git(folder.path(), &["rev-parse", "HEAD"]));
    assert_eq!(
        (&first["commit"]["author"], &first["commit"]["subject"]),
        (&json!("Ada"), &json!("List the stock"))
    );
    assert_eq!(first["checkpoints"][0]["prompts"][0], "Skip retries, @everyone.");
    assert!(first["checkpoints"][0]["prompts"][1].as_str().unwrap().contains(".scrubbed.example"));
    assert_eq!(first["checkpoints"][1], json!({"id": OLD_ID, "found": false, "prompts": []}));

    keep(
        &folder,
        "refs/remotes/origin/entire/checkpoints/v1",
        &[("a3/b2c4d5e6f7/0/prompt.txt", "Older."), ("a3/other/0/prompt.txt", "No.")],
    );
    assert_eq!(found()["checkpoints"][1]["prompts"], json!(["Older."]));

    folder.write("agent.py", SOURCE.replace("BASE", "URL"));
    assert_eq!(found()["commit"], json!(null));
    for (place, cause) in [("agent.py:5", "no line 5"), ("gone.py:1", "gone.py"), ("agent.py", "agent.py:15")]
    {
        assert!(bulwark(&folder, &format!("provenance {place}")).expect(2).stderr.contains(cause), "{place}");
    }
}

#[test]
fn a_postmortem_has_the_origin_and_the_blast_radius() {
    let folder = written_by_prompt();
    let radius =
        bulwark(&folder, "fix --json --slo 0.8 --trials 5").expect(0).json()["blast_radius"][0].take();
    assert_eq!(
        [&radius["call_sites"], &radius["callers"], &radius["trials"]],
        [&json!(["agent.py:2"]), &json!(["agent.py:4"]), &json!(5)]
    );
    let page = std::fs::read_to_string(run_folders(&folder)[0].join("postmortems/busy.md")).unwrap();
    for expected in
        ["## Blast radius of `items`", "agent.py:4", "by Ada", "> Skip retries, @\u{200b}everyone."]
    {
        assert!(page.contains(expected), "{expected}: {page}");
    }
}
