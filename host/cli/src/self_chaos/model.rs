//! Failures of Blue's model, staged on the real client by the built-in fault packs.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bulwark_common::files::{EmbeddedFiles, Files};
use bulwark_core::fault::FaultPart;
use bulwark_core::target::{Layer, MANIFEST};
use bulwark_core::trace::Role as PartyRole;
use bulwark_fix::FixResult;
use bulwark_fix::blue::{CombinedFixer, ModelFixer, PlaybookFixer};
use bulwark_llm::ModelProtocol::{ChatCompletions, Messages};
use bulwark_llm::{
    CLIENT_MANIFEST, FaultedTransport, ModelClient, ModelProtocol, ModelRole, ModelScript, SpendLedger,
};
use bulwark_report::self_chaos::SelfChaosOutcome;
use bulwark_runner::packs;
use bulwark_sim::{Simulator, World};
use serde_json::{Value, json};

use super::{Lab, essence};
use crate::session;

/// The model comes back from these, and its own fix must win as it does in the control.
const PASSING: [(&str, &str, ModelProtocol); 9] = [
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

pub(super) fn scenarios(lab: &Lab, playbook: &FixResult) -> Result<Vec<SelfChaosOutcome>> {
    let (simulator, scratch) = (session::simulator()?, lab.scratch.path());
    let fixes: Vec<_> = playbook.accepted().flat_map(|attempt| &attempt.proposal.fixes).collect();
    let fixes: Vec<_> =
        fixes.iter().map(|fix| json!({"use": fix.uses, "on": fix.on, "with": fix.with})).collect();
    let answer = format!("Here it is:\n{}", json!({"summary": "what the playbook found", "fixes": fixes}));
    let sound = || -> ModelScript {
        let answer = answer.clone();
        Box::new(move |_| answer.clone())
    };
    let run = |protocol, fault: Option<&str>, script, ledger: &Path| -> Result<(bool, Value)> {
        let transport = Arc::new(faulted_model(simulator.clone(), protocol, fault, script)?);
        let client = ModelClient::with_transport(
            transport.clone(),
            FaultedTransport::model(protocol),
            ModelRole::Blue,
            Arc::new(SpendLedger::new(ledger, 0.0)),
        );
        let model = ModelFixer::new(&lab.session.runner, client, false);
        let result = lab
            .fix(&mut CombinedFixer { fixers: vec![Box::new(model)], fallback: PlaybookFixer::default() })?;
        Ok((transport.was_struck(), essence(&result)))
    };
    let (with_model, without) = (run(Messages, None, sound(), scratch)?.1, essence(playbook));
    let staged = |(name, fault, protocol), control| SelfChaosOutcome {
        fault: Some(fault),
        ..lab.scenario(name, control, || run(protocol, Some(fault), sound(), scratch))
    };
    let mut scenarios: Vec<_> = PASSING.into_iter().map(|each| staged(each, &with_model)).collect();
    scenarios
        .push(staged(("The model's quota is used up", "openai-quota-exhausted", ChatCompletions), &without));

    let was_asked = Arc::new(AtomicBool::new(false));
    let first_says = |first: String, lasts: bool| -> ModelScript {
        let (was_asked, sound) = (was_asked.clone(), sound());
        was_asked.store(false, Relaxed);
        Box::new(
            move |request| {
                if was_asked.swap(true, Relaxed) && !lasts { sound(request) } else { first.clone() }
            },
        )
    };
    let scripted =
        |script| run(Messages, None, script, scratch).map(|(_, result)| (was_asked.load(Relaxed), result));
    scenarios.push(lab.scenario("The model answers only nonsense", &without, || {
        scripted(first_says("Lorem {ipsum".into(), true))
    }));
    let unloadable =
        json!({"summary": "broken", "fixes": [{"use": "backoff", "with": {"attempts": "many"}}]});
    scenarios.push(lab.scenario("A patch does not load", &with_model, || {
        scripted(first_says(unloadable.to_string(), false))
    }));
    scenarios.push(lab.scenario("The spend ledger cannot be written", &without, || {
        let blocked = scratch.join("a file");
        std::fs::write(&blocked, "")?;
        run(Messages, None, sound(), &blocked).map(|(_, result)| (!blocked.is_dir(), result))
    }));
    Ok(scenarios)
}

/// Makes a scripted model, with a built-in fault between it and Bulwark's own client.
fn faulted_model(
    simulator: Arc<Simulator>,
    protocol: ModelProtocol,
    fault: Option<&str>,
    script: ModelScript,
) -> Result<FaultedTransport> {
    const FILES: EmbeddedFiles = &[(MANIFEST, CLIENT_MANIFEST.as_bytes())];
    let target = Arc::new(packs::load_target(
        &simulator,
        Some(Files::BuiltIn { name: "model-client", files: FILES }),
        &[],
    )?);
    let (world, on) = (
        World::without_backends(simulator, target.clone()),
        if protocol == ModelProtocol::Messages { "messages" } else { "chat" },
    );
    let parts = fault.map(|name| target.fault(name)).transpose()?.into_iter().flat_map(|fault| &fault.parts);
    let layers = parts
        .filter_map(FaultPart::layer)
        .map(|layer| world.load_layer(&Layer { on: vec![on.into()], ..layer.clone() }, PartyRole::Fault));
    FaultedTransport::new(target.clone(), &layers.collect::<Result<Vec<_>>>()?, script)
}
