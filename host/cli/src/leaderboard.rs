//! `leaderboard` and `costs`.

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::limits::MAX_COMPETITORS;
use bulwark_llm::ModelConfig;
use bulwark_red::leaderboard;
use bulwark_report::costs::Costs;
use bulwark_report::{page, terminal};
use bulwark_store::{RunId, Store, run_files};

use crate::args::{self, CostsFormat};
use crate::opening::Opening;
use crate::session::{self, DEFAULT_OUT, Selection};

pub fn leaderboard(args: &args::Leaderboard) -> Result<bool> {
    let (id, common, seed) = (RunId::new("leaderboard"), &args.attack.run.common, args.attack.seed);
    let models = args.models.iter().map(|name| ModelConfig::named(name)).collect::<Result<Vec<_>, _>>()?;
    let labels: std::collections::BTreeSet<_> = models.iter().map(ModelConfig::label).collect();
    if labels.len() < models.len() || models.len() > MAX_COMPETITORS {
        return Err(InputError::new(format!(
            "a leaderboard has at most {MAX_COMPETITORS} models, all different"
        ))
        .into());
    }
    let (files, mut opening) =
        (session::find(&common.target)?, Opening::new(common, Selection::of(&args.attack, 0))?);
    let (original, store) = (opening.load(Some(files.clone()))?, Store::create(&common.out())?);
    let mut entrants = Vec::new();
    for model in models {
        let mut target = opening.load(Some(files.clone()))?;
        leaderboard::swap_model(&mut target, &model, &Files::open(&common.out())?)?;
        let runner = opening.runner(target, None)?;
        let played = match leaderboard::run_trials(&runner, seed, args.trials) {
            // One model's refusal must not cost the others their ranks. A cap is no fault of the model's.
            Err(error) if error.is::<InputError>() && !runner.has_hit_model_cap() => {
                Err(error.downcast::<InputError>()?.message)
            }
            played => Ok(played?),
        };
        entrants.push((model, played));
    }
    let session = opening.session(original)?;
    let board = leaderboard::rank(&session.runner.target.name, seed, args.trials, &entrants);
    let page = page::leaderboard(&board);
    session.print(&board, |_| page.terminal())?;
    let files =
        [("leaderboard.json".into(), run_files::json(&board)?), ("report.md".into(), page.markdown())];
    session.save(&store, id, seed, &session.runner.original_stack, files.into(), "ranked")?;
    match board.models.iter().find(|model| model.rank.is_none()) {
        Some(model) => Err(InputError::new(format!(
            "{} has no rank: {}",
            model.model,
            model.trouble.as_deref().unwrap_or_default()
        ))
        .into()),
        None => Ok(true),
    }
}

pub fn costs(args: &args::Costs) -> Result<bool> {
    let (out, only) = (
        args.out.clone().unwrap_or(DEFAULT_OUT.into()),
        args.target.as_deref().map(session::name_of).transpose()?,
    );
    let costs = Store::open(&out)
        .map(|store| Costs::of(&store, only.as_deref(), args.core_hour))
        .filter(|costs| !costs.rows.is_empty());
    let costs = costs.ok_or_else(|| {
        InputError::new(format!("{} holds no run to count", out.display()))
            .hint("run `bulwark chaos` or `bulwark fix` first")
    })?;
    terminal::print(&match args.format {
        Some(CostsFormat::Csv) => costs.csv(),
        Some(CostsFormat::Markdown) => page::costs(&costs).markdown(),
        None if args.json => run_files::json(&costs)?,
        None => page::costs(&costs).terminal(),
    });
    Ok(true)
}
