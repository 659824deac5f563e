//! The layers that the networks share.
//!
//! In Candle 0.11, `conv1d` has wrong gradients, the fused norms and softmax have no gradients, and `Linear`
//! misreads a transposed tensor. These layers therefore use only slices, `matmul` and elementary operations.

use candle_core::{D, Result, Tensor};
use candle_nn::ops::{sigmoid, softmax};
use candle_nn::{Init, Linear, Module, VarBuilder};

/// A linear layer on the last dimension of its input.
pub(super) struct Dense(Linear);

impl Dense {
    pub fn new(inputs: usize, outputs: usize, vars: VarBuilder) -> Result<Self> {
        candle_nn::linear(inputs, outputs, vars).map(Self)
    }

    pub fn without_bias(inputs: usize, outputs: usize, vars: VarBuilder) -> Result<Self> {
        candle_nn::linear_no_bias(inputs, outputs, vars).map(Self)
    }
}

impl Module for Dense {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let mut shape = input.dims().to_vec();
        shape.pop();
        let rows = shape.iter().product();
        let mut output = input.contiguous()?.reshape((rows, ()))?.matmul(&self.0.weight().t()?)?;
        if let Some(bias) = self.0.bias() {
            output = (output + repeat_rows(&bias.unsqueeze(0)?, rows)?)?;
        }
        shape.push(output.dim(1)?);
        output.reshape(shape)
    }
}

/// Layer normalisation.
pub(super) struct Norm {
    gain: Tensor,
    bias: Tensor,
}

impl Norm {
    pub fn new(width: usize, vars: VarBuilder) -> Result<Self> {
        let gain = vars.get_with_hints(width, "gain", Init::Const(1.0))?;
        let bias = vars.get(width, "bias")?;
        Ok(Self { gain, bias })
    }
}

impl Module for Norm {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        candle_nn::ops::layer_norm_slow(input, &self.gain, &self.bias, 1e-5)
    }
}

/// A gated residual block, which adds a small network's output to its input, scaled by a learned gate.
pub(super) struct Gated {
    hidden: Dense,
    value: Dense,
    gate: Dense,
    norm: Norm,
}

impl Gated {
    pub fn new(width: usize, vars: VarBuilder) -> Result<Self> {
        let dense = |name| Dense::new(width, width, vars.pp(name));
        let norm = Norm::new(width, vars.pp("norm"))?;
        Ok(Self { hidden: dense("hidden")?, value: dense("value")?, gate: dense("gate")?, norm })
    }
}

impl Module for Gated {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let hidden = input.apply(&self.hidden)?.relu()?;
        let gated = (hidden.apply(&self.value)? * sigmoid(&hidden.apply(&self.gate)?)?)?;
        (input + gated)?.apply(&self.norm)
    }
}

const HEADS: usize = 2;

/// Multi-head attention over tensors of shape (batch, token, width), with a residual connection from the
/// queries.
pub(super) struct Attention {
    query: Dense,
    key: Dense,
    value: Dense,
    norm: Norm,
}

impl Attention {
    pub fn new(width: usize, vars: VarBuilder) -> Result<Self> {
        Ok(Self {
            query: Dense::new(width, width, vars.pp("query"))?,
            // A bias on the keys would add the same amount to every score, and so would have no effect.
            key: Dense::without_bias(width, width, vars.pp("key"))?,
            value: Dense::new(width, width, vars.pp("value"))?,
            norm: Norm::new(width, vars.pp("norm"))?,
        })
    }

    /// Attends from the last token to all tokens. The result has the shape (batch, width).
    pub fn last(&self, tokens: &Tensor) -> Result<Tensor> {
        self.attend(&tokens.narrow(1, tokens.dim(1)? - 1, 1)?, tokens, Ok)?.squeeze(1)
    }

    /// Sparse self-attention, in which only the `active` queries with the most uneven scores attend. The
    /// other queries get the mean of the values.
    pub fn sparse(&self, tokens: &Tensor, active: usize) -> Result<Tensor> {
        self.attend(tokens, tokens, |scores| {
            let fixed = scores.detach();
            let unevenness = (fixed.max(D::Minus1)? - fixed.mean(D::Minus1)?)?;
            let least = unevenness.sort_last_dim(false)?.0.narrow(D::Minus1, active - 1, 1)?;
            let is_active = unevenness.broadcast_ge(&least)?.to_dtype(scores.dtype())?;
            scores.broadcast_mul(&is_active.unsqueeze(D::Minus1)?)
        })
    }

    fn attend(
        &self,
        queries: &Tensor,
        tokens: &Tensor,
        mask: impl Fn(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (batch, _, width) = tokens.dims3()?;
        let heads = |input: &Tensor, layer: &Dense| {
            input.apply(layer)?.reshape((batch, (), HEADS, width / HEADS))?.transpose(1, 2)?.contiguous()
        };
        let scores = heads(queries, &self.query)?.matmul(&heads(tokens, &self.key)?.t()?.contiguous()?)?;
        let weights = softmax(&mask((scores / ((width / HEADS) as f64).sqrt())?)?, D::Minus1)?;
        let mixed =
            weights.matmul(&heads(tokens, &self.value)?)?.transpose(1, 2)?.reshape(queries.shape())?;
        (queries + mixed)?.apply(&self.norm)
    }
}

/// Repeats each row of a matrix `times` times. On a CPU, its gradient is several times faster than that of a
/// broadcast.
pub(super) fn repeat_rows(matrix: &Tensor, times: usize) -> Result<Tensor> {
    let rows = (0..matrix.dim(0)? as u32).flat_map(|row| std::iter::repeat_n(row, times));
    matrix.contiguous()?.index_select(&Tensor::from_iter(rows, matrix.device())?, 0)
}

/// Computes `x / sqrt(1 + |x| / 2)`, which compresses outliers and preserves their order.
pub(super) fn squash(input: &Tensor) -> Result<Tensor> {
    input / input.abs()?.affine(0.5, 1.0)?.sqrt()?
}
