//! Linear maps, rotations and cross entropies.

use candle_core::{Device, Result, Tensor};
use candle_fused::loss::{self, CrossEntropyOptions, Reduction};
use candle_fused::{Lora, backward, forward, ops, rotary_emb};

use super::Argument::{Activation, Expanding, PerOutput, Reducing, Weight};
use super::elementwise::LOSSES;
use super::{Operator, USUAL, only, single};
use crate::reference::training::{self as reference, LORA_SCALE, Objective};

/// The outputs of a linear map, and the rank of its adapter: aligned if its inputs are.
pub fn outputs_and_rank(inputs: usize) -> [usize; 2] {
    match inputs {
        0 => [0, 2],
        _ if inputs.is_multiple_of(8) => [24, 8],
        _ => [5, 3],
    }
}

pub const LINEAR: Operator = Operator {
    name: "linear",
    arguments: &[("x", Activation), ("weight", Weight), ("bias", PerOutput)],
    output_dims: |dims| {
        let (inputs, leading) = dims.split_last().unwrap();
        [leading, &outputs_and_rank(*inputs)[..1]].concat()
    },
    apply: |a| Ok(vec![ops::linear(&a[0], &a[1], a.get(2))?]),
    backward: |s, w| {
        let (a, needs_grad) = (s.arguments, [w[0], w[1], w.get(2) != Some(&false)]);
        let gradients = backward::linear(&s.dys[0], &a[0], &a[1], a.get(2), needs_grad)?;
        Ok(gradients[..a.len()].to_vec())
    },
    reference: reference::linear,
    ..USUAL
};

pub const LINEAR_WITHOUT_BIAS: Operator = Operator {
    name: "linear without a bias",
    arguments: &[("x", Activation), ("weight", Weight)],
    ..LINEAR
};

fn lora(a: &[Tensor]) -> Result<Lora> {
    Lora::new(a[3].clone(), a[4].clone(), LORA_SCALE)
}

const LORA_LINEAR: Operator = Operator {
    name: "lora_linear",
    arguments: &[
        ("x", Activation),
        ("weight", Weight),
        ("bias", PerOutput),
        ("a", Reducing),
        ("b", Expanding),
    ],
    apply: |a| {
        Ok(vec![ops::lora_linear(
            &a[0],
            &a[1],
            Some(&a[2]),
            &lora(a)?,
        )?])
    },
    backward: |s, w| {
        let (a, lora, needs_grad) = (s.arguments, lora(s.arguments)?, w.try_into().unwrap());
        let (_, reduced) = forward::lora_linear(&a[0], &a[1], Some(&a[2]), &lora)?;
        Ok(backward::lora_linear(
            &s.dys[0],
            &a[0],
            &a[1],
            Some(&a[2]),
            &lora,
            &reduced,
            needs_grad,
        )?
        .into())
    },
    ..LINEAR
};

/// Two f32 tables that are longer than the sequence.
fn tables<const AXIS: usize, const PER_BATCH: bool>(
    dims: &[usize],
    device: &Device,
) -> Result<Vec<Tensor>> {
    let shape = [dims[0], dims[AXIS] + 1, dims[3] / 2];
    let shape = &shape[usize::from(!PER_BATCH)..];
    let table = |function: fn(f32) -> f32| {
        let values = (0..shape.iter().product()).map(|i: usize| function(i as f32));
        Tensor::from_vec(values.collect(), shape, device)
    };
    [f32::cos, f32::sin].into_iter().map(table).collect()
}

pub const ROPE: Operator = Operator {
    name: "rope",
    arguments: &[("xs", Activation)],
    fit: |dims| {
        let padded = [&[1; 4], dims].concat();
        let (batch, [middle, inner, width]) = padded.split_last_chunk().unwrap();
        vec![
            batch.iter().product(),
            *middle,
            *inner,
            width.next_multiple_of(2),
        ]
    },
    constants: tables::<2, false>,
    apply: |a| Ok(vec![rotary_emb::rope(&a[0], &a[1], &a[2])?]),
    backward: |s, w| {
        only(
            w,
            backward::rope(&s.dys[0], &s.arguments[1], &s.arguments[2]),
        )
    },
    reference: |given| reference::rope(given, 2, false),
    ..USUAL
};

pub const ROPE_I: Operator = Operator {
    name: "rope_i",
    constants: tables::<2, true>,
    apply: |a| Ok(vec![rotary_emb::rope_i(&a[0], &a[1], &a[2])?]),
    backward: |s, w| {
        only(
            w,
            backward::rope_i(&s.dys[0], &s.arguments[1], &s.arguments[2]),
        )
    },
    reference: |given| reference::rope(given, 2, true),
    ..ROPE
};

pub const ROPE_THD: Operator = Operator {
    name: "rope_thd",
    constants: tables::<1, true>,
    apply: |a| Ok(vec![rotary_emb::rope_thd(&a[0], &a[1], &a[2])?]),
    backward: |s, w| {
        only(
            w,
            backward::rope_thd(&s.dys[0], &s.arguments[1], &s.arguments[2]),
        )
    },
    reference: |given| reference::rope(given, 1, false),
    ..ROPE
};

const PLAIN: Objective = Objective {
    smoothing: 0.0,
    z_loss: 0.0,
    cap: None,
    is_mean: Some(true),
};

/// Each with whether it has class weights.
const OBJECTIVES: [(Objective, bool); 4] = [
    (PLAIN, false),
    (
        Objective {
            smoothing: 0.125,
            z_loss: 0.0625,
            cap: Some(2.5),
            ..PLAIN
        },
        true,
    ),
    (
        Objective {
            smoothing: 0.25,
            is_mean: None,
            ..PLAIN
        },
        false,
    ),
    (
        Objective {
            z_loss: 0.03125,
            is_mean: Some(false),
            ..PLAIN
        },
        true,
    ),
];

fn options(kind: usize, class_weights: Option<&Tensor>) -> CrossEntropyOptions {
    let (objective, mut options) = (OBJECTIVES[kind].0, CrossEntropyOptions::new());
    (options.soft_cap, options.class_weights) = (objective.cap, class_weights.cloned());
    let reduction = objective.is_mean.map(|is_mean| {
        if is_mean {
            Reduction::Mean
        } else {
            Reduction::Sum
        }
    });
    options
        .with_label_smoothing(objective.smoothing)
        .with_z_loss(objective.z_loss)
        .with_reduction(reduction.unwrap_or(Reduction::None))
        .with_f32_output(kind == 1)
}

/// Targets from the first class to the last, of which every fifth is ignored; and any class weights.
fn targets(kind: usize, rows: usize, classes: usize, device: &Device) -> Result<Vec<Tensor>> {
    let class = |i: usize| (i % 5 != 3).then(|| (classes - 1 + i * i * 7) % classes);
    let mut constants = vec![match kind {
        0 | 2 => Tensor::from_iter(
            (0..rows).map(|i| class(i).map_or(u32::MAX, |c| c as u32)),
            device,
        )?,
        _ => Tensor::from_iter(
            (0..rows).map(|i| class(i).map_or(-100, |c| c as i64)),
            device,
        )?,
    }];
    if OBJECTIVES[kind].1 {
        constants.push(Tensor::from_iter(
            (0..classes).map(|j| 0.25 + (j % 7) as f32 / 4.0),
            device,
        )?);
    }
    Ok(constants)
}

const fn cross_entropy<const KIND: usize>(name: &'static str) -> Operator {
    Operator {
        name,
        arguments: &[("logits", Activation)],
        fit: |dims| {
            let width = dims[dims.len() - 1].max(1);
            vec![dims.iter().product::<usize>() / width, width]
        },
        output_dims: |dims| dims[..usize::from(OBJECTIVES[KIND].0.is_mean.is_none())].to_vec(),
        constants: |dims, device| targets(KIND, dims[0], dims[1], device),
        widens: KIND == 1,
        apply: |a| {
            Ok(vec![match KIND {
                0 => loss::cross_entropy(&a[0], &a[1])?,
                _ => loss::cross_entropy_with(&a[0], &a[1], &options(KIND, a.get(2)))?,
            }])
        },
        forward: Some(|a| {
            forward::cross_entropy(&a[0], &a[1], &options(KIND, a.get(2))).map(single)
        }),
        backward: |s, w| {
            let (a, options) = (s.arguments, options(KIND, s.arguments.get(2)));
            only(
                w,
                backward::cross_entropy(&s.dys[0], &a[0], &a[1], s.stats(), &options),
            )
        },
        reference: |given| reference::cross_entropy(given, OBJECTIVES[KIND].0),
        ..USUAL
    }
}

/// All but the plain one take several chunks, of which the last is short.
fn chunked(kind: usize, a: &[Tensor]) -> CrossEntropyOptions {
    let mut options = options(kind, a.get(3));
    options.chunk_rows = (kind > 0).then(|| a[2].elem_count() / 3 + 1);
    options
}

const fn linear_cross_entropy<const KIND: usize>(name: &'static str) -> Operator {
    Operator {
        arguments: &[("hidden", Activation), ("weight", Weight)],
        constants: |dims, device| targets(KIND, dims[0], outputs_and_rank(dims[1])[0], device),
        widens: true,
        apply: |a| {
            Ok(vec![match KIND {
                0 => loss::linear_cross_entropy(&a[0], &a[1], &a[2])?,
                _ => loss::linear_cross_entropy_with(&a[0], &a[1], &a[2], &chunked(KIND, a))?,
            }])
        },
        forward: None,
        backward: |s, w| {
            let (a, options, needs_grad) = (s.arguments, chunked(KIND, s.arguments), [w[0], w[1]]);
            // The last kind leaves the weight's gradient to the backward pass.
            let early = [w[0], w[1] && KIND != 3];
            let (_, saved) = forward::linear_cross_entropy(&a[0], &a[1], &a[2], &options, early)?;
            Ok(backward::linear_cross_entropy(
                &s.dys[0], &a[0], &a[1], &a[2], &saved, &options, needs_grad,
            )?
            .into())
        },
        reference: |given| reference::linear_cross_entropy(given, OBJECTIVES[KIND].0),
        ..cross_entropy::<KIND>(name)
    }
}

pub const LINEARS: &[Operator] = &[LINEAR, LINEAR_WITHOUT_BIAS, LORA_LINEAR];

pub const ROPES: &[Operator] = &[ROPE, ROPE_I, ROPE_THD];

pub const CROSS_ENTROPIES: &[Operator] = &[
    cross_entropy::<0>("cross_entropy"),
    cross_entropy::<1>("cross_entropy with every option"),
    cross_entropy::<2>("cross_entropy smoothed, unreduced"),
    cross_entropy::<3>("cross_entropy weighted, summed"),
];

pub const LINEAR_CROSS_ENTROPIES: &[Operator] = &[
    linear_cross_entropy::<0>("linear_cross_entropy"),
    linear_cross_entropy::<1>("linear_cross_entropy with every option"),
    linear_cross_entropy::<2>("linear_cross_entropy smoothed, unreduced"),
    linear_cross_entropy::<3>("linear_cross_entropy weighted, summed"),
];

pub fn all() -> impl Iterator<Item = &'static Operator> {
    [
        LINEARS,
        ROPES,
        CROSS_ENTROPIES,
        LINEAR_CROSS_ENTROPIES,
        LOSSES,
    ]
    .into_iter()
    .flatten()
}
