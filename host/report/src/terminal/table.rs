//! Aligned tables for the terminal.

use console::{Alignment, measure_text_width, pad_str, style};

/// Renders a table without its empty columns. The first column and text align left, and the rest right.
pub fn table(header: &[&str], rows: &[Vec<String>]) -> String {
    let used = |column: &usize| rows.iter().any(|row| !row[*column].is_empty());
    let header: Vec<_> = header.iter().map(|title| style(title).dim().to_string()).collect();
    let lines = || std::iter::once(&header).chain(rows);
    let width =
        |column: usize| lines().map(|line| measure_text_width(&line[column])).max().unwrap_or_default();
    let columns: Vec<_> = (0..header.len()).filter(used).map(|column| (column, width(column))).collect();
    let is_word = |cell: &String| {
        cell.is_empty()
            || console::strip_ansi_codes(cell)
                .starts_with(|first: char| first.is_alphabetic() || first == '`')
    };
    let is_left: Vec<_> =
        (0..header.len()).map(|column| column == 0 || rows.iter().all(|row| is_word(&row[column]))).collect();
    let render = |line: &Vec<String>| {
        let align = |column: usize| if is_left[column] { Alignment::Left } else { Alignment::Right };
        let cells: Vec<_> = columns
            .iter()
            .map(|(column, width)| pad_str(&line[*column], *width, align(*column), None))
            .collect();
        format!("  {}\n", cells.join("  ").trim_end())
    };
    lines().map(render).collect()
}
