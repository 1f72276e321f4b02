use bulwark_expr::syntax::Syntax;
use serde_json::json;

use super::fields::field_uses;
use super::{CoverageEvidence, check_known_fields};

#[test]
fn a_field_is_found_through_the_macros_that_lead_to_it() {
    let check = "ledger.refunds.filter(r, has(r.note)).all(r, r.amount < 9)";
    let syntax = Syntax::parse(check).unwrap();
    let uses = field_uses(&syntax);
    let uses: Vec<_> = uses.map(|field| format!("{field} {} {}", field.is_read, field.is_tested)).collect();
    let expected = [
        "ledger.refunds true false",
        "ledger.refunds[…].amount true false",
        "ledger.refunds[…].note false true",
    ];
    assert_eq!(uses, expected);
}

#[test]
fn an_unknown_outcome_or_endpoint_is_refused() {
    let refusal = |check: &str| check_known_fields(check, &[]).unwrap_err().message;
    assert_eq!(refusal("outcome in ['answered', 'won']"), "`won` is no outcome");
    assert_eq!(refusal("size(sent.pay) == 0"), "`sent.pay` names no endpoint");
}

#[test]
fn a_field_is_missing_only_if_no_shard_held_it() {
    let shard = |held: bool| -> CoverageEvidence {
        let field = json!({
            "path": "ledger.totl", "name": "totl", "is_read": true, "is_tested": false,
            "held": held, "siblings": ["total"],
        });
        let rule = json!({"says": "Small.", "occasion": "a refund", "exercised": false, "fields": [field]});
        serde_json::from_value(json!({"all_faults": true, "rules": [rule]})).unwrap()
    };
    let mut evidence = shard(false);
    let error = evidence.conclude().unwrap_err();
    assert_eq!(error.message, "the rule \"Small.\" reads `ledger.totl`, which no trial holds");
    assert!(error.hint.unwrap().starts_with("did you mean `total`? (if the field is only rare"));
    evidence.merge(shard(true));
    assert_eq!(evidence.conclude().unwrap()[0].needs.as_deref(), Some("a refund"));
}
