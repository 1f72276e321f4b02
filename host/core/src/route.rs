//! An endpoint's route and body, and whether a request fits them.

use bulwark_common::InputError;
use bulwark_common::http::{Request, as_form};
use bulwark_redact::{Scrubber, stand_ins_in, without_marks};
use itertools::Itertools;
use percent_encoding::percent_decode_str;
use serde_json::Value;

pub type Params = Vec<(String, String)>;

/// A method and a path, such as `GET /orders/{id}`.
#[derive(Debug, Clone)]
pub struct Route {
    pub method: String,
    pub path: String,
    segments: Vec<Segment>,
    /// The path without a final `/`, if it has no parameters or escapes.
    literal: Option<String>,
    /// The index of the parameter that may span several segments, as `{+path}` does.
    pub(crate) spanning: Option<usize>,
}

#[derive(Debug, Clone)]
enum Segment {
    /// Fixed text, with its escapes decoded.
    Literal(String),
    /// A parameter with any text around it, as in `{model}:generate` or `{id}.json`.
    Param { prefix: String, name: String, suffix: String },
}

fn segments(path: &str) -> impl Iterator<Item = &str> {
    path.strip_suffix('/').unwrap_or(path).split('/').skip(1)
}

impl Route {
    pub fn parse(text: &str) -> Result<Self, InputError> {
        let refuse = |flaw: &str| Err(InputError::new(flaw));
        let Some((method, path)) = text.split_whitespace().collect_tuple() else {
            return refuse("a route is a method and a path, such as \"GET /orders/{id}\"");
        };
        if !method.bytes().all(|byte| byte.is_ascii_alphabetic()) {
            return refuse(&format!("`{method}` is not an HTTP method"));
        }
        if !path.starts_with('/') || path.contains(['?', '#']) {
            return refuse("a route's path starts with `/`, and has no host or query");
        }
        let segment = |text: &str| match text.split(['{', '}']).collect::<Vec<_>>()[..] {
            [literal] => Ok(Segment::Literal(percent_decode_str(literal).decode_utf8_lossy().into())),
            [prefix, name, suffix] if !name.is_empty() && text.contains(&format!("{{{name}}}")) => {
                let name = name.strip_prefix('+').unwrap_or(name).into();
                Ok(Segment::Param { prefix: prefix.into(), name, suffix: suffix.into() })
            }
            _ => Err(InputError::new(format!(
                "`{text}` is not valid; a part of a path may hold one `{{parameter}}`"
            ))),
        };
        if path.matches("{+").count() > 1 || path.contains("{+}") {
            return refuse("a path may hold one `{+parameter}`, which spans several of its parts");
        }
        let spanning = segments(path).position(|text| text.contains("{+"));
        let segments = segments(path).map(segment).collect::<Result<_, _>>()?;
        let literal = (!path.contains(['{', '%'])).then(|| path.strip_suffix('/').unwrap_or(path).into());
        Ok(Self { method: method.to_ascii_uppercase(), path: path.into(), segments, literal, spanning })
    }

    pub fn matches(&self, path: &str) -> Option<Params> {
        // Most requests are told apart without splitting or decoding anything.
        if let Some(literal) = self.literal.as_ref().filter(|_| !path.contains('%')) {
            return (path.strip_suffix('/').unwrap_or(path) == literal).then(Params::new);
        }
        let mut parts = segments(path);
        let mut params = Params::new();
        for (index, segment) in self.segments.iter().enumerate() {
            let mut part = percent_decode_str(parts.next()?).decode_utf8_lossy();
            if self.spanning == Some(index) {
                for more in parts.by_ref().take(segments(path).count().checked_sub(self.segments.len())?) {
                    part = format!("{part}/{}", percent_decode_str(more).decode_utf8_lossy()).into();
                }
            }
            match segment {
                Segment::Literal(literal) if *literal == part => {}
                Segment::Literal(_) => return None,
                Segment::Param { prefix, name, suffix } => {
                    let value =
                        part.strip_prefix(prefix)?.strip_suffix(suffix).filter(|value| !value.is_empty())?;
                    params.push((name.clone(), value.into()));
                }
            }
        }
        parts.next().is_none().then_some(params)
    }

    /// Whether one request could match both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let can_meet = |pair: (&Segment, &Segment)| match pair {
            (Segment::Literal(ours), Segment::Literal(theirs)) => ours == theirs,
            (Segment::Literal(literal), Segment::Param { prefix, suffix, .. })
            | (Segment::Param { prefix, suffix, .. }, Segment::Literal(literal)) => {
                literal.starts_with(prefix) && literal.ends_with(suffix)
            }
            _ => true,
        };
        // From a parameter that spans several segments onwards, the two are assumed to overlap.
        let spanning = self.spanning.into_iter().chain(other.spanning).min();
        self.method == other.method
            && (spanning.is_some() || self.segments.len() == other.segments.len())
            && self.segments.iter().zip(&other.segments).take(spanning.unwrap_or(usize::MAX)).all(can_meet)
    }

    /// Returns the route without its parameters' names. Two routes of one shape match the same requests.
    pub fn shape(&self) -> String {
        let part = |(index, segment): (usize, &Segment)| match segment {
            Segment::Literal(literal) => format!("/{literal}"),
            Segment::Param { prefix, suffix, .. } if self.spanning == Some(index) => {
                format!("/{prefix}{{+}}{suffix}")
            }
            Segment::Param { prefix, suffix, .. } => format!("/{prefix}{{}}{suffix}"),
        };
        format!("{} {}", self.method, self.segments.iter().enumerate().map(part).collect::<String>())
    }

    /// Whether the method is PUT or DELETE, so that repeating a request only sets the same state again.
    pub fn is_put_or_delete(&self) -> bool {
        ["PUT", "DELETE"].contains(&self.method.as_str())
    }

    /// The parts of the path that are not parameters.
    pub fn literals(&self) -> impl Iterator<Item = &str> {
        self.segments.iter().filter_map(|segment| match segment {
            Segment::Literal(literal) => Some(literal.as_str()),
            Segment::Param { .. } => None,
        })
    }
}

/// A request and the endpoint that it matched.
#[derive(Debug, Clone, PartialEq)]
pub struct RoutedRequest {
    pub request: Request,
    /// An index into the target's services. `endpoint` is one into its endpoints.
    pub service: usize,
    pub endpoint: usize,
    pub params: Params,
}

/// Removes `base` from the start of `path`, if it is made of whole segments of it.
pub fn strip_base<'a>(path: &'a str, base: &str) -> Option<&'a str> {
    path.strip_prefix(base).filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Whether `body` has every field of `wanted`, with its value.
fn contains_fields(body: &Value, wanted: &Value) -> bool {
    match (body, wanted) {
        (_, Value::Object(fields)) => fields
            .iter()
            .all(|(name, field)| body.get(name).is_some_and(|found| contains_fields(found, field))),
        (Value::Number(found), Value::Number(number)) => found.as_f64() == number.as_f64(),
        _ => body == wanted,
    }
}

/// Whether a body, read as JSON or as a form, is one that an endpoint's `body` asks for.
pub fn body_matches(json: &Value, form: &Value, wanted: &Value) -> bool {
    // A form cannot spell an empty table, which must not leave a condition that every body meets.
    let fits_form = || {
        let fields = as_form(wanted);
        count_conditions(&fields) > 0 && contains_fields(form, &fields)
    };
    // A recorded GraphQL query may have stand-ins where the agent writes real values.
    let recorded = wanted["query"].as_str();
    let fits_scrubbed = |(sent, recorded): (&str, &str)| {
        !stand_ins_in(recorded).is_empty()
            && without_marks(&Scrubber::default().text(sent)) == without_marks(recorded)
    };
    contains_fields(json, wanted)
        || fits_form()
        || json["query"].as_str().zip(recorded).is_some_and(fits_scrubbed)
}

pub(crate) fn count_conditions(wanted: &Value) -> usize {
    match wanted {
        Value::Null => 0,
        Value::Object(fields) => fields.values().map(count_conditions).sum(),
        _ => 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn params(route: &str, path: &str) -> Option<Vec<String>> {
        let params = Route::parse(route).unwrap().matches(path)?;
        Some(params.into_iter().map(|(name, value)| format!("{name}={value}")).collect())
    }

    #[test]
    fn parameters_take_one_decoded_segment() {
        assert_eq!(params("get /orders/{id}", "/orders/a%2Fb%20c/").unwrap(), ["id=a/b c"]);
        assert_eq!(params("POST /models/{name}:generate", "/models/m1:generate").unwrap(), ["name=m1"]);
        assert_eq!(params("GET /", "/").unwrap(), [""; 0]);
        for path in ["/orders", "/orders/", "/orders//", "/orders/1/items", "/Orders/1"] {
            assert_eq!(params("GET /orders/{id}", path), None, "{path}");
        }
    }

    #[test]
    fn a_parameter_with_a_plus_takes_several_segments() {
        assert_eq!(params("GET /contents/{+path}", "/contents/docs/a%20b.md").unwrap(), ["path=docs/a b.md"]);
        assert_eq!(params("GET /{+branch}/rules/{id}", "/fix/a/rules/7").unwrap(), ["branch=fix/a", "id=7"]);
        assert_eq!(params("POST /{+name}:cancel", "/jobs/7:cancel").unwrap(), ["name=jobs/7"]);
        for path in ["/contents", "/contents/", "/other/a/b"] {
            assert_eq!(params("GET /contents/{+path}", path), None, "{path}");
        }
    }

    #[test]
    fn an_empty_table_asks_for_its_field() {
        let wanted = serde_json::json!({"result": {}});
        let fits = |body: &str| body_matches(&serde_json::from_str(body).unwrap(), &Value::Null, &wanted);
        assert_eq!([r#"{"result": {"ok": 1}}"#, r#"{"method": "tools/call"}"#].map(fits), [true, false]);
    }

    #[test]
    fn malformed_routes_are_refused() {
        for route in [
            "/orders",
            "GET orders",
            "GET /a?b=1",
            "GET /{a}{b}",
            "GET /}a{",
            "GET /{}",
            "GET /{+a}/{+b}",
            "GET /a b",
            "G3T /a",
        ] {
            assert!(Route::parse(route).is_err(), "{route}");
        }
    }
}
