//! A README badge. It holds only numbers and fixed words, so nothing in it needs escaping.

use bulwark_fix::FixResult;

use crate::format;

const LABEL: &str = "bulwark";
/// The width of a character in pixels, enough for a digit in 11px Verdana.
const CHARACTER_WIDTH: usize = 7;
const PADDING: usize = 12;

pub fn svg(result: &FixResult) -> String {
    let (value, colour) = match result.proven {
        true => (format!("proven at {}", format::exact_percent(result.slo)), "#1a7f37"),
        false => (format!("not proven, {} resilient", format::resilience(&result.after)), "#cf222e"),
    };
    let [left, right] = [LABEL, &value].map(|text| text.len() * CHARACTER_WIDTH + PADDING);
    let (width, label_x, value_x) = (left + right, left / 2, left + right / 2);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="20" role="img" aria-label="{LABEL}: {value}">
  <clipPath id="corners"><rect width="{width}" height="20" rx="3"/></clipPath>
  <g clip-path="url(#corners)">
    <rect width="{left}" height="20" fill="#24292f"/>
    <rect x="{left}" width="{right}" height="20" fill="{colour}"/>
  </g>
  <g fill="#fff" font-family="Verdana,DejaVu Sans,sans-serif" font-size="11" text-anchor="middle">
    <text x="{label_x}" y="14">{LABEL}</text>
    <text x="{value_x}" y="14">{value}</text>
  </g>
</svg>
"##
    )
}
