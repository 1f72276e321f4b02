//! Checks that apply to values in several of the manifest's tables.

use bulwark_common::InputError;
use bulwark_common::files::normalise;
use bulwark_common::limits::{MAX_LATENCY_MS, MAX_NAME_CHARS};
use bulwark_common::source::Origin;
use bulwark_common::text::one_line;

pub type InputResult<T> = Result<T, InputError>;

/// Returns an error at `origin` unless `holds`.
pub fn require(holds: bool, origin: &Origin, message: impl ToString) -> InputResult<()> {
    if holds { Ok(()) } else { Err(origin.error(message)) }
}

pub fn check_name(name: &str, origin: &Origin) -> InputResult<()> {
    let length_fits = (1..=MAX_NAME_CHARS).contains(&name.chars().count());
    let message =
        format!("a name is one line of 1 to {MAX_NAME_CHARS} characters, and does not start with `-`");
    require(length_fits && !name.starts_with('-') && one_line(name) == name, origin, message)
}

/// Returns `path` in its normal form, unless it leads outside the target's folder.
pub fn check_inside_path(path: &str, origin: &Origin) -> InputResult<String> {
    let error = || origin.error(format!("`{path}` leads outside the target's folder"));
    normalise(path).ok_or_else(|| error().hint("give a relative path with no `..`"))
}

pub fn check_env_name(name: &str, origin: &Origin) -> InputResult<()> {
    let is_valid = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    require(is_valid, origin, format!("{name:?} is not the name of an environment variable"))
}

/// Returns a header's name in lower case.
pub fn check_header(name: Option<String>, example: &str, origin: &Origin) -> InputResult<Option<String>> {
    let is_valid = name.as_ref().is_none_or(|name| name.parse::<http::HeaderName>().is_ok());
    require(is_valid, origin, format!("expected the name of a header, such as \"{example}\""))?;
    Ok(name.map(|name| name.to_ascii_lowercase()))
}

pub fn check_wait(wait_ms: u64, origin: &Origin) -> InputResult<()> {
    require(wait_ms <= MAX_LATENCY_MS, origin, format!("a wait is at most {MAX_LATENCY_MS} ms"))
}

/// Refuses the first of a table's `keys` that is not `known`.
pub fn check_keys<'a>(
    mut keys: impl Iterator<Item = &'a String>,
    known: &[&str],
    origin: &Origin,
) -> InputResult<()> {
    let Some(key) = keys.find(|key| !known.contains(&key.as_str())) else { return Ok(()) };
    Err(origin.key(key).error(format!("unknown field `{key}`")).suggest(key, known))
}

/// Runs `check` on each item of a list, passing the item's location in the file.
pub fn check_each<T, U>(
    items: Vec<T>,
    origin: &Origin,
    mut check: impl FnMut(T, Origin) -> InputResult<U>,
) -> InputResult<Vec<U>> {
    items.into_iter().enumerate().map(|(index, item)| check(item, origin.key(index))).collect()
}

#[cfg(test)]
mod tests {
    use bulwark_common::source::SourceFile;

    use super::*;

    fn origin() -> Origin {
        SourceFile::new("bulwark.toml", "").at("")
    }

    #[test]
    fn a_name_is_one_short_line_that_is_no_flag() {
        assert!(check_name("issue refund", &origin()).is_ok());
        for name in ["", "-x", "a\nb", &"x".repeat(MAX_NAME_CHARS + 1)] {
            assert!(check_name(name, &origin()).is_err(), "{name:?}");
        }
    }

    #[test]
    fn a_path_stays_inside_the_folder() {
        assert_eq!(check_inside_path("./a/b", &origin()).unwrap(), "a/b");
        let error = check_inside_path("../a", &origin()).unwrap_err();
        assert_eq!(error.message, "`../a` leads outside the target's folder");
    }

    #[test]
    fn a_header_is_named_in_lower_case() {
        let header = |name: &str| check_header(Some(name.into()), "api-key", &origin());
        assert_eq!(header("X-Key").unwrap().as_deref(), Some("x-key"));
        assert_eq!(
            header("X Key").unwrap_err().message,
            "expected the name of a header, such as \"api-key\""
        );
    }

    #[test]
    fn an_unknown_key_gets_the_nearest_known_one() {
        let error = check_keys(["heders".to_owned()].iter(), &["route", "headers"], &origin()).unwrap_err();
        assert_eq!(error.hint.as_deref(), Some("did you mean `headers`?"));
    }
}
