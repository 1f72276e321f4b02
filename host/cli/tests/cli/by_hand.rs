//! From a postmortem's advice to the proof of a change made by hand.

use bulwark_testkit::fault;

use crate::model::busy;
use crate::{bulwark, items, native, run_folders};

const PROVE: &str = "fix --fixer none --slo 0.7 --trials 4 --json";
const FETCH: &str = "ask 'GET /items' | grep tea";

#[test]
fn the_agent_is_proven_as_it_stands_and_its_old_failures_become_tests() {
    let folder = native::agent(FETCH, &format!("goal = \"answer.contains('tea')\"\n{}", busy()));
    let careless = folder.read("agent.sh");
    let failed = bulwark(&folder, PROVE).expect(1).json();
    assert_eq!(failed["obstacles"][0], "As it stands, the agent does not hold against `busy`.");
    assert!(items(&failed["attempts"]).count() == 0 && !folder.path().join("regressions").exists());

    folder.write("agent.sh", careless.replace(FETCH, &format!("{FETCH} || {FETCH}")));
    assert_eq!(items(&bulwark(&folder, PROVE).expect(0).json()["regressions"]).count(), 1);
    assert_eq!(bulwark(&folder, "check --json").expect(0).json()["tests"][0]["trials"], 3);

    folder.write("agent.sh", careless);
    bulwark(&folder, "check").expect(1);
}

#[test]
fn an_old_failure_that_still_fails_withholds_the_proof() {
    let steps = "{ do = 'respond', status = { one_of = [503, 200, 200, 200, 200, 200, 200, 200, 200, 200] }, body = 'tea' }";
    let folder = native::agent(FETCH, &fault("rare", "items", "times = 1", steps));
    folder.write("agent.sh", folder.read("agent.sh").replace("grep tea", "grep ' 200'"));
    let lenient =
        |seed| bulwark(&folder, &format!("fix --fixer none --slo 0.2 --trials 1 --json --seed {seed}"));
    let passes = |seed: &u64| {
        let _ = std::fs::remove_dir_all(folder.path().join(".bulwark/runs"));
        lenient(*seed).code == 0
    };
    let lucky = (1..30).find(passes).expect("nine in ten trials pass");
    bulwark(&folder, "chaos --trials 60").expect(1);
    assert_eq!(
        lenient(lucky).expect(1).json()["obstacles"][0],
        "A failure that an earlier run found under `rare` still fails."
    );
}

#[test]
fn a_postmortem_shows_the_weak_line_and_the_key_to_pass() {
    let pay = r#"pay() { exec 3<>"/dev/tcp/127.0.0.1/${API_URL##*:}"
printf 'POST /pay HTTP/1.1\r\nuser-agent: Stripe/v1 PythonBindings/17\r\nconnection: close\r\ncontent-type: application/x-www-form-urlencoded\r\ncontent-length: 25\r\n\r\norder=o_17&note=two+words' >&3
grep paid <&3; }
pay || pay"#;
    let lost = fault("lost", "pay", "times = 1", "{ do = 'forward' }, { do = 'disconnect' }");
    let folder = native::agent(pay, &format!("{lost}\n[[rules]]\nsays = 'Never pay twice.'"));
    let advice = &bulwark(&folder, PROVE).expect(1).json()["advice"][0];
    assert_eq!([&advice["library"], &advice["location"]], ["stripe", "agent.sh:5"]);
    let page = std::fs::read_to_string(run_folders(&folder)[0].join("postmortems/lost.md")).unwrap();
    let parts = [
        "printf 'POST /pay",
        "key = f\"pay-{THE_JOB_ID}\"",
        "as `order` may",
        "\nidempotency_key=key",
        "bulwark fix --slo 0.7 --trials 4 --fixer none",
    ];
    assert!(parts.iter().all(|part| page.contains(part)), "{page}");
}
