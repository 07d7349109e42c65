//! Any shape, layout, dtype and mask gives what f64 loops give.

use candle_core::{Result, Tensor};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use testkit::records;

use super::holds;
use crate::attention::case::Spec;
use crate::gemm::case::{Epilogue, Form, LAYOUTS, Product};
use crate::harness::Case;
use crate::support::{ALL_DTYPES, KERNEL_DTYPES, devices, own_devices, values};

/// How a tensor lies in a larger one, which is NaN elsewhere.
#[derive(Clone, Debug)]
pub struct Layout {
    /// For each axis: its rank in memory's order, and the slices before and after it.
    axes: Vec<(u8, usize, usize)>,
    offset: usize,
    /// An axis with a stride of 0.
    broadcast: Option<Index>,
}

pub fn layouts(count: usize) -> impl Strategy<Value = Vec<Layout>> {
    let gap = || prop_oneof![5 => Just(0), 1 => 1..4usize, 1 => Just(8)];
    let order = prop_oneof![3 => Just(0), 1 => 0..3u8];
    let axes = vec((order, gap(), gap()), 5);
    let layout = (axes, gap(), option::weighted(0.1, any::<Index>()));
    let layout = layout.prop_map(|(axes, offset, broadcast)| Layout {
        axes,
        offset,
        broadcast,
    });
    vec(layout, count)
}

impl Layout {
    fn of(&self, tensor: &Tensor) -> Result<Tensor> {
        let (dims, rank) = (tensor.dims(), tensor.rank());
        if rank == 0 {
            return Ok(tensor.clone());
        }
        let mut order: Vec<usize> = (0..rank).collect();
        order.sort_by_key(|&axis| self.axes[axis].0);
        let whole = |&axis: &usize| self.axes[axis].1 + dims[axis] + self.axes[axis].2;
        let stored: Vec<usize> = order.iter().map(whole).collect();
        let len: usize = stored.iter().product();

        let mut memory = vec![f64::NAN; self.offset + len];
        for (mut number, value) in values(tensor).into_iter().enumerate() {
            let mut index = self.axes.iter().map(|axis| axis.1).collect::<Vec<_>>();
            for axis in (0..rank).rev() {
                index[axis] += number % dims[axis];
                number /= dims[axis];
            }
            let place = (order.iter()).fold(0, |place, axis| place * whole(axis) + index[*axis]);
            memory[self.offset + place] = value;
        }
        let memory = Tensor::new(memory, &candle_core::Device::Cpu)?.to_dtype(tensor.dtype())?;
        let memory = memory.to_device(tensor.device())?;
        let mut view = memory.narrow(0, self.offset, len)?.reshape(stored)?;
        let place_of = |axis| order.iter().position(|&stored| stored == axis).unwrap();
        view = view.permute((0..rank).map(place_of).collect::<Vec<_>>())?;
        for (axis, &size) in dims.iter().enumerate() {
            view = view.narrow(axis, self.axes[axis].1, size)?;
        }
        match self.broadcast {
            Some(axis) => view.narrow(axis.index(rank), 0, 1)?.broadcast_as(dims),
            None => Ok(view),
        }
    }
}

pub fn lay_out<'a>(tensors: impl IntoIterator<Item = &'a mut Tensor>, layouts: &[Layout]) {
    for (tensor, layout) in tensors.into_iter().zip(layouts) {
        *tensor = layout.of(tensor).unwrap();
    }
}

fn shapes() -> impl Strategy<Value = Vec<usize>> {
    let width = prop_oneof![
        1..20usize,
        (1..40usize).prop_map(|packs| 8 * packs),
        1..700usize
    ];
    (2..5usize, vec(1..6usize, 1..3), width)
        .prop_map(|(first, middle, width)| [vec![first], middle, vec![width]].concat())
}

#[test]
fn operators() {
    let all: Vec<_> = records::all().collect();
    let names: Vec<_> = all.iter().map(|operator| operator.name).collect();
    let masks = vec(prop::bool::weighted(0.7), 5);
    let inputs = (
        select(names),
        select(&ALL_DTYPES),
        shapes(),
        layouts(6),
        masks,
    );
    holds(1500, inputs, |(name, dtype, dims, layouts, mask)| {
        let operator = all.iter().find(|operator| operator.name == name).unwrap();
        for device in devices() {
            let mut case = Case::new(operator, &dims, dtype, device);
            lay_out(case.tensors(), &layouts);
            case.check(&mask[..case.arguments.len()]);
        }
        Ok(())
    });
}

/// The references are IEEE arithmetic, so they put NaN wherever a formula does.
#[test]
fn a_nan_anywhere_reaches_only_what_depends_on_it() {
    let all: Vec<_> = records::all().collect();
    let names: Vec<_> = all.iter().map(|operator| operator.name).collect();
    let inputs = (
        select(names),
        select(&KERNEL_DTYPES),
        shapes(),
        any::<Index>(),
    );
    holds(600, inputs, |(name, dtype, dims, place)| {
        let operator = all.iter().find(|operator| operator.name == name).unwrap();
        for device in devices() {
            let mut case = Case::new(operator, &dims, dtype, device);
            let x = &mut case.arguments[0];
            let mut spoiled: Vec<f32> = values(x).iter().map(|&value| value as f32).collect();
            *place.get_mut(&mut spoiled) = f32::NAN;
            *x = crate::support::tensor(&spoiled, x.shape(), dtype, device);
            // The largest logit of a row with a NaN is unspecified, and the graph hides it.
            match operator.family() {
                "cross_entropy" => case.check_graph(&case.everything()),
                _ => case.check(&case.everything()),
            }
        }
        Ok(())
    });
}

fn attention_specs() -> impl Strategy<Value = Spec> {
    let tokens = (1..3usize, 1..150usize, 1..150usize);
    let heads = (1..3usize, 1..3usize, select(&[8, 24, 64, 128, 136]));
    let window = option::weighted(0.3, (0..100usize, 0..100usize));
    let kept = option::weighted(0.4, vec(0..2u8, 300));
    let cuts = option::weighted(0.3, vec(any::<[Index; 2]>(), 2..6));
    let masks = (
        any::<bool>(),
        window,
        option::weighted(0.2, 0.5..40.0),
        kept,
        cuts,
    );
    (tokens, heads, masks).prop_map(|((batch, queries, keys), (kv_heads, group, size), masks)| {
        let (causal, window, cap, kept, cuts) = masks;
        let batch = if cuts.is_some() { 1 } else { batch };
        let offsets = |cuts: Vec<[Index; 2]>| {
            [(0, queries), (1, keys)].map(|(side, tokens)| {
                let mut offsets: Vec<_> = cuts
                    .iter()
                    .map(|cut| cut[side].index(tokens + 1) as u32)
                    .collect();
                offsets.sort_unstable();
                offsets
            })
        };
        Spec {
            causal,
            window,
            cap,
            kept: kept.map(|kept| kept[..batch * keys].to_vec()),
            offsets: cuts.map(offsets),
            ..Spec::new([batch, queries, keys], [kv_heads * group, kv_heads, size])
        }
    })
}

#[test]
fn attention() {
    let devices = own_devices();
    let inputs = (
        attention_specs(),
        select(&ALL_DTYPES),
        layouts(4),
        any::<[bool; 3]>(),
    );
    holds(120, inputs, |(spec, dtype, layouts, needs_grad)| {
        for device in &devices {
            let mut case = spec.case(dtype, device);
            lay_out(&mut case.tensors, &layouts);
            case.check(needs_grad);
        }
        Ok(())
    });
}

#[test]
fn grouped_products() {
    let sizes = vec(prop_oneof![Just(0), 1..20usize, 1..200usize], 0..5);
    let width = || prop_oneof![1..40usize, (1..20usize).prop_map(|packs| 8 * packs)];
    let shape = (sizes, 1..9usize, [width(), width()]);
    let form = select(&[Form::Ends, Form::Sizes, Form::Lists]);
    let inputs = (
        select(&LAYOUTS),
        select(&KERNEL_DTYPES),
        shape,
        layouts(2),
        form,
    );
    holds(
        200,
        inputs,
        |(layout, dtype, (mut sizes, last, widths), layouts, form)| {
            sizes.push(last);
            for device in devices() {
                let Product { mut a, mut b, .. } =
                    Product::random(layout, &sizes, 0, widths, dtype, device);
                lay_out([&mut a, &mut b], &layouts);
                Product::new(layout, a, b, &sizes).check(form, Epilogue::default());
            }
            Ok(())
        },
    );
}
