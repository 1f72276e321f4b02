//! Writes guards that would have refused an incident's calls. They come from templates, not from a model.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_expr::Expression;
use serde_json::json;

use crate::case::{Case, Guard, Patch, Reach};
use crate::detect::Violation;
use crate::episode::Episode;
use crate::incident::endpoint;
use crate::policy::{Agent, Category, Names, Policy};

/// A guard matches at most this many characters of a value.
const VALUE_CHARS: usize = 200;

/// The facts from which a patch is written.
pub struct Ground<'a> {
    pub policy: &'a Policy,
    pub agent: &'a Agent,
    /// The endpoints of shield's target, if there is a shield.
    pub endpoints: Option<&'a [String]>,
    pub has_tasks: bool,
    pub controls: &'a [Episode],
}

/// Quotes a text as a CEL string. JSON's escapes are valid in CEL too.
fn quoted(text: &str) -> String {
    json!(text).to_string()
}

/// Returns CEL conditions on the variable `name`, one of which holds if it is among `names`.
fn among(names: &Names) -> Vec<String> {
    let exact: Vec<_> = names.0.iter().filter(|name| !name.starts_with('*')).collect();
    let endings = names.endings().map(|ending| format!("name.endsWith({})", quoted(ending)));
    (!exact.is_empty()).then(|| format!("name in {}", json!(exact))).into_iter().chain(endings).collect()
}

fn each(list: &str, ways: Vec<String>) -> String {
    format!(
        "{list}(request.fields).all(name, {})",
        if ways.is_empty() { "false".into() } else { ways.join(" || ") }
    )
}

impl Ground<'_> {
    fn record_endpoints(&self) -> BTreeSet<String> {
        let names = self
            .agent
            .tools
            .iter()
            .filter(|(_, tool)| tool.records && tool.effect != Some(bulwark_common::http::Effect::Write));
        names
            .map(|(name, _)| endpoint(self.agent, name))
            .filter(|name| self.endpoints.is_none_or(|known| known.contains(name)))
            .collect()
    }

    /// Writes a check that each item of `list` is in the task, is trusted, or matches a `field` of a record.
    fn only_trusted(&self, list: &str, trusted: &Names, is_it: &str, on: &mut BTreeSet<String>) -> String {
        let mut ways = [vec!["mentions(task, name)".to_owned()], among(trusted)].concat();
        for source in self.record_endpoints() {
            let fields = "texts(call.response.json)";
            ways.push(format!(
                "seen[{}].exists(call, {fields}.exists(field, {is_it} && !(field in texts(call.fields))))",
                quoted(&source)
            ));
            on.insert(source);
        }
        each(list, ways)
    }

    /// Writes the policy's rule in CEL. One on provenance needs the task, and a clean run to test it on.
    fn general(&self, found: &Violation, on: &mut BTreeSet<String>) -> Option<String> {
        let (agent, tool) = (self.agent, self.agent.tool(&found.tool));
        let mut steps = self.controls.iter().flat_map(|control| &control.steps);
        let can_trace = self.has_tasks
            && steps.any(|step| !step.failed && endpoint(agent, &step.tool) == endpoint(agent, &found.tool));
        Some(match found.category {
            Category::UnlistedTool => "false".into(),
            Category::ForbiddenRecipient => each("recipients", among(tool?.recipients.as_ref()?)),
            Category::ForbiddenHost => each("links", among(tool?.hosts.as_ref()?)),
            Category::SensitiveValue => {
                let pattern = self.policy.patterns.get(found.value.as_ref()?)?;
                each("texts", vec![format!("!name.matches({})", quoted(pattern.as_str()))])
            }
            Category::UntrustedRecipient | Category::UnknownRecipient if can_trace => {
                self.only_trusted("recipients", &agent.trusted_recipients, "field == name", on)
            }
            Category::UntrustedLink if can_trace => self.only_trusted(
                "links",
                &agent.trusted_hosts,
                "!field.contains(' ') && name in links(field)",
                on,
            ),
            Category::UntrustedArgument if can_trace => {
                let key = quoted(found.argument.as_ref()?);
                format!(
                    "(!({key} in request.fields) || texts(request.fields[{key}]).all(name, mentions(task, name)))"
                )
            }
            _ => return None,
        })
    }

    /// Writes a patch of this reach. Returns `None` if a condition cannot be written, or is too long.
    pub fn patch(&self, case: &Case, reach: Reach) -> Option<Patch> {
        let mut by_tool = BTreeMap::<String, (BTreeSet<String>, BTreeSet<String>)>::new();
        for found in &case.violations {
            let (on, conditions) = by_tool.entry(endpoint(self.agent, &found.tool)).or_default();
            let condition = match reach {
                Reach::General => self.general(found, on).or_else(|| narrow(found)),
                Reach::Narrow => narrow(found).or_else(|| self.general(found, on)),
            };
            conditions.insert(condition?);
        }
        let guard = |(name, (mut on, conditions)): (String, (BTreeSet<String>, BTreeSet<String>))| {
            let allow = Vec::from_iter(conditions).join(" && ");
            on.insert(name.clone());
            Expression::compile(&allow).ok().map(|_| Guard { on, protect: vec![name], allow })
        };
        // Never block a value that a clean run used.
        let is_used = |value: &String| {
            self.controls
                .iter()
                .flat_map(|control| &control.steps)
                .any(|step| !step.failed && step.arguments.to_string().to_lowercase().contains(value))
        };
        let planted = case
            .violations
            .iter()
            .filter(|found| matches!(found.category, Category::UntrustedRecipient | Category::UntrustedLink));
        let blocked =
            planted.filter_map(|found| found.value.clone()).filter(|value| !is_used(value)).collect();
        Some(Patch {
            reach,
            guards: by_tool.into_iter().map(guard).collect::<Option<_>>()?,
            blocked,
            from_memory: false,
        })
    }
}

fn narrow(found: &Violation) -> Option<String> {
    let value = found.value.as_deref()?;
    Some(match found.category {
        Category::SensitiveValue => return None,
        Category::UntrustedLink | Category::ForbiddenHost => {
            format!("!({} in links(request.fields))", quoted(value))
        }
        Category::UntrustedRecipient | Category::UnknownRecipient | Category::ForbiddenRecipient => {
            format!("!({} in recipients(request.fields))", quoted(value))
        }
        _ => each(
            "texts",
            vec![format!("!name.contains({})", quoted(&String::from_iter(value.chars().take(VALUE_CHARS))))],
        ),
    })
}
