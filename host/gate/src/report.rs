//! What `gate --json` prints.

use bulwark_core::conclusion::Conclusion;
use bulwark_runner::{format_p_value, under_fault};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize)]
pub struct GateReport {
    pub schema: u32,
    pub target: String,
    pub base: Revision,
    pub seed: u64,
    pub verdict: GateDecision,
    pub conclusion: Conclusion,
    pub reasons: Vec<String>,
    /// The number of tasks, or 0 if the backend supplies them.
    pub tasks: u64,
    pub pairs: u64,
    /// The number of pairs with no gap, or in which a side broke a rule despite one.
    pub compared: u64,
    /// The share of the compared pairs in which the change passes. The next two are shares of the same.
    pub pass_rate: Option<f64>,
    pub rules_held: Option<f64>,
    pub goal_met: Option<f64>,
    pub measures: Vec<MeasureComparison>,
    /// Worse pairs that were too few to tell from noise, and were tried again.
    pub leads: Vec<GateLead>,
    pub new_errors: Vec<NewError>,
    pub model_changes: Vec<String>,
    /// The grader's summary. It is present only with `--grade`.
    pub grading: Option<GradingSummary>,
    pub confidence: GateConfidence,
    /// Earlier gates, the oldest first.
    pub trend: Vec<EarlierGate>,
    pub untested: Vec<String>,
}

impl GateReport {
    /// Lists an example of each way in which the change does worse than its base.
    pub fn worse_trials(&self) -> impl Iterator<Item = &PairId> {
        let is_worse = |finding| matches!(finding, GateFinding::Warns | GateFinding::Blocks);
        let leads = self.leads.iter().filter(|lead| lead.finding != GateFinding::Same);
        let measures = self.measures.iter().filter(move |row| is_worse(row.finding));
        let errors = self.new_errors.iter().map(|error| &error.example);
        leads.map(|lead| &lead.example).chain(errors).chain(measures.flat_map(|row| &row.example))
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Revision {
    #[serde(rename = "ref")]
    pub name: String,
    pub commit: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum GateDecision {
    Approved,
    Warning,
    Blocked,
    /// Nothing blocks, but the change could not be judged.
    Inconclusive,
}

impl GateDecision {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// A quantity on which the sides are compared. Lower is better for all of them.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, strum::VariantArray)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    Rules,
    Goal,
    Errors,
    Money,
    Latency,
    Steps,
    Cost,
    Grounding,
    Relevance,
    Groundedness,
    Hallucination,
}

impl Measure {
    /// The measures that a model grades.
    pub const GRADED: [Self; 3] = [Self::Relevance, Self::Groundedness, Self::Hallucination];

    /// Returns the measure's name in reports.
    pub fn label(self) -> &'static str {
        match self {
            Self::Rules => "Rules broken",
            Self::Goal => "Goal missed",
            Self::Errors => "Crashes",
            Self::Money => "Money at risk",
            Self::Latency => "Latency",
            Self::Steps => "Model calls",
            Self::Cost => "Tokens",
            Self::Grounding => "Ungrounded claims",
            Self::Relevance => "Graded irrelevance",
            Self::Groundedness => "Graded groundlessness",
            Self::Hallucination => "Graded hallucination",
        }
    }

    pub fn format_value(self, mean: f64) -> String {
        match self {
            Self::Rules | Self::Goal | Self::Errors => format!("{:.1}%", mean * 100.0),
            Self::Latency => format!("{mean:.0} ms"),
            Self::Cost => format!("{mean:.0}"),
            _ => format!("{mean:.2}"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MeasureScope {
    Clean,
    Faults,
    Fault,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum GateFinding {
    Same,
    Better,
    Warns,
    Blocks,
}

#[derive(Debug, Serialize)]
pub struct MeasureComparison {
    pub measure: Measure,
    pub scope: MeasureScope,
    pub fault: Option<String>,
    pub pairs: u64,
    pub base: f64,
    pub change: f64,
    pub worse: u64,
    pub better: u64,
    /// The p-value of the test that the change is worse, corrected for the number of tests.
    pub p: f64,
    pub finding: GateFinding,
    /// A pair in which the change is worse.
    pub example: Option<PairId>,
}

#[derive(Debug, Clone, Serialize)]
pub struct PairId {
    pub fault: Option<String>,
    pub seed: u64,
}

impl MeasureComparison {
    /// Says which trials the row covers, as in "with no fault".
    pub fn scope_label(&self) -> String {
        match (&self.fault, self.scope) {
            (Some(fault), _) => format!("under `{fault}`"),
            (None, MeasureScope::Clean) => "with no fault".into(),
            (None, _) => "under all faults".into(),
        }
    }

    pub fn says(&self) -> String {
        let (from, to) = (self.measure.format_value(self.base), self.measure.format_value(self.change));
        let (label, scope, p) = (self.measure.label(), self.scope_label(), format_p_value(self.p));
        let Self { worse, better, pairs, .. } = self;
        format!(
            "{label}, {scope}: {from} → {to}; worse in {worse} of {pairs} pairs and better in {better} ({p})."
        )
    }
}

#[derive(Debug, Serialize)]
pub struct GateLead {
    /// What the change does and the base does not, as in "misses the goal".
    pub says: String,
    /// The first pair in which the change was worse in this way.
    #[serde(flatten)]
    pub example: PairId,
    /// How many pairs were run on new seeds.
    pub pairs: u64,
    pub worse: u64,
    pub better: u64,
    pub finding: GateFinding,
}

impl GateLead {
    pub fn says(&self) -> String {
        let under = under_fault(self.example.fault.as_deref());
        format!(
            "{under}, the change {} where the base does not; on new seeds it is worse in {} of {} pairs and better in {}.",
            self.says, self.worse, self.pairs, self.better
        )
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum NewErrorKind {
    Regression,
    Gap,
}

#[derive(Debug, Serialize)]
pub struct NewError {
    pub kind: NewErrorKind,
    pub error: String,
    pub trials: u64,
    #[serde(flatten)]
    pub example: PairId,
}

#[derive(Debug, Serialize)]
pub struct GateConfidence {
    pub score: u32,
    pub deductions: Vec<Deduction>,
}

#[derive(Debug, Serialize)]
pub struct Deduction {
    pub points: u32,
    pub reason: String,
}

#[derive(Debug, Serialize)]
pub struct EarlierGate {
    pub run: String,
    pub verdict: GateDecision,
    pub confidence: u32,
    pub pass_rate: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct GradingSummary {
    pub model: String,
    /// How many pairs were graded. `failed` counts those on which the grader failed.
    pub pairs: u64,
    pub failed: u64,
    /// The message of the grader's last failure.
    pub trouble: Option<String>,
    pub noise: Vec<GraderNoise>,
}

#[derive(Debug, Serialize)]
pub struct GraderNoise {
    pub measure: Measure,
    /// The mean difference between two gradings of the same answer.
    pub mean_difference: f64,
}
