//! A fixer that combines several others, so that their proposals are judged side by side.

use super::{Brief, Entry, Fixer, PlaybookFixer};

pub struct Lineup<'a> {
    pub entrants: Vec<Box<dyn Fixer + 'a>>,
    /// The fallback, which is asked once no other fixer has a proposal for the fault.
    pub reserve: PlaybookFixer,
}

impl Fixer for Lineup<'_> {
    fn propose(&mut self, brief: Brief) -> Vec<Entry> {
        let entries: Vec<_> = self.entrants.iter_mut().flat_map(|entrant| entrant.propose(brief)).collect();
        if entries.is_empty() { self.reserve.propose(brief) } else { entries }
    }
}
