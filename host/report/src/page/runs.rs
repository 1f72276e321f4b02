//! What `runs` prints.

use bulwark_store::ListedRun;

use super::{Block, Page};
use crate::format::percent;

pub fn runs(title: String, runs: &[ListedRun]) -> Page {
    let row = |run: &ListedRun| {
        let headline = run.headline.as_ref();
        let rates = headline.into_iter().flat_map(|headline| [&headline.before, &headline.after]).flatten();
        let goals: Vec<_> = rates.clone().filter_map(|rate| rate.goal_met).map(percent).collect();
        let rates: Vec<_> = rates.map(|rate| percent(rate.rate)).collect();
        vec![
            run.id.clone(),
            run.target.clone(),
            headline.map(|headline| headline.verdict.clone()).unwrap_or_default(),
            rates.join(" → "),
            goals.join(" → "),
        ]
    };
    let mut page = Page::new(title);
    page.add(
        None,
        [Block::Table(
            &["Run", "Target", "Verdict", "Resilience", "Goal met"],
            runs.iter().map(row).collect(),
        )],
    );
    page
}
