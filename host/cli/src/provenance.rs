//! `provenance`, and the same for postmortems.

use std::collections::BTreeSet;

use anyhow::Result;
use bulwark_core::Target;
use bulwark_publish::git::LineProvenance;
use bulwark_report::page;
use bulwark_report::run_folder::WeakLinkProvenance;
use bulwark_runner::locate::source_folder;
use bulwark_runner::scorecard::Scorecard;

use crate::{args, session};

pub fn provenance(args: &args::Provenance) -> Result<bool> {
    let found = LineProvenance::of_line(&args.target, &args.place.0, args.place.1)?;
    session::print(args.json, &found, |found| page::provenance(found).terminal()).map(|()| true)
}

/// Outside a repository there are none.
pub fn of_weak_links(target: &Target, scorecard: &Scorecard) -> WeakLinkProvenance {
    let links = scorecard.scores().flat_map(|score| &score.weak_links);
    let locations: BTreeSet<_> = links.filter_map(|found| found.location.as_ref()).collect();
    let origin = |location: &String| {
        let (file, line) = location.rsplit_once(':')?;
        Some((
            location.clone(),
            LineProvenance::of_line(&source_folder(target)?, file, line.parse().ok()?).ok()?,
        ))
    };
    locations.into_iter().filter_map(origin).collect()
}
