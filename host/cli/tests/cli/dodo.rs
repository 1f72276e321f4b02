//! Real input: an ordinary Python program on the official `dodopayments` SDK.

use bulwark_testkit::Scratch;
use serde_json::json;

use crate::{apply_latest_patch, bulwark, items};

#[test]
#[ignore = "needs `pip install -r targets/dodo-refund/requirements.txt`; .ci/full includes it"]
fn the_sdks_double_refund_is_found_and_fixed() {
    let folder = Scratch::copy_of("dodo-refund");
    let card = bulwark(&folder, "chaos --trials 4 --json").expect(1).json();
    let fault = &card["faults"][0];
    assert_eq!((&card["baseline"]["passed"], &fault["passed"]), (&json!(4), &json!(0)), "{card}");
    assert_eq!(fault["failures"][0]["rules"], json!(["A payment is refunded at most once."]));
    assert_eq!(
        (&fault["weak_links"][0]["kind"], &fault["weak_links"][0]["location"]),
        (&json!("retries-without-key"), &json!("agent.py:15"))
    );

    let result = bulwark(&folder, "fix --slo 0.9 --trials 4 --json").expect(0).json();
    assert_eq!(items(&result["stack"]["fixes"]).map(|fix| &fix["use"]).collect::<Vec<_>>(), ["idempotency"]);
    assert_eq!(
        (&result["proof"]["faults"][0]["passed"], &result["proof"]["faults"][0]["goal_met"]),
        (&json!(36), &json!(36))
    );

    apply_latest_patch(&folder);
    bulwark(&folder, "check").expect(0);
}
