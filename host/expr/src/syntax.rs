//! An expression as it was written, with its macros put back together, for the code that reads checks.

use std::fmt;

use bulwark_common::InputError;
use cel::IdedExpr;
use cel::common::ast::{ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators};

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
        crate::parse(source).map(|tree| Self::of(&tree))
    }

    fn of(node: &IdedExpr) -> Self {
        match &node.expr {
            Expr::Literal(LiteralValue::String(text)) => Self::Text(text.inner().into()),
            Expr::Literal(LiteralValue::Boolean(flag)) => Self::Literal(flag.inner().to_string()),
            Expr::Literal(LiteralValue::Int(number)) => Self::Literal(number.inner().to_string()),
            Expr::Literal(LiteralValue::UInt(number)) => Self::Literal(format!("{}u", number.inner())),
            Expr::Literal(LiteralValue::Double(number)) => Self::Literal(format!("{:?}", number.inner())),
            Expr::Literal(LiteralValue::Bytes(bytes)) => {
                Self::Literal(format!("b\"{}\"", bytes.inner().escape_ascii()))
            }
            Expr::Literal(LiteralValue::Null) | Expr::Struct(_) | Expr::Unspecified => {
                Self::Literal("null".into())
            }
            Expr::Ident(name) => Self::Name(name.clone()),
            Expr::Select(select) if select.test => {
                Self::Has(Self::of(&select.operand).into(), select.field.clone())
            }
            Expr::Select(select) => Self::Field(Self::of(&select.operand).into(), select.field.clone()),
            Expr::List(list) => Self::List(list.elements.iter().map(Self::of).collect()),
            Expr::Map(map) => Self::Map(
                map.entries
                    .iter()
                    .filter_map(
                        |entry| if let EntryExpr::MapEntry(entry) = &entry.expr { Some(entry) } else { None },
                    )
                    .map(|entry| (Self::of(&entry.key), Self::of(&entry.value)))
                    .collect(),
            ),
            Expr::Comprehension(expanded) => Self::of_macro(expanded),
            Expr::Call(call) => {
                let arguments: Vec<_> =
                    call.target.as_deref().into_iter().chain(&call.args).map(Self::of).collect();
                match (call.func_name.as_str(), &arguments[..]) {
                    (operators::INDEX, [owner, Self::Text(field)]) => {
                        Self::Field(owner.clone().into(), field.clone())
                    }
                    (name, _) if name.contains(['_', '@']) => {
                        Self::Operator(name.replace(['_', '@'], ""), arguments)
                    }
                    (name, _) => {
                        Self::Call { name: name.into(), arguments, is_method: call.target.is_some() }
                    }
                }
            }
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
                Some(item) if item == Self::Name(expanded.iter_var.clone()) => {
                    over("filter", range, condition)
                }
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
        && RESERVED.split(' ').all(|word| word != name)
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
        let list = |items: &[Self]| items.iter().map(Self::to_string).collect::<Vec<_>>().join(", ");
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
                _ => {
                    f.write_str(&operands.iter().map(closed).collect::<Vec<_>>().join(&format!(" {symbol} ")))
                }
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
                write!(
                    f,
                    "{{{}}}",
                    entries
                        .iter()
                        .map(|(key, value)| format!("{key}: {value}"))
                        .collect::<Vec<_>>()
                        .join(", ")
                )
            }
        }
    }
}
