//! Judges both sides by the base's rules, tasks and faults, so that a change cannot pass by editing its test.

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_core::Target;
use bulwark_core::fault::Selected;
use bulwark_core::target::{Layer, Rule};
use bulwark_manifest::criteria::Criteria;
use bulwark_rules::coverage::check_known_fields;
use bulwark_runner::{LoadedFault, Runner, is_selected};
use itertools::Itertools;

use crate::base_services;
use crate::options::GateOptions;

#[derive(Default)]
pub struct Alignment {
    /// How many rules the sides have in common. Rules that the change adds come after them.
    pub(super) common_rules: usize,
    /// Warnings about what the change edits, removes or adds that affects how it is judged.
    pub(super) edits: Vec<String>,
    /// The reasons why the gate cannot judge the change.
    pub(super) doubts: Vec<String>,
    pub(super) untested: Vec<String>,
}

/// One fault, loaded for each side.
pub(super) struct SharedFault {
    pub base: LoadedFault,
    pub change: LoadedFault,
}

impl Alignment {
    /// Gives the change the base's criteria, and gives both the same tasks: `traffic`, or else the base's.
    pub fn align(base: &mut Target, change: &mut Target, traffic: Option<Vec<Vec<String>>>) -> Self {
        let mut alignment = Self::default();
        let in_use = base.faults.iter().filter(|fault| fault.selected != Selected::ByName);
        for name in Criteria::of(base, in_use).changed_in(&Criteria::with_all_faults(change)) {
            let full_stop = if name.ends_with(".\"") { "" } else { "." };
            alignment.edits.push(format!("The change removes or edits {name}{full_stop}"));
        }
        let is_removed = |label: &&str| change.fixes.iter().all(|kept| kept.label() != *label);
        let removed = base.fixes.iter().map(Layer::label).filter(is_removed);
        alignment.edits.extend(removed.map(|label| format!("The change removes the fix `{label}`.")));
        let added = base_services::adopt_base(base, change);
        alignment.edits.extend(added.warnings);
        alignment.doubts = added.doubts;
        let is_new = |rule: &Rule| {
            base.rules.iter().all(|other| other.check.source != rule.check.source)
                && check_known_fields(&rule.check.source, &change.endpoints).is_ok()
        };
        let own = std::mem::replace(&mut change.rules, base.rules.clone());
        change.rules.extend(own.into_iter().filter(is_new));
        change.task_goals.clone_from(&base.task_goals);
        (change.goal, change.money) = (base.goal.clone(), base.money.clone());
        alignment.common_rules = base.rules.len();
        if change.rules.len() > base.rules.len() {
            alignment.untested.push("The rules that the change adds have no base to compare with. Breaking one is a new error, and does not block.".into());
        }
        let needs_its_own = base.tasks.is_empty() && change.backend.is_none();
        base.tasks =
            traffic.unwrap_or_else(|| if needs_its_own { &change.tasks } else { &base.tasks }.clone());
        change.tasks.clone_from(&base.tasks);
        alignment
    }

    /// Loads the selected faults for both sides. If both define a fault, the base's version is used.
    pub(super) fn load_faults(
        &mut self,
        base: &Runner,
        change: &Runner,
        options: &GateOptions,
    ) -> Result<Vec<SharedFault>> {
        for name in options.faults.iter().filter(|name| base.target.fault(name).is_err()) {
            change.target.fault(name)?;
        }
        let mut shared = Vec::new();
        let all =
            [&base.target, &change.target].map(|owner| owner.faults.iter().map(move |fault| (owner, fault)));
        let selected = all
            .into_iter()
            .flatten()
            .filter(|(_, fault)| is_selected(fault, &options.faults, &options.groups));
        for (owner, fault) in selected.unique_by(|(_, fault)| fault.name.clone()) {
            let loaded = LoadedFault::load_from(&base.world, owner, fault).and_then(|mut base| {
                let change = LoadedFault::load_from(&change.world, owner, fault)?;
                // Share the endpoints, so that an aimed seed gives both sides the same task.
                base.endpoints.clone_from(&change.endpoints);
                Ok(SharedFault { base, change })
            });
            match loaded {
                Ok(loaded) => shared.push(loaded),
                Err(error) => {
                    let (name, why) = (&fault.name, error.downcast::<InputError>()?.message);
                    let list =
                        if base.target.fault(name).is_ok() { &mut self.doubts } else { &mut self.untested };
                    list.push(format!("The fault `{name}` does not fit both sides, and was left out: {why}"));
                }
            }
        }
        Ok(shared)
    }
}
