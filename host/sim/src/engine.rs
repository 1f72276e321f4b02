//! Wasmtime's engines, set up for determinism and for cheap fresh instances.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bulwark_core::limits::{MAX_FAULTS_AT_ONCE, MAX_FIXES, MAX_TABLE_ELEMENTS};
use bulwark_core::seed::Digest;
use wasmtime::{Cache, CacheConfig, Config, Enabled, Engine, PoolingAllocationConfig};

use crate::layer::LayerComponent;

/// What one component may be made of.
const MEMORIES: u32 = 2;
const TABLES: u32 = 16;
const CORE_INSTANCES: u32 = 64;
/// An agent, and room for a backend for each of several services.
pub(crate) const PLAIN_INSTANCES: u32 = 16;
/// The fixes, and room for the faults of one trial.
const LAYER_INSTANCES: u32 = (MAX_FIXES + MAX_FAULTS_AT_ONCE) as u32;
/// Up to this much of a memory is reset by copying, which is cheaper than faulting it in again.
const RESIDENT_BYTES: usize = 512 << 10;

const SLOW_COMPILE: Duration = Duration::from_secs(3);

pub struct Options {
    /// The most trials that will run at once.
    pub jobs: usize,
    /// Where compiled code is kept between runs. Never a folder that came with a target: it holds native code.
    pub cache_dir: Option<PathBuf>,
    /// Told the name of a file that is taking long to compile.
    pub on_slow_compile: fn(&str),
}

pub struct Simulator {
    /// For agents and backends, which run faster without support for concurrent calls.
    pub(crate) plain: Engine,
    pub(crate) concurrent: Engine,
    /// One component often plays several layers.
    pub(crate) layer_components: Mutex<BTreeMap<Digest, Arc<LayerComponent>>>,
    on_slow_compile: fn(&str),
}

impl Simulator {
    pub fn new(options: &Options) -> Result<Arc<Self>> {
        // A cache that cannot be opened costs time, and changes no result.
        let cache = options.cache_dir.as_ref().and_then(|dir| {
            let mut config = CacheConfig::new();
            config.with_directory(std::path::absolute(dir).ok()?);
            Cache::new(config).ok()
        });
        let jobs = options.jobs as u32;
        Ok(Arc::new(Self {
            plain: engine(false, jobs * PLAIN_INSTANCES, cache.clone())?,
            concurrent: engine(true, jobs * LAYER_INSTANCES, cache)?,
            layer_components: Mutex::default(),
            on_slow_compile: options.on_slow_compile,
        }))
    }

    pub(crate) fn patiently<T>(&self, file: &str, compile: impl FnOnce() -> T) -> T {
        let ((working, done), tell) = (mpsc::channel::<()>(), self.on_slow_compile);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                (done.recv_timeout(SLOW_COMPILE) == Err(RecvTimeoutError::Timeout)).then(|| tell(file))
            });
            let _working = working;
            compile()
        })
    }
}

fn engine(concurrent: bool, instances: u32, cache: Option<Cache>) -> Result<Engine> {
    let mut config = Config::new();
    config
        .consume_fuel(true)
        .cranelift_nan_canonicalization(true)
        .relaxed_simd_deterministic(true)
        .wasm_backtrace_max_frames(None)
        .wasm_component_model_async(concurrent)
        .concurrency_support(concurrent)
        .cache(cache);
    let mut pooled = config.clone();
    pooled.allocation_strategy(pool(instances));
    // The pool reserves terabytes of address space, which `ulimit -v` and some kernels refuse.
    Ok(Engine::new(&pooled)
        .or_else(|_| Engine::new(config.memory_reservation(0).memory_reservation_for_growth(1 << 20)))?)
}

fn pool(instances: u32) -> PoolingAllocationConfig {
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(instances)
        .total_core_instances(instances * CORE_INSTANCES)
        .total_memories(instances * MEMORIES)
        .total_tables(instances * TABLES)
        .total_stacks(instances * 4)
        .max_core_instances_per_component(CORE_INSTANCES)
        .max_memories_per_component(MEMORIES)
        .max_tables_per_component(TABLES)
        .max_tables_per_module(TABLES)
        .table_elements(MAX_TABLE_ELEMENTS)
        .max_core_instance_size(8 << 20)
        .max_component_instance_size(8 << 20)
        .linear_memory_keep_resident(RESIDENT_BYTES)
        // Where the kernel can list the pages that a trial wrote, only those are reset, which spares the CPU's cache.
        .pagemap_scan(Enabled::Auto)
        .table_keep_resident(64 << 10)
        .async_stack_keep_resident(64 << 10);
    pool
}
