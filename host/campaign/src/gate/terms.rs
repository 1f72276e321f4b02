//! Puts both sides on the base's terms, so that a change cannot pass by editing its own test.

use anyhow::Result;
use bulwark_core::coverage::check_known_fields;
use bulwark_core::fault::{Act, Fault, Provenance};
use bulwark_core::target::{Check, Rule};
use bulwark_core::{InputError, Target};

use super::Plan;
use crate::Arena;
use crate::arena::{Attack, is_chosen};

#[derive(Default)]
pub struct Terms {
    /// How many of each side's rules are common to both. The change's own come after those.
    pub(super) common_rules: usize,
    /// What the change removed or edited of what judges it.
    pub(super) edits: Vec<String>,
    pub(super) untested: Vec<String>,
}

/// One fault, loaded for each side.
pub(super) struct Shared {
    pub base: Attack,
    pub change: Attack,
}

fn source(check: Option<&Check>) -> Option<&str> {
    check.map(|check| check.source.as_str())
}

impl Terms {
    /// Gives both the base's rules, goal and money formula, and the same tasks: `traffic`, or else the base's.
    pub fn impose(base: &mut Target, change: &mut Target, traffic: Option<Vec<Vec<String>>>) -> Self {
        let mut terms = Self::default();
        let is_among =
            |rule: &Rule, rules: &[Rule]| rules.iter().any(|other| other.check.source == rule.check.source);
        for rule in base.rules.iter().filter(|rule| !is_among(rule, &change.rules)) {
            terms.edits.push(format!("The change removes or edits the rule \"{}\"", rule.says));
        }
        for fix in base.fixes.iter().filter(|fix| change.fixes.iter().all(|kept| kept.label() != fix.label()))
        {
            terms.edits.push(format!("The change removes the fix `{}`.", fix.label()));
        }
        if base.goal.is_some() && source(base.goal.as_ref()) != source(change.goal.as_ref()) {
            terms.edits.push("The change removes or edits the goal.".into());
        }
        let mut applies = |check: &Check, what: &str| {
            let fits = check_known_fields(&check.source, &change.endpoints).is_ok();
            terms.untested.extend((!fits).then(|| {
                format!("The base's {what} names an endpoint that the change lacks, and was left out.")
            }));
            fits
        };
        base.rules.retain(|rule| applies(&rule.check, &format!("rule \"{}\"", rule.says)));
        base.goal.take_if(|goal| !applies(goal, "goal"));
        base.money.take_if(|money| !applies(&money.formula, "money formula"));
        let own = std::mem::replace(&mut change.rules, base.rules.clone());
        change.rules.extend(own.into_iter().filter(|rule| !is_among(rule, &base.rules)));
        (change.goal, change.money, terms.common_rules) =
            (base.goal.clone(), base.money.clone(), base.rules.len());
        if change.rules.len() > base.rules.len() {
            terms.untested.push("The rules that the change adds have no base to compare with. Breaking one is a new error, and does not block.".into());
        }
        if base.limits.with_ceilings() != change.limits.with_ceilings() {
            terms.edits.push("The change edits the limits, and each side ran within its own.".into());
        }
        let needs_its_own = base.tasks.is_empty() && change.backend.is_none();
        base.tasks =
            traffic.unwrap_or_else(|| if needs_its_own { &change.tasks } else { &base.tasks }.clone());
        change.tasks.clone_from(&base.tasks);
        terms
    }

    /// The faults of both sides. Where they differ, the base's version strikes both.
    pub(super) fn faults(&mut self, base: &Arena, change: &Arena, plan: &Plan) -> Result<Vec<Shared>> {
        for name in plan.faults.iter().filter(|name| base.target.fault(name).is_err()) {
            change.target.fault(name)?;
        }
        let mut shared = Vec::new();
        let mut names: Vec<&str> = Vec::new();
        for owner in [&base.target, &change.target] {
            for fault in owner.faults.iter().filter(|fault| is_chosen(fault, &plan.faults, &plan.groups)) {
                if names.contains(&fault.name.as_str()) {
                    continue;
                }
                names.push(&fault.name);
                let kept = change
                    .target
                    .fault(&fault.name)
                    .ok()
                    .filter(|kept| is_chosen(kept, &plan.faults, &plan.groups));
                // A built-in fault follows the endpoints, so each side's own is the same fault.
                let built_in = kept.filter(|kept| is_built_in(kept) && is_built_in(fault));
                if built_in.is_none()
                    && !kept.is_some_and(|kept| is_same((owner, fault), (&change.target, kept)))
                {
                    self.edits.push(format!("The change removes or edits the fault `{}`.", fault.name));
                }
                let (changes_owner, changes_fault) =
                    built_in.map_or((owner, fault), |kept| (&change.target, kept));
                let loaded = Attack::adopt(&base.world, owner, fault).and_then(|base| {
                    Ok(Shared { base, change: Attack::adopt(&change.world, changes_owner, changes_fault)? })
                });
                match loaded.map_err(anyhow::Error::downcast::<InputError>) {
                    Ok(loaded) => shared.push(loaded),
                    Err(error) => self.untested.push(format!(
                        "The fault `{}` does not fit both sides, and was left out: {}",
                        fault.name, error?.message
                    )),
                }
            }
        }
        Ok(shared)
    }
}

fn is_built_in(fault: &Fault) -> bool {
    matches!(fault.provenance, Provenance::BuiltIn(_))
}

fn is_same((our_target, ours): (&Target, &Fault), (their_target, theirs): (&Target, &Fault)) -> bool {
    let same_act = |ours: &Act, theirs: &Act| match (ours, theirs) {
        (Act::Layer(ours), Act::Layer(theirs)) => {
            let same_bytes =
                |file: &String| our_target.component(file).ok() == their_target.component(file).ok();
            ours == theirs && ours.component.as_ref().is_none_or(same_bytes)
        }
        (Act::State(ours), Act::State(theirs)) => (ours.rate, &ours.with) == (theirs.rate, &theirs.with),
        _ => false,
    };
    // One that draws on all the others grows with them.
    let has_each_part = ours
        .parts
        .iter()
        .all(|part| theirs.parts.iter().any(|kept| kept.at == part.at && same_act(&part.act, &kept.act)));
    ours.pick == theirs.pick && has_each_part
}
