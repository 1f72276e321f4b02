//! Chooses what a model is shown of the project.

use bulwark_llm::ModelPrompt;
use itertools::Itertools;

use crate::audit::Audit;
use crate::compiled::Contract;
use crate::limits::SOURCE_BYTES_AT_ONCE;
use crate::scope::Origin;

impl Audit<'_> {
    /// Starts a prompt with all that the owners wrote for the audit.
    pub fn prompt(&self, instructions: &str) -> ModelPrompt {
        let prompt = ModelPrompt::new(instructions).with("context from the owners", self.options.context);
        let prompt =
            self.project.documents.iter().fold(prompt, |prompt, (label, text)| prompt.with(label, text));
        let numbered =
            self.project.properties.iter().zip(1..).map(|(says, number)| format!("{number}. {says}"));
        prompt.with("numbered properties", numbered.format("\n").to_string())
    }

    /// Lists the files in scope. Those of the `first` contracts and their bases lead, and then the core contracts'.
    pub fn files_in_scope(&self, first: &[&Contract]) -> Vec<&str> {
        let rank = |contract: &&Contract| {
            let is_first = first.iter().any(|wanted| wanted.bases.contains(&contract.name));
            (!is_first, !self.project.settings.core.contains(&contract.name), contract.file.clone())
        };
        self.compiled.in_scope().sorted_by_key(rank).map(|contract| contract.file.as_str()).unique().collect()
    }

    /// Splits files into parts that each fit a prompt. A file that is larger than a part has one to itself.
    pub fn in_parts<'f>(&self, files: &[&'f str]) -> Vec<Vec<&'f str>> {
        let (mut parts, mut bytes) = (vec![Vec::new()], 0);
        for file in files {
            let size = self.compiled.source(file).len();
            if bytes > 0 && bytes + size > SOURCE_BYTES_AT_ONCE {
                parts.push(Vec::new());
                bytes = 0;
            }
            bytes += size;
            parts.last_mut().expect("there is always a part").push(*file);
        }
        parts
    }

    pub fn with_files(&self, prompt: ModelPrompt, files: &[&str]) -> ModelPrompt {
        files
            .iter()
            .fold(prompt, |prompt, file| prompt.with(&format!("source {file}"), self.compiled.source(file)))
    }

    /// Adds as much of the source as fits, starting with that of these contracts.
    pub fn with_source(&self, prompt: ModelPrompt, first: &[&Contract]) -> ModelPrompt {
        self.with_files(prompt, &self.in_parts(&self.files_in_scope(first))[0])
    }

    /// Adds the project's shortest test that has a `setUp`, which shows how its contracts are deployed.
    pub fn with_example(&self, prompt: ModelPrompt) -> ModelPrompt {
        let tests = self.compiled.contracts.iter().filter(|contract| contract.origin == Origin::Test);
        let files =
            tests.filter(|test| test.selectors.contains_key("setUp()")).map(|test| test.file.as_str());
        let shortest = files.min_by_key(|file| self.compiled.source(file).len());
        self.with_files(
            prompt,
            shortest.filter(|file| self.compiled.source(file).len() < SOURCE_BYTES_AT_ONCE / 4).as_slice(),
        )
    }
}
