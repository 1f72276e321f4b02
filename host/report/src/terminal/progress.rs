//! Shows a run's events as they come.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, Once};

use bulwark_common::text::{clip, count, one_line};
use bulwark_fix::{Attempt, FixEvent};
use bulwark_runner::event::RunEvent;
use console::style;
use indicatif::{ProgressBar, ProgressStyle};

use super::{heading, print, scorecard, tick_or_cross, warn};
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
        self.bar.suspend(|| super::note(message));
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
            RunEvent::Baseline(score) if score.failed() > 0 => self.bar.suspend(|| {
                let why = score.failures[0].cause.as_ref().unwrap_or(&score.failures[0].rules[0]);
                warn(&format!(
                    "the baseline already fails, in {} of {} clean trials: {why}",
                    score.failed(),
                    score.trials
                ));
            }),
            RunEvent::Baseline(_) | RunEvent::Row { .. } => {}
            RunEvent::AskingModel { model } => self.bar.set_message(format!("asking {model}")),
            RunEvent::Recovered { what } => self.bar.suspend(|| warn(what)),
            RunEvent::Attacked(card) => self
                .commands
                .iter()
                .for_each(|commands| self.bar.suspend(|| print(&scorecard(card, commands)))),
        }
    }

    pub fn show_fix(&self, event: &FixEvent) {
        match *event {
            FixEvent::Judged(attempt) => self.print_under_fault(&attempt.fault, &attempt_lines(attempt)),
            FixEvent::Covered { fault } => self.print_under_fault(
                fault,
                &format!("    {} the fixes so far hold against it\n", tick_or_cross(true)),
            ),
            FixEvent::Outlasted(outlasted) => {
                let (failed, trials, fixes) =
                    (outlasted.failed, outlasted.trials, outlasted.fixes.join("; "));
                let detail = style(format!("{failed} of {trials} failures remain with: {fixes}")).dim();
                self.print_under_fault(
                    &outlasted.fault,
                    &format!(
                        "    {} the fixes so far do not hold against it\n      {detail}\n",
                        tick_or_cross(false)
                    ),
                )
            }
            FixEvent::Reopened { fault } => self.print_under_fault(
                fault,
                &format!("    {} it failed again, and is reopened\n", tick_or_cross(false)),
            ),
            FixEvent::GaveUp { fault } => self
                .print_under_fault(fault, &format!("    {} Blue has no ideas left\n", tick_or_cross(false))),
            FixEvent::LastRun { number, trials, held } => {
                let (trials, result) = (count(trials, "trial"), if held { "held" } else { "are not proven" });
                self.print_fix_progress(
                    &format!(
                        "\n  {} The fixes {result} on unused seeds: {trials} per fault (last run {number})\n",
                        tick_or_cross(held)
                    ),
                    "",
                );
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
        let previous = self.last_fault.lock().map(|topic| topic.clone()).unwrap_or_default();
        let title = if previous == fault { String::new() } else { format!("\n  {}\n", style(fault).bold()) };
        self.print_fix_progress(&(title + text), fault);
    }

    fn print_fix_progress(&self, text: &str, topic: &str) {
        self.last_fault.lock().iter_mut().for_each(|current| topic.clone_into(current));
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
    let reasons = attempt
        .reasons
        .iter()
        .take(if attempt.accepted { 1 } else { usize::MAX })
        .map(|reason| style(clip(&one_line(reason), LINE_CHARS)).dim());
    let flags = attempt.flags.iter().map(|flag| style(format!("Flagged: {flag}")).yellow());
    let details: String = reasons.chain(flags).map(|line| format!("      {line}\n")).collect();
    let by = if attempt.fixer == "playbook" || attempt.fix.starts_with(&attempt.fixer) {
        String::new()
    } else {
        format!(" ({})", one_line(&attempt.fixer))
    };
    format!("    {} {verdict} {}{by}\n{details}", tick_or_cross(attempt.accepted), attempt.fix)
}
