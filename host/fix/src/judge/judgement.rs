//! The Judge, what it is asked, and what it decides.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use bulwark_runner::{
    LoadedFault, LoadedStack, Profile, Proposal, Runner, TrialSpec, TrialSummary, WeakLink,
};

use super::criteria::AcceptanceCriteria;
use super::overhead::Overhead;

pub struct Judge<'a> {
    pub runner: &'a Runner,
    pub profile: &'a Profile,
    pub criteria: AcceptanceCriteria,
    pub seed: u64,
}

impl Judge<'_> {
    /// Runs a trial on each seed. With no seeds, progress reports show nothing.
    pub(super) fn run_batch(
        &self,
        purpose: &str,
        spec: TrialSpec,
        seeds: &[u64],
    ) -> Result<Vec<TrialSummary>> {
        if seeds.is_empty() {
            return Ok(Vec::new());
        }
        self.runner.run_batch(purpose, spec, self.profile, seeds)
    }

    /// Runs seeds that have been seen before, on this stack.
    pub(super) fn look_again(
        &self,
        stack: &LoadedStack,
        fault: Option<&LoadedFault>,
        seeds: &[u64],
    ) -> Result<Vec<TrialSummary>> {
        self.run_batch("look again", TrialSpec { stack, fault }, seeds)
    }
}

/// One proposal for the Judge, with the fault that it should fix.
#[derive(Clone, Copy)]
pub struct JudgeRequest<'a> {
    /// The attempt's number, counted from 1 over the attempts that ran trials.
    pub number: u64,
    pub fault: &'a LoadedFault,
    /// The stack that the proposal would be added to.
    pub current: &'a LoadedStack,
    pub proposal: &'a Proposal,
    pub known_harms: &'a [KnownHarm<'a>],
}

/// Trials that a withdrawn fix made worse. Each later proposal is tried on them, so that the harm cannot come back.
pub enum KnownHarm<'a> {
    /// A trial with no fault.
    Clean { seed: u64 },
    /// Seeds that went worse under a fault, and how many trials it took to show that this was not chance.
    Rare { fault: Option<&'a LoadedFault>, seeds: Vec<u64>, trials: u64 },
}

/// The Judge's decision on one proposal, with the evidence for it.
#[derive(Default)]
pub struct Judgement {
    /// The stack with the proposal, if it is accepted.
    pub accepted: Option<Arc<LoadedStack>>,
    /// Why the proposal was rejected or, if it was accepted, what the trials showed.
    pub reasons: Vec<String>,
    /// Warnings about overhead that is over a limit, when the policy does not reject for that.
    pub flags: Vec<String>,
    pub overhead: Option<Overhead>,
    pub trials: u64,
    /// The proposal's fixes acted, but trials under the fault still failed.
    pub fell_short: bool,
    /// The proposal passed, but another fixer's cost less.
    pub lost_on_cost: bool,
    /// The weak links in the trials that still failed under the fault.
    pub weak_links: BTreeSet<WeakLink>,
    /// If the proposal was accepted, the seeds that fail without it and pass with it.
    pub fixed_seeds: Vec<u64>,
    /// Trials that fail both with and without the proposal, by the name of their fault.
    pub still_failing: BTreeMap<String, Vec<TrialSummary>>,
}

impl Judgement {
    pub(super) fn refused(why: impl std::fmt::Display) -> Self {
        Self { reasons: vec![format!("It was not admitted: {why}.")], ..Self::default() }
    }
}
