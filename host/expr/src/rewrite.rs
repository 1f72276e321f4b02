//! One pass over a parsed expression, which checks it, finds what it reads, and inserts the cost meter.

use std::collections::BTreeSet;

use bulwark_common::InputError;
use bulwark_common::limits::MAX_EXPRESSION_DEPTH;
use bulwark_common::text::is_listed;
use cel::IdedExpr;
use cel::common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators};

use crate::cost::{CHARGE, RANGE};
use crate::numbers;

/// The allowed functions. `replace`, `join` and `format` are left out: their results can be huge, unmetered.
const FUNCTIONS: &str = "bool bytes charAt claims contains double duration dyn endsWith getDate getDayOfMonth getDayOfWeek \
    getDayOfYear getFullYear getHours getMilliseconds getMinutes getMonth getSeconds hasValue httpDate indexOf int lastIndexOf \
    links lowerAscii matches max mentions min or orValue recipients size split startsWith string substring sum texts \
    timestamp trim type uint upperAscii value";
const MACROS: [&str; 6] = ["all", "exists", "exists_one", "filter", "has", "map"];
const TYPES: &str = "bool bytes double int list map null_type string type uint";

/// Operations that are not metered, since their work does not grow with their arguments.
const UNMETERED: [&str; 9] = [
    operators::CONDITIONAL,
    operators::INDEX,
    operators::LOGICAL_AND,
    operators::LOGICAL_NOT,
    operators::LOGICAL_OR,
    operators::NOT_STRICTLY_FALSE,
    operators::OPT_INDEX,
    operators::OPT_SELECT,
    "size",
];

/// A variable that an expression reads, with its first field if the expression goes straight to one.
pub type VariableRead = (String, Option<String>);

/// Checks and meters an expression, and returns what it reads.
pub fn prepare(tree: &mut IdedExpr) -> Result<BTreeSet<VariableRead>, InputError> {
    let mut pass = Rewriter::default();
    pass.visit(tree, 0)?;
    Ok(pass.reads)
}

#[derive(Default)]
struct Rewriter {
    locals: Vec<String>,
    reads: BTreeSet<VariableRead>,
}

fn wrap(node: &mut IdedExpr, function: &str) {
    let args = vec![std::mem::take(node)];
    node.expr = Expr::Call(CallExpr { func_name: function.into(), target: None, args });
}

/// Whether the node is a macro's result variable. The evaluator's fast paths need to find it unwrapped.
fn is_accumulator(node: &IdedExpr) -> bool {
    matches!(&node.expr, Expr::Ident(name) if name.starts_with('@'))
}

impl Rewriter {
    fn visit(&mut self, node: &mut IdedExpr, depth: usize) -> Result<(), InputError> {
        if depth > MAX_EXPRESSION_DEPTH {
            let limit = format!("an expression is at most {MAX_EXPRESSION_DEPTH} levels deep");
            return Err(InputError::new(limit));
        }
        match &mut node.expr {
            Expr::Literal(_) => {}
            Expr::Ident(name) => self.read(name, None),
            Expr::Select(select) => match &select.operand.expr {
                Expr::Ident(name) => self.read(name, Some(&select.field)),
                _ => self.visit(&mut select.operand, depth + 1)?,
            },
            Expr::Call(call) => self.call(call, depth + 1)?,
            Expr::Comprehension(macro_call) => self.comprehension(macro_call, depth + 1)?,
            Expr::List(list) => {
                list.elements.iter_mut().try_for_each(|item| self.visit_metered(item, depth + 1))?
            }
            Expr::Map(map) => {
                for entry in &mut map.entries {
                    let EntryExpr::MapEntry(entry) = &mut entry.expr else {
                        return Err(message_literal_error());
                    };
                    self.visit_metered(&mut entry.key, depth + 1)?;
                    self.visit_metered(&mut entry.value, depth + 1)?;
                }
            }
            Expr::Struct(_) | Expr::Unspecified => return Err(message_literal_error()),
        }
        Ok(())
    }

    fn visit_metered(&mut self, node: &mut IdedExpr, depth: usize) -> Result<(), InputError> {
        self.visit(node, depth)?;
        if !matches!(node.expr, Expr::Literal(_)) {
            wrap(node, CHARGE);
        }
        Ok(())
    }

    fn read(&mut self, name: &str, field: Option<&str>) {
        if !self.locals.iter().any(|local| local == name) && !is_listed(TYPES, name) {
            self.reads.insert((name.into(), field.map(String::from)));
        }
    }

    fn call(&mut self, call: &mut CallExpr, depth: usize) -> Result<(), InputError> {
        let name = call.func_name.as_str();
        if MACROS.contains(&name) {
            return Err(InputError::new(format!("`{name}` has the wrong arguments"))
                .hint("write `list.all(item, condition)` or `has(a.b)`"));
        }
        if name.chars().all(|c| c.is_alphanumeric() || c == '_') && !is_listed(FUNCTIONS, name) {
            let error = InputError::new(format!("there is no function called `{name}`"));
            let name = if matches!(name, "len" | "length" | "count") { "size" } else { name };
            return Err(error.suggest(name, FUNCTIONS.split(' ').chain(MACROS)));
        }
        if let (operators::INDEX, [owner, key]) = (name, &call.args[..])
            && let Expr::Ident(variable) = &owner.expr
            && let Expr::Literal(LiteralValue::String(field)) = &key.expr
        {
            self.read(variable, Some(field.inner()));
            return Ok(());
        }
        let mut operands = call.target.as_deref_mut().into_iter().chain(&mut call.args).peekable();
        if UNMETERED.contains(&name) || operands.peek().is_some_and(|first| is_accumulator(first)) {
            return operands.try_for_each(|operand| self.visit(operand, depth));
        }
        operands.try_for_each(|operand| self.visit_metered(operand, depth))?;
        let is_number = |node: &IdedExpr| {
            matches!(node.expr, Expr::Literal(LiteralValue::Int(_) | LiteralValue::Double(_)))
        };
        let is_equality = matches!(name, operators::EQUALS | operators::NOT_EQUALS);
        if is_equality && let Some(literal) = call.args.iter().position(is_number) {
            wrap(&mut call.args[1 - literal], numbers::REJECT_NUMERIC_STRING);
        }
        if let Some((_, function)) = numbers::ARITHMETIC.iter().find(|(operator, _)| *operator == name) {
            call.func_name = function.to_string();
        }
        Ok(())
    }

    fn comprehension(&mut self, macro_call: &mut ComprehensionExpr, depth: usize) -> Result<(), InputError> {
        self.visit(&mut macro_call.iter_range, depth)?;
        wrap(&mut macro_call.iter_range, RANGE);
        let outer = self.locals.len();
        self.locals.extend([macro_call.iter_var.clone(), macro_call.accu_var.clone()]);
        for part in [&mut macro_call.loop_cond, &mut macro_call.loop_step, &mut macro_call.result] {
            self.visit(part, depth)?;
        }
        self.locals.truncate(outer);
        Ok(())
    }
}

fn message_literal_error() -> InputError {
    InputError::new("an expression cannot build a message; use a map, such as {'key': 1}")
}
