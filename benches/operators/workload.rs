//! The tensors that an operator is timed on, and the bytes that it must move.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::ops;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::Zipf;
use testkit::records::elementwise::{ACTIVATIONS, LOSSES, PRELUS};
use testkit::records::{self, Argument, Operator, indexing, pointwise};
use testkit::reference::pointwise::DROP_P;

/// A vocabulary is half as large again as the number of indices.
fn vocab_size(count: usize) -> usize {
    count + count / 2
}

fn ids(
    dims: &[usize],
    device: &Device,
    draw: fn(&mut SmallRng, usize) -> usize,
) -> Result<Vec<Tensor>> {
    let mut rng = SmallRng::seed_from_u64(0);
    let ids = (0..dims[0]).map(|_| draw(&mut rng, vocab_size(dims[0])) as u32);
    Ok(vec![Tensor::from_iter(ids, device)?])
}

const UNIFORM: Operator = Operator {
    constants: |dims, device| {
        ids(dims, device, |rng, vocab_size| {
            rng.random_range(0..vocab_size)
        })
    },
    ..indexing::EMBEDDING
};

/// Both favour the last token, whose sum starts last.
pub const SKEWED: [Operator; 2] = [
    Operator {
        name: "embedding of Zipf ids",
        constants: |dims, device| {
            ids(dims, device, |rng, vocab_size| {
                vocab_size
                    - rng.sample(Zipf::new(vocab_size as f64, 1.0).expect("a valid exponent"))
                        as usize
            })
        },
        ..UNIFORM
    },
    Operator {
        name: "embedding of one id",
        constants: |dims, device| ids(dims, device, |_, vocab_size| vocab_size - 1),
        ..UNIFORM
    },
];

/// The tests' record cannot write a mask, because it would not know which.
const MASKED: Operator = Operator {
    apply: |a| Ok(vec![ops::dropout_with_mask(&a[0], DROP_P)?.0]),
    ..pointwise::DROPOUT_WITH_MASK
};

pub fn main_operators() -> impl Iterator<Item = &'static Operator> {
    let replace = |operator: &'static Operator| {
        [&UNIFORM, &MASKED]
            .into_iter()
            .find(|other| other.name == operator.name)
            .unwrap_or(operator)
    };
    let is_usual = |operator: &&Operator| rare_operators().all(|rare| rare.name != operator.name);
    records::kernels().filter(is_usual).map(replace)
}

/// Those with a table of their own.
pub fn rare_operators() -> impl Iterator<Item = &'static Operator> {
    [ACTIVATIONS, PRELUS, LOSSES].into_iter().flatten()
}

pub struct Workload {
    /// The arguments, then the constants.
    pub inputs: Vec<Tensor>,
    pub dys: Vec<Tensor>,
    /// What the forward and the backward must read or write.
    pub bytes: [usize; 2],
}

/// Random data to cut operands from: two activations, then two incoming gradients.
pub struct Pool([Tensor; 4]);

impl Pool {
    /// The first has room for a packed activation or a table.
    pub fn new(len: usize, dtype: DType, device: &Device) -> Result<Self> {
        let draw = |len| Tensor::randn(0f32, 1.0, len, device)?.to_dtype(dtype);
        let spare = len + len / 8;
        Ok(Self([
            draw(2 * len)?,
            draw(spare)?,
            draw(spare)?,
            draw(spare)?,
        ]))
    }

    pub fn cut(&self, source: usize, dims: &[usize]) -> Result<Tensor> {
        self.0[source]
            .narrow(0, 0, dims.iter().product())?
            .reshape(dims)
    }

    pub fn workload(&self, operator: &Operator, dims: &[usize]) -> Result<Workload> {
        let (dtype, device) = (self.0[0].dtype(), self.0[0].device());
        let (mut inputs, mut activations) = (Vec::new(), 0);
        let bytes = |tensor: &Tensor| tensor.elem_count() * tensor.dtype().size_in_bytes();
        for (i, (_, kind)) in operator.arguments.iter().enumerate() {
            inputs.push(match operator.family() {
                "embedding" => self.cut(i, &[vocab_size(dims[0]), dims[1]])?,
                _ => self.cut(i, &operator.dims_of(*kind, dims))?,
            });
            if matches!(kind, Argument::Activation | Argument::Packed) {
                activations += bytes(&inputs[i]);
            }
        }
        inputs.extend((operator.constants)(dims, device)?);
        let dy = |i| {
            self.cut(2 + i, &(operator.output_dims)(dims))?
                .to_dtype(operator.output_dtype(dtype))
        };
        let dys = (0..operator.outputs).map(dy).collect::<Result<Vec<_>>>()?;

        let y = bytes(&dys[0]);
        let bytes = match operator.family() {
            // Its backward reads the sum alone, and the inputs share one gradient.
            "add_rms_norm" => [4 * y; 2],
            "dropout" => [inputs.iter().map(bytes).sum::<usize>() + y; 2],
            "embedding" | "index_select" => [2 * y, activations + y],
            "softmax" => [activations + y, activations + 2 * y],
            _ => [activations + y, 2 * activations + y],
        };
        Ok(Workload { inputs, dys, bytes })
    }
}
