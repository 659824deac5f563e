//! A network's parameters during training. They are initialised here because Candle's own random generator
//! cannot be seeded.

use std::collections::BTreeMap;
use std::sync::Mutex;

use candle_core::{DType, Device, Result, Shape, Tensor, Var};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// A network's tensors, by name.
pub(crate) type Weights = BTreeMap<String, Tensor>;

pub(super) struct Parameters {
    state: Mutex<(ChaCha8Rng, BTreeMap<String, Var>)>,
}

impl Parameters {
    pub fn seeded(seed: u64) -> Self {
        Self { state: Mutex::new((ChaCha8Rng::seed_from_u64(seed), BTreeMap::new())) }
    }

    /// A builder that creates and initialises each parameter when a network asks for it.
    pub fn builder(&self, dtype: DType, device: &Device) -> VarBuilder<'_> {
        VarBuilder::from_backend(Box::new(self), dtype, device.clone())
    }

    pub fn vars(&self) -> BTreeMap<String, Var> {
        self.state.lock().expect("nothing panics while it is held").1.clone()
    }

    /// A copy of the current weights, which further training does not change.
    pub fn snapshot(&self) -> Result<Weights> {
        self.vars().into_iter().map(|(name, var)| Ok((name, var.as_tensor().copy()?.detach()))).collect()
    }
}

impl SimpleBackend for &Parameters {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        let (random, vars) = &mut *self.state.lock().expect("nothing panics while it is held");
        let reach = (*shape.dims().last().unwrap_or(&1) as f64).sqrt().recip();
        let values = (0..shape.elem_count()).map(|_| match init {
            Init::Const(value) => value,
            Init::Uniform { lo, up } => random.random_range(lo..up),
            _ => random.random_range(-reach..reach),
        });
        let values = Tensor::from_iter(values, &Device::Cpu)?.reshape(shape.clone())?;
        let var = Var::from_tensor(&values.to_dtype(dtype)?.to_device(device)?)?;
        Ok(vars.entry(name.into()).or_insert(var).as_tensor().clone())
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        candle_core::bail!("{name} cannot be made without a shape")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.vars().contains_key(name)
    }
}
