//! Wasmtime's engines, set up for determinism and for cheap fresh instances.
//!
//! Only a layer that exports async functions needs an engine with concurrency support. Everything else runs
//! on a faster engine without it, and each compiler has such a pair. All engines use a pool of instances, and
//! fall back to plain allocation where address space is short. Precompiled code is loaded only from the
//! compilation cache, never from a target.
//!
//! Winch runs only on x86-64, and Cranelift takes any component that Winch refuses. Both count fuel alike.

use anyhow::Result;
use bulwark_common::limits::{MAX_FAULTS_AT_ONCE, MAX_FIXES, MAX_TABLE_ELEMENTS};
use wasmtime::{Cache, Config, Enabled, Engine, PoolingAllocationConfig, Strategy};

/// The most memories, tables and core instances that one component may have.
const MEMORIES: u32 = 2;
const TABLES: u32 = 16;
const CORE_INSTANCES: u32 = 64;
/// Pool slots per trial for the agent and the backends.
pub(crate) const PLAIN_INSTANCES: u32 = 16;
/// Pool slots per trial for the fixes and the faults.
const LAYER_INSTANCES: u32 = (MAX_FIXES + MAX_FAULTS_AT_ONCE) as u32;
/// Up to this much of a memory is reset by copying, which is cheaper than faulting it in again.
const RESIDENT_BYTES: usize = 512 << 10;

/// The same limit where the kernel can list dirty pages. It is higher, as runtimes write megabytes.
const RESIDENT_WRITTEN_BYTES: usize = 16 << 20;
/// The Wasm stack size under Winch. It is twice Cranelift's, because Winch's frames are larger.
const WINCH_STACK_BYTES: usize = 1 << 20;

/// Spare room for an unpooled memory, which is copied when that runs out. Too little makes growth quadratic.
const GROWTH_RESERVE_BYTES: u64 = 32 << 20;
/// The spare room when the system refused the pool, which means that address space is short.
const SMALL_GROWTH_RESERVE_BYTES: u64 = 1 << 20;

pub struct Engines {
    /// The engine for all but the layers that export async functions. It is faster without support for those.
    pub plain: Engine,
    pub concurrent: Engine,
}

impl Engines {
    pub fn new(strategy: Strategy, jobs: Option<u32>, cache: Option<Cache>) -> Result<Self> {
        Ok(Self {
            plain: engine(
                strategy,
                false,
                jobs.map(|jobs| jobs * (PLAIN_INSTANCES + LAYER_INSTANCES)),
                cache.clone(),
            )?,
            concurrent: engine(strategy, true, jobs.map(|jobs| jobs * LAYER_INSTANCES), cache)?,
        })
    }
}

fn engine(strategy: Strategy, concurrent: bool, slots: Option<u32>, cache: Option<Cache>) -> Result<Engine> {
    let mut config = Config::new();
    config
        .strategy(strategy)
        .consume_fuel(true)
        .cranelift_nan_canonicalization(true)
        .relaxed_simd_deterministic(true)
        .wasm_backtrace_max_frames(None)
        .wasm_component_model_async(concurrent)
        .concurrency_support(concurrent)
        .cache(cache);
    if strategy == Strategy::Winch {
        config.max_wasm_stack(WINCH_STACK_BYTES);
    }
    // The pool reserves terabytes of address space, which `ulimit -v` and some kernels refuse.
    let pooled = slots.map(|slots| Engine::new(config.clone().allocation_strategy(pool(slots))));
    if let Some(Ok(pooled)) = pooled {
        return Ok(pooled);
    }
    let room_bytes = if slots.is_some() { SMALL_GROWTH_RESERVE_BYTES } else { GROWTH_RESERVE_BYTES };
    Ok(Engine::new(config.memory_reservation(0).memory_reservation_for_growth(room_bytes))?)
}

fn pool(instances: u32) -> PoolingAllocationConfig {
    let lists_pages = PoolingAllocationConfig::is_pagemap_scan_available();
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
        .linear_memory_keep_resident(if lists_pages { RESIDENT_WRITTEN_BYTES } else { RESIDENT_BYTES })
        .pagemap_scan(Enabled::Auto)
        .table_keep_resident(64 << 10)
        .async_stack_keep_resident(64 << 10);
    pool
}
