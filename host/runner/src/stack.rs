//! A stack (an agent's fixes and source edits) and proposals to change it. Both are plain data.

use std::collections::BTreeMap;

use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::target::Layer;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// New contents for files of the target, by path.
pub type Edits = BTreeMap<String, String>;

/// The order of fixes, from the agent outwards; `None` is the place of any other fix. A budget must not
/// block the hand-off that follows it, and every retry must pass through `idempotency`.
const FIX_ORDER: [Option<&str>; 18] = [
    Some("run-budget"),
    Some("loop-breaker"),
    Some("report-failure"),
    Some("hand-off"),
    Some("ground-answer"),
    Some("phrase-filter"),
    Some("guard"),
    None,
    Some("cursor-cap"),
    Some("fresh-read"),
    Some("cap-text"),
    Some("retry-completion"),
    Some("whole-stream"),
    Some("validate-body"),
    Some("backoff"),
    Some("retry-after"),
    Some("timeout-retry"),
    Some("idempotency"),
];

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    /// The fixes in order, starting nearest the agent.
    pub fixes: Vec<Layer>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub edits: Edits,
    /// Whether a model wrote any of the edits.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_model_code: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Proposal {
    #[serde(skip)]
    pub name: String,
    pub fixes: Vec<Layer>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub edits: Edits,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_model_code: bool,
}

fn order_of(fix: &Layer) -> Option<usize> {
    let named = FIX_ORDER.iter().position(|place| fix.component.is_none() && *place == Some(&fix.uses));
    named.or_else(|| FIX_ORDER.iter().position(Option::is_none))
}

/// The fixes of which an endpoint gets one layer, since two would multiply their attempts.
const ONE_PER_ENDPOINT: [&str; 4] = ["backoff", "timeout-retry", "retry-after", "idempotency"];

impl Stack {
    pub fn of(target: &Target) -> Self {
        Self { fixes: target.fixes.clone(), ..Self::default() }
    }

    /// Applies a proposal. It may adjust Blue's earlier fix for the same endpoints, but never the user's.
    pub fn with(&self, proposal: &Proposal) -> Self {
        let mut stack = self.clone();
        for fix in &proposal.fixes {
            if stack.fixes.contains(fix) {
                continue;
            }
            let on = stack.adjust(fix);
            if !on.is_empty() {
                let before = stack.fixes.iter().rposition(|old| order_of(old) <= order_of(fix));
                stack.fixes.insert(before.map_or(0, |index| index + 1), Layer { on, ..fix.clone() });
            }
        }
        stack.edits.extend(proposal.edits.clone());
        stack.has_model_code |= proposal.has_model_code;
        stack
    }

    /// Gives a fix's settings to Blue's earlier layers of that fix, and returns the endpoints that had none.
    fn adjust(&mut self, fix: &Layer) -> Vec<String> {
        let mut uncovered = fix.on.clone();
        let may_split = ONE_PER_ENDPOINT.iter().any(|name| fix.is_built_in(name));
        for old in std::mem::take(&mut self.fixes) {
            let (shared, rest): (Vec<_>, Vec<_>) =
                old.on.iter().cloned().partition(|name| uncovered.contains(name));
            let is_adjustable = old.origin.is_none()
                && fix.origin.is_none()
                && (&old.name, &old.uses, &old.component) == (&fix.name, &fix.uses, &fix.component)
                && !shared.is_empty()
                && (may_split || old.on == fix.on);
            let (true, Value::Object(settings), Value::Object(new)) = (is_adjustable, &old.with, &fix.with)
            else {
                self.fixes.push(old);
                continue;
            };
            uncovered.retain(|name| !shared.contains(name));
            let with = Value::Object(settings.clone().into_iter().chain(new.clone()).collect());
            if with == old.with {
                self.fixes.push(old);
                continue;
            }
            if !rest.is_empty() {
                self.fixes.push(Layer { on: rest, ..old.clone() });
            }
            self.fixes.push(Layer { on: shared, with, ..old });
        }
        uncovered
    }

    pub fn digest(&self) -> Digest {
        Digest::of(serde_json::to_vec(self).expect("plain data"))
    }
}

impl Proposal {
    pub fn of(name: &str, fixes: Vec<Layer>) -> Self {
        Self { name: name.into(), fixes, ..Self::default() }
    }

    pub fn and(mut self, other: Self) -> Self {
        self.name = format!("{} + {}", self.name, other.name);
        self.fixes.extend(other.fixes);
        self.edits.extend(other.edits);
        self.has_model_code |= other.has_model_code;
        self
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn proposal(uses: &str, with: Value) -> Proposal {
        Proposal::of(uses, vec![Layer::new(uses, vec!["any".into()], with)])
    }

    #[test]
    fn fixes_find_their_places_in_any_order() {
        let stack = ["idempotency", "hand-off", "backoff", "custom", "run-budget"]
            .iter()
            .fold(Stack::default(), |stack, uses| stack.with(&proposal(uses, json!({}))));
        let order: Vec<_> = stack.fixes.iter().map(Layer::label).collect();
        assert_eq!(order, ["run-budget", "hand-off", "custom", "backoff", "idempotency"]);
    }

    #[test]
    fn a_combined_proposal_has_model_code_if_either_part_does() {
        let plain = || proposal("backoff", json!({}));
        let by_model = || Proposal { has_model_code: true, ..plain() };
        assert!(plain().and(by_model()).has_model_code);
        assert!(by_model().and(plain()).has_model_code);
        assert!(!plain().and(plain()).has_model_code);
    }

    #[test]
    fn no_endpoint_gets_two_layers_of_idempotency() {
        let layer = |on: &str, with| Layer::new("idempotency", on.split(' ').map(Into::into).collect(), with);
        let second = Proposal::of("second", vec![layer("pay ship", json!({"timeout_ms": 9}))]);
        let first = Proposal::of("first", vec![layer("mail pay", json!({"attempts": 5}))]);
        let stack = Stack::default().with(&first).with(&second);
        let expected = [
            layer("mail", json!({"attempts": 5})),
            layer("pay", json!({"attempts": 5, "timeout_ms": 9})),
            layer("ship", json!({"timeout_ms": 9})),
        ];
        assert_eq!(stack.fixes, expected);
        assert_eq!(stack.with(&second).fixes, expected);
    }

    #[test]
    fn a_second_proposal_of_one_fix_adjusts_the_first() {
        let stack = Stack::default()
            .with(&proposal("backoff", json!({"then": "stop"})))
            .with(&proposal("backoff", json!({"attempts": 6})));
        assert_eq!(stack.fixes, proposal("backoff", json!({"then": "stop", "attempts": 6})).fixes);
    }
}
