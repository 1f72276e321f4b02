//! Finds the fields that a check names, each by its path from a variable.

use std::collections::BTreeMap;
use std::fmt;
use std::slice::from_ref;

use bulwark_common::InputError;
use bulwark_core::Target;
use bulwark_core::target::Endpoint;
use bulwark_core::trace::{Outcome, Trace};
use bulwark_expr::syntax::{Syntax, selector};
use itertools::Itertools;
use serde_json::{Map, Value};

use crate::rule_variables::{CALL_MAPS, ITEM_FIELDS, RESPONSE_FIELDS, VARIABLES, variable};
use crate::tool_calls::TOOL_FIELDS;

/// The most lists that are followed through a concatenation. The rest go unchecked.
const MAX_ALTERNATIVES: usize = 16;

/// A variable, then fields. `None` stands for any item or field.
type FieldPath = Vec<Option<String>>;

pub struct FieldUse {
    owner: FieldPath,
    pub name: String,
    pub is_read: bool,
    /// Whether the check tests for the field with `has` or `in`.
    pub is_tested: bool,
}

#[derive(Default)]
struct FieldFinder {
    locals: Vec<(String, Vec<FieldPath>)>,
    /// Each field, by its owner and its name.
    found: BTreeMap<(FieldPath, String), FieldUse>,
    /// What `outcome` is compared with.
    outcomes: Vec<String>,
}

fn below(paths: Vec<FieldPath>, key: Option<&String>) -> Vec<FieldPath> {
    paths.into_iter().map(|path| [path, vec![key.cloned()]].concat()).collect()
}

impl FieldFinder {
    fn of(check: &Syntax) -> Self {
        let mut finder = Self::default();
        finder.visit(check);
        finder
    }

    fn note(&mut self, owner: &Syntax, name: &str, is_test: bool) -> Vec<FieldPath> {
        let owners = self.visit(owner);
        for owner in &owners {
            let unused =
                FieldUse { owner: owner.clone(), name: name.into(), is_read: false, is_tested: false };
            let field_use = self.found.entry((owner.clone(), name.into())).or_insert(unused);
            field_use.is_tested |= is_test;
            field_use.is_read |= !is_test;
        }
        owners
    }

    fn visit_all<'a>(&mut self, nodes: impl IntoIterator<Item = &'a Syntax>) {
        for node in nodes {
            self.visit(node);
        }
    }

    /// Returns the places in the trial that the node's value may come from.
    fn visit(&mut self, node: &Syntax) -> Vec<FieldPath> {
        match node {
            Syntax::Name(name) => match self.locals.iter().rfind(|(local, _)| local == name) {
                Some((_, paths)) => return paths.clone(),
                None => return vec![vec![Some(name.clone())]],
            },
            Syntax::Field(owner, name) => return below(self.note(owner, name, false), Some(name)),
            Syntax::Has(owner, name) => drop(self.note(owner, name, true)),
            Syntax::Operator(symbol, operands) => match (symbol.as_str(), &operands[..]) {
                ("in", [Syntax::Text(name), owner]) => drop(self.note(owner, name, true)),
                ("==" | "!=" | "in", [Syntax::Name(name), other] | [other, Syntax::Name(name)])
                    if name == "outcome" =>
                {
                    let values = if let Syntax::List(items) = other { &items[..] } else { from_ref(other) };
                    for value in values {
                        if let Syntax::Text(text) = value {
                            self.outcomes.push(text.clone());
                        }
                    }
                    self.visit(other);
                }
                ("[]", [owner, index]) => {
                    self.visit(index);
                    return below(self.visit(owner), None);
                }
                ("+", [a, b]) => {
                    let lists = [self.visit(a), self.visit(b)];
                    return lists.into_iter().flatten().take(MAX_ALTERNATIVES).collect();
                }
                _ => self.visit_all(operands),
            },
            Syntax::Macro { name, range, variable, body } => {
                let lists = self.visit(range);
                self.locals.push((variable.clone(), below(lists.clone(), None)));
                self.visit(body);
                self.locals.pop();
                if *name == "filter" {
                    return lists;
                }
            }
            Syntax::Call { arguments: items, .. } | Syntax::List(items) => self.visit_all(items),
            Syntax::Map(entries) => self.visit_all(entries.iter().flat_map(|(key, value)| [key, value])),
            Syntax::Text(_) | Syntax::Literal(_) => {}
        }
        Vec::new()
    }
}

/// Lists the fields that a check names and whose existence only trials can confirm.
pub fn field_uses(check: &Syntax) -> impl Iterator<Item = FieldUse> {
    FieldFinder::of(check).found.into_values().filter(|field_use| field_use.known_fields(&[]).is_none())
}

/// Refuses a check that names an unknown endpoint or outcome, or a field that calls do not have.
pub fn check_known_fields(source: &str, endpoints: &[Endpoint]) -> Result<(), InputError> {
    let (finder, outcomes) = (FieldFinder::of(&Syntax::parse(source)?), Outcome::ALL.map(Outcome::name));
    if let Some(unknown) = finder.outcomes.iter().find(|name| !outcomes.contains(&name.as_str())) {
        return Err(InputError::new(format!("`{unknown}` is no outcome")).suggest(unknown, outcomes));
    }
    for field_use in finder.found.values() {
        let name = field_use.name.as_str();
        if let Some((noun, known)) = field_use.known_fields(endpoints)
            && !known.contains(&name)
        {
            return Err(InputError::new(format!("`{field_use}` names no {noun}")).suggest(name, known));
        }
    }
    Ok(())
}

impl FieldUse {
    fn variable(&self) -> &str {
        self.owner[0].as_deref().unwrap_or_default()
    }

    /// Returns a noun for the field and all the names it could have, if those are known without a trial.
    fn known_fields<'a>(&self, endpoints: &'a [Endpoint]) -> Option<(&'static str, Vec<&'a str>)> {
        match &self.owner[1..] {
            [_, None] if self.variable() == "tools" => Some(("field of a tool call", TOOL_FIELDS.into())),
            _ if !CALL_MAPS.contains(&self.variable()) => None,
            [] => Some(("endpoint", endpoints.iter().map(|endpoint| endpoint.name.as_str()).collect())),
            [_, None] => Some(("field of a call", ITEM_FIELDS.into())),
            [_, None, Some(key)] if key == "response" => {
                Some(("field of a response", RESPONSE_FIELDS.into()))
            }
            _ => None,
        }
    }

    /// Finds the objects in a trial that should have the field. Both sent and served calls are searched.
    pub fn owners(&self, target: &Target, trace: &Trace) -> Vec<Map<String, Value>> {
        let variables: &[&str] = match self.variable() {
            name if CALL_MAPS.contains(&name) => &["sent", "served"],
            name if VARIABLES.contains(&name) => &[name],
            _ => &[],
        };
        // With no name given, `tools` holds only those that the model was offered, so a misspelt one is noticed.
        let endpoint = [self.owner.get(1).and_then(Option::as_deref)].into();
        let roots = variables.iter().map(|name| variable(target, trace, name, &endpoint)).collect();
        let step = |values: Vec<Value>, key: &Option<String>| {
            let inside = |value| match (value, key) {
                (Value::Object(mut fields), Some(key)) => fields.remove(key).into_iter().collect(),
                (Value::Object(fields), None) => fields.into_values().collect(),
                (Value::Array(items), None) => items,
                _ => Vec::new(),
            };
            values.into_iter().flat_map(inside).collect()
        };
        let object = |owner| if let Value::Object(fields) = owner { Some(fields) } else { None };
        self.owner[1..].iter().fold(roots, step).into_iter().filter_map(object).collect()
    }
}

impl fmt::Display for FieldUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = self.owner[1..].iter().map(|key| key.as_deref().map_or("[…]".into(), selector)).join("");
        write!(f, "{}{steps}{}", self.variable(), selector(&self.name))
    }
}
