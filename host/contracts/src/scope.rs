//! Decides which files are audited, and which are libraries or tests.

use std::path::Path;
use std::sync::LazyLock;

use bulwark_common::text::regex;
use regex::Regex;

use crate::project::Project;
use crate::workspace::Workspace;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    /// It is audited.
    Scope,
    /// It is a library's or the project's, and is not audited.
    Dependency,
    /// It is a test, or a mock that tests use.
    Test,
}

/// Whether a file's path says that it is a mock, as `mocks/Token.sol` and `TokenMock.sol` do.
pub fn is_mock(path: &str) -> bool {
    static MOCK: LazyLock<Regex> = LazyLock::new(|| regex(r"(^|/)mocks?/|Mocks?[^a-z]"));
    MOCK.is_match(path)
}

/// Returns a file's path from the project's root. The compiler names a file behind a link by its absolute path.
pub fn shown_path(project: &Project, file: &str) -> String {
    Path::new(file).strip_prefix(&project.root).map_or(file.into(), |path| path.to_string_lossy().into())
}

pub fn origin_of(project: &Project, workspace: &Workspace, file: &str) -> Origin {
    let real = |path: &str| project.root.join(path).canonicalize().unwrap_or(project.root.join(path));
    let is_in = |folders: &[String]| folders.iter().any(|folder| real(file).starts_with(real(folder)));
    let (settings, config) = (&project.settings, &workspace.config);
    let scope = if settings.scope.is_empty() { std::slice::from_ref(&config.src) } else { &settings.scope };
    // Some projects keep their tests and their source in one folder.
    let is_among_tests = is_in(std::slice::from_ref(&config.test)) && real(&config.test) != real(&config.src);
    let is_named = settings.scope.iter().any(|path| real(path) == real(file));
    let is_mock = is_mock(&shown_path(project, file)) && !is_named;
    if is_among_tests
        || is_mock
        || file.ends_with(".t.sol")
        || file.starts_with(&workspace.generated_path(""))
    {
        Origin::Test
    } else if is_in(scope) && !is_in(&settings.exclude) {
        Origin::Scope
    } else {
        Origin::Dependency
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mock_is_known_by_a_whole_word() {
        let paths = [
            "src/mocks/A.sol",
            "src/MockToken.sol",
            "src/TokenMock.sol",
            "src/Mockingbird.sol",
            "src/hammock/A.sol",
        ];
        assert_eq!(paths.map(is_mock), [true, true, true, false, false]);
    }
}
