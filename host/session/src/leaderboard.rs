//! Runs the target with each of several models, and ranks them.

use anyhow::{Result, bail};
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::limits::MAX_COMPETITORS;
use bulwark_llm::ModelConfig;
use bulwark_red::leaderboard;
use bulwark_report::page;
use bulwark_store::{Headline, RunId, Store, run_files};
use itertools::Itertools;

use crate::builder::SessionBuilder;
use crate::options::SessionOptions;
use crate::targets;

/// Prints and saves the ranking. A model that gets no rank is then an error.
pub fn run(options: SessionOptions, names: &[String], trials: u64) -> Result<()> {
    let (id, seed, out) = (RunId::new("leaderboard"), options.seed, options.out().to_owned());
    let models: Vec<_> = names.iter().map(|name| ModelConfig::named(name)).try_collect()?;
    if models.len() > MAX_COMPETITORS || !models.iter().map(ModelConfig::label).all_unique() {
        bail!(InputError::new(format!("a leaderboard has at most {MAX_COMPETITORS} models, all different")));
    }
    let (files, mut builder) = (targets::find(&options.target)?, SessionBuilder::new(options)?);
    let (original, store) = (builder.load(Some(files.clone()))?, Store::create(&out)?);
    let mut results = Vec::new();
    for model in models {
        let mut target = builder.load(Some(files.clone()))?;
        leaderboard::swap_model(&mut target, &model, &Files::open(&out)?)?;
        results.push((model, leaderboard::run_trials(&builder.runner(target, None)?, seed, trials)?));
    }
    let session = builder.finish(original)?;
    let board = leaderboard::rank(&session.runner.target.name, seed, trials, &results);
    let page = page::leaderboard(&board);
    session.print(&board, |_| page.terminal())?;
    let files =
        [("leaderboard.json".into(), run_files::json(&board)?), ("report.md".into(), page.markdown())];
    session.save(&store, id, files.into(), Headline::new("ranked"))?;
    let Some(unranked) = board.models.iter().find(|model| model.rank.is_none()) else { return Ok(()) };
    let cause = unranked.trouble.as_deref().unwrap_or_default();
    bail!(InputError::new(format!("{} has no rank: {cause}", unranked.model)))
}
