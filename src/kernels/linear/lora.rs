//! Low-rank adapters, which fine-tune a frozen [`Linear`](crate::Linear).

use candle_core::{DType, Device, Result, Tensor};

use crate::autograd::mode::Mode;
use crate::backend::check::{Check, fail};
use crate::backend::dtype::compute_dtype;
use crate::backend::rng::{BATCH_WORDS, RandomKey};
use crate::kernels::dropout::dropout_with_key;

const NAME: &str = "lora";

/// An adapter, which adds `scale * b a` to a weight.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_fused::{Linear, Lora};
///
/// let frozen = Linear::new(Tensor::ones((6, 4), DType::BF16, &Device::Cpu)?, None);
/// let lora = Lora::initial(frozen.weight(), 2, 2.0)?;
/// let layer = frozen.with_lora(lora.clone())?;
/// let y = layer.forward(&Tensor::ones((3, 4), DType::BF16, &Device::Cpu)?)?;
/// assert_eq!(y.backward()?.get(lora.b()).unwrap().dtype(), DType::F32);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lora {
    a: Tensor,
    b: Tensor,
    scale: f64,
    dropout: f32,
    /// The dropout mask of one call.
    key: Option<RandomKey>,
    /// Whether the model is not its base even without adapters.
    changes_base: bool,
}

impl Lora {
    /// `a` is `[rank, inputs]` and `b` is `[outputs, rank]`. PEFT's `scale` is `alpha / rank`.
    pub fn new(a: Tensor, b: Tensor, scale: f64) -> Result<Self> {
        for (name, matrix) in [("a", &a), ("b", &b)] {
            if matrix.rank() != 2 {
                return fail(
                    NAME,
                    name,
                    "have rank 2",
                    format!("shape {:?}", matrix.dims()),
                );
            }
        }
        if !scale.is_finite() {
            return fail(NAME, "scale", "be finite", scale);
        }
        Ok(Self {
            a,
            b,
            scale,
            dropout: 0.0,
            key: None,
            changes_base: false,
        })
    }

    /// Drops each element of the adapter's input with probability `p`, as PEFT's `lora_dropout`,
    /// except under [`no_grad`](crate::no_grad).
    pub fn with_dropout(self, p: f32) -> Result<Self> {
        check_dropout(NAME, p)?;
        Ok(Self { dropout: p, ..self })
    }

    /// New variables that leave `weight` as it is: `b` is zero, and `a` is uniform within
    /// `1 / sqrt(inputs)` of zero, from [`set_seed`](crate::set_seed). They are f32, or f64 for f64.
    pub fn initial(weight: &Tensor, rank: usize, scale: f64) -> Result<Self> {
        let (outputs, inputs) = weight.dims2()?;
        Self::initial_for(
            [outputs, inputs],
            rank,
            scale,
            compute_dtype(weight.dtype()),
            weight.device(),
        )
    }

    pub(crate) fn initial_for(
        [outputs, inputs]: [usize; 2],
        rank: usize,
        scale: f64,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        if rank == 0 {
            return fail(NAME, "rank", "be at least 1", rank);
        }
        let (key, bound) = (RandomKey::draw(), (inputs as f64).sqrt().recip());
        let words = (0..)
            .step_by(BATCH_WORDS / 4)
            .flat_map(|counter| key.words(counter));
        let values = words.map(|word| ((f64::from(word) + 0.5) / 2f64.powi(31) - 1.0) * bound);
        let a = Tensor::from_iter(values.take(rank * inputs), &Device::Cpu)?;
        let a = a
            .reshape((rank, inputs))?
            .to_dtype(dtype)?
            .to_device(device)?;
        let b = candle_core::Var::zeros((outputs, rank), dtype, device)?;
        Self::new(
            candle_core::Var::from_tensor(&a)?.into_inner(),
            b.into_inner(),
            scale,
        )
    }

    /// The matrix that reduces the input.
    pub fn a(&self) -> &Tensor {
        &self.a
    }

    /// The matrix that expands it to the output.
    pub fn b(&self) -> &Tensor {
        &self.b
    }

    /// What their product is multiplied by.
    pub fn scale(&self) -> f64 {
        self.scale
    }

    /// The probability that an element of its input is dropped.
    pub fn dropout(&self) -> f32 {
        self.dropout
    }

    /// The adapter as one call applies it, with a mask of its own; `None` if it is switched off.
    pub(crate) fn for_call(&self) -> Result<Option<Self>> {
        let mode = Mode::current();
        if !mode.adapters_enabled && self.changes_base {
            let expected = "differ from its base by adapters alone";
            let got = "one with other trained tensors: build the reference from the files instead";
            return fail("without_adapters", "the model", expected, got);
        }
        Ok(mode.adapters_enabled.then(|| Self {
            key: (self.dropout > 0.0 && mode.grad_enabled).then(RandomKey::draw),
            ..self.clone()
        }))
    }

    pub(crate) fn has_mask(&self) -> bool {
        self.key.is_some()
    }

    /// `x` under this call's mask. That is its own gradient too.
    pub(crate) fn masked(&self, x: &Tensor) -> Result<Tensor> {
        match self.key {
            Some(key) => dropout_with_key(x, self.dropout, key),
            None => Ok(x.clone()),
        }
    }

    pub(crate) fn rank(&self) -> usize {
        self.a.dims()[0]
    }

    pub(super) fn matrices_mut(&mut self) -> (&mut Tensor, &mut Tensor) {
        (&mut self.a, &mut self.b)
    }

    pub(crate) fn check_fits(&self, weight: &Tensor) -> Result<()> {
        let (check, (outputs, inputs)) = (Check::new(NAME, "weight", weight, 2)?, weight.dims2()?);
        check.tensor(
            "a",
            Some(&self.a),
            &[self.rank(), inputs],
            [self.a.dtype(); 2],
        )?;
        check.tensor(
            "b",
            Some(&self.b),
            &[outputs, self.rank()],
            [self.b.dtype(); 2],
        )
    }

    pub(crate) fn merge_into(&self, weight: &Tensor) -> Result<Tensor> {
        let wide = |tensor: &Tensor| {
            let tensor = tensor.detach().to_device(weight.device())?;
            tensor.to_dtype(compute_dtype(weight.dtype()))?.contiguous()
        };
        let change = (wide(&self.b)?.matmul(&wide(&self.a)?)? * self.scale)?;
        (wide(weight)? + change)?.to_dtype(weight.dtype())
    }

    /// Notes whether the model differs from its base even without adapters.
    pub(crate) fn with_changed_base(self, changes_base: bool) -> Self {
        Self {
            changes_base,
            ..self
        }
    }
}

pub(crate) fn check_dropout(operator: &str, p: f32) -> Result<()> {
    match (0.0..=1.0).contains(&p) {
        true => Ok(()),
        false => fail(operator, "dropout", "be between 0 and 1", p),
    }
}
