//! Why an evaluation failed, in a user's words.

use bulwark_common::limits::MAX_EXPRESSION_COST;
use bulwark_common::text::clip;
use cel::ExecutionError;
use serde_json::Value;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum EvalError {
    #[error("it costs more than the limit of {MAX_EXPRESSION_COST} units")]
    OverBudget,
    #[error("it gives a {0} that JSON cannot hold")]
    NotJson(String),
    #[error("it gives {}, not true or false", clip(&.0.to_string(), 60))]
    NotBool(Value),
    #[error("it gives no number")]
    NotNumber,
    /// The evaluator's own error, reworded, where it names a string, or else a null, or neither.
    #[error("{0}")]
    OnString(String),
    #[error("{0}")]
    OnNull(String),
    #[error("{0}")]
    Failed(String),
}

impl From<ExecutionError> for EvalError {
    fn from(error: ExecutionError) -> Self {
        let message = match &error {
            ExecutionError::NoSuchKey(key) => format!("there is no field `{}`", clip(key, 60)),
            ExecutionError::IndexOutOfBounds(_) => "an index is past the end of its list".into(),
            ExecutionError::FunctionError { function, message } => {
                format!("`{function}`: {}", clip(message, 200))
            }
            ExecutionError::NoSuchOverload(misuse) => match (misuse.function(), misuse.argument_types()) {
                ("_._", types) => {
                    format!("it reads a field of {}", types.first().map_or("nothing", |name| name))
                }
                (name, types) => {
                    format!("`{}` does not apply to {}", name.trim_matches('_'), types.join(" and "))
                }
            },
            // These print whole values, with their fields in no fixed order.
            ExecutionError::UnsupportedBinaryOperator(operator, left, right) => {
                format!("`{operator}` does not apply to {} and {}", left.type_of(), right.type_of())
            }
            other => clip(&other.to_string(), 200),
        };
        // A function's error has no type in CEL: only its words say what it met.
        match message {
            _ if message.contains("string") => Self::OnString(message),
            _ if message.contains("null_type") => Self::OnNull(message),
            _ => Self::Failed(message),
        }
    }
}
