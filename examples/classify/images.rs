//! Noisy pictures of shapes, each at a random place, size and brightness.

use candle_core::{Device, Result, Tensor};
use rand::Rng;
use rand_distr::StandardNormal;

pub const SIDE: usize = 16;

/// Whether a point is inside, where the shape fills the square from -1 to 1.
type Outline = fn(f32, f32) -> bool;

pub const SHAPES: [(&str, Outline); 5] = [
    ("disc", |x, y| x.hypot(y) < 1.0),
    ("ring", |x, y| (0.6..1.0).contains(&x.hypot(y))),
    ("plus", |x, y| x.abs().min(y.abs()) < 0.3),
    ("cross", |x, y| (x.abs() - y.abs()).abs() < 0.35),
    ("triangle", |x, y| 2.0 * x.abs() < y + 1.0),
];

const NOISE: f32 = 0.3;

/// Images, `[count, 1, SIDE, SIDE]`, and the number of the shape in each.
pub fn batch(count: usize, rng: &mut impl Rng, device: &Device) -> Result<(Tensor, Tensor)> {
    let (mut pixels, mut labels) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let label = rng.random_range(0..SHAPES.len());
        let radius = rng.random_range(4.0..6.5);
        let [left, top] = [(); 2].map(|()| rng.random_range(0.0..SIDE as f32 - 2.0 * radius));
        let brightness = rng.random_range(0.6..1.4);
        for pixel in 0..SIDE * SIDE {
            let x = ((pixel % SIDE) as f32 + 0.5 - left) / radius - 1.0;
            let y = ((pixel / SIDE) as f32 + 0.5 - top) / radius - 1.0;
            let inside = x.abs().max(y.abs()) < 1.0 && SHAPES[label].1(x, y);
            pixels.push(
                brightness * f32::from(inside) + NOISE * rng.sample::<f32, _>(StandardNormal),
            );
        }
        labels.push(label as u32);
    }
    let images = Tensor::from_vec(pixels, (count, 1, SIDE, SIDE), device)?;
    Ok((images, Tensor::from_vec(labels, count, device)?))
}
