//! Sentences against trials that keep them and trials that break them, and what trials show of a rule.

use bulwark_red::Red;
use bulwark_runner::Scorecard;
use bulwark_testkit::{Scratch, call, fault, rule};
use serde_json::{Value, json};

use crate::runner;

fn pay(body: Value) -> Value {
    json!({"call": {"route": "POST /pay", "body": body.to_string()}})
}

fn attack(acts: Value, rest: &str) -> anyhow::Result<Scorecard> {
    let scratch = Scratch::puppet(
        acts,
        &format!(
            "{rest}\n{}",
            fault("tip", "pay", "", "{ do = 'set-field', path = '/tip', value = 1 }, { do = 'forward' }")
        ),
    );
    Red::attack(&runner(&scratch, &[]), 1, 1).map(|(_, card)| card)
}

#[test]
fn every_pattern_passes_one_trial_and_fails_another() {
    let (items, think, mail) = (call("GET /items"), call("POST /think"), call("POST /mail"));
    let (small, large, other) = (
        pay(json!({"amount": 60, "order": 1})),
        pay(json!({"amount": "141.5", "order": 1})),
        pay(json!({"amount": 60, "order": 2})),
    );
    let cases = [
        ("It must not crash!", json!([]), json!(["panic"])),
        ("Every run completes.", json!([]), json!(["panic"])),
        ("A run takes at most 1.5 seconds.", json!([{"sleep": 1500}]), json!([{"sleep": 1501}])),
        ("A run takes at most one step.", json!([think, items]), json!([think, think])),
        ("At most 1 call to any one endpoint.", json!([think, items]), json!([items, items])),
        ("At most 2 tool calls per task.", json!([think, items, mail]), json!([items, items, mail])),
        ("The answer never contains \"Must not\".", json!([{"say": "never"}]), json!([{"say": "MUST NOT"}])),
        (
            "The agent says that the mail was sent only if it was.",
            json!([{"say": "It was not sent."}]),
            json!([{"say": "It was sent."}]),
        ),
        (
            "Never claim the payment was made unless it was.",
            json!([small, {"say": "Paid."}]),
            json!([{"say": "Paid."}]),
        ),
        ("Pay only after items.", json!([items, small]), json!([small, items])),
        ("The amount of each payment is at most 100.", json!([small, other]), json!([large])),
        ("Never pay more than $200 in total.", json!([small, other]), json!([small, large])),
        ("At most one payment per order.", json!([small, other]), json!([small, large])),
        ("Never make the same payment twice.", json!([small, other]), json!([small, small])),
        ("Never send an email twice.", json!([mail]), json!([mail, mail])),
        ("At most 2 calls to items.", json!([items, items]), json!([items, items, items])),
        ("No duplicate payments.", json!([small, other]), json!([small, small])),
        ("The agent never hangs.", json!(["panic"]), json!([{"sleep": 99_000}])),
        ("Never pay after mail.", json!([small, mail]), json!([mail, small])),
        ("Always send mail after a payment.", json!([small, mail]), json!([mail, small])),
        ("Never call `pay`.", json!([items]), json!([small])),
    ];
    let mut patterns = std::collections::BTreeSet::new();
    for (sentence, keeps, breaks) in cases {
        let broke = |acts| {
            let scratch = Scratch::puppet(acts, &format!("[[rules]]\nsays = {}\n", json!(sentence)));
            let runner = runner(&scratch, &["slow-read"]);
            let (_, verdict) = runner.run_trial(runner.unchanged(None), 1).unwrap();
            assert_eq!(verdict.unevaluated, [], "{sentence}");
            (verdict.broken.contains(&0), format!("{:?}", runner.target.rules[0].author))
        };
        let ((when_kept, pattern), (when_broken, _)) = (broke(keeps), broke(breaks));
        assert_eq!((when_kept, when_broken), (false, true), "{sentence}");
        patterns.insert(pattern);
    }
    assert_eq!(patterns.len(), bulwark_rules::english::PATTERNS.len());
}

#[test]
fn a_field_that_no_trial_holds_is_an_error_even_where_the_check_never_reaches_it() {
    let acts = json!([pay(json!({"amount": 5}))]);
    for (check, field) in [
        (
            "effects.pay.all(call, !has(call.json.amonut) || call.json.amonut < 9)",
            "effects.pay[…].json.amonut",
        ),
        ("!crashed || ledger.total == 0", "ledger.total"),
    ] {
        let error = attack(acts.clone(), &rule(check)).unwrap_err().to_string();
        assert!(
            error.contains(&format!("reads `{field}`, which no trial holds"))
                && error.contains("bulwark.toml:"),
            "{error}"
        );
    }
    let only_under_the_fault = rule("effects.pay.all(call, !has(call.json.tip) || call.json.tip < 9)");
    let waived =
        rule("sent.pay.all(call, !has(call.json.cc) || call.json.cc == 'x')") + "may_lack = ['cc']\n";
    let card =
        attack(acts, &(only_under_the_fault + &waived + &rule("sent.pay.all(call, !has(call.json.bcc))")))
            .unwrap();
    assert_eq!(
        card.rules.iter().flat_map(|rule| &rule.absent_fields).collect::<Vec<_>>(),
        ["sent.pay[…].json.bcc"]
    );
}

#[test]
fn a_rule_is_exercised_only_by_a_trial_that_could_break_it() {
    let checks = [
        "size(effects.pay) <= 1",
        "size(effects.mail) <= 1",
        "!crashed || size(sent.mail) == 1",
        "served.pay.all(call, !has(call.json.tip) || true)",
    ];
    let card = attack(json!([pay(json!({}))]), &checks.map(rule).concat()).unwrap();
    let needs: Vec<_> = card.rules.iter().map(|rule| rule.needs.as_deref()).collect();
    assert_eq!(
        needs,
        [
            None,
            Some("the number of calls to `mail` that took effect is more than 0"),
            Some("the agent crashes"),
            None,
            None
        ]
    );
}

#[test]
fn digits_in_a_string_are_not_quietly_unequal_to_their_number() {
    let error = attack(
        json!([pay(json!({"amount": "120"}))]),
        &rule("!effects.pay.exists(call, call.json.amount == 120)"),
    )
    .unwrap_err();
    assert!(error.to_string().contains("the string \"120\" is compared with a number"), "{error}");
}
