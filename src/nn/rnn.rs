//! candle-nn's recurrent layers, on this crate's operators. Their weights are used at every step, so
//! in half precision their gradients must be summed in f32.

use candle_core::{Module, Result, Tensor};
#[doc(no_inline)]
pub use candle_nn::rnn::*;
use candle_nn::{Init, VarBuilder};

use crate::autograd::mode::detach_under_no_grad;
use crate::kernels::activation::{sigmoid, tanh};
use crate::nn::linear::Linear;

/// The two linear maps that feed a cell's gates.
#[derive(Clone, Debug)]
struct Gates {
    of_input: Linear,
    of_hidden: Linear,
}

impl Gates {
    /// `inits` has the weight's and the bias's, for the input and for the hidden state.
    fn load(
        [gates, inputs, hidden]: [usize; 3],
        inits: [(Init, Option<Init>); 2],
        suffix: &str,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let layer = |side: &str, width: usize, (weight, bias): (Init, Option<Init>)| {
            let name = |kind: &str| format!("{kind}_{side}_{suffix}");
            let weight = vb.get_with_hints((gates * hidden, width), &name("weight"), weight)?;
            let bias = bias.map(|init| vb.get_with_hints(gates * hidden, &name("bias"), init));
            Result::Ok(Linear::new(weight, bias.transpose()?))
        };
        Ok(Self {
            of_input: layer("ih", inputs, inits[0])?,
            of_hidden: layer("hh", hidden, inits[1])?,
        })
    }

    fn zero_state(&self, batch: usize) -> Result<Tensor> {
        let weight = self.of_hidden.weight();
        Tensor::zeros((batch, weight.dim(1)?), weight.dtype(), weight.device())
    }
}

/// A long short-term memory layer, with PyTorch's parameters.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{RNN, VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::lstm(3, 4, Default::default(), vb)?;
/// let states = layer.seq(&Tensor::ones((2, 5, 3), DType::F32, &Device::Cpu)?)?;
/// assert_eq!(layer.states_to_tensor(&states)?.dims(), [2, 5, 4]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LSTM {
    gates: Gates,
    config: LSTMConfig,
}

impl LSTM {
    /// Loads the layer of `config.layer_idx`. Its direction only chooses the weights' names.
    pub fn new(
        in_dim: usize,
        hidden_dim: usize,
        config: LSTMConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let suffix = match config.direction {
            Direction::Forward => format!("l{}", config.layer_idx),
            Direction::Backward => format!("l{}_reverse", config.layer_idx),
        };
        let inits = [
            (config.w_ih_init, config.b_ih_init),
            (config.w_hh_init, config.b_hh_init),
        ];
        let gates = Gates::load([4, in_dim, hidden_dim], inits, &suffix, &vb)?;
        Ok(Self { gates, config })
    }

    /// The configuration that the layer was built from.
    pub fn config(&self) -> &LSTMConfig {
        &self.config
    }
}

/// [`LSTM::new`].
pub fn lstm(in_dim: usize, hidden_dim: usize, config: LSTMConfig, vb: VarBuilder) -> Result<LSTM> {
    LSTM::new(in_dim, hidden_dim, config, vb)
}

impl RNN for LSTM {
    type State = LSTMState;

    fn zero_state(&self, batch_dim: usize) -> Result<LSTMState> {
        let zeros = self.gates.zero_state(batch_dim)?;
        Ok(LSTMState::new(zeros.clone(), zeros))
    }

    fn step(&self, input: &Tensor, state: &LSTMState) -> Result<LSTMState> {
        let Gates {
            of_input,
            of_hidden,
        } = &self.gates;
        let all = (of_input.forward(input)? + of_hidden.forward(&state.h)?)?;
        let [admit, keep, candidate, emit] = split(&all)?;
        let c = ((sigmoid(&keep)? * &state.c)? + (sigmoid(&admit)? * tanh(&candidate)?)?)?;
        let h = (sigmoid(&emit)? * tanh(&c)?)?;
        Ok(LSTMState::new(h, detach_under_no_grad(c)))
    }

    fn states_to_tensor(&self, states: &[LSTMState]) -> Result<Tensor> {
        Tensor::stack(&Vec::from_iter(states.iter().map(LSTMState::h)), 1)
    }
}

/// A gated recurrent unit, with PyTorch's parameters. As in candle-nn, `states_to_tensor` puts the
/// steps side by side.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{RNN, VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::gru(3, 4, Default::default(), vb)?;
/// let states = layer.seq(&Tensor::ones((2, 5, 3), DType::F32, &Device::Cpu)?)?;
/// assert_eq!(layer.states_to_tensor(&states)?.dims(), [2, 20]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GRU {
    gates: Gates,
    config: GRUConfig,
}

impl GRU {
    /// Loads the first layer's weights.
    pub fn new(
        in_dim: usize,
        hidden_dim: usize,
        config: GRUConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let inits = [
            (config.w_ih_init, config.b_ih_init),
            (config.w_hh_init, config.b_hh_init),
        ];
        let gates = Gates::load([3, in_dim, hidden_dim], inits, "l0", &vb)?;
        Ok(Self { gates, config })
    }

    /// The configuration that the layer was built from.
    pub fn config(&self) -> &GRUConfig {
        &self.config
    }
}

/// [`GRU::new`].
pub fn gru(in_dim: usize, hidden_dim: usize, config: GRUConfig, vb: VarBuilder) -> Result<GRU> {
    GRU::new(in_dim, hidden_dim, config, vb)
}

impl RNN for GRU {
    type State = GRUState;

    fn zero_state(&self, batch_dim: usize) -> Result<GRUState> {
        self.gates.zero_state(batch_dim).map(|h| GRUState { h })
    }

    fn step(&self, input: &Tensor, state: &GRUState) -> Result<GRUState> {
        let [reset_x, update_x, candidate_x] = split(&self.gates.of_input.forward(input)?)?;
        let [reset_h, update_h, candidate_h] = split(&self.gates.of_hidden.forward(&state.h)?)?;
        let (reset, update) = (
            sigmoid(&(reset_x + reset_h)?)?,
            sigmoid(&(update_x + update_h)?)?,
        );
        let candidate = tanh(&(candidate_x + (reset * candidate_h)?)?)?;
        let h = ((&update * &state.h)? + ((1.0 - update)? * candidate)?)?;
        Ok(GRUState {
            h: detach_under_no_grad(h),
        })
    }

    fn states_to_tensor(&self, states: &[GRUState]) -> Result<Tensor> {
        Tensor::cat(&Vec::from_iter(states.iter().map(GRUState::h)), 1)
    }
}

/// The gates that lie side by side in `[batch, gates * hidden]`.
fn split<const N: usize>(all: &Tensor) -> Result<[Tensor; N]> {
    let width = all.dims2()?.1 / N;
    let mut gates: [Tensor; N] = std::array::from_fn(|_| all.clone());
    for (index, gate) in gates.iter_mut().enumerate() {
        *gate = all.narrow(1, index * width, width)?;
    }
    Ok(gates)
}
