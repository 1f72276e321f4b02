//! What `runs` prints.

use bulwark_store::{Headline, ListedRun};
use itertools::Itertools;

use super::Page;
use crate::format::percent;

pub fn runs(title: String, runs: &[ListedRun]) -> Page {
    let row = |run: &ListedRun| {
        let Headline { verdict, before, after, series, .. } = run.headline.clone().unwrap_or_default();
        let rates = before.iter().chain(&after).map(|rate| percent(rate.rate)).join(" → ");
        let goals = before.iter().chain(&after).filter_map(|rate| rate.goal_met).map(percent).join(" → ");
        vec![
            run.id.clone(),
            run.target.clone(),
            verdict,
            rates,
            goals,
            series.map_or(String::new(), |series| series.says),
        ]
    };
    let mut page = Page::new(title);
    page.table(&["Run", "Target", "Verdict", "Resilience", "Goal met", "Faults"], runs.iter().map(row));
    page
}
