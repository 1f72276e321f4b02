//! Runs the passes that are due, and saves the result of each.

use anyhow::Result;

use crate::checkpoint::{AuditProgress, CheckpointStore, PassResult};
use crate::pass::{AuditPass, PassStatus};

/// Something that can be audited. It supplies the work of each pass.
pub trait AuditSubject {
    /// Whether a model is set up for this pass. Without one, passes 2 and 6 are never run.
    fn has_model(&self, pass: AuditPass) -> bool;

    fn run_pass(&self, pass: AuditPass, progress: &AuditProgress) -> Result<PassResult>;

    fn warn(&self, text: &str);
}

/// The passes that the user asked for.
#[derive(Clone, Copy)]
pub struct PassChoice<'a> {
    pub passes: &'a [AuditPass],
    /// Whether to run them again even if they are already done.
    pub fresh: bool,
}

/// Runs the chosen passes that are not done yet, and pass 1 if they need it.
pub fn run_passes(
    subject: &dyn AuditSubject,
    progress: &mut AuditProgress,
    choice: PassChoice,
    store: &dyn CheckpointStore,
    on_pass: &dyn Fn(AuditPass),
) -> Result<()> {
    let is_asked = |pass| choice.passes.contains(&pass);
    let must_skip =
        |pass| matches!(pass, AuditPass::Analysts | AuditPass::Review) && !subject.has_model(pass);
    if choice.fresh {
        progress.forget(|pass| is_asked(pass) && !must_skip(pass));
    }
    let needs_leads = is_asked(AuditPass::Analysts) || is_asked(AuditPass::Gate);
    for pass in AuditPass::ALL {
        let is_wanted = is_asked(pass) || (pass == AuditPass::Reconnaissance && needs_leads);
        let can_do_more = |work: &PassResult| work.lacked_model && subject.has_model(pass);
        let is_done =
            |work: &PassResult| (work.status == PassStatus::Done && !can_do_more(work)) || must_skip(pass);
        if !is_wanted || progress.result(pass).is_some_and(is_done) {
            continue;
        }
        on_pass(pass);
        let work = match must_skip(pass) {
            true => PassResult::ended(PassStatus::Skipped, "It needs a model, and this run has none."),
            false => subject.run_pass(pass, progress)?,
        };
        if let Err(error) = progress.record(store, pass, work) {
            subject.warn(&format!(
                "the checkpoint of pass {} cannot be written, so the audit goes on without it: {error}",
                pass.number()
            ));
        }
    }
    Ok(())
}
