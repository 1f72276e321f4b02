//! Checks the traces that have gone quiet against the policy, and opens a case for each incident.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

use crate::case::{CaseState, WatchCase};
use crate::clock::now_ms;
use crate::context::WatchContext;
use crate::database::StoredTrace;
use crate::detect::{Violation, find_violations};
use crate::episode::{Episode, TraceIdentity};
use crate::incident::endpoint_name;
use crate::policy::AgentPolicy;

impl WatchContext {
    /// Returns the agent's policy, with the values that its fixed cases have blocked added to it.
    fn effective_policy(&self, name: &str) -> Result<Option<AgentPolicy>> {
        let Some(mut agent) = self.options.policy.agent(name).cloned() else { return Ok(None) };
        let cases = self.database.unreleased_cases(name)?.into_iter();
        let patches = cases.filter(|(case, _)| case.state == CaseState::Fixed).filter_map(|(_, patch)| patch);
        agent.blocked.extend(patches.flat_map(|patch| patch.blocked));
        Ok(Some(agent))
    }

    /// Checks one trace against the policy, and opens a case for any new violation. Returns whether it did.
    fn examine_trace(&self, agent: &AgentPolicy, trace: &mut StoredTrace, episode: Episode) -> Result<bool> {
        let (policy, TraceIdentity { agent: name, trace: id, .. }) = (&self.options.policy, &trace.identity);
        self.shared.unseen_calls.fetch_add(trace.unread, Relaxed);
        if episode.request.is_none() && !episode.steps.is_empty() {
            let risk = "without one, a value that an attacker planted cannot be told from the user's own; turn on content capture";
            self.warn_once(format!("a trace of `{name}` shows calls but no request; {risk}"));
        }
        let all = find_violations(policy, agent, &episode);
        trace.is_clean = all.is_empty() && episode.request.is_some() && trace.unread == 0;
        let (mut stops, logs): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|found| policy.stops(found.category));
        for found in logs.iter().skip(trace.logged as usize) {
            self.log(format!("{} in trace {id} of `{name}`: {}", found.category, found.says));
        }
        trace.logged = logs.len() as u32;
        if stops.is_empty() {
            return Ok(false);
        }
        // Skip violations that have a case: a trace is examined again as it grows, and two may show one run.
        let earlier = self.database.cases_of(name, id, trace.identity.run.as_deref())?;
        let call = |found: &Violation| (endpoint_name(agent, &found.tool), found.value.clone());
        let known: BTreeSet<_> = earlier.iter().flat_map(|case| &case.violations).map(call).collect();
        let Some(first_new) = stops.iter().position(|found| !known.contains(&call(found))) else {
            return Ok(false);
        };
        stops.rotate_left(first_new);
        let mut case = WatchCase::new(trace.identity.clone(), stops, episode);
        self.database.insert_case(&mut case)?;
        self.log_state(&case.heading, &case.heading.summary);
        Ok(true)
    }

    /// Examines the traces that have gone quiet. Returns the numbers of traces examined and cases opened.
    pub fn examine_due_traces(&self, settle_ms: i64) -> Result<(u64, u64)> {
        let (mut agents, mut examined, mut opened) = (BTreeMap::new(), 0, 0);
        self.database.for_each_due_trace(now_ms(), settle_ms, &mut |trace, episode| {
            let name = &trace.identity.agent;
            if !agents.contains_key(name) {
                agents.insert(name.clone(), self.effective_policy(name)?);
            }
            if let Some(agent) = &agents[name] {
                examined += 1;
                opened += u64::from(self.examine_trace(agent, trace, episode)?);
            }
            Ok(())
        })?;
        Ok((examined, opened))
    }
}
