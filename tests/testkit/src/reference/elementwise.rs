//! The less common activations, PReLU, and the losses over pairs of elements.

use super::pointwise::logistic;
use super::{Expected, Given, row};
use crate::bounded::{Bounded, sum};

pub const ALPHA: f64 = 0.75;
pub const GAMMA: f64 = 1.25;
pub const SLOPE: f64 = 0.125;
pub const DELTA: f64 = 1.5;

fn step(is_on: bool) -> Bounded {
    f64::from(is_on).into()
}

/// A value without cancellation. candle lacks `ln_1p` and `exp_m1`, so its ops round next to 1.
fn near_one(given: &Given, value: f64, sensitivity: f64) -> Bounded {
    let scale = value.abs() * sensitivity + f64::from(given.composed);
    Bounded { value, scale }
}

pub fn squared_relu(_: &Given, x: Bounded) -> [Bounded; 2] {
    match x.value <= 0.0 {
        true => [step(false); 2],
        false => [x * x, x * 2.0],
    }
}

pub fn relu6(_: &Given, Bounded { value: x, .. }: Bounded) -> [Bounded; 2] {
    [x.clamp(0.0, 6.0).into(), step(x > 0.0 && x < 6.0)]
}

pub fn hard_sigmoid(_: &Given, Bounded { value: x, .. }: Bounded) -> [Bounded; 2] {
    let value = (x + 3.0).clamp(0.0, 6.0) / 6.0;
    [value.into(), step(x.abs() < 3.0) * (1.0 / 6.0)]
}

pub fn hard_swish(given: &Given, x: Bounded) -> [Bounded; 2] {
    let [gate, slope] = hard_sigmoid(given, x);
    [x * gate, gate + x * slope]
}

pub fn softplus(given: &Given, x: Bounded) -> [Bounded; 2] {
    let small = (x * -x.value.signum()).exp();
    let sensitivity = if small.value > 0.0 {
        small.scale / small.value
    } else {
        1.0
    };
    let rest = near_one(given, small.value.ln_1p(), sensitivity);
    [rest + x.value.max(0.0), logistic(x)[0]]
}

pub fn log_sigmoid(given: &Given, x: Bounded) -> [Bounded; 2] {
    let [value, slope] = softplus(given, x * -1.0);
    [value * -1.0, slope]
}

pub fn mish(given: &Given, x: Bounded) -> [Bounded; 2] {
    let [inner, inner_slope] = softplus(given, x);
    let value = inner.value.tanh();
    // `1 - tanh^2` is four times the slope of the logistic at twice the argument.
    let flatness = match given.composed {
        true => near_one(given, 1.0 - value * value, 1.0),
        false => logistic(inner * 2.0)[1] * 4.0,
    };
    let scale = value + inner.scale * flatness.value;
    let gate = Bounded { value, scale };
    [x * gate, gate + x * flatness * inner_slope]
}

pub fn elu(given: &Given, x: Bounded) -> [Bounded; 2] {
    match x.value > 0.0 {
        true => [x, step(true)],
        false => [
            near_one(given, x.value.exp_m1(), 1.0) * ALPHA,
            x.exp() * ALPHA,
        ],
    }
}

pub fn selu(given: &Given, x: Bounded) -> [Bounded; 2] {
    elu(given, x).map(|part| part * GAMMA)
}

pub fn leaky_relu(_: &Given, x: Bounded) -> [Bounded; 2] {
    let slope = if x.value > 0.0 { 1.0 } else { SLOPE };
    [x * slope, slope.into()]
}

/// With one weight, one for each channel, or one for each element.
pub fn prelu(given: &Given) -> Expected {
    let ([x, weight], dy) = ([0, 1].map(|i| given.arguments[i]), given.dys[0]);
    let run: usize = match weight.len() == x.len() {
        true => 1,
        false => given.dims.iter().skip(2).product(),
    };
    let is_positive = |i: usize| x[i].value > 0.0;
    let slope = |i: usize| {
        if is_positive(i) {
            step(true)
        } else {
            weight[i / run % weight.len()]
        }
    };
    let dweight = row(weight.len(), |which| {
        sum(x.len() / weight.len(), |k| {
            let i = (k / run * weight.len() + which) * run + k % run;
            if is_positive(i) {
                step(false)
            } else {
                dy[i] * x[i]
            }
        })
    });
    let [y, dx] = [x, dy].map(|values| row(x.len(), |i| values[i] * slope(i)));
    Expected::without_stats(y, vec![dx, dweight])
}

/// A pair's loss, and its derivatives by the input and by the target.
type Criterion = fn(&Given, Bounded, Bounded) -> [Bounded; 3];

pub fn mse(_: &Given, x: Bounded, target: Bounded) -> [Bounded; 3] {
    let error = Bounded::from(x.value - target.value);
    [error * error, error * 2.0, error * -2.0]
}

pub fn huber(_: &Given, x: Bounded, target: Bounded) -> [Bounded; 3] {
    let error = x.value - target.value;
    let value = match error.abs() <= DELTA {
        true => 0.5 * error * error,
        false => DELTA * (error.abs() - 0.5 * DELTA),
    };
    let slope = error.clamp(-DELTA, DELTA);
    [value, slope, -slope].map(Bounded::from)
}

pub fn binary_cross_entropy(given: &Given, x: Bounded, target: Bounded) -> [Bounded; 3] {
    let [[if_one, miss], [if_zero, hit]] = [x * -1.0, x].map(|x| softplus(given, x));
    let rest = target * -1.0 + 1.0;
    let by_target = if given.composed {
        if_one - if_zero
    } else {
        x * -1.0
    };
    [
        target * if_one + rest * if_zero,
        rest * hit - target * miss,
        by_target,
    ]
}

pub fn mean_of(given: &Given, criterion: Criterion) -> Expected {
    let [x, target] = [0, 1].map(|i| given.arguments[i]);
    let terms: Vec<_> = (0..x.len())
        .map(|i| criterion(given, x[i], target[i]))
        .collect();
    let share = 1.0 / x.len().max(1) as f64;
    let gradient = |k: usize| row(x.len(), |i| given.dys[0][0] * terms[i][k] * share);
    let loss = sum(x.len(), |i| terms[i][0]) * share;
    Expected::without_stats(vec![loss], vec![gradient(1), gradient(2)])
}
