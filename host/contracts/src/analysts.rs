//! Pass 2: three analysts read the same material at the same time, and none sees another's claims.

use std::collections::BTreeMap;

use bulwark_audit::{AuditPass, AuditSeverity, PassResult, PassStatus};
use bulwark_common::text::count;
use bulwark_llm::ModelPrompt;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::ast::{items, text};
use crate::audit::{Audit, details};
use crate::lead::{self, Claim, ECONOMIST, Lead};
use crate::limits::MAX_CLAIMS;
use crate::scope::shown_path;

const VERIFIER: &str = "verifier";
const SEARCH: &str = "search of similar code";
const FORMAT: &str = include_str!("../prompts/claims.md");

const ANALYSTS: [(&str, &str); 3] = [
    (
        "attacker",
        "You are an attacker. Find the calls by which a stranger can take, freeze or control what these smart contracts hold.",
    ),
    (
        VERIFIER,
        "You are a verifier. For each numbered property in turn, argue from the code whether it holds or how it breaks. \
         Make at least one claim for every property. If there are none, check what the code's comments promise.",
    ),
    (
        ECONOMIST,
        "You are an economist. Find where these smart contracts leak value: rounding, prices, fees, ordering and borrowed capital. \
         A claim of yours is discarded unless its \"cost\" and \"gain\" are numbers.",
    ),
];

const SEARCH_INSTRUCTIONS: &str = "You search similar code. Each of the suspected bugs below is severe. \
Find other functions that make the same mistake, and set each claim's \"similar_to\" to the \"key\" of the bug that it repeats.";

/// What pass 2 stores.
#[derive(Default, Serialize, Deserialize)]
pub struct Analysis {
    /// The claims by analyst, and then by part of the source. A part that has been answered is not asked again.
    claims: BTreeMap<String, BTreeMap<usize, Vec<Claim>>>,
    pub leads: Vec<Lead>,
}

#[derive(Deserialize)]
struct Answer {
    claims: Vec<Claim>,
}

impl Analysis {
    fn all_claims(&self) -> Vec<(&str, &Claim)> {
        // The search comes last, so that a lead of the analysts' own is not taken for a variant.
        let analysts = self.claims.iter().sorted_by_key(|(analyst, _)| *analyst == SEARCH);
        analysts
            .flat_map(|(analyst, parts)| parts.values().flatten().map(move |claim| (analyst.as_str(), claim)))
            .collect()
    }
}

impl Audit<'_> {
    /// Adds some files, and what pass 1 found in them.
    fn with_part(&self, prompt: ModelPrompt, files: &[&str]) -> ModelPrompt {
        let Some(first) = self.progress.result(AuditPass::Reconnaissance) else {
            return self.with_files(prompt, files);
        };
        let shown = files.iter().map(|file| shown_path(self.project, file)).collect_vec();
        let contracts = items(&first.details["contracts"])
            .iter()
            .filter(|it| shown.iter().any(|file| file == text(it, "file")));
        let names = contracts.map(|contract| &contract["name"]).collect_vec();
        let of_part = |list: &Value| {
            let is_here = |fact: &&Value| names.contains(&fact.get("contract").unwrap_or(&fact["name"]));
            Value::from_iter(items(list).iter().filter(is_here).cloned())
        };
        let inventory =
            first.details.as_object().into_iter().flatten().map(|(name, list)| (name, of_part(list)));
        let is_here = |place: &String| shown.iter().any(|file| place.starts_with(file));
        let results = first.unconfirmed.iter().filter(|result| result.location.as_ref().is_some_and(is_here));
        let prompt = prompt
            .with("inventory", Value::from_iter(inventory))
            .with("Slither's unconfirmed results", json!(results.collect_vec()));
        self.with_files(prompt, files)
    }

    /// Asks these analysts, side by side, about each part of the source that they have not answered.
    fn ask_analysts(&self, analysts: &[(&str, ModelPrompt)], analysis: &mut Analysis, work: &mut PassResult) {
        let asker = self.asker();
        for (part, files) in self.in_parts(&self.files_in_scope(&[])).iter().enumerate() {
            let is_waiting =
                |analyst: &str| !analysis.claims.get(analyst).is_some_and(|parts| parts.contains_key(&part));
            let waiting = analysts.iter().filter(|(analyst, _)| is_waiting(analyst));
            let prompts = waiting
                .map(|(analyst, prompt)| (*analyst, self.with_part(prompt.clone(), files)))
                .collect_vec();
            let answers = std::thread::scope(|scope| {
                let threads = prompts
                    .iter()
                    .map(|(_, prompt)| scope.spawn(|| asker.ask::<Answer>(prompt)))
                    .collect_vec();
                threads.into_iter().map(|thread| thread.join().expect("asking does not panic")).collect_vec()
            });
            for ((analyst, _), answer) in prompts.iter().zip(answers) {
                match answer {
                    Ok(Answer { mut claims }) => {
                        claims.truncate(MAX_CLAIMS);
                        analysis.claims.entry(analyst.to_string()).or_default().insert(part, claims);
                    }
                    Err(error) => {
                        work.status = PassStatus::Incomplete;
                        work.notes.push(format!("The {analyst} gave nothing: {error}."));
                    }
                }
            }
        }
        (analysis.leads, work.discarded) = lead::merge(&analysis.all_claims(), &self.project.properties);
    }

    pub(crate) fn run_analysts(&self) -> PassResult {
        let (mut analysis, mut work) =
            (details::<Analysis>(self.progress.result(self.pass)), PassResult::default());
        let prompt = |instructions| self.prompt(&format!("{instructions}\n\n{FORMAT}"));
        self.ask_analysts(
            &ANALYSTS.map(|(analyst, instructions)| (analyst, prompt(instructions))),
            &mut analysis,
            &mut work,
        );

        let severe = analysis
            .leads
            .iter()
            .filter(|lead| lead.severity() == AuditSeverity::High && lead.similar_to.is_none());
        let severe = severe.map(|lead| json!({"key": lead.key(), "attack": lead.attack})).collect_vec();
        if !severe.is_empty() && work.status == PassStatus::Done {
            let search = prompt(SEARCH_INSTRUCTIONS).with("suspected bugs", json!(severe));
            self.ask_analysts(&[(SEARCH, search)], &mut analysis, &mut work);
        }
        let claims = analysis.all_claims();
        let is_verified = |number: &usize| {
            claims.iter().any(|(by, claim)| *by == VERIFIER && claim.property_number() == Some(*number))
        };
        let passed_over =
            (1..=self.project.properties.len()).filter(|number| !is_verified(number)).join(", ");
        for (analyst, number) in claims
            .iter()
            .map(|(analyst, _)| analyst)
            .dedup_with_count()
            .map(|(number, analyst)| (analyst, number))
        {
            work.notes.push(format!(
                "The {analyst}, {}, made {}.",
                self.asker().label(),
                count(number as u64, "claim")
            ));
        }
        if !passed_over.is_empty() && work.status == PassStatus::Done {
            work.status = PassStatus::Incomplete;
            work.notes.push(format!("The verifier said nothing of these properties: {passed_over}."));
            analysis.claims.remove(VERIFIER);
        }
        work.notes.push(format!("The claims make {}.", count(analysis.leads.len() as u64, "lead")));
        PassResult { details: json!(analysis), ..work }
    }
}
