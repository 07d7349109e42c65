//! Times `Tensor`'s own elementwise methods and reductions beside a copy. With scripts/with-patch they
//! are this crate's kernels, and otherwise candle's. An argument picks those whose names have it.

use candle_core::{D, DType, Result, Tensor};
use serde_json::json;
use testkit::timer::{Contender, Pace};

type Method = fn(&Tensor, &Tensor) -> Result<Tensor>;

/// A name, the shape of both inputs but for their batch, the inputs' worth of bytes that it must move,
/// and the method.
const METHODS: &[(&str, [usize; 3], f64, Method)] = &[
    ("copy", [12, 512, 512], 2.0, |a, _| a.copy()),
    ("add", [12, 512, 512], 3.0, |a, b| a + b),
    ("mul", [12, 512, 512], 3.0, |a, b| a * b),
    ("affine", [12, 512, 512], 2.0, |a, _| a * 0.125),
    ("exp", [12, 512, 512], 2.0, |a, _| a.exp()),
    ("cast", [12, 512, 512], 0.0, |a, _| {
        a.to_dtype(if a.dtype() == DType::F32 {
            DType::BF16
        } else {
            DType::F32
        })
    }),
    ("add a mask", [12, 512, 512], 2.0, |a, b| {
        a.broadcast_add(&b.narrow(1, 0, 1)?.narrow(2, 0, 1)?)
    }),
    ("add a mask, rows of 197", [81, 197, 197], 2.0, |a, b| {
        a.broadcast_add(&b.narrow(1, 0, 1)?.narrow(2, 0, 1)?)
    }),
    (
        "scale channels, planes of 49",
        [65536, 7, 7],
        2.0,
        |a, b| a.broadcast_mul(&b.flatten_all()?.narrow(0, 0, 65536)?.reshape(((), 1, 1))?),
    ),
    ("split heads", [4096, 12, 64], 2.0, |a, _| {
        a.transpose(1, 2)?.contiguous()
    }),
    ("transpose", [12, 512, 512], 2.0, |a, _| a.t()?.contiguous()),
    ("to channels last", [1024, 56, 56], 2.0, |a, _| {
        a.permute((0, 2, 3, 1))?.contiguous()
    }),
    ("add a transpose", [12, 512, 512], 3.0, |a, b| a.t()? + b),
    ("cat", [12, 512, 512], 4.0, |a, b| {
        Tensor::cat(&[a, b], D::Minus1)
    }),
    ("sum of rows", [12, 512, 512], 1.0, |a, _| {
        a.sum_keepdim(D::Minus1)
    }),
    ("max of rows", [12, 512, 512], 1.0, |a, _| {
        a.max_keepdim(D::Minus1)
    }),
    ("sum of columns", [12, 512, 512], 1.0, |a, _| {
        a.sum((0, 1, 2))
    }),
    ("sum of channels", [1024, 56, 56], 1.0, |a, _| {
        a.sum((0, 2, 3))
    }),
    ("sum of all", [12, 512, 512], 1.0, |a, _| a.sum_all()),
];

fn main() -> anyhow::Result<()> {
    let mut timer = testkit::timer!(Pace::Steady);
    let (device, by) = (
        timer.device.clone(),
        if cfg!(patched) { "fused" } else { "stock" },
    );
    let (batch, dtype) = if device.is_cuda() {
        (32, DType::BF16)
    } else {
        (8, DType::F32)
    };
    for &(name, [outer, rows, columns], passes, method) in METHODS {
        if !timer.wants(name) {
            continue;
        }
        let draw =
            || Tensor::randn(0f32, 1.0, (batch, outer, rows, columns), &device)?.to_dtype(dtype);
        let (a, b) = (draw()?, draw()?);
        // A cast moves an f32 and a half.
        let bytes = if name == "cast" {
            6.0
        } else {
            passes * dtype.size_in_bytes() as f64
        };
        let facts = json!({"bytes": (bytes * a.elem_count() as f64) as usize});
        timer.measure(
            name,
            facts,
            &[Contender::new(by, "forward", || method(&a, &b))],
        )?;
    }
    // The three kinds of product in the two passes of ViT's attention.
    if device.is_cuda() {
        let draw =
            |columns| Tensor::randn(0f32, 1.0, (768, 197, columns), &device)?.to_dtype(dtype);
        let (q, weights) = (draw(64)?, draw(197)?);
        let products = || {
            Ok([
                q.matmul(&q.t()?)?,
                weights.matmul(&q)?,
                weights.t()?.matmul(&q)?,
            ])
        };
        let facts = json!({"bytes": 2 * (3 * weights.elem_count() + 6 * q.elem_count())});
        timer.measure(
            "attention's products, 197 tokens",
            facts,
            &[Contender::new(by, "forward", products)],
        )?;
    }
    Ok(timer.finish()?)
}
