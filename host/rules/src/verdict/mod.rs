//! Decides whether a trial passed, and whether its user was served.
//!
//! A missed goal counts as a silent failure until `answer` finds that the agent admitted it. `gap` judges an
//! unanswered request as if it had taken effect.

mod answer;
mod gap;
mod trial;
mod unevaluated;

pub use self::trial::{
    BUILT_IN_RULES, GoalResult, MEETS_GOAL_WITHOUT_FAULT, NO_SILENT_FAILURE, NOT_CUT_OFF, TrialStatus,
    Verdict,
};
pub use self::unevaluated::{CheckErrorKind, CheckId, UnevaluatedCheck};
