//! Failures of Blue's model, injected into the real client by the built-in fault packs.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bulwark_common::files::{EmbeddedFiles, Files};
use bulwark_core::fault::FaultPart;
use bulwark_core::target::{Layer, MANIFEST};
use bulwark_core::trace::Role;
use bulwark_fix::FixResult;
use bulwark_fix::blue::{CombinedFixer, ModelFixer, PlaybookFixer};
use bulwark_llm::{CLIENT_MANIFEST, FaultedTransport, ModelClient, ModelRole, ModelScript, SpendLedger};
use bulwark_protocols::model::Api::{self, ChatCompletions, Messages};
use bulwark_report::self_chaos::SelfChaosOutcome;
use bulwark_runner::packs;
use bulwark_sim::{Simulator, World};
use serde_json::{Value, json};

use super::harness::{Harness, invariants};
use crate::machine;

/// Failures that pass, with their faults. The model recovers, and its own fix must win as it does in the control.
const TRANSIENT: [(&str, &str, Api); 9] = [
    ("The model answers 429", "anthropic-rate-limit", Messages),
    ("The model answers 429 until a date", "retry-after-date", ChatCompletions),
    ("The model answers 5xx", "model-overloaded", ChatCompletions),
    ("The model answers 529 three times", "anthropic-overloaded", Messages),
    ("The model hangs", "model-hangs", ChatCompletions),
    ("The model's connection breaks", "connection-reset", Messages),
    ("The model answers with a web page", "html-with-200", ChatCompletions),
    ("The model answers with half its JSON", "answer-cut-short", ChatCompletions),
    ("The model answers with nothing", "anthropic-empty-content", Messages),
];

pub(super) fn scenarios(harness: &Harness, playbook: &FixResult) -> Result<Vec<SelfChaosOutcome>> {
    let (simulator, scratch) = (machine::simulator()?, harness.scratch.path());
    let fixes = playbook.accepted().flat_map(|attempt| &attempt.proposal.fixes);
    let fixes: Vec<_> = fixes.map(|fix| json!({"use": fix.uses, "on": fix.on, "with": fix.with})).collect();
    let answer = format!("Here it is:\n{}", json!({"summary": "what the playbook found", "fixes": fixes}));
    let correct = || -> ModelScript {
        let answer = answer.clone();
        Box::new(move |_| answer.clone())
    };
    let run = |api, fault: Option<&str>, script, ledger: &Path| -> Result<(bool, Value)> {
        let transport = Arc::new(faulted_model(simulator.clone(), api, fault, script)?);
        let (model, ledger) = (FaultedTransport::model(api), Arc::new(SpendLedger::new(ledger, 0.0)));
        let client = ModelClient::with_transport(transport.clone(), model, ModelRole::Blue, ledger);
        let fixer = Box::new(ModelFixer::new(&harness.session.runner, client, false));
        let result =
            harness.fix(&mut CombinedFixer { fixers: vec![fixer], fallback: PlaybookFixer::default() })?;
        Ok((transport.was_struck(), invariants(&result)))
    };
    let (with_model, without) = (run(Messages, None, correct(), scratch)?.1, invariants(playbook));
    let inject = |(name, fault, api), control| SelfChaosOutcome {
        fault: Some(fault),
        ..harness.scenario(name, control, || run(api, Some(fault), correct(), scratch))
    };
    let mut scenarios: Vec<_> = TRANSIENT.into_iter().map(|each| inject(each, &with_model)).collect();
    let out_of_quota = ("The model's quota is used up", "openai-quota-exhausted", ChatCompletions);
    scenarios.push(inject(out_of_quota, &without));

    let was_asked = Arc::new(AtomicBool::new(false));
    let first_says = |first: String, lasts: bool| -> ModelScript {
        let (was_asked, correct) = (was_asked.clone(), correct());
        was_asked.store(false, Relaxed);
        Box::new(move |request| {
            let is_first = !was_asked.swap(true, Relaxed);
            if is_first || lasts { first.clone() } else { correct(request) }
        })
    };
    let scripted =
        |script| run(Messages, None, script, scratch).map(|(_, result)| (was_asked.load(Relaxed), result));
    scenarios.push(harness.scenario("The model answers only nonsense", &without, || {
        scripted(first_says("Lorem {ipsum".into(), true))
    }));
    let unloadable =
        json!({"summary": "broken", "fixes": [{"use": "backoff", "with": {"attempts": "many"}}]});
    scenarios.push(harness.scenario("A patch does not load", &with_model, || {
        scripted(first_says(unloadable.to_string(), false))
    }));
    scenarios.push(harness.scenario("The spend ledger cannot be written", &without, || {
        let blocked = scratch.join("a file");
        std::fs::write(&blocked, "")?;
        run(Messages, None, correct(), &blocked).map(|(_, result)| (!blocked.is_dir(), result))
    }));
    Ok(scenarios)
}

/// Makes a scripted model, with a built-in fault between it and Bulwark's own client.
fn faulted_model(
    simulator: Arc<Simulator>,
    api: Api,
    fault: Option<&str>,
    script: ModelScript,
) -> Result<FaultedTransport> {
    const FILES: EmbeddedFiles = &[(MANIFEST, CLIENT_MANIFEST.as_bytes())];
    let files = Files::BuiltIn { name: "model-client", files: FILES };
    let target = Arc::new(packs::load_target(&simulator, Some(files), &[])?);
    let world = World::without_backends(simulator, target.clone());
    let on = if api == Messages { "messages" } else { "chat" };
    let parts = fault.map(|name| target.fault(name)).transpose()?.into_iter().flat_map(|fault| &fault.parts);
    let layers = parts
        .filter_map(FaultPart::layer)
        .map(|layer| world.load_layer(&Layer { on: vec![on.into()], ..layer.clone() }, Role::Fault));
    FaultedTransport::new(target.clone(), &layers.collect::<Result<Vec<_>>>()?, script)
}
