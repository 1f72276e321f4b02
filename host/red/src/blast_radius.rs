//! The blast radius of a weak link: the source lines and the tasks that depend on its endpoint.

use std::collections::BTreeSet;

use bulwark_runner::Scorecard;
use bulwark_runner::locate::{COMMENT_STARTS, call_score};
use itertools::Itertools;
use serde::Serialize;

use crate::Red;

const LINES_LISTED: usize = 50;
const DEFINING_WORDS: [&str; 5] = ["def", "fn", "func", "function", "fun"];

#[derive(Debug, Clone, Serialize)]
pub struct BlastRadius {
    pub endpoint: String,
    /// The lines that call it, as `file:line`.
    pub call_sites: Vec<String>,
    /// The lines that call the functions that contain the call sites.
    pub callers: Vec<String>,
    /// How many of the `of_trials` studied clean trials call the endpoint.
    pub trials: u64,
    pub of_trials: u64,
    pub tasks: Vec<String>,
}

fn is_identifier_char(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Returns the name of the function whose definition starts on this line.
fn defined_function(line: &str) -> Option<&str> {
    let words: Vec<_> = line.split(['(', '<']).next()?.split_whitespace().collect();
    let name = match words[..] {
        [.., word, name] if DEFINING_WORDS.contains(&word) => name,
        [.., "const", name, "="] | [.., "const", name, "=", "async"] if line.contains("=>") => name,
        _ => return None,
    };
    name.chars().all(is_identifier_char).then_some(name)
}

/// Returns the name of the function that contains the last of these lines.
fn enclosing_function<'a>(lines: &[&'a str]) -> Option<&'a str> {
    let mut depth = usize::MAX;
    // A line that closes a long signature is as deep as the one that opened it.
    let is_code = |line: &&&str| !line.trim().is_empty() && !line.trim_start().starts_with(')');
    for line in lines.iter().rev().filter(is_code) {
        let indent = line.len() - line.trim_start().len();
        if indent < depth
            && let Some(name) = defined_function(line)
        {
            return Some(name);
        }
        depth = depth.min(indent);
    }
    None
}

fn calls_function(line: &str, function: &str) -> bool {
    let is_code = !COMMENT_STARTS.iter().any(|start| line.trim_start().starts_with(start));
    let is_whole = |(at, _)| !line[..at].ends_with(is_identifier_char);
    is_code
        && defined_function(line) != Some(function)
        && line.match_indices(&format!("{function}(")).any(is_whole)
}

impl Red<'_> {
    /// Returns the blast radius of each endpoint that has a weak link in the scorecard.
    pub fn blast_radius(&self, scorecard: &Scorecard) -> Vec<BlastRadius> {
        let links = scorecard.scores().flat_map(|score| &score.weak_links);
        let weak: BTreeSet<_> = links.filter_map(|found| found.link.endpoint.as_ref()).collect();
        let indexes = self.runner.target.endpoints.iter().positions(|endpoint| weak.contains(&endpoint.name));
        indexes.map(|index| self.radius_of(index)).collect()
    }

    fn radius_of(&self, index: usize) -> BlastRadius {
        let endpoints = &self.runner.target.endpoints;
        let is_site = |line: &str| {
            let own = call_score(&endpoints[index].route, line);
            own.is_some() && endpoints.iter().all(|other| call_score(&other.route, line) <= own)
        };
        let (mut call_sites, mut functions) = (Vec::new(), BTreeSet::new());
        for (file, text) in self.locator.sources() {
            let lines: Vec<_> = text.lines().collect();
            for number in (1..=lines.len()).filter(|number| is_site(lines[number - 1])) {
                call_sites.push(format!("{file}:{number}"));
                functions.extend(enclosing_function(&lines[..number]));
            }
        }
        call_sites.truncate(LINES_LISTED);
        let is_caller = |line: &str| functions.iter().any(|name| calls_function(line, name));
        let callers = self.locator.lines().filter(|(.., line)| is_caller(line)).take(LINES_LISTED);
        let callers = callers.map(|(file, number, _)| format!("{file}:{number}")).collect();
        let usage = self.profile.usage.get(&index).cloned().unwrap_or_default();
        let (endpoint, of_trials) = (endpoints[index].name.clone(), self.profile.trials);
        BlastRadius { endpoint, call_sites, callers, trials: usage.trials, of_trials, tasks: usage.tasks }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_function_around_a_line() {
        let around = |source: &'static str| enclosing_function(&source.lines().collect::<Vec<_>>());
        assert_eq!(
            around("def pay(\n  id,\n):\n  def inner():\n    pass\n\n  if id:\n    post()"),
            Some("pay")
        );
        assert_eq!(around("pub async fn pay<T>(id: T) {\n    post()"), Some("pay"));
        assert_eq!(around("export const pay = async (id) => {\n  post()"), Some("pay"));
        assert_eq!(around("def pay():\n  pass\npost()"), None);
    }

    #[test]
    fn tells_a_call_from_its_lookalikes() {
        let lines = ["x = self.pay(1)", "def pay(id):", "repay(1)", "# pay(1)"];
        assert_eq!(lines.map(|line| calls_function(line, "pay")), [true, false, false, false]);
    }
}
