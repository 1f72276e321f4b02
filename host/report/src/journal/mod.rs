//! A run's events as data: streamed to the dashboard as they come, and kept in `journal.json`.

mod saved_trials;

use std::sync::{Mutex, MutexGuard};

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_core::trace::Trace;
use bulwark_fix::FixEvent;
use bulwark_redact::hide_secrets;
use bulwark_rules::verdict::{TrialStatus, Verdict};
use bulwark_runner::event::RunEvent;
use serde_json::{Value, json};

use self::saved_trials::SavedTrials;
use crate::command::SuggestedCommands;
use crate::limits::{MAX_CELLS_PER_ROW, MAX_CELLS_PER_RUN};

/// A row's cells are streamed in about this many parts.
const PARTS_PER_ROW: usize = 50;
const PENDING: u8 = b'.';

pub struct Journal {
    state: Mutex<JournalState>,
    /// A callback that receives each event as it happens.
    feed: Option<fn(&Value)>,
}

#[derive(Default)]
struct JournalState {
    events: Vec<Value>,
    row: Option<GridRow>,
    rows: usize,
    cells: u64,
    saved_trials: SavedTrials,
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

impl Journal {
    pub fn new(feed: Option<fn(&Value)>) -> Self {
        Self { state: Mutex::default(), feed }
    }

    fn state(&self) -> MutexGuard<'_, JournalState> {
        self.state.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    fn send(&self, event: &Value) {
        self.feed.iter().for_each(|feed| feed(event));
    }

    fn send_and_save(&self, state: &mut JournalState, mut event: Value) {
        hide_secrets(&mut event);
        self.send(&event);
        state.events.push(event);
    }

    fn set_cell(&self, state: &mut JournalState, number: u64, cell: u8) {
        let Some(row) = &mut state.row else { return };
        let Some(slot) = row.cells.get_mut(number.wrapping_sub(row.first) as usize) else { return };
        *slot = cell;
        row.done += row.cells[row.done..].iter().take_while(|cell| **cell != PENDING).count();
        let part = |from: usize| json!({"type": "cells", "row": state.rows - 1, "from": from, "cells": String::from_utf8_lossy(&row.cells[from..row.done])});
        let is_whole = row.done == row.cells.len();
        if is_whole {
            state.events.push(part(0));
        }
        if self.feed.is_some() && (is_whole || row.done - row.sent > row.cells.len() / PARTS_PER_ROW) {
            self.send(&part(row.sent));
            row.sent = row.done;
        }
        state.row.take_if(|_| is_whole);
    }

    pub fn observe(&self, event: &RunEvent) {
        let state = &mut *self.state();
        let entry = match *event {
            RunEvent::Batch { purpose, fault, trials } => {
                state.saved_trials.begin(purpose, fault);
                return self
                    .send(&json!({"type": "batch", "purpose": purpose, "fault": fault, "trials": trials}));
            }
            RunEvent::Row { stage, fault, trials, first } => {
                let shown = trials.trials.count.min(MAX_CELLS_PER_ROW).min(MAX_CELLS_PER_RUN - state.cells);
                state.row = Some(GridRow { first, cells: vec![PENDING; shown as usize], done: 0, sent: 0 });
                (state.rows, state.cells) = (state.rows + 1, state.cells + shown);
                state.saved_trials.begin_row(stage, first);
                json!({"type": "row", "row": state.rows - 1, "stage": stage, "fault": fault, "trials": trials, "shown": shown})
            }
            RunEvent::Trial { number, seed, target, trace, verdict } => {
                state.saved_trials.save_if_wanted(number, seed, target, trace, verdict);
                return self.set_cell(state, number, cell(trace, verdict));
            }
            RunEvent::Baseline(_) => return,
            // Streamed but not saved, since the run's own files hold the scorecard.
            RunEvent::Attacked(scorecard) => {
                return self.feed.iter().for_each(|feed| {
                    let mut event = json!({"type": "attacked", "scorecard": scorecard});
                    hide_secrets(&mut event);
                    feed(&event);
                });
            }
            RunEvent::AskingModel { model } => return self.send(&json!({"type": "asking", "model": model})),
            RunEvent::Recovered { what } => json!({"type": "recovered", "what": what}),
        };
        self.send_and_save(state, entry);
    }

    pub fn observe_fix(&self, event: &FixEvent) {
        let entry = match *event {
            FixEvent::Judged(attempt) => {
                json!({"type": "judged", "fault": attempt.fault, "attempt": attempt})
            }
            FixEvent::Covered { fault } => json!({"type": "covered", "fault": fault}),
            FixEvent::Outlasted(outlasted) => {
                json!({"type": "outlasted", "fault": outlasted.fault, "failed": outlasted.failed, "trials": outlasted.trials})
            }
            FixEvent::Reopened { fault } => json!({"type": "reopened", "fault": fault}),
            FixEvent::GaveUp { fault } => json!({"type": "gave-up", "fault": fault}),
            FixEvent::LastRun { number, trials, held } => {
                json!({"type": "last-run", "number": number, "trials": trials, "held": held})
            }
        };
        self.send_and_save(&mut self.state(), entry);
    }

    /// Renders the contents of [`JOURNAL`]. `commands` builds the replay commands for a given fault.
    pub fn to_file(&self, commands: &dyn Fn(Option<&str>) -> SuggestedCommands, run: &str) -> Result<String> {
        let state = self.state();
        let trials = state.saved_trials.views(commands, run)?;
        Ok(json!({"schema": SCHEMA, "events": state.events, "trials": trials}).to_string() + "\n")
    }
}
