//! Checks before a run starts that its calls to live models can fit under the cap.

use bulwark_common::InputError;
use bulwark_common::http::Effect;
use bulwark_common::text::count;
use bulwark_core::Target;
use bulwark_core::live::LiveModelConfig;
use bulwark_report::terminal;

use crate::session::Session;

/// Returns the fewest live calls that it takes to have `conversations` of each live model, given the samples kept.
fn calls_needed(target: &Target, conversations: impl Fn(&LiveModelConfig) -> u64) -> u64 {
    let needed = target.services.iter().enumerate().filter_map(|(index, service)| {
        let live = service.live.as_ref()?;
        let recordings = service.cassette.iter().flat_map(|cassette| cassette.recordings());
        let routed = recordings.filter_map(|recording| target.route(index, recording.request.clone()).ok());
        let recorded =
            routed.filter(|routed| target.endpoints[routed.endpoint].effect == Effect::Model).count();
        let each = (recorded / target.tasks.len().max(1)).max(1) as u64;
        Some((conversations(live) * each).saturating_sub(target.files.list(&live.folder).len() as u64))
    });
    needed.sum()
}

impl Session {
    /// Says so if a run that holds this many conversations with each live model cannot fit its cap. A run that was
    /// asked to go live in a simulated model's place is refused, since it would only spend money and show nothing.
    pub(crate) fn check_live_budget(
        &self,
        conversations: impl Fn(&LiveModelConfig) -> u64,
    ) -> Result<(), InputError> {
        let (target, cap) = (&self.runner.target, self.options.max_live_calls);
        let needed = calls_needed(target, conversations);
        if needed <= cap || self.options.offline {
            return Ok(());
        }
        let message = format!(
            "this run needs at least {}, and `--max-live-calls` is {cap}",
            count(needed, "live call")
        );
        let advice = "raise the cap, with room for the calls that faults add, or ask for less, as with a lower `--slo`";
        if target
            .services
            .iter()
            .any(|service| service.simulate && service.cassette.is_some() && service.live.is_some())
        {
            return Err(InputError::new(message).hint(advice));
        }
        terminal::warn(&format!("{message}, so it will stop early; {advice}"));
        Ok(())
    }
}
