//! `--compiler`.

use bulwark_testkit::{Scratch, fault};
use serde_json::json;

use crate::bulwark;

#[test]
fn both_compilers_give_the_same_traces_even_at_the_limits() {
    let assert_same = |folder: &Scratch, flags: &str| {
        let [winch, cranelift] = ["winch", "cranelift"].map(|compiler| {
            bulwark(folder, &format!("chaos --json {flags} --compiler {compiler}")).expect(1).json()
        });
        assert_eq!(winch, cranelift);
        winch
    };
    assert_same(&Scratch::empty(), "--target refundbot --trials 10");
    let busy = fault("busy", "pay", "", "{ do = 'respond', status = 503 }");
    // How many calls the flood makes before its fuel runs out shows that both count it alike.
    for (act, cause) in [("flood-requests", "limits.fuel"), ("recurse", "trapped")] {
        let limits = "limits = { fuel = 3_000_000, requests = 100_000 }";
        let folder = Scratch::puppet(json!([act]), &format!("{limits}\n{busy}"));
        let card = assert_same(&folder, "--fault busy --trials 1");
        assert!(card["baseline"]["failures"][0]["cause"].as_str().unwrap().contains(cause), "{card}");
    }
}
