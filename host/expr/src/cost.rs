//! Meters an evaluation. CEL always ends, but nested macros can take years or all memory to do so.

use std::cell::Cell;

use bulwark_common::limits::MAX_EXPRESSION_COST;
use cel::common::types::{CelBytes, CelList, CelMap, CelString, DYN_TYPE};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError};

/// The function that charges for its argument and returns it. No user can write this name.
pub const CHARGE: &str = "@weigh";
/// The function that charges for what a macro iterates over. It turns a map into its sorted keys.
pub const RANGE: &str = "@range";

const BYTES_PER_UNIT: usize = 64;

thread_local! {
    /// What is left of the budget, or `None` once it is spent. CEL's functions cannot hold state.
    static BUDGET: Cell<Option<u64>> = const { Cell::new(None) };
}

pub type Arguments<'b, 'v> = Vec<CowVal<'b, 'v>>;
pub type Evaluated<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    env.add_overload(CHARGE, CHARGE, vec![DYN_TYPE], charge)?;
    env.add_overload(RANGE, RANGE, vec![DYN_TYPE], range)
}

/// Runs an evaluation on a fresh budget, and adds its cost to `spent`.
/// `None` if the budget ran out, even where `||` swallowed the error.
pub fn metered<T>(spent: &Cell<u64>, evaluate: impl FnOnce() -> T) -> Option<T> {
    BUDGET.set(Some(MAX_EXPRESSION_COST));
    let result = evaluate();
    spent.set(spent.get() + MAX_EXPRESSION_COST - BUDGET.get().unwrap_or(0));
    BUDGET.get().map(|_| result)
}

fn cost_of(value: &dyn Val) -> usize {
    1 + if let Some(text) = value.downcast_ref::<CelString>() {
        text.inner().len() / BYTES_PER_UNIT
    } else if let Some(list) = value.downcast_ref::<CelList>() {
        list.inner().iter().map(|item| cost_of(item.as_ref())).sum()
    } else if let Some(map) = value.downcast_ref::<CelMap>() {
        map.inner().iter().map(|(key, field)| cost_of(key.inner()) + cost_of(field.as_ref())).sum()
    } else {
        value.downcast_ref::<CelBytes>().map_or(0, |bytes| bytes.inner().len() / BYTES_PER_UNIT)
    }
}

fn charge<'b, 'v>(mut arguments: Arguments<'b, 'v>) -> Evaluated<'b, 'v> {
    let value = arguments.remove(0);
    BUDGET.set(BUDGET.get().and_then(|budget| budget.checked_sub(cost_of(value.as_ref()) as u64)));
    BUDGET.get().map(|_| value).ok_or_else(|| ExecutionError::function_error(CHARGE, "over budget"))
}

fn range<'b, 'v>(arguments: Arguments<'b, 'v>) -> Evaluated<'b, 'v> {
    let value = charge(arguments)?;
    let Some(map) = value.downcast_ref::<CelMap>() else { return Ok(value) };
    let mut keys: Vec<_> = map.inner().keys().collect();
    keys.sort();
    let keys: Vec<Box<dyn Val + 'v>> = keys.into_iter().map(|key| key.inner().clone_as_boxed()).collect();
    Ok(CowVal::owned(CelList::from(keys)))
}
