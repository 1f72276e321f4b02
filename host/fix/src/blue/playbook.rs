//! Configures the built-in fixes for a target, from its manifest and Red's evidence.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::http::Effect;
use bulwark_core::Target;
use bulwark_core::event_id::event_id_pointer;
use bulwark_core::fault::Fault;
use bulwark_core::target::{Endpoint, Layer};
use bulwark_runner::WeakLinkKind::*;
use bulwark_runner::{Profile, Proposal, WeakLink, WeakLinkKind};
use itertools::Itertools;
use serde_json::{Value, json};

use super::fixer::FaultEvidence;
use super::timeouts::{TIMEOUT_SHARES, Timeouts};

/// How many times a write is tried. It is more than the three attempts that SDKs make.
const WRITE_ATTEMPTS: u32 = 5;
/// How long a write is remembered across runs. It is written out, so that whoever reviews the fix sees it.
const EVENT_KEEP_S: u64 = 4 * 24 * 60 * 60;
const TASK_KEEP_S: u64 = 30 * 60;
/// The share of the deadline that `run-budget` allows. The rest is left for a hand-off.
const BUDGET_SHARE_OF_DEADLINE: f64 = 0.8;

const TIMEOUT_FLAWS: [WeakLinkKind; 2] = [NoTimeout, GivesUpOnTimeout];
const UNSAFE_WRITE_FLAWS: [WeakLinkKind; 12] = [
    RepeatsAfterRestart,
    RepeatsOnRedelivery,
    RacesAnotherRun,
    TrustsBody,
    RepeatsWrite,
    RetriesWithoutKey,
    RetriesWithNewKey,
    KeyIgnored,
    GivesUpOnError,
    IgnoresWait,
    NoTimeout,
    GivesUpOnTimeout,
];

/// How `idempotency` treats a write whose reply has not come.
#[derive(Clone, Copy, PartialEq)]
enum WritePolicy {
    /// Waits as long as the agent would, and resends only if the endpoint declares a key or sets a state.
    Wait,
    /// Times out sooner than the agent would.
    TimeOut,
    /// Also resends to any backend component, since it may honour the usual key header without declaring it.
    AssumeKeyHonoured,
}

/// Lists the writes that cannot be sent again once they may have landed, and that no hand-off can take over.
fn keyless_writes(target: &Target) -> impl Iterator<Item = &Endpoint> {
    target.endpoints.iter().filter(|endpoint| {
        target.hand_off.is_none()
            && endpoint.effect == Effect::Write
            && endpoint.idempotency_header.is_none()
            && !endpoint.route.is_put_or_delete()
    })
}

fn describe_keyless<'a>(writes: impl Iterator<Item = &'a Endpoint>) -> Option<String> {
    let names = writes.map(|write| format!("`{}`", write.name)).collect_vec();
    let takes = if names.len() == 1 { "takes" } else { "take" };
    (!names.is_empty()).then(|| format!(
        "{} {takes} no key, so a write that may have landed cannot be sent again. In bulwark.toml, give an endpoint an `idempotency_header` if its service honours one, or add a `[hand_off]` that passes the write to a person.",
        names.join(", ")
    ))
}

/// Explains that writes which may have landed cannot be sent again, if that is what leaves a fault unfixed.
/// It names each one that the fault can strike, since Red's few trials may not have shown them all.
pub fn why_no_resend(target: &Target, fault: &Fault, evidence: &FaultEvidence) -> Option<String> {
    let is_shown = |write: &&Endpoint| {
        evidence.links_at(&write.name).any(|link| UNSAFE_WRITE_FLAWS.contains(&link.flaw))
    };
    keyless_writes(target).find(is_shown)?;
    describe_keyless(keyless_writes(target).filter(|write| is_shown(write) || fault.is_bound_to(write)))
}

/// Says the same of a recording's writes before any trial, since a recording cannot show that a key is honoured.
pub fn keyless_recorded_writes(target: &Target) -> Option<String> {
    describe_keyless(keyless_writes(target).filter(|write| target.services[write.service].cassette.is_some()))
}

pub struct Playbook<'a> {
    pub target: &'a Target,
    pub profile: &'a Profile,
    pub fault: &'a Fault,
    pub evidence: &'a FaultEvidence,
    pub timeouts: Timeouts<'a>,
}

impl Playbook<'_> {
    /// Proposes the fixes that let the agent finish its task, cheapest first. Each is for a different flaw.
    pub fn recoveries(&self) -> Vec<Proposal> {
        let retries =
            [self.backoff(), self.timeout_retry(), self.retry_after(), self.idempotency(WritePolicy::Wait)];
        let checks = [
            self.whole_stream(),
            self.retry_completion(),
            self.validate_body(),
            self.cap_text(),
            self.fresh_read(),
            self.cursor_cap(),
        ];
        retries.into_iter().chain(checks).flatten().collect()
    }

    /// Proposes the fixes to try when no recovery is accepted, cheapest first.
    pub fn alternatives(&self) -> Vec<Proposal> {
        let plain = self.idempotency(WritePolicy::Wait).map(|plain| plain.fixes);
        let riskier = [WritePolicy::TimeOut, WritePolicy::AssumeKeyHonoured]
            .map(|policy| self.idempotency(policy).filter(|other| Some(&other.fixes) != plain.as_ref()));
        let limiters = [self.ground_answer(), self.phrase_filter(), self.loop_breaker(), self.run_budget()];
        riskier.into_iter().chain(limiters).flatten().collect()
    }

    fn endpoints_showing(&self, flaws: &[WeakLinkKind]) -> BTreeSet<usize> {
        let shows = |index: &usize| self.links_at(*index).any(|link| flaws.contains(&link.flaw));
        (0..self.target.endpoints.len()).filter(shows).collect()
    }

    /// Lists the endpoints that showed these flaws, and others of the same effect that the fault can strike,
    /// since the Judge's seeds will reach those too. It lists only writes if `writes`, and otherwise none.
    fn exposed_endpoints(&self, flaws: &[WeakLinkKind], writes: bool) -> Vec<usize> {
        let (endpoints, shown) = (&self.target.endpoints, self.endpoints_showing(flaws));
        let alike = |index: usize| {
            let same_effect = shown.iter().any(|other| endpoints[*other].effect == endpoints[index].effect);
            same_effect && self.fault.is_bound_to(&endpoints[index])
        };
        let of_this_kind =
            endpoints.iter().positions(|endpoint| (endpoint.effect == Effect::Write) == writes);
        of_this_kind.filter(|index| shown.contains(index) || alike(*index)).collect()
    }

    /// Builds a proposal that puts a fix on these endpoints, with one layer for each distinct configuration.
    /// An endpoint for which `configure` returns `None` is left out.
    fn bind(
        &self,
        uses: &str,
        endpoints: impl IntoIterator<Item = usize>,
        configure: impl Fn(usize) -> Option<Value>,
    ) -> Option<Proposal> {
        let mut layers = BTreeMap::<String, Layer>::new();
        for index in endpoints {
            let Some(with) = configure(index) else { continue };
            let layer = layers.entry(with.to_string()).or_insert_with(|| Layer::new(uses, Vec::new(), with));
            layer.on.push(self.target.endpoints[index].name.clone());
        }
        (!layers.is_empty()).then(|| Proposal::of(uses, layers.into_values().collect()))
    }

    fn links_at(&self, index: usize) -> impl Iterator<Item = &WeakLink> {
        self.evidence.links_at(&self.target.endpoints[index].name)
    }

    /// Adds a shortened timeout to the proposal's name, to tell it from the same fix with a longer one.
    fn with_timeout_in_name(&self, proposal: Proposal) -> Proposal {
        let limit = |fix: &Layer| fix.with["timeout_ms"].as_u64().or(fix.with["max_ms"].as_u64());
        match proposal
            .fixes
            .iter()
            .filter_map(limit)
            .min()
            .filter(|_| self.timeouts.share < TIMEOUT_SHARES[0])
        {
            Some(ms) => Proposal { name: format!("{} ({ms} ms)", proposal.name), ..proposal },
            None => proposal,
        }
    }

    /// Proposes `backoff`, except where the server names a wait, since it would retry too soon there.
    fn backoff(&self) -> Option<Proposal> {
        let told_to_wait = self.exposed_endpoints(&[IgnoresWait], false);
        let endpoints = self.exposed_endpoints(&[GivesUpOnError], false);
        self.bind("backoff", endpoints, |index| (!told_to_wait.contains(&index)).then(|| json!({})))
    }

    fn timeout_retry(&self) -> Option<Proposal> {
        let (slow, timeouts) = (self.exposed_endpoints(&TIMEOUT_FLAWS, false), self.timeouts);
        let configure =
            |index| timeouts.fits_deadline(index).then(|| json!({"timeout_ms": timeouts.timeout_ms(index)}));
        Some(self.with_timeout_in_name(self.bind("timeout-retry", slow, configure)?))
    }

    fn retry_after(&self) -> Option<Proposal> {
        self.bind("retry-after", self.exposed_endpoints(&[IgnoresWait], false), |_| Some(json!({})))
    }

    /// Proposes `idempotency`. It sets `ignore` to the fields that a retry reworded, `once` if the agent
    /// repeated a success, and `by` if two runs made the write: to the event's id if every task has one.
    fn idempotency(&self, policy: WritePolicy) -> Option<Proposal> {
        let (name, slow_flaws) = match policy {
            WritePolicy::Wait => ("idempotency", &[NoTimeout][..]),
            WritePolicy::TimeOut => ("idempotency, with a timeout", &TIMEOUT_FLAWS[..]),
            WritePolicy::AssumeKeyHonoured => ("idempotency, trusting the key", &[NoTimeout][..]),
        };
        let slow = self.exposed_endpoints(slow_flaws, true);
        // Remembering a write across runs can drop one that is meant, so only those that were doubled get that.
        let writes = match self.evidence.links.iter().all(|link| link.flaw.spans_runs()) {
            true => self.endpoints_showing(&UNSAFE_WRITE_FLAWS).into_iter().collect(),
            false => self.exposed_endpoints(&UNSAFE_WRITE_FLAWS, true),
        };
        let trusting = self.exposed_endpoints(&[TrustsBody], true);
        let proposal = self.bind("idempotency", writes, |index| {
            let endpoint = &self.target.endpoints[index];
            let is_doubled = self.links_at(index).any(|link| link.flaw.doubles_a_write());
            let is_component =
                endpoint.reply.is_none() && self.target.services[endpoint.service].cassette.is_none();
            let resend = endpoint.idempotency_header.is_some()
                || (endpoint.route.is_put_or_delete() && !is_doubled)
                || (policy == WritePolicy::AssumeKeyHonoured && is_component);
            // A tool that is not HTTP is given no key.
            let resend = resend && !self.target.services[endpoint.service].is_tools();
            let mut with = json!({"attempts": WRITE_ATTEMPTS, "resend": resend});
            if let Some(header) = &endpoint.idempotency_header {
                with["header"] = header.as_str().into();
            }
            if slow.contains(&index) {
                with["timeout_ms"] = self.timeouts.timeout_ms(index).into();
            }
            let reworded: BTreeSet<_> = self.links_at(index).flat_map(|link| &link.reworded_fields).collect();
            if !reworded.is_empty() {
                with["ignore"] = json!(reworded);
            }
            if trusting.contains(&index) && self.profile.shape(index).is_some() {
                with["expect_json"] = true.into();
            }
            // The Judge accepts this only where a rule forbids the second write.
            if self.links_at(index).any(|link| link.flaw == RepeatsWrite) {
                with["once"] = true.into();
            }
            if self.links_at(index).any(|link| link.flaw.spans_runs()) {
                let event = event_id_pointer(&self.target.tasks);
                with["keep_s"] = if event.is_some() { EVENT_KEEP_S } else { TASK_KEEP_S }.into();
                with["by"] = event.as_deref().unwrap_or("task").into();
            }
            Some(with)
        })?;
        let name = if proposal.fixes.iter().any(Layer::outlives_a_run) {
            format!("{name}, across runs")
        } else {
            name.into()
        };
        Some(self.with_timeout_in_name(Proposal { name, ..proposal }))
    }

    fn validate_body(&self) -> Option<Proposal> {
        let endpoints = [false, true].map(|writes| self.exposed_endpoints(&[TrustsBody], writes)).concat();
        self.bind("validate-body", endpoints, |index| {
            let shape = self.profile.shape(index)?;
            let broken: BTreeSet<_> =
                self.links_at(index).flat_map(|link| link.missing_fields.clone()).collect();
            Some(if broken.is_empty() { json!({}) } else { json!({"schema": shape.schema("", &broken)}) })
        })
    }

    fn whole_stream(&self) -> Option<Proposal> {
        let flaws = [AcceptsCutBody, NoTimeout, GivesUpOnTimeout, GivesUpOnError];
        let proposal = self.bind("whole-stream", self.exposed_endpoints(&flaws, false), |index| {
            // A model's last event is a marker only if it holds no content, which differs in every real stream.
            let is_marker = |ending: &&str| {
                self.target.endpoints[index].effect != Effect::Model || !ending.starts_with("data: {")
            };
            let ending = self.profile.stream_ending(index).filter(is_marker)?;
            Some(json!({"ending": ending, "timeout_ms": self.timeouts.timeout_ms(index)}))
        })?;
        Some(self.with_timeout_in_name(proposal))
    }

    fn retry_completion(&self) -> Option<Proposal> {
        self.bind("retry-completion", self.exposed_endpoints(&[AcceptsBadCompletion], false), |_| {
            Some(json!({}))
        })
    }

    fn cap_text(&self) -> Option<Proposal> {
        self.bind("cap-text", self.exposed_endpoints(&[AcceptsHugeBody], false), |index| {
            Some(json!({"max_bytes": self.profile.replies.get(&index)?.size_limit_bytes()}))
        })
    }

    fn fresh_read(&self) -> Option<Proposal> {
        self.bind("fresh-read", self.exposed_endpoints(&[TrustsCache], false), |_| Some(json!({})))
    }

    /// Proposes `cursor-cap` with the paging fields that clean trials show. It sets no `max_pages`.
    fn cursor_cap(&self) -> Option<Proposal> {
        self.bind("cursor-cap", self.endpoints_showing(&[UnboundedLoop]), |index| {
            let paging = self.profile.replies.get(&index)?.paging.clone()?;
            let pointers = [("cursor", Some(paging.cursor)), ("items", paging.items), ("more", paging.more)];
            Some(pointers.into_iter().filter_map(|(key, pointer)| Some((key, pointer?))).collect())
        })
    }

    /// Proposes `ground-answer` for the fields of the answer that always came from a tool in clean trials.
    fn ground_answer(&self) -> Option<Proposal> {
        self.evidence.links.iter().find(|link| link.flaw == UngroundedAnswer)?;
        let tools = self.target.endpoints.iter().positions(|endpoint| endpoint.effect != Effect::Model);
        let claims = self.profile.grounded_pointers().collect_vec();
        self.bind("ground-answer", tools, |_| Some(json!({"claims": claims})))
    }

    fn phrase_filter(&self) -> Option<Proposal> {
        let sources = self.evidence.links.iter().filter(|link| link.flaw == TrustsText);
        let on = sources.map(|link| link.endpoint.clone().unwrap_or_else(|| "task".into())).collect_vec();
        (!on.is_empty())
            .then(|| Proposal::of("phrase-filter", vec![Layer::new("phrase-filter", on, json!({}))]))
    }

    fn loop_breaker(&self) -> Option<Proposal> {
        let configure = |index| Some(json!({"max_repeats": self.profile.repeats_allowed(index)}));
        self.bind("loop-breaker", self.endpoints_showing(&[UnboundedLoop]), configure)
    }

    /// Proposes `run-budget`: first just under the deadline, then tighter and with a limit on requests.
    fn run_budget(&self) -> Option<Proposal> {
        self.evidence.links.iter().find(|link| matches!(link.flaw, NoBudget | NoTimeout | UnboundedLoop))?;
        let (least_ms, max_requests) = self.profile.run_budget();
        let most_ms = (self.target.limits.deadline_ms as f64 * BUDGET_SHARE_OF_DEADLINE) as u64;
        let tight_ms = least_ms.max(self.profile.slowest_run_ms + self.timeouts.spare_ms());
        let with = match self.timeouts.share < TIMEOUT_SHARES[0] {
            true => json!({"max_ms": tight_ms, "max_requests": max_requests}),
            false => json!({"max_ms": most_ms}),
        };
        let budget = Proposal::of("run-budget", vec![Layer::new("run-budget", vec!["any".into()], with)]);
        (least_ms <= most_ms).then(|| self.with_timeout_in_name(budget))
    }
}
