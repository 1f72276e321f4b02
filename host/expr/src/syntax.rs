//! An expression as it was written, with its macros put back together, for the code that reads checks.

use std::fmt;

use bulwark_common::InputError;
use bulwark_common::text::is_listed;
use cel::IdedExpr;
use cel::common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators};
use itertools::Itertools;

use crate::expression::parse;

#[derive(Debug, Clone, PartialEq)]
pub enum Syntax {
    Text(String),
    /// A number, a flag, null or bytes, as CEL spells it.
    Literal(String),
    Name(String),
    /// A field, as in `a.b` or `a['b']`.
    Field(Box<Syntax>, String),
    Has(Box<Syntax>, String),
    /// An operator, by its symbol: `&&`, `<=`, `in`, `!`, `[]`, `?:`.
    Operator(String, Vec<Syntax>),
    /// A call to a function or a method. A method's receiver is its first argument.
    Call {
        name: String,
        arguments: Vec<Syntax>,
        is_method: bool,
    },
    Macro {
        name: &'static str,
        range: Box<Syntax>,
        variable: String,
        body: Box<Syntax>,
    },
    List(Vec<Syntax>),
    Map(Vec<(Syntax, Syntax)>),
}

impl Syntax {
    /// Parses an expression. It must be one that compiles, since that bounds its depth.
    pub fn parse(source: &str) -> Result<Self, InputError> {
        parse(source).map(|tree| Self::of(&tree))
    }

    fn of(node: &IdedExpr) -> Self {
        match &node.expr {
            Expr::Literal(literal) => Self::Literal(match literal {
                LiteralValue::String(text) => return Self::Text(text.inner().into()),
                LiteralValue::Boolean(flag) => flag.inner().to_string(),
                LiteralValue::Int(number) => number.inner().to_string(),
                LiteralValue::UInt(number) => format!("{}u", number.inner()),
                LiteralValue::Double(number) => format!("{:?}", number.inner()),
                LiteralValue::Bytes(bytes) => format!("b\"{}\"", bytes.inner().escape_ascii()),
                LiteralValue::Null => "null".into(),
            }),
            Expr::Struct(_) | Expr::Unspecified => Self::Literal("null".into()),
            Expr::Ident(name) => Self::Name(name.clone()),
            Expr::Select(select) => {
                let (owner, field) = (Self::of(&select.operand).into(), select.field.clone());
                if select.test { Self::Has(owner, field) } else { Self::Field(owner, field) }
            }
            Expr::List(list) => Self::List(list.elements.iter().map(Self::of).collect()),
            Expr::Map(map) => {
                let entries = map.entries.iter().filter_map(|entry| match &entry.expr {
                    EntryExpr::MapEntry(entry) => Some((Self::of(&entry.key), Self::of(&entry.value))),
                    _ => None,
                });
                Self::Map(entries.collect())
            }
            Expr::Comprehension(expanded) => Self::of_macro(expanded),
            Expr::Call(call) => Self::of_call(call),
        }
    }

    fn of_call(CallExpr { func_name: name, target, args }: &CallExpr) -> Self {
        let arguments: Vec<_> = target.as_deref().into_iter().chain(args).map(Self::of).collect();
        match (name.as_str(), &arguments[..]) {
            (operators::INDEX, [owner, Self::Text(key)]) => Self::Field(owner.clone().into(), key.clone()),
            _ if name.contains(['_', '@']) => Self::Operator(name.replace(['_', '@'], ""), arguments),
            _ => Self::Call { name: name.clone(), arguments, is_method: target.is_some() },
        }
    }

    /// Recovers a macro from the loop that the parser made of it. The loop's step tells which macro it was.
    fn of_macro(expanded: &ComprehensionExpr) -> Self {
        let over = |name, range: Self, body: &Self| Self::Macro {
            name,
            range: range.into(),
            variable: expanded.iter_var.clone(),
            body: body.clone().into(),
        };
        let (range, step) = (Self::of(&expanded.iter_range), Self::of(&expanded.loop_step));
        let appended = |step: &Self| match step.operation() {
            Some(("+", [_, Self::List(items)])) => items.first().cloned(),
            _ => None,
        };
        match step.operation() {
            Some(("&&", [_, body])) => over("all", range, body),
            Some(("||", [_, body])) => over("exists", range, body),
            Some(("?:", [condition, then, _])) => match appended(then) {
                None => over("exists_one", range, condition),
                Some(Self::Name(name)) if name == expanded.iter_var => over("filter", range, condition),
                Some(item) => over("map", over("filter", range, condition), &item),
            },
            _ => over("map", range, &appended(&step).unwrap_or(step)),
        }
    }

    pub fn operator(symbol: &str, operands: impl Into<Vec<Self>>) -> Self {
        Self::Operator(symbol.into(), operands.into())
    }

    pub fn operation(&self) -> Option<(&str, &[Self])> {
        if let Self::Operator(symbol, operands) = self { Some((symbol, operands)) } else { None }
    }

    pub fn call(&self) -> Option<(&str, &[Self])> {
        if let Self::Call { name, arguments, .. } = self { Some((name, arguments)) } else { None }
    }

    pub fn is_literal(&self, wanted: &str) -> bool {
        matches!(self, Self::Literal(text) if text == wanted)
    }

    /// Returns the operands of a chain such as `a || b || c`, or just this node if it is no such chain.
    pub fn chain(&self, symbol: &str) -> Vec<&Self> {
        match self.operation() {
            Some((own, operands)) if own == symbol => {
                operands.iter().flat_map(|operand| operand.chain(symbol)).collect()
            }
            _ => vec![self],
        }
    }
}

/// Whether a field can follow a dot.
pub fn is_identifier(name: &str) -> bool {
    const RESERVED: &str = "as break const continue else false for function if import in let loop namespace null package return true var void while";
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(|found| found.is_ascii_alphanumeric() || found == '_')
        && !is_listed(RESERVED, name)
}

/// Quotes text as a CEL string. JSON's escapes mean the same there.
pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Formats access to a field, as `.name` or `["name"]`.
pub fn selector(name: &str) -> String {
    if is_identifier(name) { format!(".{name}") } else { format!("[{}]", quote(name)) }
}

impl fmt::Display for Syntax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let closed = |node: &Self| match node.operation() {
            Some((symbol, _)) if symbol != "[]" => format!("({node})"),
            _ => node.to_string(),
        };
        let list = |items: &[Self]| items.iter().join(", ");
        match self {
            Self::Text(text) => f.write_str(&quote(text)),
            Self::Literal(text) | Self::Name(text) => f.write_str(text),
            Self::Field(owner, name) => write!(f, "{}{}", closed(owner), selector(name)),
            Self::Has(owner, name) => write!(f, "has({}.{name})", closed(owner)),
            Self::Operator(symbol, operands) => match (symbol.as_str(), &operands[..]) {
                ("[]", [owner, index]) => write!(f, "{}[{index}]", closed(owner)),
                (_, [condition, then, otherwise]) => {
                    write!(f, "{} ? {} : {}", closed(condition), closed(then), closed(otherwise))
                }
                (_, [only]) => write!(f, "{symbol}{}", closed(only)),
                _ => f.write_str(&operands.iter().map(closed).join(&format!(" {symbol} "))),
            },
            Self::Call { name, arguments, is_method: true } => {
                write!(f, "{}.{name}({})", closed(&arguments[0]), list(&arguments[1..]))
            }
            Self::Call { name, arguments, .. } => write!(f, "{name}({})", list(arguments)),
            Self::Macro { name, range, variable, body } => {
                write!(f, "{}.{name}({variable}, {body})", closed(range))
            }
            Self::List(items) => write!(f, "[{}]", list(items)),
            Self::Map(entries) => {
                write!(f, "{{{}}}", entries.iter().map(|(key, value)| format!("{key}: {value}")).join(", "))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expression_is_written_back_with_its_macros() {
        for source in [
            r#"a.filter(x, x.b > 1.5).all(y, has(y.c))"#,
            r#"{"k": [1, 2u, null, true]}"#,
            r#"(a ? b["x-y"] : c[0]).size() == size(d)"#,
        ] {
            assert_eq!(Syntax::parse(source).unwrap().to_string(), source);
        }
    }
}
