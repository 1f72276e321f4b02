//! Runs one build, by the method that its `[[builds]]` table names.

use std::path::Path;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::atomic::WriteOptions;
use bulwark_core::build_spec::{BuildMethod, BuildSpec, Kind, Language};

use crate::job::{BuildJob, BuildOutput, real_path};
use crate::{BuildRequirement, ComponentBuilder, command, python, rust, stamp, typescript};

impl ComponentBuilder {
    /// Builds one component of the target in `folder`, and returns warnings. On an error the old file stays.
    pub fn build(&self, folder: &Path, spec: &BuildSpec, kind: Kind) -> Result<Vec<String>> {
        check_sources(folder, spec)?;
        let job = BuildJob::new(self, folder, kind)?;
        let (key, built) = match &spec.method {
            BuildMethod::Sdk { language, from } => ("from", build_with_sdk(&job, *language, from)),
            BuildMethod::Command { command, env, sources } => {
                ("command", command::build(&job, command, env, sources))
            }
        };
        let mut built = built.map_err(|error| match error.downcast::<InputError>() {
            Ok(error) => spec.origin.key(key).locate(error).into(),
            Err(error) => error,
        })?;
        stamp::append_stamp(&job, spec, &mut built)?;
        let written = WriteOptions::default().write_below(folder, &spec.component, built.bytes);
        let path = folder.join(&spec.component);
        written.map_err(|error| InputError::new(format!("cannot write {}: {error}", path.display())))?;
        Ok(built.warnings)
    }

    /// Lists what a build in this language requires, and whether this machine has each.
    pub fn requirements(&self, language: Language, folder: &Path) -> Vec<BuildRequirement> {
        match language {
            Language::Rust => vec![rust::requirement(self, folder)],
            Language::TypeScript => typescript::requirements().into(),
            Language::Python => vec![python::requirement()],
        }
    }
}

fn build_with_sdk(job: &BuildJob, language: Language, from: &str) -> Result<BuildOutput> {
    let entry = real_path(&job.folder.join(from));
    let entry = entry.map_err(|error| InputError::new(format!("cannot read {from}: {error}")))?;
    match language {
        Language::Rust => rust::build(job, &entry),
        Language::TypeScript => typescript::build(job, &entry),
        Language::Python => python::build(job, &entry),
    }
}

/// Returns an error if the build names a source that does not exist.
pub fn check_sources(folder: &Path, spec: &BuildSpec) -> Result<(), InputError> {
    let (key, sources) = match &spec.method {
        BuildMethod::Sdk { from, .. } => ("from", std::slice::from_ref(from)),
        BuildMethod::Command { sources, .. } => ("sources", &sources[..]),
    };
    let missing = sources.iter().find(|source| !folder.join(source).exists());
    missing.map_or(Ok(()), |source| Err(spec.origin.key(key).error(format!("{source} does not exist"))))
}
