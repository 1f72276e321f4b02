use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

pub use crate::bindings::layer::bulwark::plugin::middleware::ConfigError;

impl ConfigError {
    /// An error at a JSON Pointer into the configuration. Bulwark shows that line of the manifest.
    pub fn at(pointer: impl Into<String>, message: impl Into<String>) -> Self {
        Self { pointer: pointer.into(), message: message.into() }
    }

    /// Deserialises `value`, which lies at `pointer`, keeping the place of any error.
    pub fn parse<T: DeserializeOwned>(value: &Value, pointer: &str) -> Result<T, Self> {
        serde_path_to_error::deserialize(value).map_err(|error| {
            let mut pointer = pointer.to_owned();
            for segment in error.path() {
                match segment {
                    Segment::Seq { index } => pointer += &format!("/{index}"),
                    Segment::Map { key } => pointer = crate::pointer::child(&pointer, key),
                    Segment::Enum { .. } | Segment::Unknown => {}
                }
            }
            Self::at(pointer, error.inner().to_string())
        })
    }
}

/// Parses a configuration as the host hands it over.
pub(crate) fn from_text<T: DeserializeOwned>(text: &str) -> Result<T, ConfigError> {
    let value = serde_json::from_str(text).map_err(|error| ConfigError::at("", error.to_string()))?;
    ConfigError::parse(&value, "")
}
