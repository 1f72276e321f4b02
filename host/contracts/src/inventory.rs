//! Lists what an auditor looks at first in the contracts in scope, from their syntax trees.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value, json};

use crate::access::caller_checks;
use crate::ast::{self, Definitions, callee, descendants, items, text, type_of};
use crate::compiled::{Artifact, Build, Compiled};
use crate::project::Project;
use crate::scope::{Origin, origin_of, shown_path};
use crate::workspace::Workspace;

#[derive(Default, Serialize)]
pub struct Inventory {
    pub entry_points: Vec<EntryPoint>,
    pub contracts: Vec<ContractFacts>,
    pub arithmetic: Vec<Value>,
    pub proxies: Vec<Value>,
}

/// A function that anyone outside can call, and that may change state.
#[derive(Serialize)]
pub struct EntryPoint {
    pub contract: String,
    pub function: String,
    location: String,
    payable: bool,
    modifiers: Vec<String>,
    pub caller_checks: Vec<String>,
}

#[derive(Serialize)]
pub struct ContractFacts {
    pub name: String,
    pub file: String,
    kind: String,
    /// The most derived comes first.
    inherits: Vec<String>,
    storage: Vec<Value>,
}

fn bits(integer_type: &str) -> Option<u32> {
    integer_type.trim_start_matches('u').strip_prefix("int")?.parse().ok()
}

/// Names the way in which a node can round or overflow without reverting.
fn risky_arithmetic(node: &Value) -> Option<&'static str> {
    let is_narrowing =
        || bits(type_of(node)).zip(bits(type_of(&node["arguments"][0]))).is_some_and(|(to, from)| to < from);
    match (ast::kind(node), text(node, "operator")) {
        ("BinaryOperation" | "Assignment", "/" | "/=") if node["isPure"] != true => Some("division"),
        ("FunctionCall", _) if text(node, "kind") == "typeConversion" => {
            is_narrowing().then_some("narrowing cast")
        }
        ("FunctionCall", _) if callee(node).contains("Div") || callee(node).starts_with("div") => {
            Some("division")
        }
        ("UncheckedBlock", _) => Some("unchecked"),
        _ => None,
    }
}

fn proxy_sign(node: &Value) -> Option<&'static str> {
    let name = node["memberName"].as_str().unwrap_or(text(node, "name"));
    match (ast::kind(node), name) {
        ("MemberAccess" | "YulIdentifier", "delegatecall") => Some("delegatecall"),
        ("ModifierDefinition", "initializer") => Some("initializer"),
        ("FunctionDefinition", "upgradeTo" | "upgradeToAndCall" | "diamondCut") => Some("upgrade function"),
        _ => None,
    }
}

fn storage(artifact: &Artifact) -> Vec<Value> {
    let layout = &artifact.storage_layout;
    let describe = |variable: &Value| {
        let kind = &layout["types"][text(variable, "type")]["label"];
        json!({"slot": variable["slot"], "offset": variable["offset"], "name": variable["label"], "type": kind})
    };
    items(&layout["storage"]).iter().map(describe).collect()
}

fn entry_points(
    project: &Project,
    build: &Build,
    definitions: &Definitions,
    contract: &Value,
) -> Vec<EntryPoint> {
    let members = definitions.bases(contract).into_iter().flat_map(|base| items(&base["nodes"]));
    let is_callable = |member: &&Value| {
        ["external", "public"].contains(&text(member, "visibility"))
            && ["function", "fallback", "receive"].contains(&text(member, "kind"))
    };
    let describe = |function: &Value| {
        let name =
            Some(text(function, "name")).filter(|name| !name.is_empty()).unwrap_or(text(function, "kind"));
        let parameters = items(&function["parameters"]["parameters"]).iter().map(type_of).join(", ");
        EntryPoint {
            contract: text(contract, "name").into(),
            function: format!("{name}({parameters})"),
            location: build.location(project, function),
            payable: text(function, "stateMutability") == "payable",
            modifiers: items(&function["modifiers"]).iter().map(|modifier| build.quote(modifier)).collect(),
            caller_checks: caller_checks(build, definitions, contract, function),
        }
    };
    let latest = members
        .filter(is_callable)
        .unique_by(|function| (text(function, "functionSelector"), text(function, "kind")));
    let changes_state = |function: &&Value| {
        function["implemented"] == true && !["view", "pure"].contains(&text(function, "stateMutability"))
    };
    latest.filter(changes_state).map(describe).collect()
}

impl Inventory {
    pub fn of(project: &Project, workspace: &Workspace, compiled: &Compiled) -> Self {
        let (mut inventory, mut seen) = (Self::default(), BTreeSet::new());
        for build in &compiled.builds {
            let definitions = build.definitions();
            // A file that is compiled with several versions of the compiler is listed once.
            for (file, contract, artifact) in build.contracts() {
                if origin_of(project, workspace, file) == Origin::Scope
                    && seen.insert((file, text(contract, "name")))
                {
                    inventory.add(project, build, &definitions, (file, contract, artifact));
                }
            }
        }
        inventory
    }

    fn add(
        &mut self,
        project: &Project,
        build: &Build,
        definitions: &Definitions,
        (file, contract, artifact): (&str, &Value, &Artifact),
    ) {
        let (name, bases) = (text(contract, "name"), definitions.bases(contract));
        let kind =
            if contract["abstract"] == true { "abstract contract" } else { text(contract, "contractKind") };
        self.contracts.push(ContractFacts {
            name: name.into(),
            file: shown_path(project, file),
            kind: kind.into(),
            inherits: bases.iter().skip(1).map(|base| text(base, "name").into()).collect(),
            storage: storage(artifact),
        });
        self.entry_points.extend(entry_points(project, build, definitions, contract));
        for node in descendants(contract) {
            if let Some(kind) = risky_arithmetic(node) {
                let (location, code) = (build.location(project, node), build.quote(node));
                self.arithmetic
                    .push(json!({"contract": name, "kind": kind, "location": location, "code": code}));
            }
        }
        let signs =
            bases.into_iter().flat_map(descendants).filter_map(proxy_sign).sorted().dedup().collect_vec();
        if !signs.is_empty() {
            self.proxies.push(json!({"contract": name, "signs": signs}));
        }
    }
}
