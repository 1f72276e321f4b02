//! Pass 3 of the audit: confirms or discards each lead, and tries confirmed faults on similar endpoints.

use std::collections::BTreeSet;

use anyhow::Result;
use bulwark_common::seed;
use bulwark_common::text::{count, slug};
use bulwark_core::Target;
use bulwark_core::fault::Fault;
use bulwark_core::target::Layer;
use bulwark_generate::spec;
use bulwark_runner::diagnosis::Profile;
use bulwark_runner::locate::Locator;
use serde_json::Value;

use crate::checkpoint::Work;
use crate::finding::{Discarded, Finding, Lead, is_disputed};
use crate::{Audit, Pass};

const VARIANTS_TRIED: usize = 10;
const FAULTS_REMEMBERED: usize = 100;

/// Copies the fault to each other endpoint that has the same effect as one that it strikes.
fn variants(target: &Target, fault: &Fault) -> Vec<Fault> {
    let Some(layer) = fault
        .parts
        .first()
        .filter(|part| fault.parts.len() == 1 && part.at.is_none())
        .and_then(|part| part.layer())
    else {
        return Vec::new();
    };
    let (struck, spared): (Vec<_>, Vec<_>) =
        target.endpoints.iter().partition(|endpoint| layer.is_bound_to(endpoint));
    let similar =
        spared.into_iter().filter(|endpoint| struck.iter().any(|other| other.effect == endpoint.effect));
    let moved = similar.take(VARIANTS_TRIED).map(|endpoint| {
        let name: String = format!("{}-on-{}", slug(&fault.name), slug(&endpoint.name))
            .chars()
            .take(bulwark_common::limits::MAX_NAME_CHARS)
            .collect();
        let about = format!("`{}`, moved to `{}`.", fault.name, endpoint.name);
        spec::single(name, Some(about), Layer { on: vec![endpoint.name.clone()], ..layer.clone() })
    });
    moved.filter(|moved| target.fault(&moved.name).is_err()).collect()
}

struct Gate<'a> {
    audit: &'a Audit<'a>,
    profile: Profile,
    locator: Locator<'a>,
    seeds: Vec<u64>,
    /// The faults of the confirmed findings, each with its finding's id.
    faults: Vec<(Fault, String)>,
    work: Work,
}

impl Gate<'_> {
    fn resolve(&self, lead: &Lead, said: &Value) -> Result<Option<Fault>, String> {
        let target = &self.audit.arena.target;
        match said {
            Value::Null if !lead.seeds.is_empty() => Ok(None),
            Value::String(name) => target.fault(name).cloned().map(Some).map_err(|error| error.message),
            spec => {
                let taken: Vec<_> = self.faults.iter().map(|(fault, _)| fault.name.as_str()).collect();
                let new = spec::fault(target, spec, &taken)
                    .map_err(|flaw| format!("its fault is not valid: {flaw}"))?;
                let twin = spec::twin(target, &new, self.faults.iter().map(|(fault, _)| fault)).cloned();
                Ok(Some(twin.unwrap_or(new)))
            }
        }
    }

    /// Tries to confirm a lead with one fault. Returns the finding's index, or why it was not confirmed.
    fn confirm(&mut self, fault: Option<&Fault>, lead: &Lead, by: Pass) -> Result<Result<usize, String>> {
        let (arena, seeds) =
            (self.audit.arena, if lead.seeds.is_empty() { &self.seeds } else { &lead.seeds });
        let finding = match spec::confirm(arena, &self.profile, fault, seeds, lead.rule.as_deref())? {
            Ok(confirmed) => Finding::new(arena, &self.locator, fault, confirmed, by),
            Err(doubt) => return Ok(Err(doubt)),
        };
        let findings = &mut self.work.findings;
        Ok(Ok(findings.iter().position(|earlier| finding.repeats(earlier)).unwrap_or_else(|| {
            self.faults.extend(fault.map(|fault| (fault.clone(), finding.id.clone())));
            findings.push(finding);
            findings.len() - 1
        })))
    }

    fn try_lead(&mut self, lead: &Lead, by: Pass) -> Result<()> {
        let mut doubts =
            Vec::from_iter(lead.faults.is_empty().then(|| "it names no fault to try".to_owned()));
        let mut holds = false;
        for said in &lead.faults {
            match self
                .resolve(lead, said)
                .map_or_else(|doubt| Ok(Err(doubt)), |fault| self.confirm(fault.as_ref(), lead, by))?
            {
                Ok(index) if lead.rule.iter().all(|rule| self.work.findings[index].rules.contains(rule)) => {
                    let finding = &mut self.work.findings[index];
                    finding.opinions.extend(lead.opinions.iter().cloned());
                    (holds, finding.disputed) = (true, is_disputed(&finding.opinions));
                    if by == Pass::Analysts {
                        self.remember(said);
                    }
                }
                Ok(index) => doubts.push(format!(
                    "its fault breaks another rule, as finding {} shows",
                    self.work.findings[index].id
                )),
                Err(doubt) => doubts.push(doubt),
            }
        }
        if !holds {
            let place = lead.endpoint.as_ref().map_or(String::new(), |endpoint| format!(" at `{endpoint}`"));
            let claim = format!("\"{}\" breaks{place}", lead.rule.as_deref().unwrap_or_default());
            // A model's claim may simply be wrong, but a lead from pass 1 is a trial that did fail.
            if by == Pass::Reconnaissance {
                self.work.doubts.push(format!("In pass 1, a trial failed and then did not repeat: {claim}."));
            }
            self.work.discarded.push(Discarded {
                claim,
                reason: doubts.join("; "),
                opinions: lead.opinions.clone(),
            });
        }
        Ok(())
    }

    /// Saves an analyst's fault for later audits. Returns false if it is already saved or the list is full.
    fn remember(&mut self, said: &Value) -> bool {
        let kept = &mut self.work.leads;
        let is_new = kept.len() < FAULTS_REMEMBERED && kept.iter().all(|lead| !lead.faults.contains(said));
        kept.extend(is_new.then(|| Lead { faults: vec![said.clone()], ..Lead::default() }));
        is_new
    }

    /// Retries the faults that earlier audits confirmed, so an edit or a missing API key cannot lose them.
    fn try_earlier_leads(&mut self) -> Result<()> {
        let (audit, lead) = (self.audit, Lead::default());
        for said in audit.progress.confirmed_before.iter().flat_map(|lead| &lead.faults) {
            if self.remember(said)
                && let Ok(fault) = self.resolve(&lead, said)
            {
                let _mended = self.confirm(fault.as_ref(), &lead, Pass::Analysts)?;
            }
        }
        Ok(())
    }

    /// Tries each confirmed fault on similar endpoints. Returns how many variants were tried.
    fn try_variants(&mut self) -> Result<u64> {
        let (arena, mut tried) = (self.audit.arena, BTreeSet::new());
        for (fault, id) in self.faults.clone() {
            for variant in variants(&arena.target, &fault) {
                let known = arena
                    .attacks
                    .iter()
                    .map(|attack| &attack.fault)
                    .chain(self.faults.iter().map(|(fault, _)| fault));
                if spec::twin(&arena.target, &variant, known).is_none()
                    && tried.insert(variant.name.clone())
                    && let Ok(index) = self.confirm(Some(&variant), &Lead::default(), Pass::Gate)?
                {
                    self.work.findings[index].variant_of = Some(id.clone());
                }
            }
        }
        Ok(tried.len() as u64)
    }
}

impl Audit<'_> {
    pub(super) fn gate(&self) -> Result<Work> {
        let mut gate = Gate {
            audit: self,
            profile: self.profile()?,
            locator: Locator::new(&self.arena.target),
            seeds: (0..self.plan.trials)
                .map(|number| seed::derive(self.plan.seed, "audit", number))
                .collect(),
            faults: Vec::new(),
            work: Work::default(),
        };
        for pass in [Pass::Reconnaissance, Pass::Analysts] {
            self.progress
                .work(pass)
                .into_iter()
                .flat_map(|work| &work.leads)
                .try_for_each(|lead| gate.try_lead(lead, pass))?;
        }
        gate.try_earlier_leads()?;
        let (direct, tried) = (gate.work.findings.len(), gate.try_variants()?);
        let (discarded, more) =
            (count(gate.work.discarded.len() as u64, "lead"), gate.work.findings.len() - direct);
        gate.work.notes.push(format!(
            "Confirmed {} and discarded {discarded}. Of {} on similar endpoints, {more} broke a rule.",
            count(direct as u64, "finding"),
            count(tried, "variant")
        ));
        Ok(gate.work)
    }
}
