//! Checks the Solidity that a model wrote, before it runs.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use bulwark_common::text::regex;
use bulwark_llm::ModelPrompt;
use serde::Deserialize;
use serde_json::Value;

use crate::ast::{self, descendants, text, type_of};
use crate::compiled::{Build, Compiled};
use crate::engine::TestContract;
use crate::limits::MAX_MODEL_SOURCE_BYTES;
use crate::workspace::MODEL_FILE;
use crate::{assertions, cheats};

pub const CHEATS_FILE: &str = "BulwarkCheats.sol";
const CHEATS: &str = include_str!("../solidity/BulwarkCheats.sol");
const RULES: &str = include_str!("../prompts/solidity.md");

#[derive(Deserialize)]
pub struct SolidityAnswer {
    pub solidity: String,
}

/// Adds the rules for all Solidity to a pass's own instructions.
pub fn instructions(own: &str) -> String {
    format!("{own}\n{RULES}\n```solidity\n{CHEATS}```")
}

/// Adds a test that did not work, and why, so that the model can try again.
pub fn with_feedback(prompt: &ModelPrompt, last: Option<&(String, String)>) -> ModelPrompt {
    let Some((solidity, why)) = last else { return prompt.clone() };
    prompt.clone().with("your last file", solidity).with("what was wrong with it", why)
}

/// Returns the files that make up a model's test, or why its text is refused.
pub fn files(solidity: &str) -> Result<BTreeMap<String, String>, String> {
    if solidity.len() > MAX_MODEL_SOURCE_BYTES {
        return Err(format!("it is over the limit of {MAX_MODEL_SOURCE_BYTES} bytes"));
    }
    if let Some(switch) = ["forge-config", "@custom:halmos"].iter().find(|switch| solidity.contains(*switch))
    {
        return Err(format!("it has a `{switch}` comment, which could change how it is run"));
    }
    // The compiler quotes any file that it is told to import, and its errors go to the model.
    let tokens = regex(r#"(?s)//[^\n\r]*|/\*.*?\*/|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\bimport\b|;"#);
    let mut is_import = false;
    for token in tokens.find_iter(solidity).map(|token| token.as_str()) {
        match token {
            "import" | ";" => is_import = token == "import",
            _ if is_import && token.starts_with(['"', '\'']) && !may_import(&token[1..token.len() - 1]) => {
                return Err(format!(
                    "it imports {token}, which is no Solidity file's path from the project's root"
                ));
            }
            _ => {}
        }
    }
    Ok([(CHEATS_FILE.into(), CHEATS.into()), (MODEL_FILE.into(), solidity.into())].into())
}

fn may_import(path: &str) -> bool {
    let is_plain = Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
    path.strip_prefix("./") == Some(CHEATS_FILE)
        || (is_plain && path.ends_with(".sol") && !path.contains('\\'))
}

/// Whether a condition is a constant, compares something with itself, or says that an unsigned number is not negative.
fn is_always_true(build: &Build, condition: &Value) -> bool {
    let (left, right) = (&condition["leftExpression"], &condition["rightExpression"]);
    let is_sign_test = type_of(left).starts_with("uint") && right["value"] == "0";
    match text(condition, "operator") {
        _ if condition["isPure"] == true => condition["value"] != "false",
        ">=" if is_sign_test => true,
        "==" | ">=" | "<=" => build.code(left) == build.code(right),
        _ => false,
    }
}

/// Returns a model's files with every `assert` made to fail, which shows whether a test ever gets to one.
pub fn with_failing_asserts(test: &TestContract) -> BTreeMap<String, String> {
    let trees =
        test.compiled.builds.iter().flat_map(Build::trees).filter(|(file, _)| file.ends_with(MODEL_FILE));
    let nodes = trees.take(1).flat_map(|(_, tree)| descendants(tree)).collect::<Vec<_>>();
    let asserts =
        nodes.into_iter().filter(|node| assertions::is_assertion(node) && ast::callee(node) == "assert");
    let mut files = test.files.clone();
    let solidity = files.entry(MODEL_FILE.into()).or_default();
    for [start, length, _] in asserts.map(|call| ast::span(&call["arguments"][0])).rev() {
        solidity.insert_str(start + length, ") && false");
        solidity.insert(start, '(');
    }
    files
}

/// Says why a model's test of a property could pass whatever the contracts do, if it could.
pub fn why_empty(project: &Compiled, (build, contract, test): (&Build, &Value, &Value)) -> Option<String> {
    let is_assertion =
        |node: &&Value| assertions::is_assertion(node) && !is_always_true(build, &node["arguments"][0]);
    if !build.definitions().reached(contract, test, |_| true).iter().any(is_assertion) {
        return Some("it asserts nothing that could be false".into());
    }
    let nodes = Vec::from_iter(
        build.trees().filter(|(file, _)| file.ends_with(MODEL_FILE)).flat_map(|(_, tree)| descendants(tree)),
    );
    let members = || nodes.iter().filter(|node| ast::kind(node) == "MemberAccess");
    let owner = |member: &Value| {
        type_of(&member["expression"]).strip_prefix("contract ").unwrap_or_default().to_owned()
    };
    let is_banned =
        |member: &&&Value| owner(member).contains("Vm") && !cheats::is_allowed(text(member, "memberName"));
    if let Some(member) = members().find(is_banned) {
        return Some(format!("it uses the cheat code `{}`", text(member, "memberName")));
    }
    let is_own = |name: &str| {
        nodes.iter().any(|node| ast::kind(node) == "ContractDefinition" && text(node, "name") == name)
    };
    let is_audited = |name: &str| !is_own(name) && project.in_scope().any(|contract| contract.name == name);
    (!members().any(|member| is_audited(&owner(member)))).then(|| "it calls no contract in scope".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_solidity_inside_the_project_can_be_imported() {
        let good = r#"import {vm} from "./BulwarkCheats.sol"; import '@oz/A.sol' as B; // import "/x"
            string constant C = "import '/etc/passwd'";"#;
        assert!(files(good).is_ok());
        for path in [
            "\"/etc/a.sol\"",
            "'../a.sol'",
            "\"src/../../a.sol\"",
            "\"foundry.toml\"",
            r#""\x2fa.sol""#,
            "/* ; */ \"/a.sol\"",
            "// \r\"/a.sol\"",
        ] {
            assert!(files(&format!("import {path};")).unwrap_err().starts_with("it imports"), "{path}");
        }
    }

    #[test]
    fn a_comment_cannot_change_how_a_test_is_run() {
        for comment in ["/// forge-config: default.ffi = true", "/// @custom:halmos --ffi"] {
            assert!(files(comment).unwrap_err().contains("could change how it is run"));
        }
    }
}
