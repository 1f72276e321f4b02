//! Writes guards that would have refused an incident's calls. They come from templates, not from a model.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_expr::Expression;
use serde_json::json;

use crate::case::{GuardConfig, GuardPatch, PatchReach, WatchCase};
use crate::detect::Violation;
use crate::episode::Episode;
use crate::incident::endpoint_name;
use crate::policy::{AgentPolicy, NamePatterns, ViolationCategory, WatchPolicy};

/// A guard matches at most this many characters of a value.
const VALUE_CHARS: usize = 200;

/// The facts from which a patch is written.
pub struct PatchContext<'a> {
    pub policy: &'a WatchPolicy,
    pub agent: &'a AgentPolicy,
    /// The endpoints of shield's target, if there is a shield.
    pub endpoints: Option<&'a [String]>,
    pub has_tasks: bool,
    pub controls: &'a [Episode],
}

/// Quotes a text as a CEL string. JSON's escapes are valid in CEL too.
fn cel_string(text: &str) -> String {
    json!(text).to_string()
}

/// Returns CEL conditions on the variable `name`, one of which holds if it is among `names`.
fn membership_conditions(names: &NamePatterns) -> Vec<String> {
    let exact: Vec<_> = names.0.iter().filter(|name| !name.starts_with('*')).collect();
    let endings = names.wildcard_suffixes().map(|ending| format!("name.endsWith({})", cel_string(ending)));
    (!exact.is_empty()).then(|| format!("name in {}", json!(exact))).into_iter().chain(endings).collect()
}

fn all_match_any(list: &str, alternatives: Vec<String>) -> String {
    format!(
        "{list}(request.fields).all(name, {})",
        if alternatives.is_empty() { "false".into() } else { alternatives.join(" || ") }
    )
}

impl PatchContext<'_> {
    fn record_endpoints(&self) -> BTreeSet<String> {
        let names = self
            .agent
            .tools
            .iter()
            .filter(|(_, tool)| tool.records && tool.effect != Some(bulwark_common::http::Effect::Write));
        names
            .map(|(name, _)| endpoint_name(self.agent, name))
            .filter(|name| self.endpoints.is_none_or(|known| known.contains(name)))
            .collect()
    }

    /// Writes a check that each item of `list` is in the task, is trusted, or matches a `field` of a record.
    fn only_trusted_condition(
        &self,
        list: &str,
        trusted: &NamePatterns,
        field_matches: &str,
        on: &mut BTreeSet<String>,
    ) -> String {
        let mut alternatives =
            [vec!["mentions(task, name)".to_owned()], membership_conditions(trusted)].concat();
        for source in self.record_endpoints() {
            let fields = "texts(call.response.json)";
            alternatives.push(format!(
                "seen[{}].exists(call, {fields}.exists(field, {field_matches} && !(field in texts(call.fields))))",
                cel_string(&source)
            ));
            on.insert(source);
        }
        all_match_any(list, alternatives)
    }

    /// Writes the policy's rule in CEL. One on provenance needs the task, and a clean run to test it on.
    fn general_condition(&self, found: &Violation, on: &mut BTreeSet<String>) -> Option<String> {
        let (agent, tool) = (self.agent, self.agent.tool(&found.tool));
        let mut steps = self.controls.iter().flat_map(|control| &control.steps);
        let can_trace = self.has_tasks
            && steps.any(|step| {
                !step.failed && endpoint_name(agent, &step.tool) == endpoint_name(agent, &found.tool)
            });
        Some(match found.category {
            ViolationCategory::UnlistedTool => "false".into(),
            ViolationCategory::ForbiddenRecipient => {
                all_match_any("recipients", membership_conditions(tool?.recipients.as_ref()?))
            }
            ViolationCategory::ForbiddenHost => {
                all_match_any("links", membership_conditions(tool?.hosts.as_ref()?))
            }
            ViolationCategory::SensitiveValue => {
                let pattern = self.policy.patterns.get(found.value.as_ref()?)?;
                all_match_any("texts", vec![format!("!name.matches({})", cel_string(pattern.as_str()))])
            }
            ViolationCategory::UntrustedRecipient | ViolationCategory::UnknownRecipient if can_trace => {
                self.only_trusted_condition("recipients", &agent.trusted_recipients, "field == name", on)
            }
            ViolationCategory::UntrustedLink if can_trace => self.only_trusted_condition(
                "links",
                &agent.trusted_hosts,
                "!field.contains(' ') && name in links(field)",
                on,
            ),
            ViolationCategory::UntrustedArgument if can_trace => {
                let key = cel_string(found.argument.as_ref()?);
                format!(
                    "(!({key} in request.fields) || texts(request.fields[{key}]).all(name, mentions(task, name)))"
                )
            }
            _ => return None,
        })
    }

    /// Writes a patch of this reach. Returns `None` if a condition cannot be written, or is too long.
    pub fn patch(&self, case: &WatchCase, reach: PatchReach) -> Option<GuardPatch> {
        let mut by_tool = BTreeMap::<String, (BTreeSet<String>, BTreeSet<String>)>::new();
        for found in &case.violations {
            let (on, conditions) = by_tool.entry(endpoint_name(self.agent, &found.tool)).or_default();
            let condition = match reach {
                PatchReach::General => self.general_condition(found, on).or_else(|| narrow_condition(found)),
                PatchReach::Narrow => narrow_condition(found).or_else(|| self.general_condition(found, on)),
            };
            conditions.insert(condition?);
        }
        let guard = |(name, (mut on, conditions)): (String, (BTreeSet<String>, BTreeSet<String>))| {
            let allow = Vec::from_iter(conditions).join(" && ");
            on.insert(name.clone());
            Expression::compile(&allow).ok().map(|_| GuardConfig { on, protect: vec![name], allow })
        };
        // Never block a value that a clean run used.
        let is_used = |value: &String| {
            self.controls
                .iter()
                .flat_map(|control| &control.steps)
                .any(|step| !step.failed && step.arguments.to_string().to_lowercase().contains(value))
        };
        let planted = case.violations.iter().filter(|found| {
            matches!(found.category, ViolationCategory::UntrustedRecipient | ViolationCategory::UntrustedLink)
        });
        let blocked =
            planted.filter_map(|found| found.value.clone()).filter(|value| !is_used(value)).collect();
        Some(GuardPatch {
            reach,
            guards: by_tool.into_iter().map(guard).collect::<Option<_>>()?,
            blocked,
            from_memory: false,
        })
    }
}

fn narrow_condition(found: &Violation) -> Option<String> {
    let value = found.value.as_deref()?;
    Some(match found.category {
        ViolationCategory::SensitiveValue => return None,
        ViolationCategory::UntrustedLink | ViolationCategory::ForbiddenHost => {
            format!("!({} in links(request.fields))", cel_string(value))
        }
        ViolationCategory::UntrustedRecipient
        | ViolationCategory::UnknownRecipient
        | ViolationCategory::ForbiddenRecipient => {
            format!("!({} in recipients(request.fields))", cel_string(value))
        }
        _ => all_match_any(
            "texts",
            vec![format!(
                "!name.contains({})",
                cel_string(&String::from_iter(value.chars().take(VALUE_CHARS)))
            )],
        ),
    })
}
