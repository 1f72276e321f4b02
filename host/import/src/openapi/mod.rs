//! Imports services and endpoints from an OpenAPI 2 or 3 document.

mod document;
mod examples;
mod operations;
mod paths;

pub use self::operations::from_openapi;
