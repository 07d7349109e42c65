//! Activations, gates and dropout.

use std::f64::consts::{FRAC_1_SQRT_2, PI, TAU};

use super::{Expected, Given, Row, row};
use crate::bounded::Bounded;

pub const THRESHOLD: f64 = 0.5;
pub const REPLACEMENT: f64 = -3.0;
pub const DROP_P: f32 = 0.1;
/// Seed and stream, with every half in use.
pub const KEY: [u64; 2] = [0x0123_4567_89ab_cdef, 0xfedc_ba98_7654_3210];

/// An activation's value and derivative.
type Function = fn(&Given, Bounded) -> [Bounded; 2];

pub fn logistic(z: Bounded) -> [Bounded; 2] {
    let small = (z * -z.value.signum()).exp();
    let upper = (small + 1.0).recip();
    [
        if z.value < 0.0 { small * upper } else { upper },
        small * upper * upper,
    ]
}

pub fn gelu(_: &Given, x: Bounded) -> [Bounded; 2] {
    let factor = 2.0 * (2.0 / PI).sqrt();
    let [gate, slope] = logistic((x + x * x * x * 0.044715) * factor);
    [
        x * gate,
        gate + x * slope * (x * x * (3.0 * 0.044715) + 1.0) * factor,
    ]
}

pub fn gelu_erf(given: &Given, x: Bounded) -> [Bounded; 2] {
    let bell = (x * x * -0.5).exp();
    let tail = 0.5 * libm::erfc(x.value.abs() * FRAC_1_SQRT_2);
    // The tail is as sensitive as the bell. candle has no erfc, so its ops subtract from 1.
    let scale = if given.composed {
        1.0
    } else {
        bell.scale * (tail / bell.value).min(0.5)
    };
    let tail = Bounded { value: tail, scale };
    let gate = if x.value < 0.0 {
        tail
    } else {
        tail * -1.0 + 1.0
    };
    [x * gate, gate + x * bell * TAU.sqrt().recip()]
}

pub fn silu(_: &Given, x: Bounded) -> [Bounded; 2] {
    let [gate, slope] = logistic(x);
    [x * gate, gate + x * slope]
}

pub fn plain(given: &Given, function: Function) -> Expected {
    let both: Vec<_> = given.arguments[0]
        .iter()
        .map(|&x| function(given, x))
        .collect();
    let dx = row(both.len(), |i| given.dys[0][i] * both[i][1]);
    Expected::without_stats(row(both.len(), |i| both[i][0]), vec![dx])
}

pub fn gated(given: &Given, function: Function) -> Expected {
    let Expected {
        outputs, gradients, ..
    } = plain(given, function);
    let times = |a: &[Bounded], b: &[Bounded]| row(a.len(), |i| a[i] * b[i]);
    let (value, up) = (&outputs[0], given.arguments[1]);
    Expected::without_stats(
        times(value, up),
        vec![times(&gradients[0], up), times(value, given.dys[0])],
    )
}

pub fn swiglu(given: &Given) -> Expected {
    let halves: Vec<_> = given.arguments[0].chunks(given.dys[0].len()).collect();
    let mut expected = gated(
        &Given {
            arguments: &halves,
            ..*given
        },
        silu,
    );
    expected.gradients = vec![expected.gradients.concat()];
    expected
}

fn from_output(given: &Given, y: Row, slope: fn(Bounded) -> Bounded) -> Expected {
    let dx = row(y.len(), |i| {
        given.dys[0][i] * slope(given.y.unwrap_or(&y)[i])
    });
    Expected::without_stats(y, vec![dx])
}

pub fn sigmoid(given: &Given) -> Expected {
    let y = given.arguments[0].iter().map(|&x| logistic(x)[0]).collect();
    from_output(given, y, |y| y - y * y)
}

pub fn tanh(given: &Given) -> Expected {
    let y = given.arguments[0]
        .iter()
        .map(|x| x.value.tanh().into())
        .collect();
    from_output(given, y, |y| y * y * -1.0 + 1.0)
}

pub fn threshold(given: &Given, threshold: f64, replacement: f64) -> Expected {
    let x = given.arguments[0];
    let choose = |low: f64, high: &[Bounded]| {
        row(x.len(), |i| {
            if x[i].value <= threshold {
                low.into()
            } else {
                high[i]
            }
        })
    };
    Expected::without_stats(choose(replacement, x), vec![choose(0.0, given.dys[0])])
}

/// Philox4x32-10, one counter at a time.
pub fn philox(mut counter: [u32; 4], key: [u32; 2]) -> [u32; 4] {
    for round in 0..10u32 {
        let bumped = |k: usize, step: u32| key[k].wrapping_add(step.wrapping_mul(round));
        let (low0, high0) = counter[0].carrying_mul(0xD251_1F53, 0);
        let (low2, high2) = counter[2].carrying_mul(0xCD9E_8D57, 0);
        counter = [
            high2 ^ counter[1] ^ bumped(0, 0x9E37_79B9),
            low2,
            high0 ^ counter[3] ^ bumped(1, 0xBB67_AE85),
            low0,
        ];
    }
    counter
}

pub fn keeps(element: usize, p: f32, [seed, stream]: [u64; 2]) -> bool {
    let words = |value: u64| [value as u32, (value >> 32) as u32];
    let ([a, b], [c, d]) = (words(element as u64 / 4), words(stream));
    f64::from(philox([a, b, c, d], words(seed))[element % 4])
        >= (f64::from(p) * 2f64.powi(32)).round()
}

pub fn dropout(given: &Given) -> Expected {
    let factor = |i| f64::from(keeps(i, DROP_P, KEY)) / (1.0 - f64::from(DROP_P));
    let dropped = |values: &[Bounded]| row(values.len(), |i| values[i] * factor(i));
    Expected::without_stats(dropped(given.arguments[0]), vec![dropped(given.dys[0])])
}
