//! Shows a run's events as they come.

use std::io::Write;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

use bulwark_common::text::{count, excerpt, one_line};
use bulwark_fix::{Attempt, FixEvent, SurvivingFault};
use bulwark_runner::RunEvent;
use console::style;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use super::output::{note, print, status, warn};
use super::parts::{heading, tick_or_cross};
use super::scorecard::scorecard;
use crate::command::SuggestedCommands;
use crate::page::LINE_CHARS;

const LOG_PERIOD_SECONDS: u64 = 20;

pub struct TerminalProgress {
    /// The progress bar, which is drawn only if stderr is a terminal.
    bar: ProgressBar,
    /// Builds the commands shown with results. `None` when stdout is reserved for JSON.
    commands: Option<SuggestedCommands>,
    logged_period: AtomicU64,
    fix_heading: Once,
    /// The fault that the last line was about.
    last_fault: Mutex<String>,
}

impl TerminalProgress {
    pub fn new(commands: Option<SuggestedCommands>) -> Self {
        let bar_style = ProgressStyle::with_template("  {bar:24.cyan/dim} {pos:>6}/{len:<6} {wide_msg}")
            .expect("a valid template");
        let bar = ProgressBar::no_length()
            .with_style(bar_style.progress_chars("━╸─"))
            .with_message("compiling components");
        bar.tick();
        Self {
            bar,
            commands,
            logged_period: AtomicU64::new(0),
            fix_heading: Once::new(),
            last_fault: Mutex::default(),
        }
    }

    pub fn note(&self, message: &str) {
        self.bar.suspend(|| note(message));
    }

    pub fn status(&self, message: &str) {
        self.bar.suspend(|| status(message));
    }

    pub fn finish(&self) {
        self.bar.finish_and_clear();
    }

    pub fn show(&self, event: RunEvent) {
        match event {
            RunEvent::Batch { purpose, fault, trials } => {
                self.bar.update(|state| {
                    state.set_pos(0);
                    state.set_len(trials);
                });
                self.bar.set_message(format!("{purpose}: {}", fault.unwrap_or("clean trials")));
            }
            RunEvent::Trial { .. } => {
                self.bar.inc(1);
                self.log_progress();
            }
            RunEvent::Baseline(score) if score.failed() > 0 && score.start_error().is_none() => {
                let why = score.failures[0].cause.as_ref().unwrap_or(&score.failures[0].rules[0]);
                let trials = format!("{} of {} clean trials", score.failed(), score.trials);
                self.bar.suspend(|| warn(&format!("the baseline already fails, in {trials}: {why}")));
            }
            RunEvent::Baseline(_) | RunEvent::Row { .. } => {}
            RunEvent::AskingModel { model } => self.bar.set_message(format!("asking {model}")),
            RunEvent::Recovered { what } => self.bar.suspend(|| warn(what)),
            RunEvent::Attacked(card) => {
                if let Some(commands) = &self.commands {
                    self.bar.suspend(|| print(&scorecard(card, commands)));
                }
            }
        }
    }

    pub fn show_fix(&self, event: &FixEvent) {
        let line = |fault, is_good, text: &str| {
            self.print_under_fault(fault, &format!("    {} {text}\n", tick_or_cross(is_good)));
        };
        match *event {
            FixEvent::Judged(attempt) => {
                line(attempt.fault.as_str(), attempt.accepted, &attempt_lines(attempt))
            }
            FixEvent::Covered { fault } => line(fault, true, "the fixes so far hold against it"),
            FixEvent::Outlasted(SurvivingFault { fault, failed, trials, fixes }) => {
                let detail =
                    style(format!("{failed} of {trials} failures remain with: {}", fixes.join("; ")));
                line(
                    fault,
                    false,
                    &format!("the fixes so far do not hold against it\n      {}", detail.dim()),
                );
            }
            FixEvent::Reopened { fault } => {
                line(fault, false, "it fails with the fixes so far, and needs one more")
            }
            FixEvent::GaveUp { fault } => line(fault, false, "Blue has no ideas left"),
            FixEvent::LastRun { number, trials, held } => {
                let (trials, result) = (count(trials, "trial"), if held { "held" } else { "did not hold" });
                let text = format!("Last run {number} {result} on unused seeds: {trials} per fault");
                // With no attempt before it, there is no work of Blue's to head.
                if self.commands.is_some() {
                    self.fix_heading.call_once(|| self.bar.suspend(|| print(&heading("Proof"))));
                }
                self.last_fault.lock().clear();
                self.print_fix_progress(&format!("\n  {} {text}\n", tick_or_cross(held)));
            }
        }
    }

    /// Prints progress periodically when there is no terminal, to show that a long run is still alive.
    fn log_progress(&self) {
        let period = self.bar.elapsed().as_secs() / LOG_PERIOD_SECONDS;
        if self.bar.is_hidden() && self.logged_period.fetch_max(period, Ordering::Relaxed) < period {
            let (done, total) = (self.bar.position(), self.bar.length().unwrap_or_default());
            let _ = writeln!(std::io::stderr(), "  {} ({done}/{total})", self.bar.message());
        }
    }

    /// Prints text under a fault's name, repeating the name only when the fault changes.
    fn print_under_fault(&self, fault: &str, text: &str) {
        let previous = std::mem::replace(&mut *self.last_fault.lock(), fault.into());
        let title = if previous == fault { String::new() } else { format!("\n  {}\n", style(fault).bold()) };
        self.print_fix_progress(&(title + text));
    }

    fn print_fix_progress(&self, text: &str) {
        if self.commands.is_some() {
            self.bar.suspend(|| {
                self.fix_heading.call_once(|| print(&heading("Fix: Blue proposes, the Judge decides")));
                print(text);
            });
        }
    }
}

fn attempt_lines(attempt: &Attempt) -> String {
    let verdict = if attempt.accepted { style("accepted").green().bold() } else { style("rejected").red() };
    let mut out = format!("{verdict} {}", attempt.fix);
    if attempt.fixer != "playbook" && !attempt.fix.starts_with(&attempt.fixer) {
        out += &format!(" ({})", one_line(&attempt.fixer));
    }
    let reasons = attempt.reasons.iter().take(if attempt.accepted { 1 } else { usize::MAX });
    let reasons = reasons.map(|reason| style(excerpt(reason, LINE_CHARS)).dim());
    let flags = attempt.flags.iter().map(|flag| style(format!("Flagged: {flag}")).yellow());
    out.extend(reasons.chain(flags).map(|line| format!("\n      {line}")));
    out
}
