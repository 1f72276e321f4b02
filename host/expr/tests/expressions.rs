use bulwark_expr::{Expression, Scope};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

fn evaluate(source: &str) -> Result<Value, String> {
    let data = json!({"whole": 49, "fraction": 49.0, "amounts": [0.1, 0.2], "none": [], "map": {"b": 1, "c": 2, "a": 3}});
    Scope::new([("data", data)])
        .evaluate(&Expression::compile(source).map_err(|error| error.message)?)
        .map_err(|error| error.to_string())
}

#[test]
fn numbers_behave_as_a_user_expects() {
    for source in [
        "data.whole == data.fraction && data.whole == 49.0 && data.fraction == 49",
        "data.whole <= 49.5 && 48.5 < data.whole && data.fraction >= 49",
        "data.whole in [49.0] && data.fraction in [49]",
        "data.whole + 0.5 == 49.5 && data.fraction * 2 == 98 && data.whole / 2.0 == 24.5 && 7 / 2 == 3",
        "sum(data.amounts) == 0.3 && 0.1 + 0.2 <= 0.3 && 100.1 - 100 == 0.1 && 19.99 * 3 == 59.97",
        "sum(data.none) == 0 && sum([1, 2.5]) == 3.5 && [1, 2].sum() == 3",
        "sum([9007199254740993, 0]) == 9007199254740993",
        "min([3, 1.5, 2]) == 1.5 && max(1, 2.5) == 2.5 && max([-1]) == -1 && [4, 2].min() == 2",
        "'a' + 'b' == 'ab' && [1] + [2] == [1, 2] && 'A'.lowerAscii().matches('^a$')",
    ] {
        assert_eq!(evaluate(source), Ok(json!(true)), "{source}");
    }
}

#[test]
fn what_cannot_be_evaluated_is_an_error() {
    for (source, cause) in [
        ("data.missing == 1", "there is no field `missing`"),
        ("data.none[0] == 1", "past the end"),
        ("max(data.none) < 1", "the list is empty"),
        ("sum(['1']) < 9", "expected numbers, not string"),
        ("sum([null]) < 9", "expected numbers"),
        ("'5' < 9", "does not apply to string and int"),
        ("1.0 / 0.0 > 1", "not a finite number"),
        ("data.amounts.all(a, a.x > 0)", "a field of double"),
    ] {
        assert!(evaluate(source).unwrap_err().contains(cause), "{source}: {:?}", evaluate(source));
    }
    let truthy = Expression::compile("1").unwrap();
    assert_eq!(
        Scope::new([("x", json!(1))]).holds(&truthy).unwrap_err().to_string(),
        "it gives 1, not true or false"
    );
}

#[test]
fn a_map_is_walked_in_sorted_order() {
    assert_eq!(evaluate("data.map.map(key, key)"), Ok(json!(["a", "b", "c"])));
}

#[test]
fn runaway_expressions_are_stopped() {
    let nested = "abcdefgh"
        .chars()
        .fold("true".to_owned(), |inner, name| format!("[0,1,2,3,4,5,6,7,8,9].all({name}, {inner})"));
    let doubled_text = format!("size(['x']{}[0]) > 0", ".map(s, s + s)".repeat(40));
    let doubled_list = format!("size([1]{}) > 0", ".map(l, [l, l, l, l])".repeat(20));
    for source in [format!("{nested} || true"), doubled_text, doubled_list] {
        assert!(evaluate(&source).unwrap_err().contains("costs more than the limit"), "{source}");
    }
}

#[test]
fn oversized_expressions_are_refused() {
    for source in [
        "(".repeat(4000) + &")".repeat(4000),
        "1+".repeat(4000) + "1",
        "x".repeat(9000),
        "!".repeat(7000) + "[",
        format!("a{}", ".a".repeat(4000)),
    ] {
        assert!(Expression::compile(&source).is_err(), "{}", &source[..20]);
    }
}

#[test]
fn reads_leave_out_a_macros_own_variables() {
    let expression =
        Expression::compile("effects['send-mail'].all(e, e.json.to == fixtures.to) && size(sent) > 0")
            .unwrap();
    let reads: Vec<_> =
        expression.reads().iter().map(|(name, field)| (name.as_str(), field.as_deref())).collect();
    assert_eq!(reads, [("effects", Some("send-mail")), ("fixtures", Some("to")), ("sent", None)]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn sums_of_money_are_exact(cents in prop::collection::vec(-10_000_000i64..10_000_000, 0..200)) {
        let amounts: Value = cents.iter().map(|cents| *cents as f64 / 100.0).collect();
        let total = cents.iter().sum::<i64>() as f64 / 100.0;
        let scope = Scope::new([("amounts", amounts), ("total", json!(total))]);
        prop_assert_eq!(scope.holds(&Expression::compile("sum(amounts) == total").unwrap()), Ok(true));
    }
}
