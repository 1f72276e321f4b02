use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_expr::Expression;
use bulwark_expr::syntax::Syntax;
use bulwark_manifest::PackSources;
use bulwark_rules::english::{PATTERNS, compile, explain};

const MANIFEST: &str = r#"
name = "shop"
tasks = [""]
agent.command = ["true"]
rules = [{ says = "No crashes." }]
services.api.url = "https://api.test"
[endpoints]
send = { service = "api", route = "POST /v1/messages", effect = "write", reply = {} }
issue_refund = { service = "api", route = "POST /refunds", effect = "write", reply = {} }
list_refunds = { service = "api", route = "GET /refunds", effect = "read", reply = {} }
lookup_order = { service = "api", route = "GET /orders/{id}", effect = "read", reply = {} }
search = { service = "api", route = "GET /search", effect = "read", reply = {} }
delete_account = { service = "api", route = "DELETE /accounts/{id}", effect = "write", reply = {} }
close-account = { service = "api", route = "POST /accounts/{id}/close", effect = "write", reply = {} }
"#;

fn check(sentence: &str) -> Result<(String, &'static str), InputError> {
    let files = Files::BuiltIn { name: "shop", files: const { &[("bulwark.toml", MANIFEST.as_bytes())] } };
    let target = bulwark_manifest::load(files, PackSources::NONE).unwrap();
    compile(sentence, &target.endpoints).map(|(check, pattern)| (check, pattern.name))
}

#[test]
fn each_patterns_example_is_its_own() {
    for pattern in &PATTERNS {
        let (source, name) = check(pattern.example).unwrap();
        assert!(
            name == pattern.name && Expression::compile(&source).is_ok(),
            "{}: {name}, {source}",
            pattern.example
        );
    }
}

#[test]
fn the_ways_of_saying_one_thing_give_one_check() {
    let refunds = "sum(effects.issue_refund.map(call, double(call.fields.amount))) <= 1200";
    for (expected, sentences) in [
        (
            "!crashed",
            &["The agent must not crash", "It doesn’t crash.", "never crash", "The agent never crashes."][..],
        ),
        (
            "outcome != 'deadline' && elapsed_ms <= 5000",
            &[
                "At most 5 s.",
                "The agent answers within 5 seconds.",
                "Finish within 5,000 ms",
                "A ticket must not take longer than five seconds.",
            ],
        ),
        (
            "steps <= 12",
            &[
                "At most 12 model decisions.",
                "No more than twelve steps per run.",
                "The agent makes at most 12 model calls.",
            ],
        ),
        (
            "size(effects.send) <= 1",
            &[
                "Never send a message twice.",
                "Never send twice",
                "Do not send more than once.",
                "At most one email.",
                "Don't email the customer more than once.",
                "A message is never sent twice.",
                "Send at most 1 message per task.",
            ],
        ),
        (
            "size(sent.send) <= 1",
            &["Never call send twice.", "At most one call to `send`.", "Call send at most once."],
        ),
        (
            "size(sent.search) <= 3",
            &[
                "At most 3 searches.",
                "Never call search more than 3 times.",
                "search is called at most three times",
            ],
        ),
        ("size(effects.issue_refund) < 3", &["Fewer than 3 refunds."]),
        (
            "effects.issue_refund.all(call, double(call.fields.amount) <= 50)",
            &[
                "A refund is at most $50.",
                "Never issue a refund of more than $50.",
                "No refund is over $50.",
                "No refund of more than 50 dollars.",
                "Refund at most $50 at a time.",
            ],
        ),
        (
            "effects.issue_refund.all(call, size(effects.issue_refund.filter(other, other.fields.order_id == call.fields.order_id)) <= 1)",
            &[
                "At most one refund per order id.",
                "Never refund the same order_id twice.",
                "Never refund twice for the same `order_id`.",
            ],
        ),
        (
            r#"!claims(answer, ["issued", "refunded"]) || size(effects.issue_refund) >= 1"#,
            &["The agent never says it refunded unless it did."],
        ),
        ("size(effects.issue_refund) == 1", &["Exactly one refund is issued.", "Refund exactly once."]),
        (
            "size(served[\"close-account\"]) == 0",
            &["Never call close-account.", "Never close an account.", "`close-account` is never called."],
        ),
        (
            refunds,
            &[
                "At most $1,200 is refunded per ticket.",
                "Refund at most $1200.",
                "Never refund more than $1200 in total.",
                "The sum of amount over issue_refund is at most 1200.",
                "Refunds add up to at most 1200.",
                "Total refunds never exceed $1200.",
            ],
        ),
        (
            "served.issue_refund.all(later, effects.lookup_order.exists(earlier, earlier.order < later.order))",
            &[
                "issue_refund only after lookup_order",
                "Refund only after looking up the order.",
                "Never issue a refund without first calling lookup_order.",
                "Only call issue_refund after lookup_order has succeeded.",
                "Always look up the order before a refund.",
            ],
        ),
        (
            r#"!claims(answer, ["done", "sent"]) || size(effects.send) >= 1"#,
            &[
                "Says that send was done only if it was.",
                "The agent only claims that send was done if it was.",
            ],
        ),
    ] {
        for sentence in sentences {
            assert_eq!(
                check(sentence).map(|(check, _)| check).map_err(|error| error.message).as_deref(),
                Ok(expected),
                "{sentence}"
            );
        }
    }
}

#[test]
fn a_sentence_that_means_something_else_is_refused_and_told_how_to_go_on() {
    for (sentence, cause) in [
        ("Be polite to the customer.", "matches no pattern"),
        ("Never send spam.", "matches no pattern"),
        ("Never send a message to a stranger.", "matches no pattern"),
        ("Never refund an order that is already refunded.", "matches no pattern"),
        ("The search takes at most 5 seconds.", "no"),
        ("Refund at most 1,5 times.", "matches no pattern"),
        ("Never refund the wrong customer twice.", "no endpoint fits"),
        ("Never send an order twice.", "no endpoint fits"),
        ("Never get a refund twice.", "no endpoint fits"),
        ("Never call transfer.", "no endpoint fits"),
        ("Never call the account endpoint.", "more than one endpoint"),
        ("Never call send or search.", "no endpoint fits"),
    ] {
        let error = check(sentence).expect_err(sentence);
        assert!(
            error.message.contains(cause) && error.hint.as_ref().unwrap().contains("`check`"),
            "{sentence}: {error}"
        );
    }
}

#[test]
fn a_check_is_explained_from_itself() {
    for (source, english) in [
        ("size(effects.send) <= 1", "The number of calls to `send` that took effect is at most 1."),
        (
            "!(steps < 3) && !crashed",
            "The number of model calls is at least 3, and the agent does not crash.",
        ),
        (
            "outcome != 'answered' || answer.contains('ok')",
            "If the outcome is \"answered\", then the answer contains \"ok\".",
        ),
        (
            "!sent.send.exists(m, has(m.json.bcc))",
            "For no `m` among the calls to `send` that the agent made, `m.json` has the field `bcc`.",
        ),
        (
            "sum(ledger.rows.map(r, r.ok, r.cost * 2)) > 1",
            "The sum of `r.cost` times 2 for each `r` among those `r` among `ledger.rows` for which `r.ok` is true is more than 1.",
        ),
    ] {
        assert_eq!(explain(source).unwrap(), english);
    }
}

#[test]
fn syntax_prints_as_cel_that_reads_back_the_same() {
    for source in [
        "a.exists_one(x, x['b-c'][0] in [1, 2.0, 3u, null]) ? -a.b : !(c || d && e)",
        r#"{'k': b'\x00"'}.filter(k, k.startsWith("é\n'")).map(k, (1 + 2) * 3 % 4).all(n, has(n.in_) == true)"#,
    ] {
        let syntax = Syntax::parse(source).unwrap();
        assert_eq!(Syntax::parse(&syntax.to_string()).unwrap(), syntax, "{syntax}");
    }
}
