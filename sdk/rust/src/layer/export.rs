//! Adapts any number of [`Layer`]s to the `events` interface.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::rc::Rc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::event_loop::{self, Event};
use super::{About, Answer, Exchange, Layer, Needs, Outcome, Setup};
use crate::ConfigError;
use crate::bindings::layer::bulwark::direct::waits::Returned;
use crate::bindings::layer::bulwark::plugin::chain::Caller;
use crate::bindings::layer::bulwark::plugin::middleware::Description;
use crate::bindings::layer::exports::bulwark::direct::events::Guest;
use crate::http::{Request, Route};

/// Exports one or more types that implement [`Layer`], as one component.
#[macro_export]
macro_rules! export_layers {
    ($($layer:ty),+ $(,)?) => {
        const _: () = {
            use $crate::layer::export::{Catalogue, Entry};
            struct Layers;
            impl Catalogue for Layers {
                const ENTRIES: &[Entry] = &[$(Entry::of::<$layer>()),+];
            }
            type Export = $crate::layer::export::Export<Layers>;
            $crate::bindings::layer::export_layer_world!(Export with_types_in $crate::bindings::layer);
        };
    };
}

/// [`Layer`] as a trait object.
trait Running {
    fn check(&self, setup: &Setup) -> Result<Needs, ConfigError>;
    fn on_task(&self, task: String) -> LocalBoxFuture<'_, String>;
    fn handle<'a>(&'a self, exchange: &'a Exchange) -> LocalBoxFuture<'a, Answer>;
    fn on_outcome(&self, outcome: Outcome) -> LocalBoxFuture<'_, Outcome>;
}

impl<L: Layer> Running for L {
    fn check(&self, setup: &Setup) -> Result<Needs, ConfigError> {
        Layer::check(self, setup)
    }

    fn on_task(&self, task: String) -> LocalBoxFuture<'_, String> {
        Layer::on_task(self, task).boxed_local()
    }

    fn handle<'a>(&'a self, exchange: &'a Exchange) -> LocalBoxFuture<'a, Answer> {
        Layer::handle(self, exchange).boxed_local()
    }

    fn on_outcome(&self, outcome: Outcome) -> LocalBoxFuture<'_, Outcome> {
        Layer::on_outcome(self, outcome).boxed_local()
    }
}

type Built = Result<Rc<dyn Running>, ConfigError>;

pub struct Entry {
    name: &'static str,
    catalogue: fn() -> Vec<About>,
    schema: fn() -> String,
    build: fn(&Setup) -> Built,
}

impl Entry {
    pub const fn of<L: Layer>() -> Self {
        Self {
            name: L::ABOUT.name,
            catalogue: L::catalogue,
            schema: || schemars::schema_for!(L::Config).to_value().to_string(),
            build: |setup| Ok(Rc::new(L::new(crate::config::from_text(&setup.config)?, setup)?)),
        }
    }
}

pub trait Catalogue {
    const ENTRIES: &[Entry];
}

thread_local! {
    /// The layers that this instance plays, by their positions in the stack.
    static RUNNING: RefCell<BTreeMap<u32, Rc<dyn Running>>> = const { RefCell::new(BTreeMap::new()) };
}

fn running(position: u32) -> Rc<dyn Running> {
    RUNNING.with_borrow(|running| running.get(&position).cloned()).expect("the host calls `start` first")
}

pub struct Export<C>(PhantomData<C>);

impl<C: Catalogue> Export<C> {
    fn build(setup: &Setup) -> Built {
        crate::trial::note_panics();
        let lists_it = |entry: &&Entry| (entry.catalogue)().iter().any(|about| about.name == setup.name);
        let named = C::ENTRIES.iter().find(|entry| entry.name == setup.name);
        let entry = named.or_else(|| C::ENTRIES.iter().find(lists_it));
        (entry.expect("the host asks only for described layers").build)(setup)
    }
}

impl<C: Catalogue> Guest for Export<C> {
    fn describe() -> Vec<Description> {
        let owned = |words: &[&str]| words.iter().map(ToString::to_string).collect();
        let describe = |entry: &Entry, about: About| Description {
            name: about.name.into(),
            role: about.role,
            summary: about.summary.into(),
            advice: about.advice.into(),
            config_schema: (entry.schema)(),
            needs: about.needs,
            on: owned(about.on),
            apis: owned(about.apis),
            group: about.group.map(String::from),
        };
        let all = C::ENTRIES
            .iter()
            .flat_map(|entry| (entry.catalogue)().into_iter().map(move |about| (entry, about)));
        all.map(|(entry, about)| describe(entry, about)).collect()
    }

    fn check(setup: Setup) -> Result<Needs, ConfigError> {
        Self::build(&setup)?.check(&setup)
    }

    fn start(position: u32, setup: Setup) {
        let layer = Self::build(&setup).expect("the setup passed `check`");
        RUNNING.with_borrow_mut(|running| running.insert(position, layer));
    }

    fn on_task(position: u32, job: u32, task: String) {
        event_loop::run_job(job, async move { Returned::Task(running(position).on_task(task).await) });
    }

    fn handle(position: u32, job: u32, request: Request, route: Route, caller: Caller) {
        event_loop::run_job(job, async move {
            let exchange = Exchange::new(request, route, caller);
            let answer = running(position).handle(&exchange).await;
            exchange.conclude(answer).await;
            Returned::Handled
        });
    }

    fn on_outcome(position: u32, job: u32, outcome: Outcome) {
        event_loop::run_job(
            job,
            async move { Returned::Outcome(running(position).on_outcome(outcome).await) },
        );
    }

    fn wake(id: u32, event: Event) {
        event_loop::wake(id, event);
    }
}
