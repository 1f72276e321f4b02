//! Gives the agent's threads their turn, watches the one that has it, and moves the clock.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bulwark_clock::{MAX_THREADS, State, Thread, Unsupported};
use bulwark_sim::shared_time;
use tokio::sync::Notify;

use super::processes::{Activity, Processes};
use super::shared::SharedClock;

/// How soon, and then how often, to look at a thread that keeps the turn.
const FIRST_LOOK: Duration = Duration::from_micros(250);
const LOOK_INTERVAL: Duration = Duration::from_millis(2);
/// After this much processor time with no call, a thread is taken to be waiting for another in a busy loop.
const STUCK_AFTER: Duration = Duration::from_secs(5);
/// How far the clock moves at once while the agent has no process.
const IDLE_STEP: Duration = Duration::from_millis(100);
const STATIC_PROGRAM: &str = "its program does not load Bulwark's library, as a static one does not";

/// Why the agent cannot go on.
pub enum Stop {
    /// It has used all its real time.
    OutOfTime,
    /// It did something that cannot be simulated. The text reads after "since".
    Unsupported(String),
}

pub struct VirtualTime {
    clock: SharedClock,
    processes: Processes,
    /// The agent's first process, while it lives.
    root: Cell<Option<i32>>,
    root_ended: Notify,
    real_time_left: Cell<Duration>,
    /// How often the unscheduled threads had run when they were last seen to be blocked.
    switches: Cell<u64>,
    /// Whether a thread has been found in a busy loop. Time then follows real time while one runs.
    has_busy_loop: Cell<bool>,
}

#[expect(clippy::disallowed_methods, reason = "only real time can catch an agent that never waits")]
fn real_now() -> Instant {
    Instant::now()
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}

fn ids(thread: &Thread) -> (i32, i32) {
    (thread.pid.load(SeqCst), thread.tid.load(SeqCst))
}

impl VirtualTime {
    /// Creates the clock's file. `proc_folder` shows the processes that will use it.
    pub fn new(file: &Path, proc_folder: PathBuf) -> std::io::Result<Self> {
        Ok(Self {
            clock: SharedClock::create(file)?,
            processes: Processes(proc_folder),
            root: Cell::default(),
            root_ended: Notify::new(),
            real_time_left: Cell::default(),
            switches: Cell::default(),
            has_busy_loop: Cell::default(),
        })
    }

    /// Sets the clock to 0, at which it reads `date` and `uptime`. The agent may then compute for `real_time`.
    pub fn reset(&self, seed: u64, date: Duration, uptime: Duration, real_time: Duration) {
        self.clock.now_ns.store(0, SeqCst);
        self.clock.date_ns.store(nanos(date), SeqCst);
        self.clock.uptime_ns.store(nanos(uptime), SeqCst);
        self.clock.random.store(seed, SeqCst);
        self.real_time_left.set(real_time);
        self.has_busy_loop.set(false);
    }

    /// Starts the agent's first process, whose id `pid_of` reads. It runs once it is given the turn.
    pub fn start<T>(
        &self,
        start: impl FnOnce() -> anyhow::Result<T>,
        pid_of: fn(&T) -> i32,
    ) -> anyhow::Result<T> {
        self.clock.remove_threads();
        self.clock.is_spawning.store(true, SeqCst);
        let started = start().inspect(|started| {
            self.clock.add_process(pid_of(started));
            self.root.set(Some(pid_of(started)));
        });
        self.clock.is_spawning.store(false, SeqCst);
        started
    }

    /// Notes that the agent's first process has ended.
    pub fn end(&self) {
        self.root.set(None);
        self.root_ended.notify_waiters();
    }

    pub fn has_ended(&self) -> bool {
        self.root.get().is_none()
    }

    pub async fn ended(&self) {
        while !self.has_ended() {
            self.root_ended.notified().await;
        }
    }

    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.clock.now())
    }

    /// How often the agent's own timers have woken it.
    pub fn wakes(&self) -> u64 {
        self.clock.jumps.load(SeqCst)
    }

    /// Runs the agent and its trial by turns, and keeps their clocks together, until the agent cannot go on.
    pub async fn drive(&self) -> Stop {
        loop {
            shared_time::settle().await;
            let now = shared_time::elapsed();
            let due = shared_time::next_timer().unwrap_or(now + IDLE_STEP);
            self.clock.now_ns.fetch_max(nanos(now), SeqCst);
            if self.has_ended() {
                shared_time::advance_to(due.min(now + IDLE_STEP)).await;
            } else if let Err(stop) = self.run_until(due) {
                return stop;
            } else {
                shared_time::advance_to(self.now()).await;
            }
        }
    }

    /// Runs the agent until it has done something that Bulwark must see, or the clock reaches `due`.
    /// It blocks the calling thread meanwhile.
    pub fn run_until(&self, due: Duration) -> Result<(), Stop> {
        let started = real_now();
        let result = self.take_turns(nanos(due), started + self.real_time_left.get());
        self.real_time_left
            .set(self.real_time_left.get().checked_sub(started.elapsed()).ok_or(Stop::OutOfTime)?);
        result?;
        Err(Stop::Unsupported(match self.clock.unsupported() {
            None => return Ok(()),
            Some(Unsupported::KernelTimer) => {
                "it sets a timer of the kernel's, by `timerfd` or `timer_create`".into()
            }
            Some(Unsupported::TooManyThreads) => format!("it has more than {MAX_THREADS} threads"),
        }))
    }

    fn take_turns(&self, due_ns: u64, limit: Instant) -> Result<(), Stop> {
        let clock = &*self.clock;
        clock.host_due_ns.store(due_ns, SeqCst);
        clock.needs_host.store(false, SeqCst);
        clock.changes.fetch_add(1, SeqCst);
        while !clock.needs_host.load(SeqCst) && real_now() < limit {
            // These are listed first, since one may become ready at any moment.
            let unscheduled =
                Vec::from_iter(clock.live_threads().filter(|one| one.state() == State::Unscheduled));
            if let Some(index) = clock.next_thread(|_| true) {
                clock.give_turn(index);
                self.wait_for_turn(limit)?;
            } else if !self.are_blocked(&unscheduled)? {
                break;
            } else if !clock.jump() {
                clock.now_ns.fetch_max(due_ns, SeqCst);
                break;
            }
        }
        Ok(())
    }

    /// Waits until a thread gives the turn back, or takes it from one that has died or blocked.
    fn wait_for_turn(&self, limit: Instant) -> Result<(), Stop> {
        let clock = &*self.clock;
        let progress = || (clock.calls.load(SeqCst), clock.current.load(SeqCst));
        let (mut interval, mut seen, mut cpu_before) = (FIRST_LOOK, progress(), None);
        while !clock.host_turn.wait(Some(interval)) {
            if real_now() > limit {
                return Err(Stop::OutOfTime);
            }
            interval = LOOK_INTERVAL.min(interval * 2);
            if std::mem::replace(&mut seen, progress()) != seen {
                cpu_before = None;
            } else if let Some(thread) = clock.threads().get(seen.1)
                && self.take_turn_from(thread, &mut cpu_before)?
            {
                clock.needs_host.store(true, SeqCst);
                break;
            }
        }
        Ok(())
    }

    /// Takes the turn from a thread that has made no call of late, if it cannot pass it on. Returns whether it did.
    fn take_turn_from(&self, thread: &Thread, cpu_before: &mut Option<Duration>) -> Result<bool, Stop> {
        let ((pid, tid), state) = (ids(thread), thread.state());
        if tid == 0 || !matches!(state, State::Running | State::Scheduling) {
            return Ok(false);
        }
        let activity = self.processes.activity(pid, tid);
        if !matches!(activity, Activity::Blocked { .. }) && self.remove_if_gone(thread, activity)? {
            return Ok(true);
        }
        let is_loading = thread.is_loading.load(SeqCst);
        let is_stuck = match activity {
            Activity::Gone => false,
            Activity::Busy => {
                let (cpu, patience) =
                    (self.processes.cpu_time(pid, tid), STUCK_AFTER * u32::from(!self.has_busy_loop.get()));
                let is_loop = cpu - cpu.min(*cpu_before.get_or_insert(cpu)) > patience
                    && !is_loading
                    && self.clock.live_threads().count() > 1;
                self.has_busy_loop.set(self.has_busy_loop.get() || is_loop);
                is_loop
            }
            Activity::Blocked { .. } | Activity::Sleeping => true,
        };
        // A program that has not loaded the library has never seen that it was given the turn.
        let may_take = is_stuck && (state == State::Running || is_loading);
        let has_taken = may_take && thread.change_state(state, State::Unscheduled);
        if has_taken && is_loading {
            thread.turn.take();
        }
        Ok(has_taken)
    }

    /// Forgets a thread that has ended, with the rest of its process if that has. Returns whether it did.
    fn remove_if_gone(&self, thread: &Thread, activity: Activity) -> Result<bool, Stop> {
        let pid = thread.pid.load(SeqCst);
        if self.processes.has_ended(pid) {
            self.clock.threads_of(pid).for_each(|thread| thread.set_state(State::Free));
            if self.root.get() == Some(pid) {
                self.check_is_loaded()?;
                self.end();
            }
        } else if activity != Activity::Gone
            // A thread that ends by itself passes the turn first, and may have done so just now.
            || ![State::Running, State::Scheduling, State::Unscheduled]
                .into_iter()
                .any(|state| thread.change_state(state, State::Free))
        {
            return Ok(false);
        }
        self.clock.announce_signal();
        Ok(true)
    }

    fn check_is_loaded(&self) -> Result<(), Stop> {
        if self.clock.is_loaded.load(SeqCst) { Ok(()) } else { Err(Stop::Unsupported(STATIC_PROGRAM.into())) }
    }

    /// Whether these threads, and the programs that run without the library, have been blocked since the last
    /// look. Everyone else has had a turn since then, so all is quiet.
    fn are_blocked(&self, unscheduled: &[&Thread]) -> Result<bool, Stop> {
        let (mut activities, mut programs) = (Vec::new(), Vec::new());
        for thread in unscheduled {
            let (pid, tid) = ids(thread);
            let activity = self.processes.activity(pid, tid);
            if self.remove_if_gone(thread, activity)? {
                return Ok(false);
            } else if thread.is_loading.load(SeqCst) {
                self.check_is_loaded()?;
                programs.push(pid);
            } else if matches!(activity, Activity::Sleeping | Activity::Blocked { has_timeout: true, .. }) {
                let name = self.processes.name(pid);
                return Err(Stop::Unsupported(format!("`{name}` waits without calling the C library")));
            } else {
                activities.push(activity);
                programs.extend(self.children_without_library(pid, tid));
            }
        }
        // A static helper, such as esbuild, is taken to compute in no time. One that could call a service is not.
        while let Some(pid) = programs.pop() {
            if self.processes.has_socket(pid) {
                let name = self.processes.name(pid);
                return Err(Stop::Unsupported(format!(
                    "it runs `{name}`, a static program that opens sockets"
                )));
            }
            for tid in self.processes.threads(pid) {
                activities.push(self.processes.activity(pid, tid));
                programs.extend(self.children_without_library(pid, tid));
            }
        }
        let count =
            |activity| if let Activity::Blocked { switches, .. } = activity { Some(switches) } else { None };
        let Some(switches) = activities.into_iter().map(count).sum() else {
            let started = real_now();
            std::thread::sleep(FIRST_LOOK);
            self.clock
                .now_ns
                .fetch_add(nanos(started.elapsed()) * u64::from(self.has_busy_loop.get()), SeqCst);
            return Ok(false);
        };
        Ok(self.switches.replace(switches) == switches)
    }

    fn children_without_library(&self, pid: i32, tid: i32) -> Vec<i32> {
        let mut children = self.processes.children(pid, tid);
        children.retain(|child| {
            self.clock.threads_of(*child).next().is_none() && !self.processes.has_ended(*child)
        });
        children
    }
}
