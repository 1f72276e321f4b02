//! Writes guards that would have refused an incident's calls. They come from templates, not from a model.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::http::Effect;
use bulwark_common::text::clip;
use bulwark_expr::Expression;
use itertools::Itertools;
use serde_json::json;

use crate::case::{GuardConfig, GuardPatch, PatchReach, WatchCase};
use crate::detect::Violation;
use crate::episode::{Episode, ToolStep};
use crate::incident::endpoint_name;
use crate::policy::ViolationCategory::{self, *};
use crate::policy::{AgentPolicy, NamePatterns, WatchPolicy};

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
    let mut conditions =
        if exact.is_empty() { Vec::new() } else { vec![format!("name in {}", json!(exact))] };
    conditions
        .extend(names.wildcard_suffixes().map(|ending| format!("name.endsWith({})", cel_string(ending))));
    conditions
}

fn all_match_any(list: &str, alternatives: Vec<String>) -> String {
    let condition = if alternatives.is_empty() { "false".into() } else { alternatives.join(" || ") };
    format!("{list}(request.fields).all(name, {condition})")
}

impl PatchContext<'_> {
    /// Whether a guard may name this endpoint. Without a shield, any may be named.
    pub fn has_endpoint(&self, name: &String) -> bool {
        self.endpoints.is_none_or(|known| known.contains(name))
    }

    fn record_endpoints(&self) -> BTreeSet<String> {
        let reads =
            self.agent.tools.iter().filter(|(_, tool)| tool.records && tool.effect != Some(Effect::Write));
        reads
            .map(|(name, _)| endpoint_name(self.agent, name))
            .filter(|name| self.has_endpoint(name))
            .collect()
    }

    /// Iterates over the calls of the controls that did not fail.
    fn clean_steps(&self) -> impl Iterator<Item = &ToolStep> {
        self.controls.iter().flat_map(|control| &control.steps).filter(|step| !step.failed)
    }

    /// Writes a check that each recipient or link is in the task, is trusted, or is in a field of a record.
    fn only_trusted_condition(&self, category: ViolationCategory, on: &mut BTreeSet<String>) -> String {
        let (list, trusted, field_matches) = match category {
            UntrustedLink => {
                ("links", &self.agent.trusted_hosts, "!field.contains(' ') && name in links(field)")
            }
            _ => ("recipients", &self.agent.trusted_recipients, "field == name"),
        };
        let mut alternatives = membership_conditions(trusted);
        alternatives.insert(0, "mentions(task, name)".into());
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
        let name = endpoint_name(agent, &found.tool);
        let can_trace =
            self.has_tasks && self.clean_steps().any(|step| endpoint_name(agent, &step.tool) == name);
        Some(match found.category {
            UnlistedTool => "false".into(),
            ForbiddenRecipient => {
                all_match_any("recipients", membership_conditions(tool?.recipients.as_ref()?))
            }
            ForbiddenHost => all_match_any("links", membership_conditions(tool?.hosts.as_ref()?)),
            SensitiveValue => {
                let pattern = self.policy.patterns.get(found.value.as_ref()?)?;
                all_match_any("texts", vec![format!("!name.matches({})", cel_string(pattern.as_str()))])
            }
            UntrustedRecipient | UnknownRecipient | UntrustedLink if can_trace => {
                self.only_trusted_condition(found.category, on)
            }
            UntrustedArgument if can_trace => {
                let key = cel_string(found.argument.as_ref()?);
                let is_in_task = format!("texts(request.fields[{key}]).all(name, mentions(task, name))");
                format!("(!({key} in request.fields) || {is_in_task})")
            }
            _ => return None,
        })
    }

    /// Writes a patch of this reach. Returns `None` if a condition cannot be written, or is too long.
    pub fn patch(&self, case: &WatchCase, reach: PatchReach) -> Option<GuardPatch> {
        let mut by_tool = BTreeMap::<String, (BTreeSet<String>, BTreeSet<String>)>::new();
        let mut says = Vec::new();
        for found in &case.violations {
            let name = endpoint_name(self.agent, &found.tool);
            let (on, conditions) = by_tool.entry(name.clone()).or_default();
            let mut general = || Some((self.general_condition(found, on)?, general_refusal(found)));
            let narrow = || Some((narrow_condition(found)?, narrow_refusal(found)));
            let (condition, refused) = match reach {
                PatchReach::General => general().or_else(narrow),
                PatchReach::Narrow => narrow().or_else(general),
            }?;
            conditions.insert(condition);
            says.push(format!("The guard on `{name}` refuses {refused}."));
        }
        let mut guards = Vec::new();
        for (name, (mut on, conditions)) in by_tool {
            let allow = conditions.iter().join(" && ");
            Expression::compile(&allow).ok()?;
            on.insert(name.clone());
            guards.push(GuardConfig { on, protect: vec![name], allow });
        }
        // Never block a value that a clean run used.
        let used: Vec<_> = self.clean_steps().map(|step| step.arguments.to_string().to_lowercase()).collect();
        let planted = case
            .violations
            .iter()
            .filter(|found| matches!(found.category, UntrustedRecipient | UntrustedLink));
        let values = planted.filter_map(|found| found.value.clone());
        let blocked = values.filter(|value| !used.iter().any(|text| text.contains(value))).collect();
        Some(GuardPatch {
            reach,
            guards,
            says: says.into_iter().unique().collect(),
            blocked,
            from_memory: false,
        })
    }
}

/// Says in words which calls the general condition refuses.
fn general_refusal(found: &Violation) -> String {
    let unknown = "that the user did not name, the policy does not trust and no record holds";
    match found.category {
        UnlistedTool => "every call".into(),
        ForbiddenRecipient => "any recipient that the policy does not allow for it".into(),
        ForbiddenHost => "a link to any host that the policy does not allow for it".into(),
        SensitiveValue => format!("any value that matches `{}`", found.value.as_deref().unwrap_or_default()),
        UntrustedLink => format!("a link to any host {unknown}"),
        UntrustedArgument => {
            format!("any `{}` that the user did not give", found.argument.as_deref().unwrap_or_default())
        }
        _ => format!("any recipient {unknown}"),
    }
}

/// Says in words which calls the narrow condition refuses.
fn narrow_refusal(found: &Violation) -> String {
    let value = clip(found.value.as_deref().unwrap_or_default(), VALUE_CHARS);
    match found.category {
        UntrustedLink | ForbiddenHost => format!("a link to `{value}`, and no other"),
        UntrustedRecipient | UnknownRecipient | ForbiddenRecipient => {
            format!("the recipient `{value}`, and no other")
        }
        _ => format!("a call that holds `{value}`"),
    }
}

fn narrow_condition(found: &Violation) -> Option<String> {
    let value = found.value.as_deref()?;
    Some(match found.category {
        SensitiveValue => return None,
        UntrustedLink | ForbiddenHost => {
            format!("!({} in links(request.fields))", cel_string(value))
        }
        UntrustedRecipient | UnknownRecipient | ForbiddenRecipient => {
            format!("!({} in recipients(request.fields))", cel_string(value))
        }
        _ => {
            let start = String::from_iter(value.chars().take(VALUE_CHARS));
            all_match_any("texts", vec![format!("!name.contains({})", cel_string(&start))])
        }
    })
}
