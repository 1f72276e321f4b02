//! Finds out, by a few clean trials, whether an agent can run in virtual time, and whether it can be forked.

use anyhow::Result;
use bulwark_core::Target;
use bulwark_core::native_mode::{ClockKind, NativeMode};
use bulwark_core::trace::{Outcome, Trace};
use itertools::Itertools;

use crate::agent::NativeAgent;
use crate::environment::NetworkAccess;
use crate::instance::{CannotFork, Mode, Start};
use crate::launch::Launcher;
use crate::support_files::{IMPORTS_FILE, LIBRARY, LIBRARY_FILE};

/// Runs one clean trial of an agent, always on the same seed.
type RunTrial<'a> = &'a dyn Fn(&NativeAgent) -> Result<Trace>;

struct Calibration<'a> {
    launcher: &'a Launcher,
    target: &'a Target,
    run: RunTrial<'a>,
}

/// Says why the library cannot be preloaded into any agent, if it cannot.
fn why_no_library(launcher: &Launcher) -> Option<&'static str> {
    if LIBRARY.is_empty() {
        Some("virtual time needs Linux with glibc")
    } else if launcher.files.path(LIBRARY_FILE).to_string_lossy().contains([' ', ':']) {
        Some("the path of TMPDIR has a space or a colon, which LD_PRELOAD cannot hold")
    } else {
        None
    }
}

/// Says why the agent must run in real time, where no trial is needed to know that.
fn known_reason(launcher: &Launcher, target: &Target) -> Option<&'static str> {
    if let Some(why) = why_no_library(launcher) {
        Some(why)
    } else if launcher.network != NetworkAccess::Isolated {
        Some("its network is open, and answers from outside take real time")
    } else if !target.agent.sockets.is_empty() {
        Some("it reaches `sockets`, whose answers take real time")
    } else {
        None
    }
}

fn has_answered(trial: &Result<Trace>) -> bool {
    trial.as_ref().is_ok_and(|trace| trace.ending.outcome == Outcome::Answered)
}

/// Sums up what a trial did, without anything that comes from its random numbers.
fn outline(trace: &Trace) -> impl PartialEq + use<> {
    let calls = trace.sent.iter().map(|call| {
        let headers = call.routed.request.headers.fields().iter().map(|(name, _)| name.clone());
        (call.endpoint(), call.head.as_ref().map(|head| head.status), headers.sorted().collect_vec())
    });
    (trace.ending.outcome, calls.sorted().collect_vec())
}

/// Chooses how an agent runs. With `wants_real_time` it runs just as it does outside Bulwark: cold, and with
/// no library. An error in these trials is not reported, since the run's own trials will meet it again.
pub fn calibrate(
    launcher: &Launcher,
    target: &Target,
    wants_real_time: bool,
    run: RunTrial,
) -> (NativeAgent, NativeMode) {
    let calibration = Calibration { launcher, target, run };
    let real = |why: &str| NativeMode { why_real: Some(why.into()), ..NativeMode::default() };
    match known_reason(launcher, target) {
        _ if wants_real_time => (calibration.agent(false, Start::Cold), real("the run is `--real-time`")),
        Some(why) if why_no_library(launcher).is_some() => (calibration.agent(false, Start::Cold), real(why)),
        Some(why) => calibration.choose_start(real(why), calibration.learn(false)),
        None => {
            let agent = calibration.agent(true, Start::Learning);
            let (trial, why_real) = (run(&agent), agent.why_real.lock().take());
            if let Some(why) = why_real {
                return calibration.choose_start(real(&why), calibration.learn(false));
            }
            // A gap explains a failure, whatever the clock.
            let is_explained =
                has_answered(&trial) || trial.as_ref().is_ok_and(|trace| trace.gap(target).is_some());
            match (!is_explained).then(|| calibration.learn(false)).filter(has_answered) {
                Some(in_real_time) => {
                    let cause = trial.map_or_else(
                        |error| error.to_string(),
                        |trace| trace.ending.cause.unwrap_or_default(),
                    );
                    calibration
                        .choose_start(real(&format!("it fails only in virtual time: {cause}")), in_real_time)
                }
                None => calibration
                    .choose_start(NativeMode { clock: ClockKind::Virtual, ..NativeMode::default() }, trial),
            }
        }
    }
}

/// Chooses how an edited agent runs. It gets the clock of the original, with which it is compared.
pub fn calibrate_like(
    launcher: &Launcher,
    target: &Target,
    original: &NativeMode,
    run: RunTrial,
) -> NativeAgent {
    let (calibration, is_virtual) =
        (Calibration { launcher, target, run }, original.clock == ClockKind::Virtual);
    if !is_virtual && !original.forked {
        return calibration.agent(false, Start::Cold);
    }
    calibration.choose_start(original.clone(), calibration.learn(is_virtual)).0
}

impl Calibration<'_> {
    fn agent(&self, is_virtual: bool, start: Start) -> NativeAgent {
        NativeAgent::new(self.launcher, self.target, Mode { is_virtual, start })
    }

    fn learn(&self, is_virtual: bool) -> Result<Trace> {
        (self.run)(&self.agent(is_virtual, Start::Learning))
    }

    /// Forks a Python agent if a forked trial does what the `cold` one did.
    fn choose_start(&self, mode: NativeMode, cold: Result<Trace>) -> (NativeAgent, NativeMode) {
        let is_virtual = mode.clock == ClockKind::Virtual;
        let why_cold = match cold {
            Ok(cold) if self.launcher.files.path(IMPORTS_FILE).exists() => {
                let agent = self.agent(is_virtual, Start::Forked);
                match (self.run)(&agent).map_err(anyhow::Error::downcast) {
                    Ok(forked) if outline(&forked) == outline(&cold) => {
                        return (agent, NativeMode { forked: true, ..mode });
                    }
                    Err(Ok(CannotFork(why))) => Some(why),
                    _ => Some("a forked trial did not do what a cold one did".into()),
                }
            }
            _ => None,
        };
        (self.agent(is_virtual, Start::Cold), NativeMode { why_cold, ..mode })
    }
}
