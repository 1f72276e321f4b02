//! Runs a layer's async code on the host's events. The host calls in, and the jobs run until all of them wait.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

use futures::channel::oneshot;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use crate::bindings::layer::bulwark::direct::waits::{self, Returned};
pub use crate::bindings::layer::exports::bulwark::direct::events::Event;

/// Records that some job can go on.
#[derive(Default)]
struct IsWoken(AtomicBool);

impl Wake for IsWoken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[derive(Default)]
struct EventLoop {
    jobs: RefCell<FuturesUnordered<LocalBoxFuture<'static, ()>>>,
    is_woken: Arc<IsWoken>,
    /// The waits in progress, by id.
    waiting: RefCell<BTreeMap<u32, oneshot::Sender<Event>>>,
    last_id: Cell<u32>,
}

thread_local! {
    static LOOP: EventLoop = EventLoop::default();
}

impl EventLoop {
    fn run_until_all_wait(&self) {
        let (mut jobs, waker) = (self.jobs.borrow_mut(), Waker::from(self.is_woken.clone()));
        loop {
            self.is_woken.0.store(false, Relaxed);
            match jobs.poll_next_unpin(&mut Context::from_waker(&waker)) {
                Poll::Ready(Some(())) => {}
                Poll::Pending if self.is_woken.0.load(Relaxed) => {}
                _ => return,
            }
        }
    }
}

/// Begins a job, and tells the host when it is done.
pub fn run_job(job: u32, work: impl Future<Output = Returned> + 'static) {
    LOOP.with(|event_loop| {
        event_loop.jobs.borrow().push(work.map(move |value| waits::done(job, &value)).boxed_local());
        event_loop.run_until_all_wait();
    });
}

/// Ends a wait, and runs the job that began it.
pub fn wake(id: u32, event: Event) {
    LOOP.with(|event_loop| {
        let waiting = event_loop.waiting.borrow_mut().remove(&id);
        let _ = waiting.expect("the host ends only waits that are in progress").send(event);
        event_loop.run_until_all_wait();
    });
}

/// Cancels a wait that is dropped before it ends.
struct CancelOnDrop(u32);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if LOOP.with(|event_loop| event_loop.waiting.borrow_mut().remove(&self.0)).is_some() {
            waits::cancel(self.0);
        }
    }
}

/// Calls `begin` with a new id, and waits for the event of that id.
pub async fn wait(begin: impl FnOnce(u32)) -> Event {
    let (sender, event) = oneshot::channel();
    let wait = LOOP.with(|event_loop| {
        event_loop.last_id.update(|id| id.wrapping_add(1));
        event_loop.waiting.borrow_mut().insert(event_loop.last_id.get(), sender);
        CancelOnDrop(event_loop.last_id.get())
    });
    begin(wait.0);
    event.await.expect("a sender is dropped only with its wait")
}
