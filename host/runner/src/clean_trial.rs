//! The errors for a clean trial that shows a mistake in the manifest, and for a gap.

use bulwark_common::InputError;
use bulwark_core::Target;
use bulwark_core::trace::{EventKind, Role, Trace};
use bulwark_rules::verdict::{CheckErrorKind, Verdict};

const MISSED_HINT: &str = "set `simulate = true` on its service, record the call, `mask` what varies in it, or give its endpoint a `reply`";
const UNMATCHED_HINT: &str = "record a task that makes that call, or declare its service and its route, with any parameter as `{id}` and a `reply` as an example";

/// Says what to do about a gap, unless its description says that already.
pub fn gap_hint(gap: &str) -> Option<&'static str> {
    if gap.contains("matches no endpoint") {
        Some(UNMATCHED_HINT)
    } else {
        ["no cassette holds", "has no sample"].iter().any(|cause| gap.contains(cause)).then_some(MISSED_HINT)
    }
}

/// Reports a gap or an unevaluated check in a clean trial as a mistake in the manifest.
pub fn check_clean_trial(target: &Target, trace: &Trace, verdict: &Verdict) -> Result<(), InputError> {
    for event in trace.events.iter().filter(|_| trace.gap(target).is_some()) {
        if let EventKind::Gap { endpoint, why } = &event.kind {
            let name = &target.endpoints[*endpoint].name;
            let origin = target.manifest.at("/endpoints").key(name).key("reply");
            let error = origin.error(format!("on a clean trial `{name}` had no answer: {why}"));
            return Err(InputError { hint: gap_hint(why).map(Into::into), ..error });
        }
        if let EventKind::Unmatched { by, request } = &event.kind
            && by.role == Role::Agent
        {
            let why = target.why_unmatched(request);
            let message =
                format!("on a clean trial the agent sent {request}, which matches no endpoint{why}");
            return Err(target.manifest.at("/endpoints").error(message).hint(UNMATCHED_HINT));
        }
    }
    // A cut-off matters more, and may be why a check found nothing to read.
    let Some(check) = verdict.unevaluated.first().filter(|_| !verdict.cut_off) else { return Ok(()) };
    let hint = match check.kind {
        CheckErrorKind::WrongResult => "a check gives true or false, and the money formula a number",
        CheckErrorKind::OnString => {
            "a form's and a query's values are strings; convert one with `int(…)` or `double(…)`"
        }
        CheckErrorKind::OnNull => {
            "`json` and `form` are null unless the body is one, and `fields` has both; guard anything else with `!= null`"
        }
        CheckErrorKind::Other => "guard a field with `has(…)`, and a list with `size(…)`",
    };
    Err(check.to_error(target).hint(match (&trace.ending.cause, check.generated_check(target)) {
        (Some(cause), _) => format!("that may be because the agent crashed: {cause}"),
        (None, Some(source)) => format!(
            "name a field as the request spells it, or write a `check`; the sentence became: {source}"
        ),
        (None, None) => hint.into(),
    }))
}

/// Makes the error for a gap in the backend. `what` says what the gap prevents.
pub fn gap_error(what: &str, gap: &str) -> InputError {
    InputError { hint: gap_hint(gap).map(Into::into), ..InputError::new(format!("{what}: {gap}")) }
}
