//! Compares a model's gradients with finite differences.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::VarMap;

use crate::autograd::leaf_grads::gradients;
use crate::autograd::mode::{enable_grad, no_grad};
use crate::backend::check::fail;
use crate::backend::lock;
use crate::backend::rng::tape::Tape;

const NAME: &str = "check_gradients";
/// One direction can be nearly orthogonal to an error.
const DIRECTIONS: usize = 2;
/// Relative to the parameter's root mean square. Large steps meet kinks, and small ones rounding.
const STEPS: [f64; 5] = [3e-2, 1e-2, 3e-3, 1e-3, 3e-4];
const ORDER_OF_STEPS: [usize; 5] = [2, 1, 3, 0, 4];
/// Relative to the gradient's norm, which is the typical slope along a direction.
const TOLERANCE: f64 = 0.02;

/// What [`check_gradients`] has found. Each list has parameters' names, in order.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct GradientCheck {
    /// Their gradient matches the differences.
    pub agreeing: Vec<String>,
    /// Their gradient is wrong or missing.
    pub disagreeing: Vec<String>,
    /// The loss does not depend on them, and their gradient says so.
    pub unused: Vec<String>,
    /// The differences are too noisy to tell, as for a key's bias, which softmax ignores. A model in
    /// f64 has fewer.
    pub undecided: Vec<String>,
}

impl GradientCheck {
    /// Whether no parameter disagrees, and some agree.
    pub fn passed(&self) -> bool {
        self.disagreeing.is_empty() && !self.agreeing.is_empty()
    }
}

impl fmt::Display for GradientCheck {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let lists = [
            &self.agreeing,
            &self.unused,
            &self.undecided,
            &self.disagreeing,
        ];
        let [agreeing, unused, undecided, disagreeing] = lists.map(Vec::len);
        write!(
            f,
            "{agreeing} agree, {unused} unused, {undecided} undecided, {disagreeing} disagree"
        )?;
        self.disagreeing
            .iter()
            .try_for_each(|name| write!(f, "\n  {name}"))
    }
}

/// Compares the gradient of each of the `variables` with central differences of `loss`, along two
/// random directions. It finds what no engine can see, such as routing through `to_vec2`.
///
/// The variables must be f32 or f64. `loss` is called 4 to 20 times for each, so give it a small batch,
/// and clear any KV cache in it. Its elements are summed. Dropout draws the same masks each time.
/// BatchNorm's running statistics are not checked. Every variable ends with the value that it had.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fused::{Init, VarMap, check_gradients};
///
/// let (variables, device) = (VarMap::new(), &Device::Cpu);
/// let weight = variables.get(3, "weight", Init::Const(2.), DType::F32, device)?;
/// let gate = variables.get((), "gate", Init::Const(3.), DType::F32, device)?;
/// let check = check_gradients(&variables, || weight.sqr()? * f64::from(gate.to_scalar::<f32>()?))?;
/// assert_eq!((check.agreeing, check.disagreeing), (vec!["weight".into()], vec!["gate".into()]));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn check_gradients(
    variables: &VarMap,
    mut loss: impl FnMut() -> Result<Tensor>,
) -> Result<GradientCheck> {
    let mut variables = Vec::from_iter(lock(variables.data()).clone());
    variables.sort_by(|a, b| a.0.cmp(&b.0));
    let (statistics, parameters): (Vec<_>, Vec<_>) = (variables.into_iter())
        .filter(|(_, variable)| variable.dtype().is_float() && variable.elem_count() > 0)
        .partition(|(name, _)| name.ends_with("running_mean") || name.ends_with("running_var"));
    let is_half = |(_, variable): &&(_, Var)| !matches!(variable.dtype(), DType::F32 | DType::F64);
    if let Some((name, variable)) = parameters.iter().find(is_half) {
        return fail(
            NAME,
            name,
            "be f32 or f64, for differences to resolve",
            variable.dtype().as_str(),
        );
    }
    let _statistics: Vec<_> = statistics
        .iter()
        .map(|(_, v)| Original::of(v))
        .collect::<Result<_>>()?;

    let (first, tape) = Tape::record(|| enable_grad(&mut loss));
    let store = gradients(&first?)?;
    let mut evaluate = || Value::of(&tape.recompute(|| no_grad(&mut loss)).0?);
    let (value, again) = (evaluate()?, evaluate()?);
    if !value.sum.is_finite() || value.sum != again.sum {
        let got = format!("{}, then {}", value.sum, again.sum);
        return fail(
            NAME,
            "the loss",
            "be finite, and the same when it is computed again",
            got,
        );
    }

    let mut check = GradientCheck::default();
    for (name, variable) in &parameters {
        let list = match judge(
            name,
            variable,
            store.get(variable),
            value.sum,
            &mut evaluate,
        )? {
            Verdict::Unused => &mut check.unused,
            Verdict::Agrees => &mut check.agreeing,
            Verdict::Undecided => &mut check.undecided,
            Verdict::Disagrees => &mut check.disagreeing,
        };
        list.push(name.clone());
    }
    Ok(check)
}

/// Of several directions, the last kind counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Unused,
    Agrees,
    Undecided,
    Disagrees,
}

/// Puts a variable's value back, also after an error or a panic.
struct Original<'a>(&'a Var, Tensor);

impl<'a> Original<'a> {
    fn of(variable: &'a Var) -> Result<Self> {
        Ok(Self(variable, variable.detach().force_contiguous()?))
    }
}

impl Drop for Original<'_> {
    fn drop(&mut self) {
        // Only a lost device can fail this, and then every later call fails too.
        let _ = self.0.set(&self.1);
    }
}

struct Value {
    sum: f64,
    /// How far rounding the elements alone may have moved it.
    rounding: f64,
}

impl Value {
    fn of(loss: &Tensor) -> Result<Self> {
        let epsilon = match loss.dtype() {
            DType::F64 => f64::EPSILON,
            DType::F32 => f32::EPSILON.into(),
            _ => half::bf16::EPSILON.into(),
        };
        let elements = on_host(loss)?;
        Ok(Self {
            sum: elements.iter().sum(),
            rounding: epsilon * norm(&elements),
        })
    }
}

fn on_host(tensor: &Tensor) -> Result<Vec<f64>> {
    let tensor = tensor.detach().flatten_all()?.to_device(&Device::Cpu)?;
    tensor.to_dtype(DType::F64)?.to_vec1()
}

fn norm(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>().sqrt()
}

/// Signs that depend on `seed` alone, so that a check repeats.
fn random_signs(seed: (&str, usize), len: usize) -> Vec<f32> {
    let hasher = BuildHasherDefault::<DefaultHasher>::new();
    let words = (0usize..).map(|word| hasher.hash_one((seed, word)));
    let bits = words.flat_map(|word| (0..64).map(move |bit| word >> bit & 1));
    bits.take(len)
        .map(|bit| if bit == 0 { 1.0 } else { -1.0 })
        .collect()
}

fn judge(
    name: &str,
    variable: &Var,
    gradient: Option<&Tensor>,
    loss: f64,
    evaluate: &mut dyn FnMut() -> Result<Value>,
) -> Result<Verdict> {
    let (original, len) = (Original::of(variable)?, variable.elem_count());
    let gradient = gradient.map_or(Ok(Vec::new()), on_host)?;
    let size = match norm(&on_host(variable)?) / (len as f64).sqrt() {
        0.0 => 0.1,
        size => size,
    };
    let size = size
        * if variable.dtype() == DType::F64 {
            1e-3
        } else {
            1.0
        };
    let mut verdict = Verdict::Unused;
    for direction in 0..DIRECTIONS {
        let signs = random_signs((name, direction), len);
        let slope = gradient
            .iter()
            .zip(&signs)
            .map(|(g, &sign)| g * f64::from(sign))
            .sum();
        let signs = Tensor::from_vec(signs, variable.shape(), variable.device())?
            .to_dtype(variable.dtype())?;
        let mut at = |shift: f64| {
            variable.set(&(&original.1 + (&signs * shift)?)?)?;
            evaluate()
        };
        let difference = |step: f64| {
            let (above, below, width) = (at(step * size)?, at(-step * size)?, 2.0 * step * size);
            let bend = (above.sum - 2.0 * loss + below.sum).abs();
            Ok(Difference {
                quotient: (above.sum - below.sum) / width,
                rounding: (above.rounding + below.rounding) / width,
                bend: bend / width,
            })
        };
        verdict = verdict.max(compare(slope, norm(&gradient), difference)?);
    }
    Ok(verdict)
}

/// A central difference, and how far it may be from the slope.
#[derive(Clone, Copy, Default)]
struct Difference {
    quotient: f64,
    rounding: f64,
    /// Half the distance between the one-sided differences. A kink puts the quotient off by as much.
    bend: f64,
}

fn compare(
    slope: f64,
    typical: f64,
    mut difference: impl FnMut(f64) -> Result<Difference>,
) -> Result<Verdict> {
    if !typical.is_finite() {
        return Ok(Verdict::Disagrees);
    }
    let mut measured = [Difference::default(); STEPS.len()];
    for i in ORDER_OF_STEPS {
        measured[i] = difference(STEPS[i])?;
        let Difference {
            quotient, rounding, ..
        } = measured[i];
        if (quotient - slope).abs() < TOLERANCE * typical && rounding < typical {
            return Ok(Verdict::Agrees);
        }
    }
    if typical == 0.0 && measured.iter().all(|difference| difference.quotient == 0.0) {
        return Ok(Verdict::Unused);
    }
    // Noise changes with the step. A wrong gradient leaves the same gap at three in a row.
    let has_steady_gap = |three: &[Difference]| {
        let (middle, finest) = (three[1].quotient, three[2]);
        let gap = (middle - slope).abs();
        gap > 4.0 * finest.rounding.max(finest.bend)
            && three
                .iter()
                .all(|other| (other.quotient - middle).abs() < 0.1 * gap)
    };
    Ok(if measured.windows(3).any(has_steady_gap) {
        Verdict::Disagrees
    } else {
        Verdict::Undecided
    })
}
