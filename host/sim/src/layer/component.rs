//! A layer's compiled component, and a layer that is ready to run.

use std::sync::Arc;
use std::time::Duration;

use bulwark_common::limits::SETTLE_MS;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::target::Layer;
use wasmtime::Store;

use super::state::ExpressionCache;
use crate::bindings::layer::LayerPre;
use crate::bindings::middleware;
use crate::clock::{AgentTime, runtime};
use crate::error::PluginError;
use crate::sandbox::{InstanceIdentity, Sandbox};
use crate::trial::RunningTrial;

pub struct LayerComponent {
    pub digest: Digest,
    pub pre: LayerPre<Sandbox>,
    pub expressions: Arc<ExpressionCache>,
}

/// A layer that is configured, checked, and ready to be instantiated in each trial.
pub struct LoadedLayer {
    pub spec: Layer,
    /// The layer's own `summary`, and its `advice` on how to get the same protection in one's own code.
    pub description: middleware::Description,
    /// The name of the layer's component file. `digest` is that file's hash.
    pub file: String,
    pub digest: Digest,
    pub needs_task: bool,
    pub needs_outcome: bool,
    pub(super) component: Arc<LayerComponent>,
    pub(super) identity: InstanceIdentity,
    pub(super) setup: middleware::Setup,
    /// For each endpoint, whether its requests go through this layer.
    pub(crate) bound: Arc<[bool]>,
    /// Whether a new instance may replace one that failed. It may if no write depends on the lost state.
    pub(super) can_restart: bool,
}

impl LayerComponent {
    pub fn new_store(&self, trial: Arc<RunningTrial>, identity: &InstanceIdentity) -> Store<Sandbox> {
        let mut store = Sandbox::new_store(self.pre.engine(), trial, identity.clone(), None);
        store.data_mut().layer.expressions = Some(self.expressions.clone());
        store
    }

    /// Runs `questions` against a temporary instance, in an otherwise empty trial.
    pub fn with_temporary_instance<T>(
        &self,
        target: Arc<Target>,
        identity: &InstanceIdentity,
        questions: impl AsyncFnOnce(&middleware::Guest, &mut Store<Sandbox>) -> wasmtime::Result<T>,
    ) -> Result<T, PluginError> {
        runtime(AgentTime::Simulated).map_err(|error| PluginError::Host(format!("{error:#}")))?.block_on(
            async {
                let trial = Arc::new(RunningTrial::new(target, 0, Default::default()));
                let mut store = self.new_store(trial, identity);
                let answers = async {
                    let instance = self.pre.instantiate_async(&mut store).await?;
                    questions(instance.bulwark_plugin_middleware(), &mut store).await
                };
                match tokio::time::timeout(Duration::from_millis(SETTLE_MS), answers).await {
                    Ok(answers) => answers.map_err(|error| store.data().classify_error(&error)),
                    Err(_) => Err(PluginError::Trapped("never answered".into())),
                }
            },
        )
    }
}
