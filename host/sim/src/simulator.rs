//! What every target of a run shares: the compilers, and the code that they have made.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use bulwark_common::atomic;
use bulwark_common::seed::Digest;
use parking_lot::Mutex;
use wasmtime::component::Component;
use wasmtime::{Cache, CacheConfig, Strategy};

use crate::engine::Engines;
use crate::layer::LayerComponent;

/// The size at which a component counts as large: Cranelift then needs from seconds to half a minute.
const LARGE_BYTES: usize = 4 << 20;
const FIRST_REPORT: Duration = Duration::from_secs(3);
const REPORT_PERIOD: Duration = Duration::from_secs(10);

/// The compiler to use. Winch compiles several times faster, but its code is slower. Traces are the same.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WasmCompiler {
    Cranelift,
    /// Uses Winch, and falls back to Cranelift for a component that Winch cannot compile.
    Winch,
    /// Uses Winch for a large component, unless Cranelift's code for it is in the cache.
    ForFewTrials,
}

pub struct SimulatorOptions {
    /// The most trials that will run at once. `None` turns the instance pool off, for production runs.
    pub jobs: Option<u32>,
    pub compiler: WasmCompiler,
    /// Where compiled code is kept between runs. Never a folder that came with a target: it holds native code.
    pub cache_dir: Option<PathBuf>,
    /// Called periodically during a slow compilation, with the file's name and the time so far.
    pub on_slow_compile: fn(&str, Duration),
}

pub struct Simulator {
    options: SimulatorOptions,
    cache: Option<Cache>,
    cranelift: Engines,
    winch: OnceLock<Option<Engines>>,
    /// Compiled layer components by hash, since one component often provides several layers.
    pub(crate) layer_components: Mutex<BTreeMap<Digest, Arc<LayerComponent>>>,
}

impl Simulator {
    pub fn new(options: SimulatorOptions) -> Result<Arc<Self>> {
        // A cache that cannot be opened costs time, and changes no result.
        let cache = options.cache_dir.as_ref().and_then(|dir| {
            let mut config = CacheConfig::new();
            config.with_directory(std::path::absolute(dir.join("code")).ok()?);
            Cache::new(config).ok()
        });
        let cranelift = Engines::new(Strategy::Cranelift, options.jobs, cache.clone())?;
        let (winch, layer_components) = Default::default();
        Ok(Arc::new(Self { options, cache, cranelift, winch, layer_components }))
    }

    /// Compiles a component with the configured compiler. Only one that `is_async` gets the engine for concurrent calls.
    pub(crate) fn component(&self, file: &str, bytes: &[u8], is_async: bool) -> wasmtime::Result<Component> {
        let compile = |engines: &Engines| {
            let engine = if is_async { &engines.concurrent } else { &engines.plain };
            self.with_progress(file, || Component::new(engine, bytes))
        };
        // Wasmtime's cache cannot be queried, so an empty marker file records that Cranelift compiled this.
        let is_large = bytes.len() >= LARGE_BYTES;
        let cache_dir = self.options.cache_dir.as_ref().filter(|_| is_large);
        let mark = cache_dir.map(|dir| dir.join("optimised").join(Digest::of(bytes).to_string()));
        let wants_winch = match self.options.compiler {
            WasmCompiler::Cranelift => false,
            WasmCompiler::Winch => true,
            WasmCompiler::ForFewTrials => is_large && !mark.as_ref().is_some_and(|mark| mark.exists()),
        };
        if wants_winch && let Some(Ok(component)) = self.winch().map(compile) {
            return Ok(component);
        }
        let component = compile(&self.cranelift)?;
        if let Some(mark) = mark.filter(|mark| !mark.exists()) {
            let _ = atomic::write(&mark, "");
        }
        Ok(component)
    }

    /// Returns the Winch engines, made on first use. `None` except on x86-64, where Winch is complete.
    fn winch(&self) -> Option<&Engines> {
        let make = || Engines::new(Strategy::Winch, self.options.jobs, self.cache.clone()).ok();
        self.winch.get_or_init(|| cfg!(target_arch = "x86_64").then(make).flatten()).as_ref()
    }

    fn with_progress<T>(&self, file: &str, compile: impl FnOnce() -> T) -> T {
        let ((working, done), report_progress) = (mpsc::channel::<()>(), self.options.on_slow_compile);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let (mut waited, mut wait) = (Duration::ZERO, FIRST_REPORT);
                while done.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
                    (waited, wait) = (waited + wait, REPORT_PERIOD);
                    report_progress(file, waited);
                }
            });
            let _working = working;
            compile()
        })
    }
}
