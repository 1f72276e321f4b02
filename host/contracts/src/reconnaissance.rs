//! Pass 1: the build, the inventory of the contracts, and Slither's results. It uses no model.

use anyhow::Result;
use bulwark_audit::{PassResult, PassStatus, UnconfirmedResult};
use bulwark_common::text::{count, excerpt, join_limited};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::ast::{items, text};
use crate::audit::Audit;
use crate::inventory::Inventory;
use crate::limits::BUILD_LIMIT;
use crate::scope::{Origin, is_mock, origin_of, shown_path};
use crate::tools::Tool;
use crate::workspace::Author;

/// Slither's grades of impact and of confidence, the highest first.
const GRADES: [&str; 5] = ["High", "Medium", "Low", "Informational", "Optimization"];
const MOCKS_SHOWN: usize = 10;
const DESCRIPTION_CHARS: usize = 1_000;

impl Audit<'_> {
    /// Reads one of Slither's results, unless it is about code that is out of scope.
    fn read_result(&self, result: &Value) -> Option<UnconfirmedResult> {
        let places = items(&result["elements"]).iter().map(|element| &element["source_mapping"]);
        let file_of = |place: &Value| {
            let absolute = text(place, "filename_absolute");
            absolute
                .strip_prefix(&format!("{}/", self.workspace.root.display()))
                .unwrap_or(absolute)
                .to_owned()
        };
        let place = places
            .clone()
            .find(|place| origin_of(self.project, self.workspace, &file_of(place)) == Origin::Scope);
        (place.is_some() || places.count() == 0).then(|| UnconfirmedResult {
            check: text(result, "check").into(),
            impact: text(result, "impact").into(),
            confidence: text(result, "confidence").into(),
            location: place
                .map(|place| format!("{}:{}", shown_path(self.project, &file_of(place)), place["lines"][0])),
            description: excerpt(
                &text(result, "description").split_whitespace().join(" "),
                DESCRIPTION_CHARS,
            ),
        })
    }

    /// Runs Slither, and returns its results with the most severe first. The inner error says why there are none.
    fn run_slither(&self) -> Result<Result<Vec<UnconfirmedResult>, String>> {
        // Slither empties the build's folders, so it gets its own.
        let variables = [
            ("FOUNDRY_OUT", "slither-out".into()),
            ("FOUNDRY_CACHE_PATH", "slither-cache".into()),
            ("FOUNDRY_BUILD_INFO_PATH", "slither-out/build-info".into()),
        ];
        let arguments =
            [".", "--compile-force-framework=foundry", "--foundry-out-directory=slither-out", "--json=-"];
        let Some(output) =
            self.workspace.run(Tool::Slither, &arguments, Author::Project, &variables, BUILD_LIMIT)?
        else {
            return Ok(Err(format!("it took more than {} minutes", BUILD_LIMIT.as_secs() / 60)));
        };
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        if answer["success"] != true {
            return Ok(Err(answer["error"].as_str().map_or_else(|| self.workspace.log(&output), Into::into)));
        }
        let rank = |grade: &String| GRADES.iter().position(|known| known == grade).unwrap_or(GRADES.len());
        let results =
            items(&answer["results"]["detectors"]).iter().filter_map(|result| self.read_result(result));
        let order = |result: &UnconfirmedResult| {
            (
                rank(&result.impact),
                rank(&result.confidence),
                result.location.clone(),
                result.description.clone(),
            )
        };
        Ok(Ok(results.sorted_by_cached_key(order).collect()))
    }

    pub(crate) fn run_reconnaissance(&self) -> Result<PassResult> {
        let inventory = Inventory::of(self.project, self.workspace, self.compiled);
        let mut work = match Tool::Slither.missing() {
            Some(work) => work,
            None => match self.run_slither()? {
                Err(why) => PassResult::ended(PassStatus::Incomplete, format!("Slither failed: {why}")),
                Ok(unconfirmed) => {
                    let high = unconfirmed.iter().filter(|result| result.impact == GRADES[0]).count();
                    let all = count(unconfirmed.len() as u64, "result");
                    let note =
                        format!("Slither has {all}, {high} of high impact. They are listed as unconfirmed.");
                    PassResult { unconfirmed, notes: vec![note], ..PassResult::default() }
                }
            },
        };
        let contracts = count(inventory.contracts.len() as u64, "contract");
        let entry_points = count(inventory.entry_points.len() as u64, "entry point");
        work.notes
            .insert(0, format!("The scope has {contracts}, with {entry_points} that can change state."));
        let src = format!("{}/", self.workspace.config.src.trim_start_matches("./").trim_end_matches('/'));
        let left_out = self.compiled.contracts.iter().filter(|contract| contract.origin == Origin::Test);
        let mocks =
            left_out.map(|contract| &contract.file).filter(|file| file.starts_with(&src) && is_mock(file));
        let mocks = mocks.unique().cloned().collect_vec();
        if !mocks.is_empty() {
            work.notes.push(format!(
                "These files are taken for mocks, and left out: {}.",
                join_limited(&mocks, MOCKS_SHOWN)
            ));
        }
        Ok(PassResult { details: json!(inventory), ..work })
    }
}
