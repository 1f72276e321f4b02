//! What every target of a run shares: the compilers, and the code that they have made.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::Result;
use bulwark_core::seed::Digest;
use wasmtime::component::Component;
use wasmtime::{Cache, CacheConfig, Strategy};

use crate::engine::Engines;
use crate::layer::LayerComponent;

/// Cranelift needs seconds for a component this large, and half a minute for a language's runtime.
const LARGE_BYTES: usize = 4 << 20;
const FIRST_REPORT: Duration = Duration::from_secs(3);
const REPORT_PERIOD: Duration = Duration::from_secs(10);

/// Winch compiles several times faster than Cranelift, and its code runs more slowly. Traces are the same.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Compiler {
    Cranelift,
    /// Cranelift takes over a component that uses what Winch lacks.
    Winch,
    /// Winch for a large component, unless Cranelift's code for it is in the cache.
    ForFewTrials,
}

pub struct Options {
    /// The most trials that will run at once. `None` is for real runs, which are many and long, and get no pool.
    pub jobs: Option<u32>,
    pub compiler: Compiler,
    /// Where compiled code is kept between runs. Never a folder that came with a target: it holds native code.
    pub cache_dir: Option<PathBuf>,
    /// Told now and then of a file that is taking long to compile, and how long so far.
    pub on_slow_compile: fn(&str, Duration),
}

pub struct Simulator {
    options: Options,
    cache: Option<Cache>,
    cranelift: Engines,
    winch: OnceLock<Option<Engines>>,
    /// One component often plays several layers.
    pub(crate) layer_components: Mutex<BTreeMap<Digest, Arc<LayerComponent>>>,
}

impl Simulator {
    pub fn new(options: Options) -> Result<Arc<Self>> {
        // A cache that cannot be opened costs time, and changes no result.
        let cache = options.cache_dir.as_ref().and_then(|dir| {
            let mut config = CacheConfig::new();
            config.with_directory(std::path::absolute(dir.join("code")).ok()?);
            Cache::new(config).ok()
        });
        Ok(Arc::new(Self {
            cranelift: Engines::new(Strategy::Cranelift, options.jobs, cache.clone())?,
            winch: OnceLock::new(),
            layer_components: Mutex::default(),
            options,
            cache,
        }))
    }

    /// Layers need an engine that is `concurrent`.
    pub(crate) fn component(
        &self,
        file: &str,
        bytes: &[u8],
        concurrent: bool,
    ) -> wasmtime::Result<Component> {
        let compile = |engines: &Engines| {
            let engine = if concurrent { &engines.concurrent } else { &engines.plain };
            self.patiently(file, || Component::new(engine, bytes))
        };
        // Wasmtime's cache cannot be asked what it holds, so an empty file says that Cranelift has been here.
        let is_large = bytes.len() >= LARGE_BYTES;
        let marks = self.options.cache_dir.as_ref().filter(|_| is_large).map(|dir| dir.join("optimised"));
        let mark = marks.as_ref().map(|marks| marks.join(Digest::of(bytes).to_string()));
        let wants_winch = match self.options.compiler {
            Compiler::Cranelift => false,
            Compiler::Winch => true,
            Compiler::ForFewTrials => is_large && !mark.as_ref().is_some_and(|mark| mark.exists()),
        };
        if let Some(Ok(component)) = wants_winch.then(|| self.winch()).flatten().map(compile) {
            return Ok(component);
        }
        let component = compile(&self.cranelift)?;
        if let Some((marks, mark)) = marks.zip(mark) {
            let _ = std::fs::create_dir_all(marks).and_then(|()| std::fs::write(mark, ""));
        }
        Ok(component)
    }

    /// Only on x86-64, where Winch is complete.
    fn winch(&self) -> Option<&Engines> {
        let make = || Engines::new(Strategy::Winch, self.options.jobs, self.cache.clone()).ok();
        self.winch.get_or_init(|| cfg!(target_arch = "x86_64").then(make).flatten()).as_ref()
    }

    fn patiently<T>(&self, file: &str, compile: impl FnOnce() -> T) -> T {
        let ((working, done), tell) = (mpsc::channel::<()>(), self.options.on_slow_compile);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let (mut waited, mut wait) = (Duration::ZERO, FIRST_REPORT);
                while done.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
                    (waited, wait) = (waited + wait, REPORT_PERIOD);
                    tell(file, waited);
                }
            });
            let _working = working;
            compile()
        })
    }
}
