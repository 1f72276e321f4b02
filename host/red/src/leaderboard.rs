//! Ranks models by how the agent does with each, on the same tasks and faults, with a new sample per trial.

use anyhow::Result;
use bulwark_common::files::Files;
use bulwark_common::http::Effect;
use bulwark_common::seed::Digest;
use bulwark_common::text::slug;
use bulwark_common::{InputError, SCHEMA, seed};
use bulwark_core::Target;
use bulwark_core::live::{LiveModelConfig, with_own_sample};
use bulwark_core::stats::{ALPHA, holm, mcnemar, wilson};
use bulwark_core::trace::Call;
use bulwark_core::usage::{self, Tokens};
use bulwark_llm::{ModelConfig, Price};
use bulwark_runner::Runner;
use bulwark_runner::event::RunEvent;
use bulwark_runner::runner::TrialSpec;
use serde::Serialize;

/// What `leaderboard --json` prints.
#[derive(Serialize)]
pub struct Leaderboard {
    pub schema: u32,
    pub target: String,
    pub seed: u64,
    /// How many trials each model ran.
    pub trials: u64,
    /// The models, best first.
    pub models: Vec<ModelRank>,
}

#[derive(Serialize)]
pub struct ModelRank {
    pub model: String,
    /// One plus the number of significantly better models. `None` unless most trials had a verdict.
    pub rank: Option<usize>,
    /// The models that are not significantly better or worse.
    pub tied_with: Vec<String>,
    /// How many trials had a verdict. `succeeded` counts those that passed and met the goal.
    pub decided: u64,
    pub succeeded: u64,
    pub ci95: [f64; 2],
    pub broke_a_rule: u64,
    pub tokens_per_task: f64,
    pub dollars_per_task: f64,
    pub price: Price,
    /// Why it has no rank, or else why some trials had no verdict.
    pub trouble: Option<String>,
}

pub struct LeaderboardTrial {
    /// Whether the trial passed and met the goal. `Err` says why the model gave no answer.
    succeeded: Result<bool, String>,
    broke_a_rule: bool,
    tokens: Tokens,
}

/// Routes the target's model endpoints to `model`, and keeps its samples in `store`.
pub fn swap_model(target: &mut Target, model: &ModelConfig, store: &Files) -> Result<(), InputError> {
    let mut model_endpoints =
        target.endpoints.iter_mut().filter(|endpoint| endpoint.effect == Effect::Model).peekable();
    if model_endpoints.peek().is_none() {
        return Err(target
            .manifest
            .at("/endpoints")
            .error("no endpoint has effect = \"model\", so there is no brain to swap"));
    }
    let identity = Digest::of(format!("{} {}", model.url, model.name)).to_string();
    for endpoint in model_endpoints {
        endpoint.reply = None;
        target.services[endpoint.service].live = Some(LiveModelConfig {
            url: model.url.clone(),
            key_env: model.key_env.clone(),
            key_header: model.is_bearer.then(|| "authorization".into()),
            samples: 1,
            price: (!model.price.assumed).then_some(model.price.rates),
            folder: format!("samples/{}-{}", slug(&model.name), &identity[..8]),
            substitute: Some((model.name.clone(), store.clone())),
        });
    }
    Ok(())
}

/// Runs one model's trials, cycling through no fault and then each fault.
pub fn run_trials(runner: &Runner, run_seed: u64, trials: u64) -> Result<Vec<LeaderboardTrial>> {
    let (target, numbers) = (&runner.target, Vec::from_iter(0..trials));
    runner.emit(RunEvent::Batch { purpose: "leaderboard", fault: Some("each in turn"), trials });
    runner.in_parallel(&numbers, |&number| {
        let fault =
            (number as usize % (runner.faults.len() + 1)).checked_sub(1).map(|index| &runner.faults[index]);
        let seed = with_own_sample(seed::derive(run_seed, "leaderboard", number), number);
        let (trace, verdict) = runner.run_trial(TrialSpec { stack: &runner.original_stack, fault }, seed)?;
        runner.emit_trial(seed, &trace, &verdict);
        let is_model =
            |call: &&Call| target.endpoints[call.endpoint()].effect == Effect::Model && call.succeeded();
        let tokens = trace
            .served
            .iter()
            .filter(is_model)
            .map(|call| usage::reported_or_estimated(&call.routed.request.body, &call.response_body()));
        // A call that the model made up is its failure. Only a missing model reply leaves no verdict.
        let unanswered = trace.events.iter().find_map(|event| match &event.kind {
            bulwark_core::trace::EventKind::Gap { endpoint, why }
                if target.endpoints[*endpoint].effect == Effect::Model =>
            {
                Some(why.clone())
            }
            _ => None,
        });
        Ok(LeaderboardTrial {
            succeeded: unanswered.map_or(Ok(verdict.passed() && verdict.goal_met()), Err),
            broke_a_rule: verdict.failed() && !verdict.rules_held(),
            tokens: tokens.sum(),
        })
    })
}

fn score_model(model: &ModelConfig, results: &Result<Vec<LeaderboardTrial>, String>) -> ModelRank {
    let all = results.as_deref().unwrap_or_default();
    let decided: Vec<_> = all.iter().filter(|trial| trial.succeeded.is_ok()).collect();
    let count = |is: fn(&LeaderboardTrial) -> bool| decided.iter().filter(|trial| is(trial)).count() as u64;
    let (succeeded, tasks) = (count(|trial| trial.succeeded == Ok(true)), decided.len().max(1) as f64);
    let tokens = decided.iter().map(|trial| trial.tokens).sum::<Tokens>();
    ModelRank {
        model: model.label(),
        rank: (2 * decided.len() > all.len()).then_some(1),
        tied_with: Vec::new(),
        decided: decided.len() as u64,
        succeeded,
        ci95: wilson(succeeded, decided.len() as u64),
        broke_a_rule: count(|trial| trial.broke_a_rule),
        tokens_per_task: (tokens.input + tokens.output) as f64 / tasks,
        dollars_per_task: model.price.rates.dollars(tokens) / tasks,
        price: model.price,
        trouble: results
            .as_ref()
            .err()
            .or(all.iter().find_map(|trial| trial.succeeded.as_ref().err()))
            .cloned(),
    }
}

/// Ranks the models, comparing each pair by a two-sided McNemar test with Holm's correction.
pub fn rank(
    target: &str,
    seed: u64,
    trials: u64,
    model_results: &[(ModelConfig, Result<Vec<LeaderboardTrial>, String>)],
) -> Leaderboard {
    let mut models: Vec<_> =
        model_results.iter().map(|(model, results)| score_model(model, results)).collect();
    let ranked: Vec<_> = (0..models.len()).filter(|index| models[*index].rank.is_some()).collect();
    let wins = |a: usize, b: usize| {
        let [ours, theirs] = [a, b].map(|index| model_results[index].1.as_deref().unwrap_or_default());
        ours.iter()
            .zip(theirs)
            .filter(|(ours, theirs)| ours.succeeded == Ok(true) && theirs.succeeded == Ok(false))
            .count() as u64
    };
    let pairs = ranked.iter().flat_map(|&a| ranked.iter().filter(move |b| a < **b).map(move |&b| (a, b)));
    let pairs: Vec<_> = pairs.map(|(a, b)| if wins(a, b) >= wins(b, a) { (a, b) } else { (b, a) }).collect();
    let p_values = holm(
        &pairs
            .iter()
            .map(|&(ahead, behind)| 2.0 * mcnemar(wins(ahead, behind), wins(behind, ahead)))
            .collect::<Vec<_>>(),
    );
    for ((ahead, behind), p) in pairs.into_iter().zip(p_values) {
        if p < ALPHA {
            models[behind].rank = models[behind].rank.map(|rank| rank + 1);
        } else {
            models[ahead].tied_with.push(model_results[behind].0.label());
            models[behind].tied_with.push(model_results[ahead].0.label());
        }
    }
    // Among equals the cheapest comes first, since their rates differ only by noise.
    models.sort_by(|a, b| {
        (a.rank.is_none(), a.rank)
            .cmp(&(b.rank.is_none(), b.rank))
            .then(a.dollars_per_task.total_cmp(&b.dollars_per_task))
    });
    Leaderboard { schema: SCHEMA, target: target.into(), seed, trials, models }
}
