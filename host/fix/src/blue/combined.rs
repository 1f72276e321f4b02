//! A fixer that combines several others, so that their proposals are judged side by side.

use super::fixer::{FixRequest, Fixer, Submission};
use super::ideas::PlaybookFixer;

pub struct CombinedFixer<'a> {
    pub fixers: Vec<Box<dyn Fixer + 'a>>,
    /// The fallback, which is asked once no other fixer has a proposal for the fault.
    pub fallback: PlaybookFixer,
}

impl Fixer for CombinedFixer<'_> {
    fn propose(&mut self, request: FixRequest) -> Vec<Submission> {
        let entries: Vec<_> = self.fixers.iter_mut().flat_map(|fixer| fixer.propose(request)).collect();
        if entries.is_empty() { self.fallback.propose(request) } else { entries }
    }
}
