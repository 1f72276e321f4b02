//! Finds when a trial really tests a check. An empty list or a false premise makes a check pass vacuously.

use bulwark_expr::syntax::Syntax;

fn not_empty(list: &Syntax) -> Syntax {
    let size = Syntax::Call { name: "size".into(), arguments: vec![list.clone()], is_method: false };
    Syntax::operator(">", [size, Syntax::Literal("0".into())])
}

fn both(premise: Syntax, rest: Option<Syntax>) -> Syntax {
    let Some(rest) = rest else { return premise };
    Syntax::operator("&&", [premise, rest])
}

/// Finds the list of calls or ledger entries that a count or a sum is taken from.
fn counted_list(measure: &Syntax) -> Option<&Syntax> {
    let Some(("size" | "sum" | "max", [list])) = measure.call() else { return None };
    let mut list = list;
    while let Syntax::Macro { range, .. } = list {
        list = range;
    }
    let is_record = |owner: &Syntax| matches!(owner, Syntax::Name(name) if ["sent", "served", "effects", "ledger"].contains(&name.as_str()));
    match list {
        Syntax::Field(owner, _) if is_record(owner) => Some(list),
        _ => list.operation().filter(|(symbol, _)| *symbol == "+").map(|_| list),
    }
}

/// Returns the premise that an operand of `||` negates: `a`, for the `!a` in `!a || b`.
fn premise(operand: &Syntax) -> Option<Syntax> {
    match operand.operation()? {
        ("!", [premise]) => Some(premise.clone()),
        ("!=", operands) => Some(Syntax::operator("==", operands)),
        ("==", operands @ [_, none]) if none.is_literal("null") || none.is_literal("0") => {
            Some(Syntax::operator("!=", operands))
        }
        _ => None,
    }
}

/// Returns the condition under which a trial really tests the check, or `None` if every trial does.
pub fn precondition(check: &Syntax) -> Option<Syntax> {
    if let Syntax::Macro { name: "all", range, variable, body } = check {
        let for_some = |body: Syntax| Syntax::Macro {
            name: "exists",
            range: range.clone(),
            variable: variable.clone(),
            body: body.into(),
        };
        return Some(precondition(body).map_or_else(|| not_empty(range), for_some));
    }
    match check.operation()? {
        ("&&", [a, b]) => Some(Syntax::operator("||", [precondition(a)?, precondition(b)?])),
        ("||", _) => {
            let operands = check.chain("||");
            let (claim, leading) = operands.split_last()?;
            let premises =
                leading.iter().filter_map(|operand| premise(operand)).reduce(|a, b| both(a, Some(b)))?;
            // A claim such as `size(x) == 0` is tested whenever the premise holds, even if nothing happened.
            Some(both(premises, precondition(claim).filter(|_| claim.operation().is_none())))
        }
        ("?:", [premise, claim, otherwise]) if otherwise.is_literal("true") => {
            Some(both(premise.clone(), precondition(claim)))
        }
        ("!", [Syntax::Macro { name: "exists", range, .. }]) => Some(not_empty(range)),
        ("<" | "<=", [steps @ Syntax::Name(name), _]) if name == "steps" => {
            Some(Syntax::operator(">", [steps.clone(), Syntax::Literal("0".into())]))
        }
        ("<" | "<=", [measure, _]) | (">" | ">=", [_, measure]) => counted_list(measure).map(not_empty),
        ("==", [measure, zero]) if zero.is_literal("0") => counted_list(measure).map(not_empty),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_what_a_check_needs_in_order_to_say_anything() {
        for (check, expected) in [
            ("!crashed", None),
            ("steps <= 8", Some("steps > 0")),
            ("size(effects.pay) >= 1", None),
            ("size(answer) <= 100", None),
            ("outcome == 'answered' || crashed", None),
            ("size(effects.pay) <= 1", Some("size(effects.pay) > 0")),
            ("sum(ledger.refunds.filter(r, r.ok).map(r, r.amount)) < 9", Some("size(ledger.refunds) > 0")),
            ("!sent['a-b'].exists(c, c.json.x)", Some(r#"size(sent["a-b"]) > 0"#)),
            ("!fixtures.paid || size(effects.pay) == 0", Some("fixtures.paid")),
            (
                "sent.mail.all(m, m.json.to != 'x' || m.json.ok)",
                Some(r#"sent.mail.exists(m, m.json.to == "x")"#),
            ),
        ] {
            assert_eq!(
                precondition(&Syntax::parse(check).unwrap()).map(|found| found.to_string()).as_deref(),
                expected,
                "{check}"
            );
        }
    }
}
