//! Turns a run's events into the journal's, and its trials into the cells of a grid.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_core::Target;
use bulwark_core::trace::Trace;
use bulwark_fix::FixEvent;
use bulwark_rules::verdict::{TrialStatus, Verdict};
use bulwark_runner::{AttackStage, LocatedWeakLink, RunEvent};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::saved_trials::SavedTrials;
use super::{JournalEvent, JournalFile};
use crate::command::SuggestedCommands;
use crate::limits::{MAX_CELLS_PER_ROW, MAX_CELLS_PER_RUN};
use crate::notices;
use crate::page::Page;
use crate::timeline::FinishedTrial;

/// A row's cells are streamed in about this many parts.
const PARTS_PER_ROW: usize = 50;
const PENDING: u8 = b'.';

pub struct Journal(Mutex<JournalState>);

#[derive(Default)]
struct JournalState {
    /// A callback that receives each event as it happens.
    feed: Option<fn(&Value)>,
    events: Vec<Value>,
    row: Option<GridRow>,
    rows: usize,
    cells: u64,
    saved_trials: SavedTrials,
    /// How many of the process's notices are among the events.
    notices: usize,
    next_steps: String,
    file_commands: BTreeMap<String, String>,
}

/// The row of the grid whose trials are running. Each cell is the result of one trial.
struct GridRow {
    first: u64,
    cells: Vec<u8>,
    /// How many leading cells are filled, as trials end in any order. `sent` counts those streamed so far.
    done: usize,
    sent: usize,
}

fn cell(trace: &Trace, verdict: &Verdict) -> u8 {
    match verdict.status() {
        TrialStatus::Gap => b'g',
        TrialStatus::Failed => b'f',
        TrialStatus::GaveUp => b'u',
        TrialStatus::HandedOff => b'h',
        TrialStatus::Passed if trace.fired() => b'p',
        TrialStatus::Passed => b'q',
    }
}

impl JournalState {
    fn send(&self, event: impl FnOnce() -> Value) {
        if let Some(feed) = self.feed {
            feed(&event());
        }
    }

    fn send_and_save(&mut self, event: JournalEvent) {
        let event = event.scrubbed();
        self.send(|| event.clone());
        self.events.push(event);
    }

    fn add_new_notices(&mut self) {
        for (level, text) in notices::after(self.notices) {
            self.notices += 1;
            self.send_and_save(JournalEvent::Notice { level, text: &text });
        }
    }

    fn set_cell(&mut self, number: u64, cell: u8) {
        let Some(row) = &mut self.row else { return };
        let Some(slot) = row.cells.get_mut(number.wrapping_sub(row.first) as usize) else { return };
        *slot = cell;
        row.done += row.cells[row.done..].iter().take_while(|cell| **cell != PENDING).count();
        let part = |from: usize| {
            let cells = &String::from_utf8_lossy(&row.cells[from..row.done]);
            json!(JournalEvent::Cells { row: self.rows - 1, from, cells })
        };
        let is_whole = row.done == row.cells.len();
        if let Some(feed) = self.feed
            && (is_whole || row.done - row.sent > row.cells.len() / PARTS_PER_ROW)
        {
            feed(&part(row.sent));
            row.sent = row.done;
        }
        if is_whole {
            self.events.push(part(0));
            self.row = None;
        }
    }
}

impl Journal {
    pub fn new(feed: Option<fn(&Value)>) -> Self {
        Self(Mutex::new(JournalState { feed, ..JournalState::default() }))
    }

    pub fn observe(&self, event: &RunEvent) {
        let mut state = self.0.lock();
        match *event {
            RunEvent::Batch { purpose, fault, trials } => {
                state.add_new_notices();
                state.saved_trials.begin(purpose, fault);
                state.send(|| json!(JournalEvent::Batch { purpose, fault, trials }));
            }
            RunEvent::Row { stage, fault, trials, first } => {
                let row = state.rows;
                let shown = trials.trials.count.min(MAX_CELLS_PER_ROW).min(MAX_CELLS_PER_RUN - state.cells);
                state.row = Some(GridRow { first, cells: vec![PENDING; shown as usize], done: 0, sent: 0 });
                state.rows += 1;
                state.cells += shown;
                state.saved_trials.begin_row(stage, first);
                state.send_and_save(JournalEvent::Row { row, stage, fault, trials: trials.clone(), shown });
            }
            RunEvent::Trial { number, seed, target, trace, verdict } => {
                state.saved_trials.offer(number, seed, target, trace, verdict);
                state.set_cell(number, cell(trace, verdict));
            }
            RunEvent::Baseline(_) => {}
            // Streamed but not saved, since the run's own files hold the scorecard.
            RunEvent::Attacked(scorecard) => state.send(|| JournalEvent::Attacked { scorecard }.scrubbed()),
            RunEvent::AskingModel { model } => state.send(|| json!(JournalEvent::Asking { model })),
            RunEvent::Recovered { what } => state.send_and_save(JournalEvent::Recovered { what }),
        }
    }

    pub fn observe_fix(&self, event: &FixEvent) {
        self.0.lock().send_and_save(JournalEvent::of_fix(event));
    }

    /// Whether a trial of the unchanged target is saved in full.
    pub fn has_trial(&self, fault: Option<&str>, seed: u64) -> bool {
        self.0.lock().saved_trials.has(AttackStage::Before, fault, seed)
    }

    /// Saves a trial of the unchanged target that was run again, since the run's report links to it.
    pub fn keep_trial(&self, target: &Target, trial: FinishedTrial, weak_links: &[LocatedWeakLink]) {
        self.0.lock().saved_trials.keep(target, trial, weak_links);
    }

    /// Adds to what the run's page says to do next.
    pub fn add_next_step(&self, step: &Page) {
        self.0.lock().next_steps += &(step.markdown() + "\n");
    }

    pub fn set_file_command(&self, path: &str, command: String) {
        self.0.lock().file_commands.insert(path.into(), command);
    }

    /// Renders `journal.json`. `commands` builds the replay commands for a given fault.
    pub fn to_file(&self, commands: &dyn Fn(Option<&str>) -> SuggestedCommands, run: &str) -> Result<String> {
        let mut state = self.0.lock();
        state.add_new_notices();
        let file = JournalFile {
            events: state.events.clone(),
            next_steps: state.next_steps.clone(),
            file_commands: state.file_commands.clone(),
            schema: SCHEMA,
            trials: state.saved_trials.views(commands, run),
        };
        Ok(serde_json::to_string(&file)? + "\n")
    }
}

#[cfg(test)]
mod tests {
    use bulwark_runner::{SeedSchedule, TrialSet};

    use super::*;

    #[test]
    fn a_row_is_saved_once_its_trials_have_ended_in_any_order() {
        let journal = Journal::new(None);
        let trials = &SeedSchedule::at_own_rate(TrialSet::new(42, 3), None);
        journal.observe(&RunEvent::Batch { purpose: "attack", fault: None, trials: 3 });
        journal.observe(&RunEvent::Row { stage: AttackStage::Before, fault: None, trials, first: 10 });
        for (number, cell) in [(12, b'g'), (9, b'u'), (10, b'p'), (11, b'f')] {
            journal.0.lock().set_cell(number, cell);
        }
        let expected = concat!(
            r#"{"events":[{"fault":null,"row":0,"shown":3,"stage":"before","#,
            r#""trials":{"count":3,"first_sample":null,"seed":42},"type":"row"},"#,
            r#"{"cells":"pfg","from":0,"row":0,"type":"cells"}],"schema":1,"trials":[]}"#,
            "\n"
        );
        assert_eq!(journal.to_file(&|_| SuggestedCommands::default(), "run").unwrap(), expected);
    }
}
