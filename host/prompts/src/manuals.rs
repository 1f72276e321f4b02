//! The manuals that teach a model each of Bulwark's languages. Each follows a prompt's instructions.

pub const FAULTS_MANUAL: &str = concat!("\n\n", include_str!("../manuals/faults.md"), "\n");
pub const FIXES_MANUAL: &str = concat!("\n\n", include_str!("../manuals/fixes.md"), "\n");
pub const CHECKS_MANUAL: &str = concat!("\n\n", include_str!("../manuals/checks.md"), "\n");

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the names in the first column of the page's table that has this heading.
    fn names_in_table<'a>(page: &'a str, heading: &str) -> Vec<&'a str> {
        let rows = page.lines().skip_while(|line| !line.starts_with(heading)).skip(2);
        let cells = rows.map_while(|row| row.strip_prefix('|')?.split('|').next());
        cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect()
    }

    #[test]
    fn each_manual_names_all_that_the_docs_do() {
        for (manual, page, heading) in [
            (FAULTS_MANUAL, include_str!("../../../docs/reference/faults.md"), "| `do` |"),
            (FIXES_MANUAL, include_str!("../../../docs/reference/fixes.md"), "| `use` |"),
            (CHECKS_MANUAL, include_str!("../../../docs/reference/rules.md"), "| Variable |"),
        ] {
            let (documented, taught) = (names_in_table(page, heading), names_in_table(manual, heading));
            assert!(documented.len() > 10, "the docs have no table with {heading}");
            for name in documented {
                assert!(taught.contains(&name), "add `{name}` to its manual in host/prompts/manuals");
            }
        }
    }
}
