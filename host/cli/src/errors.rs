//! Prints an error, with the line of the file that it is about.

use std::io::Write;

use bulwark_core::InputError;
use bulwark_core::error::Place;
use bulwark_core::text::{clip, one_line};
use console::style;
use miette::{GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, Report, ThemeStyles};

const MESSAGE_CHARS: usize = 2_000;
/// A longer stretch, such as a minified line, is not worth showing.
const SNIPPET_BYTES: usize = 2_000;

pub fn report(error: &anyhow::Error) {
    let message = clip(&one_line(&format!("{error:#}")), MESSAGE_CHARS);
    let mut out = format!("{} {message}\n", style("error:").for_stderr().red().bold());
    if let Some(input) = error.downcast_ref::<InputError>() {
        out.extend(input.place.as_ref().and_then(snippet));
        out.extend(input.hint.iter().map(|hint| {
            format!(
                "{} {}\n",
                style("hint:").for_stderr().cyan().bold(),
                clip(&one_line(hint), MESSAGE_CHARS)
            )
        }));
    }
    let _ = std::io::stderr().write_all(out.as_bytes());
}

fn snippet(Place { source, span }: &Place) -> Option<String> {
    let text = &source.text;
    let (start, end) = (
        text.get(..span.start)?.rfind('\n').unwrap_or(0),
        span.end + text.get(span.end..)?.find('\n').unwrap_or(text.len() - span.end),
    );
    if span.end == 0
        || end - start > SNIPPET_BYTES
        || text[start..end].contains(|found: char| found.is_control() && !found.is_whitespace())
    {
        return None;
    }
    let report = Report::new(MietteDiagnostic::new("").with_label(LabeledSpan::underline(span.clone())))
        .with_source_code(text.clone());
    let styles = if console::colors_enabled_stderr() { ThemeStyles::ansi() } else { ThemeStyles::none() };
    let handler = GraphicalReportHandler::new_themed(GraphicalTheme { styles, ..GraphicalTheme::unicode() })
        .with_context_lines(0);
    let mut rendered = String::new();
    handler.render_report(&mut rendered, report.as_ref()).ok()?;
    // The first line would repeat the message.
    Some(rendered.split_once('\n')?.1.into())
}
