//! Attention's values and gradients, across sizes, masks and dtypes.

pub mod case;
mod errors;
mod forms;
mod hard_inputs;
mod reference;
mod stock;

use std::ops::Range;

use approx::abs_diff_eq;
use candle_core::{DType, Device, Tensor};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rayon::ThreadPoolBuilder;

use crate::harness::{arithmetic, unit_roundoff};
use crate::sampling::{by_size, is_left_out, is_small, thinned};
use crate::support::{
    ALL_DTYPES, KERNEL_DTYPES, devices, finite_differences, gpus, own_devices, random, values,
    variable,
};
use case::{Case, Spec};

const ALL: [bool; 3] = [true; 3];

/// bf16 comes first, for the case that a small run takes for certain.
fn with_kernels() -> impl Iterator<Item = (DType, &'static Device)> {
    devices()
        .iter()
        .flat_map(|device| KERNEL_DTYPES.map(|dtype| (dtype, device)))
        .rev()
}

/// With devices whose cuBLAS handle the composed path has to itself.
fn with_every_dtype() -> impl Iterator<Item = (DType, Device)> {
    own_devices()
        .into_iter()
        .flat_map(|device| ALL_DTYPES.map(|dtype| (dtype, device.clone())))
}

/// Small, with every option that kernels take.
fn with_all_options() -> Spec {
    Spec {
        causal: false,
        window: Some((2, 1)),
        cap: Some(1.5),
        kept: Some(vec![1, 1, 0, 1, 1, 1, 1]),
        offsets: Some([vec![0, 2, 6], vec![0, 4, 7]]),
        ..Spec::new([1, 6, 7], [4, 2, 8])
    }
}

#[test]
fn the_reference_matches_finite_differences() {
    let mut case = with_all_options().case(DType::F64, &Device::Cpu);
    case.options.additive_mask = Some(random(9, (1, 4, 6, 7), DType::F64, &Device::Cpu));
    let dy = values(&case.tensors[3]);
    for (i, analytic) in case.expected(None).gradients.iter().enumerate() {
        let point = if i < 3 {
            &case.tensors[i]
        } else {
            case.options.additive_mask.as_ref().unwrap()
        };
        let numeric = finite_differences(&values(point), |moved| {
            let (mut case, moved) = (
                case.clone(),
                Tensor::from_slice(moved, point.shape(), &Device::Cpu).unwrap(),
            );
            match i {
                3 => case.options.additive_mask = Some(moved),
                _ => case.tensors[i] = moved,
            }
            case.expected(None)
                .y
                .iter()
                .zip(&dy)
                .map(|(y, dy)| y.value * dy)
                .sum()
        });
        assert!(analytic.len() == numeric.len() && numeric.iter().any(|slope| slope.abs() > 0.01));
        assert!(
            analytic
                .iter()
                .zip(numeric)
                .all(|(sum, slope)| abs_diff_eq!(sum.value, slope, epsilon = 1e-7)),
            "{i}"
        );
    }
}

#[test]
fn lengths_around_each_tile() {
    let same = [
        1, 15, 16, 17, 33, 63, 64, 65, 127, 128, 129, 191, 193, 256, 257,
    ]
    .map(|n| [n, n]);
    let different = [
        [1, 300],
        [300, 1],
        [70, 390],
        [390, 70],
        [128, 129],
        [129, 128],
        [5, 700],
    ];
    for (dtype, device) in with_kernels() {
        // The CPU's tiles do not depend on the head's size.
        let sizes: &[usize] = if device.is_cuda() {
            &[64, 128, 256]
        } else {
            &[8]
        };
        for (i, [queries, keys]) in same.into_iter().chain(different).enumerate() {
            for (&size, causal) in sizes.iter().flat_map(|size| [(size, true), (size, false)]) {
                let spec = Spec::new([1, queries, keys], [1 + i % 3, 1, size]);
                Spec { causal, ..spec }.case(dtype, device).check(ALL);
            }
        }
    }
}

#[test]
fn every_head_size() {
    for (dtype, device) in with_every_dtype() {
        for size in (8..=256).step_by(8).chain([1, 5, 12, 264]) {
            Spec::new([2, 19, 35], [2, 1, size])
                .case(dtype, &device)
                .check(ALL);
        }
        let narrow_values = Spec {
            value_size: 16,
            ..Spec::new([2, 9, 9], [4, 2, 24])
        };
        narrow_values.case(dtype, &device).check(ALL);
        narrow_values.case(dtype, &device).check_graph(ALL);
    }
}

#[test]
fn grouped_heads_and_frozen_inputs() {
    for (dtype, device) in with_every_dtype() {
        for (bits, heads) in [
            [3, 3, 16],
            [4, 2, 72],
            [6, 2, 64],
            [6, 1, 16],
            [5, 1, 136],
            [8, 2, 8],
            [2, 1, 128],
            [9, 3, 64],
        ]
        .into_iter()
        .enumerate()
        {
            let case = Spec::new([2, 70, 70], heads).case(dtype, &device);
            let needs_grad = [0, 1, 2].map(|i| bits >> i & 1 == 1);
            case.check(needs_grad);
            if !is_left_out((dtype, heads)) {
                case.check_graph(needs_grad.map(|needs_grad| needs_grad || bits == 0));
            }
        }
    }
}

fn random_spec(rng: &mut SmallRng, sizes: &[usize], tokens: Range<usize>) -> Spec {
    let (is_packed, queries) = (rng.random_bool(0.4), rng.random_range(tokens.clone()));
    let keys = if rng.random() {
        queries
    } else {
        rng.random_range(tokens)
    };
    let (batch, kv_heads) = (
        if is_packed { 1 } else { rng.random_range(1..3) },
        rng.random_range(1..3),
    );
    let heads = [
        kv_heads * rng.random_range(1..4),
        kv_heads,
        *sizes.choose(rng).unwrap(),
    ];
    let mut spec = Spec::new([batch, queries, keys], heads);
    spec.causal = rng.random();
    spec.scale *= [1.0, 1.0, 1.0, 1.0, 3.0, -1.0, 0.0].choose(rng).unwrap();
    let reach = |rng: &mut SmallRng| {
        *[0, 1, 17, 63, 64, 130, 200, usize::MAX]
            .choose(rng)
            .unwrap()
    };
    spec.window = rng.random_bool(0.4).then(|| (reach(rng), reach(rng)));
    spec.cap = rng
        .random_bool(0.25)
        .then(|| *[0.5, 30.0, 1e6].choose(rng).unwrap());
    spec.kept = rng.random_bool(0.5).then(|| {
        let sample = |_| {
            let (cut, kind) = (rng.random_range(0..=keys), rng.random_range(0..9));
            let keeps = |key| match kind {
                0..3 => key < cut,
                3..5 => key >= cut,
                5 => !(cut..cut + 140).contains(&key),
                6 => false,
                _ => rng.random_bool(0.7),
            };
            (0..keys).map(keeps).map(u8::from).collect::<Vec<_>>()
        };
        (0..batch).flat_map(sample).collect()
    });
    spec.offsets = is_packed.then(|| {
        let (count, covers_all) = (rng.random_range(2..8), rng.random_bool(0.6));
        let mut cuts = |tokens: usize| {
            let mut cuts: Vec<u32> = (0..count)
                .map(|_| rng.random_range(0..=tokens as u32))
                .collect();
            cuts.sort_unstable();
            if covers_all {
                (cuts[0], cuts[count - 1]) = (0, tokens as u32);
            }
            cuts
        };
        let of_queries = cuts(queries);
        [
            of_queries.clone(),
            if keys == queries {
                of_queries
            } else {
                cuts(keys)
            },
        ]
    });
    spec
}

#[test]
fn options_in_any_combination() {
    for (seed, (dtype, device)) in (0..).zip(with_every_dtype()) {
        let mut rng = SmallRng::seed_from_u64(seed);
        let (cases, sizes): (_, &[usize]) = match device.is_cuda() && dtype != DType::F64 {
            true => (120, &[8, 64, 72, 128, 136]),
            false => (40, &[8]),
        };
        for _ in 0..cases {
            random_spec(&mut rng, sizes, 1..400)
                .case(dtype, &device)
                .check(ALL);
        }
    }
}

/// With mma.sync these have tiles of 128 rows, and make dq in the pass by keys.
#[test]
fn wide_heads_over_several_tiles() {
    for (seed, device) in (0..).zip(gpus()) {
        let mut rng = SmallRng::seed_from_u64(seed);
        for dtype in [DType::BF16, DType::F16] {
            let packed = Spec {
                offsets: Some([vec![7, 300, 300, 330, 1100], vec![0, 420, 500, 500, 1090]]),
                ..Spec::new([1, 1120, 1100], [2, 1, 128])
            };
            let drawn = (0..by_size([20, 20, 6])).map(|_| {
                let mut spec = random_spec(&mut rng, &[72, 128], 256..640);
                let widen = |(before, after): (usize, usize)| (before.max(256), after);
                spec.window = spec.window.map(widen);
                spec
            });
            for spec in [packed].into_iter().chain(drawn) {
                spec.case(dtype, device).check(ALL);
            }
        }
    }
}

#[test]
fn additive_masks() {
    for (dtype, device) in with_every_dtype() {
        let mut case = with_all_options().case(dtype, &device);
        for dims in [&[7][..], &[6, 7], &[4, 1, 7], &[1, 4, 6, 7]] {
            // The lowest values hide their keys, and some queries' every key.
            let mask = random(5, dims, arithmetic(dtype), &device);
            let hidden = mask.affine(0.0, f64::NEG_INFINITY).unwrap();
            let mask = mask.lt(0.0).unwrap().where_cond(&hidden, &mask).unwrap();
            case.options.additive_mask = Some(mask.to_dtype(dtype).unwrap());
            case.check(ALL);
            case.options.additive_mask = Some(if dims.len() == 4 {
                variable(&mask)
            } else {
                mask
            });
            case.check_graph([dims.len() < 4; 3]);
            case.check_graph(ALL);
        }
    }
}

#[test]
fn more_items_than_the_gpu_holds_at_once() {
    let (batch, sequences) = by_size([(113, 600), (113, 600), (23, 30)]);
    for (dtype, device) in with_kernels().filter(|(_, device)| device.is_cuda()) {
        for heads in [[6, 2, 16], [4, 2, 72], [2, 1, 136]] {
            Spec::new([batch, 131, 140], heads)
                .case(dtype, device)
                .check(ALL);
            let offsets: Vec<u32> = (0..sequences).map(|s| 5 * s + s * s % 5).collect();
            let tokens = 5 * sequences as usize;
            let packed = Spec::new([1, tokens, tokens], heads);
            Spec {
                offsets: Some([offsets.clone(), offsets]),
                ..packed
            }
            .case(dtype, device)
            .check(ALL);
        }
    }
}

/// These make dq in the pass by keys.
fn long_cases(device: &Device) -> Vec<Case> {
    if is_small() {
        return vec![Spec::new([1, 4096, 4096], [5, 1, 72]).case(DType::F16, device)];
    }
    let padded = (0..4300).map(|key| u8::from((300..4000).contains(&key) && key % 97 > 0));
    vec![
        Spec::new([3, 4100, 4100], [4, 2, 72]).case(DType::F16, device),
        Spec::new([1, 4700, 4096], [6, 2, 128]).case(DType::BF16, device),
        // With mma.sync, enough for the lines to go in bundles.
        Spec::new([5, 520, 520], [23, 23, 72]).case(DType::BF16, device),
        Spec {
            window: Some((4095, 0)),
            ..Spec::new([1, 5000, 5300], [4, 4, 72])
        }
        .case(DType::F16, device),
        Spec {
            causal: false,
            kept: Some(padded.collect()),
            cap: Some(3.0),
            ..Spec::new([1, 4096, 4300], [4, 1, 72])
        }
        .case(DType::F16, device),
    ]
}

#[test]
fn long_sequences() {
    for (dtype, device) in with_kernels().take(by_size([usize::MAX, usize::MAX, 1])) {
        let tokens = if device.is_cuda() {
            [1, 4100, 4300]
        } else {
            [1, 1100, 1300]
        };
        Spec::new(tokens, [2, 1, 8]).case(dtype, device).check(ALL);
    }
}

/// The reference would take minutes, so the passes that other tests hold to it stand in for it.
#[test]
fn one_pass_gives_the_gradients_of_two() {
    for case in gpus().flat_map(long_cases) {
        let gradients = |needs_grad| {
            case.run(needs_grad)
                .2
                .iter()
                .flatten()
                .map(values)
                .collect::<Vec<_>>()
        };
        let (together, dq) = (gradients(ALL), gradients([true, false, false]).remove(0));
        if !is_small() {
            // mma.sync's one pass has its own order for dk and dv, which the reference checks.
            if !crate::environment::runs_ampere_kernels() {
                assert!(together[1..] == gradients([false, true, true]));
            }
            assert!(together[..2] == gradients([true, true, false]) && together == gradients(ALL));
        }
        // The same terms, added in another order, and rounded.
        let step = 2.0 * unit_roundoff(case.tensors[0].dtype());
        for (i, (got, expected)) in together[0].iter().zip(dq).enumerate() {
            assert!(
                abs_diff_eq!(*got, expected, epsilon = step * expected.abs() + 1e-5),
                "dq[{i}] is {got}, not {expected}: {:?}",
                case.spec
            );
        }
    }
}

#[test]
fn results_repeat_on_any_number_of_threads_and_inputs_stay_untouched() {
    for (dtype, device) in thinned(with_kernels(), 3) {
        let tokens = by_size([[2, 700, 900], [2, 700, 900], [1, 130, 200]]);
        let case = Spec::new(tokens, [6, 2, 32]).case(dtype, device);
        let before = case.tensors.each_ref().map(values);
        let [one, five, again] = [1, 5, 5].map(|threads| {
            ThreadPoolBuilder::new()
                .num_threads(threads)
                .build()
                .unwrap()
                .install(|| case.results())
        });
        assert!(one == five && five == again && case.tensors.each_ref().map(values) == before);
    }
}

#[cfg(feature = "cuda")]
#[test]
fn the_kernels_of_older_gpus() {
    let tests = [
        "attention::lengths_around_each_tile",
        "attention::every_head_size",
        "attention::grouped_heads_and_frozen_inputs",
        "attention::options_in_any_combination",
        "attention::wide_heads_over_several_tiles",
        "attention::one_pass_gives_the_gradients_of_two",
        "attention::more_items_than_the_gpu_holds_at_once",
        "attention::hard_inputs::large_logits",
        "attention::hard_inputs::a_huge_logit_takes_the_whole_weight",
        "attention::hard_inputs::a_nan_stays_in_its_sequence",
        "attention::errors::bad_offsets",
    ];
    crate::environment::rerun_on_older_kernels(&tests);
}
