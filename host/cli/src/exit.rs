//! The exit codes, and how an error is printed.

use bulwark_common::InputError;
use bulwark_common::error::SourceSpan;
use bulwark_common::text::excerpt;
use bulwark_report::terminal;
use console::style;
use miette::{GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, Report, ThemeStyles};

const HELD: u8 = 0;
const BROKE: u8 = 1;
const BAD_INPUT: u8 = 2;
pub const OWN_FAILURE: u8 = 3;

const MESSAGE_CHARS: usize = 2_000;
/// A longer stretch, such as a minified line, is not worth showing.
const SNIPPET_BYTES: usize = 2_000;

pub fn of_verdict(held: bool) -> u8 {
    if held { HELD } else { BROKE }
}

/// Prints an error, with its hint and the line of the file that it is about. Returns its exit code.
pub fn report_error(error: &anyhow::Error) -> u8 {
    let message = excerpt(&format!("{error:#}"), MESSAGE_CHARS);
    let mut out = format!("{} {message}\n", style("error:").for_stderr().red().bold());
    if let Some(input) = error.downcast_ref::<InputError>() {
        out += &input.location.as_ref().and_then(snippet).unwrap_or_default();
        if let Some(hint) = &input.hint {
            out +=
                &format!("{} {}\n", style("hint:").for_stderr().cyan().bold(), excerpt(hint, MESSAGE_CHARS));
        }
    }
    terminal::print_stderr(&out);
    if error.is::<InputError>() { BAD_INPUT } else { OWN_FAILURE }
}

fn snippet(SourceSpan { source, span }: &SourceSpan) -> Option<String> {
    let text = &source.text;
    let lines_before = text.get(..span.start)?.split('\n').rev().take(2);
    let shown =
        lines_before.chain([text.get(span.clone())?]).chain(text.get(span.end..)?.split('\n').take(2));
    let shown: String = shown.collect();
    let is_hidden = |found: char| found.is_control() && !found.is_whitespace();
    if span.end == 0 || shown.len() > SNIPPET_BYTES || shown.contains(is_hidden) {
        return None;
    }
    let report = Report::new(MietteDiagnostic::new("").with_label(LabeledSpan::underline(span.clone())))
        .with_source_code(text.clone());
    let styles = if console::colors_enabled_stderr() { ThemeStyles::ansi() } else { ThemeStyles::none() };
    let handler = GraphicalReportHandler::new_themed(GraphicalTheme { styles, ..GraphicalTheme::unicode() });
    let mut rendered = String::new();
    handler.render_report(&mut rendered, report.as_ref()).ok()?;
    // The first line would repeat the message.
    Some(rendered.split_once('\n')?.1.into())
}
