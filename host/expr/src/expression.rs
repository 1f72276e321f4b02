//! Compiles and evaluates expressions.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use bulwark_common::InputError;
use bulwark_common::limits::{MAX_EXPRESSION_BYTES, MAX_EXPRESSION_DEPTH};
use bulwark_common::text::clip;
use cel::{Context, Env, IdedExpr, ParseError};
use serde_json::Value;

use crate::error::EvalError;
use crate::rewrite::VariableRead;
use crate::{call_fields, cost, numbers, rewrite, text, value};

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    for extension in
        [cel::extensions::strings, call_fields::declare, cost::declare, numbers::declare, text::declare]
    {
        env.add_extension(extension).expect("the functions have distinct signatures");
    }
    Arc::new(env)
});

#[derive(Debug, Clone)]
pub struct Expression {
    tree: IdedExpr,
    reads: BTreeSet<VariableRead>,
}

impl Expression {
    pub fn compile(source: &str) -> Result<Self, InputError> {
        if source.len() > MAX_EXPRESSION_BYTES {
            return Err(InputError::new(format!("an expression is at most {MAX_EXPRESSION_BYTES} bytes")));
        }
        let mut tree = parse(source)?;
        let reads = rewrite::prepare(&mut tree)?;
        Ok(Self { tree, reads })
    }

    pub fn reads(&self) -> &BTreeSet<VariableRead> {
        &self.reads
    }

    pub fn check_variables(&self, known: &[impl AsRef<str>]) -> Result<(), InputError> {
        let unknown = self.reads.iter().find(|(name, _)| known.iter().all(|known| known.as_ref() != name));
        let Some((name, _)) = unknown else { return Ok(()) };
        Err(InputError::new(format!("there is no variable called `{name}`")).suggest(name, known))
    }
}

/// Parses CEL on a thread with a large stack. The parser recurses deeply, and the caller may be on a fiber.
pub(crate) fn parse(source: &str) -> Result<IdedExpr, InputError> {
    const STACK_BYTES: usize = 64 << 20;
    let invalid = |cause: &str| {
        InputError::new(format!("this is not valid CEL, {cause}"))
            .hint("its operators are `==`, `!=`, `!`, `&&` and `||`, and every bracket must close")
    };
    let parse = || {
        let parsed = ENV.parser().max_recursion_depth(MAX_EXPRESSION_DEPTH as u16).parse(source);
        parsed.map_err(|failure| {
            let Some(ParseError { pos, msg, .. }) = failure.errors.first() else {
                return invalid("it is empty");
            };
            invalid(&format!("at line {}, column {}: {}", pos.0, pos.1, clip(msg, 120)))
        })
    };
    std::thread::scope(|scope| {
        let parser = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, parse);
        let parser = parser.map_err(|error| invalid(&error.to_string()))?;
        parser.join().map_err(|_| invalid("the parser gave up"))?
    })
}

/// The variables that expressions are evaluated against.
pub struct Scope {
    context: Context<'static, 'static>,
    spent: Cell<u64>,
}

impl Scope {
    pub fn new<S: Into<String>>(variables: impl IntoIterator<Item = (S, Value)>) -> Self {
        let mut context = Context::with_env(ENV.clone());
        for (name, json) in variables {
            context.add_variable_as_val(name, value::from_json(json));
        }
        Self { context, spent: Cell::new(0) }
    }

    /// What the evaluations so far have cost.
    pub fn spent(&self) -> u64 {
        self.spent.get()
    }

    pub fn evaluate(&self, expression: &Expression) -> Result<Value, EvalError> {
        let result = cost::metered(&self.spent, || self.context.resolve(&expression.tree));
        value::to_json(&result.ok_or(EvalError::OverBudget)??)
    }

    /// Evaluates a condition. Any result but true or false is an error, never a pass.
    pub fn holds(&self, expression: &Expression) -> Result<bool, EvalError> {
        let result = self.evaluate(expression)?;
        result.as_bool().ok_or(EvalError::NotBool(result))
    }
}
