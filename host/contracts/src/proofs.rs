//! Pass 3: a lead becomes a finding only if a Forge test shows that its attack works.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_audit::{AuditFinding, AuditPass, PassResult, PassStatus, TestEvidence, is_disputed};
use bulwark_common::text::count;
use bulwark_llm::{AskError, ModelPrompt};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::analysts::Analysis;
use crate::audit::{Audit, details};
use crate::cheats::Rules;
use crate::compiled::Compiled;
use crate::forge::{PROOF, TestResult};
use crate::lead::Lead;
use crate::limits::ATTEMPTS;
use crate::model_source::{self, SolidityAnswer};
use crate::suspect::Suspect;
use crate::trace::{Actor, Stage, Steps};
use crate::workspace::{Author, MODEL_FILE};

const HARNESS: &str = include_str!("../solidity/BulwarkProof.t.sol");
const INSTRUCTIONS: &str = include_str!("../prompts/proof.md");
/// The most calls of a test that did not work that its model is shown.
const CALLS_SHOWN: usize = 60;

const TRIAGE: &str = r#"You check a suspected bug in a smart contract for a false positive. Look for what would stop its attack: a guard, a check elsewhere, a role that it needs, or the owners' list of known issues. If in doubt, it is not one, since a test comes next.
Answer {"false_positive": true or false, "reason": "one or two sentences"}."#;

#[derive(Deserialize)]
struct Triage {
    false_positive: bool,
    reason: String,
}

/// A test that has confirmed a lead. Later audits run it again, with a model or without.
#[derive(Clone, Serialize, Deserialize)]
struct Proof {
    lead: Lead,
    solidity: String,
}

enum Attempt {
    Confirmed(Box<AuditFinding>),
    /// The attack ran, and did no harm.
    Harmless(String),
    /// The test could not run, or it cheats.
    Unusable(String),
}

/// Whether a run of `BulwarkProof` got as far as calling the attacker.
pub fn attack_began(result: &TestResult) -> bool {
    let steps = Steps::read(result, Actor::Harness, &[]);
    steps.list.iter().any(|step| {
        matches!(step.by, Actor::Harness) && step.stage == Stage::Attack && !step.call.is_deployment()
    })
}

impl Audit<'_> {
    fn finding(
        &self,
        lead: &Lead,
        suspect: &Suspect,
        files: BTreeMap<String, String>,
        mocks: &[String],
    ) -> AuditFinding {
        let mut result =
            "A test of the attack passes: the harm is there after the attack, and not without it.".to_owned();
        if !mocks.is_empty() {
            result += &format!(
                " It rests on mocks that the model wrote, so check that they are true to life: {}.",
                mocks.join(", ")
            );
        }
        let (rule, test) = (
            lead.property.clone().unwrap_or(lead.kind.clone()),
            TestEvidence { result, steps: Vec::new(), files },
        );
        let of_key =
            |key: &str| AuditFinding::from_test(key, lead.title(), rule.clone(), self.pass, test.clone());
        let function = self.compiled.function(suspect.contract, suspect.function);
        AuditFinding {
            severity: lead.severity(),
            about: Some(lead.attack.clone()),
            location: function.map(|(build, _, node)| build.location(self.project, node)),
            variant_of: lead.similar_to.as_ref().map(|key| of_key(key).id),
            disputed: is_disputed(&lead.opinions),
            opinions: lead.opinions.clone(),
            ..of_key(&lead.key())
        }
    }

    /// Lists the last calls of a test that go to a function of the project's, for the model that wrote it.
    fn describe_calls(&self, result: &TestResult) -> String {
        let name_of =
            |selector| self.compiled.in_scope().find_map(|contract| contract.function_with(selector));
        let calls = result.calls().filter_map(|call| Some((name_of(call.selector())?, call.success)));
        calls
            .map(|(name, success)| format!("{name}{}", if success { "" } else { " (reverted)" }))
            .tail(CALLS_SHOWN)
            .join(", ")
    }

    fn attempt(&self, lead: &Lead, solidity: &str) -> Result<Attempt> {
        let Some(suspect) = Suspect::find(self.compiled, &lead.function) else {
            return Ok(Attempt::Unusable("its function is gone".into()));
        };
        let mut files = match model_source::files(solidity) {
            Ok(files) => files,
            Err(why) => return Ok(Attempt::Unusable(why)),
        };
        files.insert(PROOF.file.into(), HARNESS.into());
        let ran = match self.build_with(&files)? {
            Ok(built) => self.workspace.run_generated(&PROOF, Author::Model)?.map(|result| (built, result)),
            Err(why) => Err(why),
        };
        let judged =
            ran.and_then(|(built, result)| self.judge_attack(lead, &suspect, files, &built, &result));
        Ok(judged.unwrap_or_else(Attempt::Unusable))
    }

    /// Reads a test's run. The error says why it shows nothing.
    fn judge_attack(
        &self,
        lead: &Lead,
        suspect: &Suspect,
        files: BTreeMap<String, String>,
        built: &Compiled,
        result: &TestResult,
    ) -> Result<Attempt, String> {
        let known = self.known.borrow();
        let rules = Rules {
            steps: Steps::read(result, Actor::Harness, &known),
            named: self.compiled.contracts.iter().chain(&built.contracts).collect(),
            open_roles: &self.project.settings.proofs.open_roles,
        };
        rules.check_attack()?;
        if !result.passed() {
            let why = format!(
                "it fails with \"{}\".\nIts last calls were: {}",
                result.reason(),
                self.describe_calls(result)
            );
            return if attack_began(result) { Ok(Attempt::Harmless(why)) } else { Err(why) };
        }
        rules.check_control()?;
        if !suspect.is_reached_in(&rules.steps) {
            return Err(
                "no call that succeeds goes through the suspected function, in the project's own contract"
                    .into(),
            );
        }
        let deployments = rules.steps.list.iter().map(|step| step.call).filter(|call| call.is_deployment());
        let of_tests = deployments
            .filter(|call| matches!(rules.steps.actor(&call.address), Some(Actor::Test)))
            .collect_vec();
        let written = built.contracts.iter().filter(|contract| contract.file.ends_with(MODEL_FILE));
        let mocks =
            written.filter(|contract| of_tests.iter().any(|call| contract.is_deployed_by(&call.data[2..])));
        let mocks = mocks.map(|contract| format!("`{}`", contract.name)).collect_vec();
        Ok(Attempt::Confirmed(self.finding(lead, suspect, files, &mocks).into()))
    }

    fn lead_prompt(&self, instructions: &str, lead: &Lead, suspect: &Suspect) -> ModelPrompt {
        let reasons = lead
            .opinions
            .iter()
            .filter(|opinion| opinion.breaks)
            .map(|opinion| &opinion.reason)
            .collect_vec();
        let shown = json!({
            "function": lead.function, "kind": lead.kind, "property": lead.property, "attack": lead.attack, "reasons": reasons,
        });
        self.with_source(self.prompt(instructions).with("suspected bug", shown), &[suspect.contract])
    }

    /// Has the model check a lead and write its test. Adds a finding or a discarded claim, unless the model fails.
    fn try_lead(
        &self,
        lead: &Lead,
        work: &mut PassResult,
        proofs: &mut Vec<Proof>,
    ) -> Result<Result<(), AskError>> {
        let Some(suspect) = Suspect::find(self.compiled, &lead.function) else {
            work.discarded.push(lead.discarded("it names no function in scope"));
            return Ok(Ok(()));
        };
        (self.options.note)(&format!("testing a lead: {}", lead.key()));
        match self.asker().ask(&self.lead_prompt(TRIAGE, lead, &suspect)) {
            Ok(Triage { false_positive: false, .. }) => {}
            Ok(Triage { reason, .. }) => {
                work.discarded
                    .push(lead.discarded(&format!("the model takes it for a false positive: {reason}")));
                return Ok(Ok(()));
            }
            Err(error) => return Ok(Err(error)),
        }
        let instructions =
            model_source::instructions(&format!("{INSTRUCTIONS}\n```solidity\n{HARNESS}```\n"));
        let (prompt, mut last) = (self.with_example(self.lead_prompt(&instructions, lead, &suspect)), None);
        for _ in 0..ATTEMPTS {
            let solidity = match self.asker().ask(&model_source::with_feedback(&prompt, last.as_ref())) {
                Ok(SolidityAnswer { solidity }) => solidity,
                Err(error) => return Ok(Err(error)),
            };
            match self.attempt(lead, &solidity)? {
                Attempt::Confirmed(finding) => {
                    work.findings.push(*finding);
                    proofs.retain(|proof| proof.lead.key() != lead.key());
                    proofs.push(Proof { lead: lead.clone(), solidity });
                    return Ok(Ok(()));
                }
                Attempt::Harmless(why) | Attempt::Unusable(why) => last = Some((solidity, why)),
            }
        }
        let why = last.map(|(_, why)| why).unwrap_or_default();
        work.discarded
            .push(lead.discarded(&format!("none of {ATTEMPTS} tests shows it, and of the last, {why}")));
        Ok(Ok(()))
    }

    /// Runs the tests that earlier audits confirmed, so that neither an edit nor a missing key can lose a finding.
    /// Returns the keys of those that still pass.
    fn retry_proofs(&self, proofs: &[Proof], work: &mut PassResult) -> Result<Vec<String>> {
        let mut confirmed = Vec::new();
        for Proof { lead, solidity } in proofs {
            match self.attempt(lead, solidity)? {
                Attempt::Confirmed(finding) => {
                    work.findings.push(*finding);
                    confirmed.push(lead.key());
                }
                Attempt::Harmless(_) => work.notes.push(format!("An earlier attack no longer works: {}.", lead.key())),
                // Analysts have read today's code, and would claim the bug again if it were still there.
                Attempt::Unusable(_) if self.asker.is_some() => {}
                Attempt::Unusable(_) => work.doubts.push(format!(
                    "The test of an earlier finding, {}, no longer runs. Audit with a model to learn whether the bug is gone.",
                    lead.key()
                )),
            }
        }
        Ok(confirmed)
    }

    pub(crate) fn run_proofs(&self) -> Result<PassResult> {
        let leads = details::<Analysis>(self.progress.result(AuditPass::Analysts)).leads;
        let mut proofs: Vec<Proof> = details(self.progress.last_saved(self.pass));
        // A pass that was cut short keeps its verdicts, so that each run gets further.
        let discarded =
            self.progress.result(self.pass).map(|work| work.discarded.clone()).unwrap_or_default();
        let mut work = PassResult { discarded, lacked_model: self.asker.is_none(), ..PassResult::default() };
        let confirmed = self.retry_proofs(&proofs, &mut work)?;
        let is_waiting = |lead: &&Lead| {
            !confirmed.contains(&lead.key()) && work.discarded.iter().all(|it| it.claim != lead.title())
        };
        for lead in leads.iter().filter(is_waiting).collect_vec() {
            let failure = match self.asker {
                Some(_) => self.try_lead(lead, &mut work, &mut proofs)?.err().map(|error| error.to_string()),
                None => Some("this run has no model".into()),
            };
            if let Some(why) = failure {
                work.status = PassStatus::Incomplete;
                work.notes.push(format!("The lead {} is not tested: {why}.", lead.key()));
            }
        }
        let (findings, discarded) =
            (count(work.findings.len() as u64, "finding"), count(work.discarded.len() as u64, "lead"));
        work.notes.insert(0, format!("Confirmed {findings} and discarded {discarded}."));
        Ok(PassResult { details: json!(proofs), ..work })
    }
}
