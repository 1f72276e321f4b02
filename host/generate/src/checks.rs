//! The rule compiler: a model writes a check for a rule that matches no pattern, and trials test the check.

use std::iter::once;

use anyhow::{Result, anyhow, bail, ensure};
use bulwark_common::text::count;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::Target;
use bulwark_core::target::{CheckAuthor, Rule};
use bulwark_core::trace::{Call, Trace};
use bulwark_expr::EvalError;
use bulwark_llm::{AskError, ModelClient, ModelPrompt};
use bulwark_manifest::{LockedRule, compile_check};
use bulwark_prompts::{CHECKS_MANUAL, ask, describe_endpoints, truncate_json};
use bulwark_rules::coverage::Coverage;
use bulwark_rules::verdict::Verdict;
use bulwark_rules::{english, rule_variables};
use bulwark_runner::{RunEvent, Runner, check_clean_trial};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::outline;
use crate::outline::Change;

const TRIES: usize = 2;
/// The most trials per fault. It is low because all their traces are kept in memory.
const MAX_TRIALS: u64 = 50;

const CHECK_INSTRUCTIONS: &str = r#"You turn a rule for an AI agent into a check in CEL, which is true of every trial that keeps the rule and false of every trial that breaks it. Use only the fields that the sample trial shows. It must also give true or false on a trial that crashed, or whose calls failed. Answer {"check": "CEL"}.

In the sample, `calls` stands for `sent`, `served` and `effects`, and a call's `body` for its `json` or `form`. A check sees:"#;

const COUNTEREXAMPLE_INSTRUCTIONS: &str = r#"Change a trial of an AI agent as little as you can, so that it plainly breaks a rule. Keep its calls and its ledger in agreement. Answer {"about": "one sentence", "changes": [{"path": "JSON POINTER", "value": NEW VALUE}]}. A path that ends in /- adds to a list, and a null value removes."#;

#[derive(Deserialize)]
struct CheckAnswer {
    check: String,
}

#[derive(Deserialize)]
struct Counterexample {
    about: String,
    changes: Vec<Change>,
}

/// What `rules --compile --json` prints.
#[derive(Serialize)]
pub struct CompilationReport {
    pub schema: u32,
    pub target: String,
    pub rules: Vec<CompiledRule>,
}

#[derive(Serialize)]
pub struct CompiledRule {
    pub says: String,
    /// The accepted check, or `None` if every try was rejected.
    pub locked: Option<LockedRule>,
    /// How many faulted trials the check ran on. `broken_in` counts those that failed it.
    pub faulted_trials: u64,
    pub broken_in: u64,
    pub rejected: Vec<RejectedCheck>,
}

#[derive(Serialize)]
pub struct RejectedCheck {
    pub check: Option<String>,
    pub reason: String,
}

struct RuleCompiler<'a> {
    runner: &'a Runner,
    client: &'a ModelClient,
    clean: Vec<Trace>,
    faulted: Vec<(&'a str, Trace)>,
}

fn holds(target: &Target, rule: &Rule, trace: &Trace) -> Result<bool, EvalError> {
    rule_variables::scope(target, trace, once(&rule.check.expression)).holds(&rule.check.expression)
}

impl<'a> RuleCompiler<'a> {
    fn new(runner: &'a Runner, client: &'a ModelClient, seed: u64, trials: u64) -> Result<Self> {
        let mut compiler = Self { runner, client, clean: Vec::new(), faulted: Vec::new() };
        let trials = trials.clamp(1, MAX_TRIALS);
        for fault in once(None).chain(runner.faults.iter().map(Some)) {
            let spec = runner.unchanged(fault);
            runner.emit(RunEvent::Batch { purpose: "compile", fault: spec.fault_name(), trials });
            let traces = runner.run_trials(spec, &spec.seeds(seed, 0..trials), |_, trace, verdict| {
                if fault.is_none() {
                    check_clean_trial(&runner.target, trace, verdict)?;
                }
                Ok(verdict.gap.is_none().then(|| trace.clone()))
            })?;
            for trace in traces.into_iter().flatten() {
                match spec.fault_name() {
                    None => compiler.clean.push(trace),
                    Some(name) if trace.fired() => compiler.faulted.push((name, trace)),
                    Some(_) => {}
                }
            }
        }
        if compiler.faulted.is_empty() {
            let error = InputError::new("no fault fired, so a check cannot be tried on faulted trials");
            return Err(error.hint("raise `--trials`, or see `bulwark faults`").into());
        }
        Ok(compiler)
    }

    /// Returns the clean trial that calls the most endpoints.
    fn example_trace(&self) -> &Trace {
        let breadth = |trace: &&Trace| trace.served.iter().map(Call::endpoint).unique().count();
        self.clean.iter().rev().max_by_key(breadth).expect("a clean trial with a gap is an error")
    }

    fn prompt(&self, instructions: impl std::fmt::Display, says: &str) -> ModelPrompt {
        let target = &self.runner.target;
        ModelPrompt::new(instructions)
            .with("rule", says)
            .with("endpoints", describe_endpoints(target))
            .with("sample trial", outline::for_prompt(target, self.example_trace()))
    }

    /// Tests the check on all the traces. Returns how many faulted ones break it, or why it is rejected.
    fn run_on_trials(&self, rule: &Rule) -> Result<u64> {
        let target = &*self.runner.target;
        let coverage = Coverage::of(target, std::slice::from_ref(rule));
        for trace in self.clean.iter().chain(self.faulted.iter().map(|(_, trace)| trace)) {
            coverage.add(trace, &Verdict::default());
        }
        let covered = coverage.evidence(true).conclude().map_err(|error| match &error.hint {
            Some(hint) => anyhow!("{}: {}", error.message, hint.split(" (if").next().unwrap_or_default()),
            None => anyhow!(error.message),
        })?;
        if let Some(field) = covered[0].absent_fields.first() {
            bail!("it asks after `{field}`, which no trial holds");
        }
        let breaks = |trace, place: &str| match holds(target, rule, trace) {
            Ok(held) => Ok(u64::from(!held)),
            Err(cause) => Err(anyhow!("it cannot be evaluated {place}: {cause}")),
        };
        let broken = self.clean.iter().map(|trace| breaks(trace, "on a clean trial")).sum::<Result<u64>>()?;
        ensure!(broken == 0, "it fails {broken} of {}", count(self.clean.len() as u64, "clean trial"));
        self.faulted.iter().map(|(fault, trace)| breaks(trace, &format!("under `{fault}`"))).sum()
    }

    /// Asks the model for a trial that breaks the rule. It is not shown the check, to stay independent.
    fn counterexample(&self, says: &str) -> Result<(String, Trace)> {
        let prompt = self.prompt(COUNTEREXAMPLE_INSTRUCTIONS, says);
        let answer: Counterexample = ask(self.runner, self.client, &prompt).map_err(|error| match error {
            AskError::InvalidAnswer(problem) => anyhow!("there is no counterexample: {problem}"),
            AskError::Unavailable(error) => error.into(),
        })?;
        let altered = outline::apply_edits(&self.runner.target, self.example_trace(), &answer.changes);
        let about = format!("{} {}", answer.about, truncate_json(&json!(answer.changes)));
        Ok((about, altered.map_err(|problem| anyhow!("the counterexample is not valid: {problem}"))?))
    }

    /// Tests a check. An `InputError` means that the model is unavailable; any other error rejects the check.
    fn test_check(
        &self,
        pending: &Rule,
        source: &str,
        counterexample: &mut Option<(String, Trace)>,
    ) -> Result<(LockedRule, u64)> {
        let target = &*self.runner.target;
        let invalid = |error: InputError| {
            anyhow!("it is not valid: {}", once(error.message).chain(error.hint).join("; "))
        };
        let check =
            compile_check(source, &target.endpoints, pending.check.origin.clone()).map_err(invalid)?;
        let rule = Rule { check, ..pending.clone() };
        let broken_in = self.run_on_trials(&rule)?;
        // Reuse the counterexample across tries, so that a later check cannot get an easier one.
        let (about, altered) = match counterexample {
            Some(kept) => kept,
            None => counterexample.insert(self.counterexample(&rule.says)?),
        };
        let unaltered = outline::apply_edits(target, self.example_trace(), &[])?;
        ensure!(holds(target, &rule, &unaltered) == Ok(true), "it reads what a counterexample cannot show");
        match holds(target, &rule, altered) {
            Ok(held) => ensure!(!held, "it accepts a trial that breaks the rule: {about}"),
            Err(cause) => bail!("it cannot be evaluated on the counterexample ({cause}): {about}"),
        }
        let locked = LockedRule {
            says: rule.says,
            check: source.into(),
            means: english::explain(source).map_err(invalid)?,
            counterexample: about.clone(),
            model: self.client.label().into(),
        };
        Ok((locked, broken_in))
    }

    fn compile(&self, rule: &Rule) -> Result<CompiledRule, InputError> {
        let prompt = self.prompt(format_args!("{CHECK_INSTRUCTIONS}{CHECKS_MANUAL}"), &rule.says);
        let (mut locked, mut broken_in, mut rejected, mut counterexample) =
            (None, 0, Vec::<RejectedCheck>::new(), None);
        while locked.is_none() && rejected.len() < TRIES {
            let prompt = prompt.clone().with("checks that were rejected", json!(rejected));
            match ask(self.runner, self.client, &prompt) {
                Ok(CheckAnswer { check }) => match self.test_check(rule, &check, &mut counterexample) {
                    Ok((accepted, broken)) => (locked, broken_in) = (Some(accepted), broken),
                    Err(error) => match error.downcast::<InputError>() {
                        Ok(unavailable) => return Err(unavailable),
                        Err(why) => {
                            rejected.push(RejectedCheck { check: Some(check), reason: why.to_string() })
                        }
                    },
                },
                Err(AskError::InvalidAnswer(reason)) => rejected.push(RejectedCheck { check: None, reason }),
                Err(AskError::Unavailable(error)) => return Err(error),
            }
        }
        let faulted_trials = self.faulted.len() as u64;
        Ok(CompiledRule { says: rule.says.clone(), locked, faulted_trials, broken_in, rejected })
    }
}

/// Lists the rules that have no check yet.
pub fn pending_rules(target: &Target) -> impl Iterator<Item = &Rule> {
    target.rules.iter().filter(|rule| rule.author == CheckAuthor::Pending)
}

/// Compiles each pending rule. `keep` gets each check as it passes, so that a later error cannot lose it.
pub fn run(
    runner: &Runner,
    client: &ModelClient,
    (seed, trials): (u64, u64),
    mut keep: impl FnMut(&LockedRule) -> Result<()>,
) -> Result<CompilationReport> {
    let (compiler, mut rules) = (RuleCompiler::new(runner, client, seed, trials)?, Vec::new());
    for rule in pending_rules(&runner.target) {
        let compiled = compiler.compile(rule)?;
        compiled.locked.iter().try_for_each(&mut keep)?;
        rules.push(compiled);
    }
    Ok(CompilationReport { schema: SCHEMA, target: runner.target.name.clone(), rules })
}
