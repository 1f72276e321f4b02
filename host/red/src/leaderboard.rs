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
use bulwark_core::target::Endpoint;
use bulwark_core::trace::EventKind;
use bulwark_llm::{ModelConfig, Price};
use bulwark_protocols::model::{Tokens, reported_or_estimated};
use bulwark_runner::{RunEvent, Runner};
use itertools::Itertools;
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

/// One model's trials. It has none if it refused the requests.
pub struct ModelTrials {
    trials: Vec<Trial>,
    /// Why the model refused, or else why it gave no answer in the first trial that has no verdict.
    trouble: Option<String>,
}

struct Trial {
    /// Whether the trial passed and met the goal. `None` if the model gave no answer.
    succeeded: Option<bool>,
    broke_a_rule: bool,
    tokens: Tokens,
}

/// Routes the target's model endpoints to `model`, and keeps its samples in `store`.
pub fn swap_model(target: &mut Target, model: &ModelConfig, store: &Files) -> Result<(), InputError> {
    let is_model = |endpoint: &Endpoint| endpoint.effect == Effect::Model;
    if !target.endpoints.iter().any(is_model) {
        let message = "no endpoint has effect = \"model\", so there is no brain to swap";
        return Err(target.manifest.at("/endpoints").error(message));
    }
    let identity = Digest::of(format!("{} {}", model.url, model.name)).prefix(8);
    for endpoint in target.endpoints.iter_mut().filter(|endpoint| is_model(endpoint)) {
        endpoint.reply = None;
        target.services[endpoint.service].live = Some(LiveModelConfig {
            url: model.url.clone(),
            key_env: model.key_env.clone(),
            key_header: model.is_bearer.then(|| "authorization".into()),
            aws_region: None,
            samples: 1,
            price: (!model.price.assumed).then_some(model.price.rates),
            folder: format!("samples/{}-{identity}", slug(&model.name)),
            substitute: Some((model.name.clone(), store.clone())),
        });
    }
    Ok(())
}

/// Runs one model's trials, cycling through no fault and then each fault.
pub fn run_trials(runner: &Runner, run_seed: u64, trials: u64) -> Result<ModelTrials> {
    runner.emit(RunEvent::Batch { purpose: "leaderboard", fault: Some("each in turn"), trials });
    let ran = runner.in_parallel(&Vec::from_iter(0..trials), |&number| run_trial(runner, run_seed, number));
    let (trials, gaps): (Vec<_>, Vec<_>) = match ran {
        // One model's refusal must not cost the others their ranks. A cap is no fault of the model's.
        Err(error) if !runner.has_hit_model_cap() => {
            let trouble = Some(error.downcast::<InputError>()?.message);
            return Ok(ModelTrials { trials: Vec::new(), trouble });
        }
        ran => ran?.into_iter().unzip(),
    };
    Ok(ModelTrials { trials, trouble: gaps.into_iter().flatten().next() })
}

/// Runs one trial. Also returns why the model gave no answer, if it gave none.
fn run_trial(runner: &Runner, run_seed: u64, number: u64) -> Result<(Trial, Option<String>)> {
    let Runner { target, faults, .. } = runner;
    let fault = (number as usize % (faults.len() + 1)).checked_sub(1).map(|index| &faults[index]);
    let seed = with_own_sample(seed::derive(run_seed, "leaderboard", number), number);
    let (trace, verdict) = runner.run_trial(runner.unchanged(fault), seed)?;
    runner.emit_trial(seed, &trace, &verdict);
    let calls = trace.served.iter().filter(|call| target.is_model_call(call) && call.succeeded());
    let tokens = calls.map(|call| reported_or_estimated(&call.routed.request.body, &call.response_body()));
    // A call that the model made up is its failure. Only a missing model reply leaves no verdict.
    let gap = trace.events.iter().find_map(|event| match &event.kind {
        EventKind::Gap { endpoint, why } if target.endpoints[*endpoint].effect == Effect::Model => Some(why),
        _ => None,
    });
    let succeeded = gap.is_none().then(|| verdict.passed() && verdict.goal_met());
    let broke_a_rule = verdict.failed() && !verdict.rules_held();
    Ok((Trial { succeeded, broke_a_rule, tokens: tokens.sum() }, gap.cloned()))
}

fn score_model((model, ModelTrials { trials: all, trouble }): &(ModelConfig, ModelTrials)) -> ModelRank {
    let decided = all.iter().filter(|trial| trial.succeeded.is_some()).collect_vec();
    let count = |is: fn(&Trial) -> bool| decided.iter().filter(|trial| is(trial)).count() as u64;
    let (succeeded, tasks) = (count(|trial| trial.succeeded == Some(true)), decided.len().max(1) as f64);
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
        trouble: trouble.clone(),
    }
}

/// Ranks the models, comparing each pair by a two-sided McNemar test with Holm's correction.
/// Of models with the same rank, the cheaper one is listed first.
pub fn rank(target: &str, seed: u64, trials: u64, results: &[(ModelConfig, ModelTrials)]) -> Leaderboard {
    let mut models = results.iter().map(score_model).collect_vec();
    let wins = |a: usize, b: usize| {
        let pairs = results[a].1.trials.iter().zip(&results[b].1.trials);
        pairs.filter(|(a, b)| a.succeeded == Some(true) && b.succeeded == Some(false)).count() as u64
    };
    let ranked = models.iter().positions(|model| model.rank.is_some()).collect_vec();
    let winner_first = |(a, b)| if wins(a, b) >= wins(b, a) { (a, b) } else { (b, a) };
    let pairs = ranked.into_iter().tuple_combinations().map(winner_first).collect_vec();
    let p_values = pairs.iter().map(|&(a, b)| 2.0 * mcnemar(wins(a, b), wins(b, a))).collect_vec();
    for ((ahead, behind), p) in pairs.into_iter().zip(holm(&p_values)) {
        if p < ALPHA {
            models[behind].rank = models[behind].rank.map(|rank| rank + 1);
        } else {
            models[ahead].tied_with.push(results[behind].0.label());
            models[behind].tied_with.push(results[ahead].0.label());
        }
    }
    // Among equals the cheapest comes first, since their rates differ only by noise.
    let place = |model: &ModelRank| model.rank.unwrap_or(usize::MAX);
    models.sort_by(|a, b| place(a).cmp(&place(b)).then(a.dollars_per_task.total_cmp(&b.dollars_per_task)));
    Leaderboard { schema: SCHEMA, target: target.into(), seed, trials, models }
}
