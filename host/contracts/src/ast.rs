//! Walks the syntax trees that the Solidity compiler prints.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

/// Returns a field of a node as text, which is empty if the node lacks it.
pub fn text<'a>(node: &'a Value, field: &str) -> &'a str {
    node[field].as_str().unwrap_or_default()
}

pub fn kind(node: &Value) -> &str {
    text(node, "nodeType")
}

pub fn type_of(node: &Value) -> &str {
    text(&node["typeDescriptions"], "typeString")
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Returns the name of the function that a call names: `f` in both `f()` and `x.f()`.
pub fn callee(call: &Value) -> &str {
    let called = &call["expression"];
    called["memberName"].as_str().unwrap_or(text(called, "name"))
}

/// Whether a node names a function of another contract, as `token.transfer` does and `super.transfer` does not.
pub fn is_external_call(node: &Value) -> bool {
    let owner = type_of(&node["expression"]);
    owner.starts_with("contract ") && !owner.starts_with("contract super ")
}

/// Returns a node's start, its length in bytes, and the number of its file.
pub fn span(node: &Value) -> [usize; 3] {
    let mut numbers = text(node, "src").split(':').map(|number| number.parse().unwrap_or(usize::MAX));
    [(); 3].map(|()| numbers.next().unwrap_or(usize::MAX))
}

/// Lists a node and all those below it, in the order of the source.
pub fn descendants(root: &Value) -> Vec<&Value> {
    let (mut found, mut pending) = (Vec::new(), vec![root]);
    while let Some(value) = pending.pop() {
        match value {
            Value::Object(fields) => pending.extend(fields.values()),
            Value::Array(list) => pending.extend(list),
            _ => {}
        }
        if !kind(value).is_empty() {
            found.push(value);
        }
    }
    found.sort_by_cached_key(|node| span(node)[0]);
    found
}

/// The contracts, functions and modifiers of one compilation, by their ids.
pub struct Definitions<'a>(BTreeMap<i64, &'a Value>);

impl<'a> Definitions<'a> {
    pub fn new(trees: impl Iterator<Item = &'a Value>) -> Self {
        let top = trees.flat_map(|tree| items(&tree["nodes"]));
        let all = top.flat_map(|node| items(&node["nodes"]).iter().chain([node]));
        let named = all.filter(|node| {
            ["ContractDefinition", "FunctionDefinition", "ModifierDefinition"].contains(&kind(node))
        });
        Self(named.filter_map(|node| Some((node["id"].as_i64()?, node))).collect())
    }

    /// Lists a contract and those that it inherits from, the most derived first.
    pub fn bases(&self, contract: &Value) -> Vec<&'a Value> {
        items(&contract["linearizedBaseContracts"])
            .iter()
            .filter_map(|id| self.0.get(&id.as_i64()?).copied())
            .collect()
    }

    /// Returns the function or modifier that runs in a contract where this one is called by its plain name.
    fn most_derived(&self, contract: &Value, called: &'a Value) -> &'a Value {
        let types = |node: &'a Value| items(&node["parameters"]["parameters"]).iter().map(type_of);
        let mut members = self.bases(contract).into_iter().flat_map(|base| items(&base["nodes"]));
        let overrides =
            |member: &&'a Value| member["name"] == called["name"] && types(member).eq(types(called));
        members.find(overrides).filter(|_| called["virtual"] == true).unwrap_or(called)
    }

    /// Returns the function or modifier that a name stands for in a contract, if it stands for one.
    pub fn called(&self, contract: &Value, name: &Value) -> Option<&'a Value> {
        let named = *self.0.get(&name["referencedDeclaration"].as_i64()?)?;
        match kind(named) {
            "ContractDefinition" => None,
            _ if kind(name) == "MemberAccess" => Some(named),
            _ => Some(self.most_derived(contract, named)),
        }
    }

    /// Lists the nodes of a contract's function, and of each function and modifier that it reaches and `is_followed` picks.
    pub fn reached(
        &self,
        contract: &Value,
        function: &'a Value,
        is_followed: impl Fn(&Value) -> bool,
    ) -> Vec<&'a Value> {
        let (mut nodes, mut seen, mut next) =
            (descendants(function), BTreeSet::from([function["id"].as_i64()]), 0);
        while let Some(node) = nodes.get(next) {
            if let Some(used) = self.called(contract, node)
                && is_followed(node)
                && seen.insert(used["id"].as_i64())
            {
                nodes.extend(descendants(used));
            }
            next += 1;
        }
        nodes
    }
}
