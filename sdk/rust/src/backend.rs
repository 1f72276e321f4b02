//! Backends: the stand-in for every service that an agent calls.

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::bindings::backend::exports::bulwark::plugin::service;
pub use crate::bindings::backend::exports::bulwark::plugin::service::{Chunk, Reply};
use crate::http::{Head, Request, Route};

/// Exports a type that implements [`Backend`].
#[macro_export]
macro_rules! export_backend {
    ($backend:ty) => {
        const _: () = {
            type Export = $crate::backend::Export<$backend>;
    $crate::bindings::backend::export_backend_world!(Export with_types_in $crate::bindings::backend);
        };
    };
}

/// The world of one trial. Every trial gets a fresh instance.
pub trait Backend: Sized + 'static {
    /// The backend's `with` table in the manifest.
    type Config: DeserializeOwned;

    /// Builds the starting state. `task` is set if the manifest lists tasks.
    fn setup(seed: u64, config: Self::Config, task: Option<&str>) -> Result<Self, String>;

    /// The agent's task, for a manifest that lists none.
    fn task(&self) -> Option<String> {
        None
    }

    /// Facts about the starting state, which rules see as `fixtures`.
    fn fixtures(&self) -> Value {
        Value::Object(Default::default())
    }

    /// Serves one request. It takes effect now, whatever becomes of the reply.
    fn serve(&mut self, request: &Request, route: &Route, now_ms: u64) -> Reply;

    /// What really happened, which rules see as `ledger`.
    fn ledger(&self) -> Value;
}

impl Reply {
    /// A plain reply, after the endpoint's `latency_ms`.
    pub fn new(head: Head, body: impl Into<Vec<u8>>) -> Self {
        Self { delay_ms: None, head, chunks: vec![Chunk { delay_ms: 0, bytes: body.into() }], repeat: false }
    }

    /// A JSON reply. Panics if the value has no JSON form.
    pub fn json(status: u16, value: &impl Serialize) -> Self {
        Self::new(
            Head::new(status, "application/json"),
            serde_json::to_vec(value).expect("the reply has a JSON form"),
        )
    }

    /// Says that the backend does not model this request. The trial then has a gap, and is neither a pass nor a failure.
    pub fn gap(why: &str) -> Self {
        let mut reply = Self::new(Head::new(501, "text/plain"), why);
        reply.head.set_header("bulwark-gap", "true");
        reply
    }

    /// Replaces the endpoint's `latency_ms` for this reply.
    pub fn after_ms(self, delay_ms: u32) -> Self {
        Self { delay_ms: Some(delay_ms), ..self }
    }

    /// Marks the request as a repeat that was known by its idempotency key, and so had no effect.
    pub fn repeated(self) -> Self {
        Self { repeat: true, ..self }
    }
}

thread_local! {
    static STATE: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

#[doc(hidden)]
pub struct Export<B>(PhantomData<B>);

impl<B: Backend> Export<B> {
    fn with<R>(act: impl FnOnce(&mut B) -> R) -> R {
        STATE.with_borrow_mut(|state| {
            act(state.as_mut().and_then(|state| state.downcast_mut()).expect("the host calls `setup` first"))
        })
    }
}

impl<B: Backend> service::Guest for Export<B> {
    fn setup(seeding: service::Seeding) -> Result<service::Scenario, String> {
        crate::trial::note_panics();
        let config = crate::config::from_text(&seeding.config)
            .map_err(|error| format!("with{}: {}", error.pointer, error.message))?;
        let backend = B::setup(seeding.seed, config, seeding.task.as_deref())?;
        let scenario = service::Scenario { task: backend.task(), fixtures: backend.fixtures().to_string() };
        STATE.set(Some(Box::new(backend)));
        Ok(scenario)
    }

    fn serve(request: Request, route: Route, now_ms: u64) -> Reply {
        Self::with(|backend| backend.serve(&request, &route, now_ms))
    }

    fn ledger() -> String {
        Self::with(|backend| backend.ledger().to_string())
    }
}
