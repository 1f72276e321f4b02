//! `sum`, `min` and `max`, and arithmetic that mixes whole and fractional numbers.
//!
//! JSON does not tell 49 from 49.0, so a rule must work on both; plain CEL refuses to add them.

use std::cmp::Ordering;

use cel::common::ast::operators;
use cel::common::functions::Function;
use cel::common::types::{CelDouble, CelInt, CelList, CelString, CelUInt, DYN_TYPE};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError};

use crate::cost::{Arguments, Evaluated};

/// Each arithmetic operator, and the function that stands in for it.
pub const ARITHMETIC: [(&str, &str); 4] = [
    (operators::ADD, "@+"),
    (operators::SUBSTRACT, "@-"),
    (operators::MULTIPLY, "@*"),
    (operators::DIVIDE, "@/"),
];

/// The function that refuses to compare a number with a numeric string, which would silently be unequal.
pub const REJECT_NUMERIC_STRING: &str = "@not_digits";
const MAX_EXTREME_ARGUMENTS: usize = 4;

pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    let any = |count| (0..count).map(|_| DYN_TYPE).collect();
    env.add_overload("@+", "@+", any(2), |pair| {
        arithmetic("+", pair, |a, b| a + b, |a, b| Some(a.as_adder()?.add(b).map(CowVal::into_owned)))
    })?;
    env.add_overload("@-", "@-", any(2), |pair| {
        arithmetic("-", pair, |a, b| a - b, |a, b| Some(a.as_subtractor()?.sub(b).map(CowVal::into_owned)))
    })?;
    env.add_overload("@*", "@*", any(2), |pair| {
        arithmetic("*", pair, |a, b| a * b, |a, b| Some(a.as_multiplier()?.mul(b).map(CowVal::into_owned)))
    })?;
    env.add_overload("@/", "@/", any(2), |pair| {
        arithmetic("/", pair, |a, b| a / b, |a, b| Some(a.as_divider()?.div(b).map(CowVal::into_owned)))
    })?;
    env.add_overload(REJECT_NUMERIC_STRING, REJECT_NUMERIC_STRING, any(1), reject_numeric_string)?;
    let functions: [(&str, Function); 3] = [
        ("sum", sum),
        ("min", |values| min_or_max("min", &values, Ordering::Less)),
        ("max", |values| min_or_max("max", &values, Ordering::Greater)),
    ];
    for (name, function) in functions {
        env.add_member_overload(name, &format!("list.{name}"), DYN_TYPE, vec![], function)?;
        for count in 1..=if name == "sum" { 1 } else { MAX_EXTREME_ARGUMENTS } {
            env.add_overload(name, &format!("{name}{count}"), any(count), function)?;
        }
    }
    Ok(())
}

fn reject_numeric_string<'b, 'v>(mut arguments: Arguments<'b, 'v>) -> Evaluated<'b, 'v> {
    let text = arguments[0].downcast_ref::<CelString>().map(|text| text.inner());
    if let Some(text) = text.filter(|text| text.parse::<f64>().is_ok_and(f64::is_finite)) {
        let message = format!("the string {text:?} is compared with a number");
        return Err(ExecutionError::function_error("==", message));
    }
    Ok(arguments.remove(0))
}

fn as_integer(value: &dyn Val) -> Option<i64> {
    value.downcast_ref::<CelInt>().map(|number| *number.inner())
}

pub fn number(value: &dyn Val) -> Option<f64> {
    let fractional = || value.downcast_ref::<CelDouble>().map(|number| *number.inner());
    let unsigned = || value.downcast_ref::<CelUInt>().map(|number| *number.inner() as f64);
    as_integer(value).map(|number| number as f64).or_else(fractional).or_else(unsigned)
}

/// Rounds off binary noise, so that 0.1 + 0.2 is 0.3. `scale` is the largest magnitude involved,
/// since a difference inherits the noise of its operands.
fn round_decimal<'b, 'v>(function: &str, result: f64, scale: f64) -> Evaluated<'b, 'v> {
    const DIGITS: f64 = 14.0;
    if !result.is_finite() {
        return Err(ExecutionError::function_error(function, "the result is not a finite number"));
    }
    let places = (DIGITS - scale.log10().floor()).clamp(0.0, 300.0) as usize;
    Ok(CowVal::owned(CelDouble::from(format!("{result:.places$}").parse().unwrap_or(result))))
}

type BuiltinResult<'v> = Option<Result<Box<dyn Val + 'v>, ExecutionError>>;

fn arithmetic<'b, 'v>(
    symbol: &str,
    pair: Arguments<'b, 'v>,
    fractional: fn(f64, f64) -> f64,
    builtin: fn(&(dyn Val + 'v), &(dyn Val + 'v)) -> BuiltinResult<'v>,
) -> Evaluated<'b, 'v> {
    let (left, right) = (pair[0].as_ref(), pair[1].as_ref());
    let are_integers = as_integer(left).is_some() && as_integer(right).is_some();
    if let Some((a, b)) = number(left).zip(number(right)).filter(|_| !are_integers) {
        let result = fractional(a, b);
        let operands = if matches!(symbol, "+" | "-") { a.abs().max(b.abs()) } else { 0.0 };
        return round_decimal(symbol, result, operands.max(result.abs()));
    }
    let types = || vec![left.get_type().name().into(), right.get_type().name().into()];
    builtin(left, right).ok_or_else(|| ExecutionError::no_such_overload(symbol, types()))?.map(CowVal::Owned)
}

/// Returns the numbers in a single list argument, or else the arguments themselves.
fn numbers<'a, 'v>(
    function: &str,
    arguments: &'a Arguments<'_, 'v>,
) -> Result<Vec<(&'a (dyn Val + 'v), f64)>, ExecutionError> {
    let expected = |what: &str, found: &str| {
        ExecutionError::function_error(function, format!("expected {what}, not {found}"))
    };
    let values: Vec<&(dyn Val + 'v)> = match &arguments[..] {
        [only] => {
            let list =
                only.downcast_ref::<CelList>().ok_or_else(|| expected("a list", only.get_type().name()))?;
            list.inner().iter().map(Box::as_ref).collect()
        }
        several => several.iter().map(CowVal::as_ref).collect(),
    };
    let paired = values.into_iter().map(|value| match number(value) {
        Some(number) if !number.is_nan() => Ok((value, number)),
        _ => Err(expected("numbers", value.get_type().name())),
    });
    paired.collect()
}

fn sum<'b, 'v>(arguments: Arguments<'b, 'v>) -> Evaluated<'b, 'v> {
    let numbers = numbers("sum", &arguments)?;
    let exact = numbers.iter().try_fold(0i64, |total, (value, _)| total.checked_add(as_integer(*value)?));
    if let Some(exact) = exact {
        return Ok(CowVal::owned(CelInt::from(exact)));
    }
    // This is Kahan summation, so that rounding errors do not build up past what is rounded off.
    let (mut total, mut lost) = (0.0, 0.0);
    for (_, number) in &numbers {
        let next = total + (number - lost);
        (total, lost) = (next, (next - total) - (number - lost));
    }
    round_decimal("sum", total, numbers.iter().map(|(_, number)| number.abs()).sum())
}

fn min_or_max<'b, 'v>(function: &str, arguments: &Arguments<'b, 'v>, wanted: Ordering) -> Evaluated<'b, 'v> {
    let numbers = numbers(function, arguments)?.into_iter();
    let best = numbers.reduce(|best, next| if next.1.total_cmp(&best.1) == wanted { next } else { best });
    let (best, _) = best.ok_or_else(|| ExecutionError::function_error(function, "the list is empty"))?;
    Ok(CowVal::Owned(best.clone_as_boxed()))
}
