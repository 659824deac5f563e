//! The Muon optimiser, which pretrains a network in fewer rounds than AdamW.
//!
//! It moves each weight matrix along its momentum, with all singular values set to about one. AdamW updates
//! the other parameters.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW};

const MOMENTUM: f64 = 0.95;
/// The fewest rows and columns of a parameter that is treated as a matrix.
const MIN_SIDE: usize = 12;

pub(super) struct Muon {
    /// Each matrix with its momentum.
    matrices: Vec<(Var, Tensor)>,
    others: AdamW,
}

impl Optimizer for Muon {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, settings: ParamsAdamW) -> Result<Self> {
        let is_matrix = |var: &Var| var.rank() == 2 && var.dims().iter().all(|side| *side >= MIN_SIDE);
        let (matrices, others): (Vec<_>, _) = vars.into_iter().partition(is_matrix);
        let matrices = matrices.into_iter().map(|var| Ok((var.clone(), var.zeros_like()?)));
        Ok(Self { matrices: matrices.collect::<Result<_>>()?, others: AdamW::new(others, settings)? })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let ParamsAdamW { lr: rate, weight_decay, .. } = *self.others.params();
        for (matrix, momentum) in &mut self.matrices {
            let Some(gradient) = gradients.get(matrix).map(Tensor::detach) else { continue };
            *momentum = ((&*momentum * MOMENTUM)? + &gradient)?;
            let direction = orthogonalise(&((&*momentum * MOMENTUM)? + gradient)?)?;
            // This gives the update the typical size of AdamW's, so that both can share a learning rate.
            let size = 0.2 * (matrix.dim(0)?.max(matrix.dim(1)?) as f64).sqrt();
            let decayed = (matrix.as_detached_tensor() * (1.0 - rate * weight_decay))?;
            matrix.set(&(decayed - (direction * (rate * size))?)?)?;
        }
        self.others.step(gradients)
    }

    fn learning_rate(&self) -> f64 {
        self.others.learning_rate()
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.others.set_learning_rate(rate);
    }
}

/// Brings the singular values of `matrix` near one, by five Newton-Schulz iterations with Muon's published
/// coefficients.
fn orthogonalise(matrix: &Tensor) -> Result<Tensor> {
    if matrix.dim(0)? > matrix.dim(1)? {
        return orthogonalise(&matrix.t()?.contiguous()?)?.t();
    }
    let mut matrix = matrix.broadcast_div(&(matrix.sqr()?.sum_all()?.sqrt()? + 1e-12)?)?;
    for _ in 0..5 {
        let gram = matrix.matmul(&matrix.t()?)?;
        let polynomial = ((gram.matmul(&gram)? * 2.0315)? - (gram * 4.775)?)?;
        matrix = (polynomial.matmul(&matrix)? + (matrix * 3.4445)?)?;
    }
    Ok(matrix)
}
