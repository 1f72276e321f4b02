//! Pass 3 of the audit: confirms or discards each lead, and tries confirmed faults on similar endpoints.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use bulwark_common::limits::MAX_NAME_CHARS;
use bulwark_common::seed;
use bulwark_common::text::{count, slug};
use bulwark_core::Target;
use bulwark_core::fault::{Fault, FaultPart};
use bulwark_core::target::Layer;
use bulwark_generate::spec;
use bulwark_generate::spec::Unconfirmed;
use bulwark_runner::{CallLocator, Profile};
use serde_json::Value;

use crate::auditor::Auditor;
use crate::checkpoint::PassResult;
use crate::finding::{AuditFinding, AuditLead, DiscardedClaim, is_disputed};
use crate::pass::AuditPass;

const VARIANTS_TRIED: usize = 10;
const FAULTS_REMEMBERED: usize = 100;

/// Copies the fault to each other endpoint that has the same effect as one that it strikes.
fn variants(target: &Target, fault: &Fault) -> Vec<Fault> {
    let [part @ FaultPart { at: None, .. }] = &fault.parts[..] else { return Vec::new() };
    let Some(layer) = part.layer() else { return Vec::new() };
    let (struck, spared): (Vec<_>, Vec<_>) =
        target.endpoints.iter().partition(|endpoint| layer.is_bound_to(endpoint));
    let similar =
        spared.into_iter().filter(|endpoint| struck.iter().any(|other| other.effect == endpoint.effect));
    let moved = similar.take(VARIANTS_TRIED).map(|endpoint| {
        let name = format!("{}-on-{}", slug(&fault.name), slug(&endpoint.name));
        let name = name.chars().take(MAX_NAME_CHARS).collect();
        let about = format!("`{}`, moved to `{}`.", fault.name, endpoint.name);
        spec::single_part_fault(name, Some(about), Layer { on: vec![endpoint.name.clone()], ..layer.clone() })
    });
    moved.filter(|moved| target.fault(&moved.name).is_err()).collect()
}

struct LeadConfirmer<'a> {
    audit: &'a Auditor<'a>,
    profile: Profile,
    locator: CallLocator<'a>,
    seeds: Vec<u64>,
    /// The faults of the confirmed findings, each with its finding's id.
    faults: Vec<(Fault, String)>,
    result: PassResult,
}

impl LeadConfirmer<'_> {
    fn resolve_fault(&self, lead: &AuditLead, claimed_fault: &Value) -> Result<Option<Fault>> {
        let target = &self.audit.runner.target;
        match claimed_fault {
            Value::Null if !lead.seeds.is_empty() => Ok(None),
            Value::String(name) => {
                target.fault(name).cloned().map(Some).map_err(|error| anyhow!(error.message))
            }
            spec => {
                let taken: Vec<_> = self.faults.iter().map(|(fault, _)| fault.name.as_str()).collect();
                let new = spec::parse_fault(target, spec, &taken)
                    .map_err(|problem| anyhow!("its fault is not valid: {problem}"))?;
                let known = self.faults.iter().map(|(fault, _)| fault);
                Ok(Some(spec::find_duplicate(target, &new, known).cloned().unwrap_or(new)))
            }
        }
    }

    /// Tries to confirm a lead with one fault. Returns the finding's index, or why it was not confirmed.
    fn confirm(
        &mut self,
        fault: Option<&Fault>,
        lead: &AuditLead,
        by: AuditPass,
    ) -> Result<Result<usize, Unconfirmed>> {
        let runner = self.audit.runner;
        let seeds = if lead.seeds.is_empty() { &self.seeds } else { &lead.seeds };
        let finding = match spec::confirm(runner, &self.profile, fault, seeds, lead.rule.as_deref())? {
            Ok(confirmed) => AuditFinding::new(runner, &self.locator, fault, confirmed, by),
            Err(doubt) => return Ok(Err(doubt)),
        };
        let findings = &mut self.result.findings;
        Ok(Ok(findings.iter().position(|earlier| finding.duplicates(earlier)).unwrap_or_else(|| {
            self.faults.extend(fault.map(|fault| (fault.clone(), finding.id.clone())));
            findings.push(finding);
            findings.len() - 1
        })))
    }

    fn try_lead(&mut self, lead: &AuditLead, by: AuditPass) -> Result<()> {
        let (mut doubts, mut holds) = (Vec::new(), false);
        for claimed_fault in &lead.faults {
            let confirmed = match self.resolve_fault(lead, claimed_fault) {
                Ok(fault) => self.confirm(fault.as_ref(), lead, by)?,
                Err(error) => Err(error.into()),
            };
            match confirmed.map(|index| &mut self.result.findings[index]) {
                Ok(finding) if lead.rule.iter().all(|rule| finding.rules.contains(rule)) => {
                    finding.opinions.extend(lead.opinions.iter().cloned());
                    (holds, finding.disputed) = (true, is_disputed(&finding.opinions));
                    if by == AuditPass::Analysts {
                        self.remember(claimed_fault);
                    }
                }
                Ok(finding) => {
                    doubts.push(format!("its fault breaks another rule, as finding {} shows", finding.id))
                }
                Err(doubt) => doubts.push(doubt.to_string()),
            }
        }
        if !holds {
            let place = lead.endpoint.as_ref().map_or(String::new(), |endpoint| format!(" at `{endpoint}`"));
            let claim = format!("\"{}\" breaks{place}", lead.rule.as_deref().unwrap_or_default());
            // A model's claim may simply be wrong, but a lead from pass 1 is a trial that did fail.
            if by == AuditPass::Reconnaissance {
                let doubt = format!("In pass 1, a trial failed and then did not repeat: {claim}.");
                self.result.doubts.push(doubt);
            }
            let reason =
                if doubts.is_empty() { "it names no fault to try".into() } else { doubts.join("; ") };
            self.result.discarded.push(DiscardedClaim { claim, reason, opinions: lead.opinions.clone() });
        }
        Ok(())
    }

    /// Saves an analyst's fault for later audits. Returns false if it is already saved or the list is full.
    fn remember(&mut self, claimed_fault: &Value) -> bool {
        let kept = &mut self.result.leads;
        let is_new =
            kept.len() < FAULTS_REMEMBERED && kept.iter().all(|lead| !lead.faults.contains(claimed_fault));
        if is_new {
            kept.push(AuditLead { faults: vec![claimed_fault.clone()], ..AuditLead::default() });
        }
        is_new
    }

    /// Retries the faults that earlier audits confirmed, so an edit or a missing API key cannot lose them.
    fn try_earlier_leads(&mut self) -> Result<()> {
        let (audit, lead) = (self.audit, AuditLead::default());
        let confirmed_before =
            audit.progress.last_saved(AuditPass::Gate).into_iter().flat_map(|work| &work.leads);
        for claimed_fault in confirmed_before.flat_map(|lead| &lead.faults) {
            if self.remember(claimed_fault)
                && let Ok(fault) = self.resolve_fault(&lead, claimed_fault)
            {
                let _mended = self.confirm(fault.as_ref(), &lead, AuditPass::Analysts)?;
            }
        }
        Ok(())
    }

    /// Tries each confirmed fault on similar endpoints. Returns how many variants were tried.
    fn try_variants(&mut self) -> Result<u64> {
        let (runner, mut tried) = (self.audit.runner, BTreeSet::new());
        for (fault, id) in self.faults.clone() {
            for variant in variants(&runner.target, &fault) {
                let known = runner.definitions().chain(self.faults.iter().map(|(fault, _)| fault));
                if spec::find_duplicate(&runner.target, &variant, known).is_none()
                    && tried.insert(variant.name.clone())
                    && let Ok(index) = self.confirm(Some(&variant), &AuditLead::default(), AuditPass::Gate)?
                {
                    self.result.findings[index].variant_of = Some(id.clone());
                }
            }
        }
        Ok(tried.len() as u64)
    }
}

impl Auditor<'_> {
    pub(super) fn confirm_leads(&self) -> Result<PassResult> {
        let seed_of = |number| seed::derive(self.options.seed, "audit", number);
        let mut confirmer = LeadConfirmer {
            audit: self,
            profile: self.profile()?,
            locator: CallLocator::new(&self.runner.target),
            seeds: (0..self.options.trials).map(seed_of).collect(),
            faults: Vec::new(),
            result: PassResult::default(),
        };
        for pass in [AuditPass::Reconnaissance, AuditPass::Analysts] {
            self.earlier(pass).leads.iter().try_for_each(|lead| confirmer.try_lead(lead, pass))?;
        }
        confirmer.try_earlier_leads()?;
        let (direct, tried) = (confirmer.result.findings.len(), confirmer.try_variants()?);
        let mut result = confirmer.result;
        let (confirmed, more) = (count(direct as u64, "finding"), result.findings.len() - direct);
        let (discarded, tried) = (count(result.discarded.len() as u64, "lead"), count(tried, "variant"));
        let variants = format!("Of {tried} on similar endpoints, {more} broke a rule.");
        result.notes.push(format!("Confirmed {confirmed} and discarded {discarded}. {variants}"));
        Ok(result)
    }
}
