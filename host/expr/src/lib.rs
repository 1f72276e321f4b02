//! CEL, for rules, triggers and guards: checked when compiled, and bounded when run.

mod call_fields;
mod cost;
mod numbers;
mod rewrite;
pub mod syntax;
mod text;
mod value;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use bulwark_common::InputError;
use bulwark_common::limits::{MAX_EXPRESSION_BYTES, MAX_EXPRESSION_COST, MAX_EXPRESSION_DEPTH};
use bulwark_common::text::clip;
use cel::{Context, Env, ExecutionError, IdedExpr};
use serde_json::Value;

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    for extension in
        [cel::extensions::strings, call_fields::declare, cost::declare, numbers::declare, text::declare]
    {
        env.add_extension(extension).expect("the functions have distinct signatures");
    }
    Arc::new(env)
});

/// A variable that an expression reads, with its first field if the expression goes straight to one.
pub type VariableRead = (String, Option<String>);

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
        match self.reads.iter().find(|(name, _)| known.iter().all(|known| known.as_ref() != name)) {
            Some((name, _)) => {
                Err(InputError::new(format!("there is no variable called `{name}`")).suggest(name, known))
            }
            None => Ok(()),
        }
    }
}

/// Parses CEL on a thread with a large stack. The parser recurses deeply, and the caller may be on a fiber.
fn parse(source: &str) -> Result<IdedExpr, InputError> {
    const STACK_BYTES: usize = 64 << 20;
    let parse = || {
        let parsed = ENV.parser().max_recursion_depth(MAX_EXPRESSION_DEPTH as u16).parse(source);
        parsed.map_err(|failure| match failure.errors.first() {
            Some(error) => {
                format!("at line {}, column {}: {}", error.pos.0, error.pos.1, clip(&error.msg, 120))
            }
            None => "it is empty".into(),
        })
    };
    let parsed = std::thread::scope(|scope| {
        let parser = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, parse);
        parser.map_err(|error| error.to_string())?.join().map_err(|_| "the parser gave up".to_owned())?
    });
    parsed.map_err(|cause| {
        InputError::new(format!("this is not valid CEL, {cause}"))
            .hint("its operators are `==`, `!=`, `!`, `&&` and `||`, and every bracket must close")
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

    pub fn evaluate(&self, expression: &Expression) -> Result<Value, String> {
        match cost::metered(&self.spent, || self.context.resolve(&expression.tree)) {
            None => Err(format!("it costs more than the limit of {MAX_EXPRESSION_COST} units")),
            Some(Ok(result)) => value::to_json(&result),
            Some(Err(error)) => Err(explain(&error)),
        }
    }

    /// Evaluates a condition. Any result but true or false is an error, never a pass.
    pub fn holds(&self, expression: &Expression) -> Result<bool, String> {
        let result = self.evaluate(expression)?;
        result
            .as_bool()
            .ok_or_else(|| format!("it gives {}, not true or false", clip(&result.to_string(), 60)))
    }
}

fn explain(error: &ExecutionError) -> String {
    match error {
        ExecutionError::NoSuchKey(key) => format!("there is no field `{}`", clip(key, 60)),
        ExecutionError::IndexOutOfBounds(_) => "an index is past the end of its list".into(),
        ExecutionError::FunctionError { function, message } => {
            format!("`{function}`: {}", clip(message, 200))
        }
        ExecutionError::NoSuchOverload(misuse) if misuse.function() == "_._" => {
            format!(
                "it reads a field of {}",
                misuse.argument_types().first().map_or("nothing", String::as_str)
            )
        }
        ExecutionError::NoSuchOverload(misuse) => {
            format!(
                "`{}` does not apply to {}",
                misuse.function().trim_matches('_'),
                misuse.argument_types().join(" and ")
            )
        }
        // These print whole values, with their fields in no fixed order.
        ExecutionError::UnsupportedBinaryOperator(operator, left, right) => {
            format!("`{operator}` does not apply to {} and {}", left.type_of(), right.type_of())
        }
        other => clip(&other.to_string(), 200),
    }
}
