//! Settings that are read once per process, tested by running this binary again.

use std::process::Command;

use candle_core::{DType, Device, Tensor};
use rayon::ThreadPoolBuilder;
use testkit::records::{self, norms::RMS_NORM};

use crate::harness::{Case, for_each};
use crate::operators::results;
use crate::support::{
    CPU_ONLY, KERNEL_DTYPES, assert_close, assert_error, finite_differences, gradient, random,
    values, variable,
};

pub fn rerun(tests: &[&str], settings: &[(&str, &str)]) {
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--include-ignored"])
        .args(tests)
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    let all_passed = format!("ok. {} passed", tests.len());
    assert!(report.contains(&all_passed), "with {settings:?}:\n{report}");
}

#[cfg(feature = "cuda")]
const CAPABILITY: Option<usize> = Some(include!(concat!(env!("OUT_DIR"), "/capability")));
#[cfg(not(feature = "cuda"))]
const CAPABILITY: Option<usize> = None;

fn allows_shared_memory(kilobytes: usize) -> bool {
    let limit = std::env::var("CANDLE_FUSED_SHARED_MEMORY_KB").ok();
    limit
        .and_then(|kb| kb.parse().ok())
        .is_none_or(|kb: usize| kb >= kilobytes)
}

fn has_ampere_kernels() -> bool {
    CAPABILITY >= Some(80) && allows_shared_memory(99)
}

/// Whether half precision runs the `mma.sync` kernels of capability 8.0.
pub fn runs_ampere_kernels() -> bool {
    let named = std::env::var("CANDLE_FUSED_GEMM").unwrap_or_default();
    let has_wgmma = cfg!(hopper) && allows_shared_memory(227);
    has_ampere_kernels() && (named == "mma" || named.is_empty() && !has_wgmma)
}

/// With the CUDA kernels that this GPU would not choose by itself.
#[cfg(feature = "cuda")]
pub fn rerun_on_older_kernels(tests: &[&str]) {
    rerun_on_older_kernels_with(tests, &[]);
}

#[cfg(feature = "cuda")]
pub fn rerun_on_older_kernels_with(tests: &[&str], settings: &[(&str, &str)]) {
    let tests = &tests[..crate::sampling::by_size([tests.len(), tests.len(), 2])];
    for instruction in &["mma", "fma"][usize::from(!has_ampere_kernels())..] {
        rerun(
            tests,
            &[settings, &[("CANDLE_FUSED_GEMM", instruction)]].concat(),
        );
    }
}

#[test]
fn every_instruction_set_of_this_cpu() {
    let sets = [
        ("scalar", true),
        #[cfg(target_arch = "x86_64")]
        ("sse4", is_x86_feature_detected!("sse4.2")),
        #[cfg(target_arch = "x86_64")]
        ("avx2", is_x86_feature_detected!("avx2")),
        #[cfg(target_arch = "x86_64")]
        ("avx512", is_x86_feature_detected!("avx512bw")),
        #[cfg(target_arch = "aarch64")]
        ("neon", true),
    ];
    let tests = [
        "sizes::widths_around_each_threshold",
        "sizes::lines_at_every_offset",
        "sizes::outputs_too_large_for_the_cache",
        "operators::options_and_ranks",
        "operators::f32_parameters_under_half_precision",
        "hard_inputs::extreme_rows",
        "hard_inputs::a_nan_reaches_only_what_depends_on_it",
        "activations::every_bf16_value",
        "softmax::hard_rows",
        "gemm::every_layout_epilogue_and_destination",
        "moe::gradients_match_finite_differences",
        "conv::depthwise_tiles",
        "losses::hard_rows",
        "optim::steps_match_f64",
        "attention::lengths_around_each_tile",
        "attention::hard_inputs::large_logits",
    ];
    for (name, _) in sets.into_iter().filter(|(_, present)| *present) {
        rerun(&tests, &[("CANDLE_FUSED_SIMD", name), (CPU_ONLY, "1")]);
        println!("passed with {name}");
    }
}

#[test]
fn an_unknown_instruction_set() {
    rerun(
        &["environment::is_refused"],
        &[("CANDLE_FUSED_SIMD", "mmx")],
    );
}

#[test]
#[ignore = "run by an_unknown_instruction_set"]
fn is_refused() {
    let case = Case::new(&RMS_NORM, &[2, 8], DType::F32, &Device::Cpu);
    assert_error(
        (RMS_NORM.apply)(&case.arguments),
        &["CANDLE_FUSED_SIMD", "scalar", "mmx"],
    );
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    for operator in records::kernels()
        .chain([&records::softmax::ALONG_SECOND])
        .chain(records::training::all())
        .chain(records::images::ALL)
    {
        for dtype in KERNEL_DTYPES {
            let case = Case::new(operator, &[3, 200, 330], dtype, &Device::Cpu);
            let [one, five] = [1, 5].map(|threads| {
                let pool = ThreadPoolBuilder::new()
                    .num_threads(threads)
                    .build()
                    .unwrap();
                pool.install(|| results(&case))
            });
            assert!(one == five, "{}", operator.name);
        }
    }
}

#[test]
fn threads_that_share_a_product_change_no_bit() {
    // The second's last tile of outputs is one column wide, and the third has several tiles down.
    let shapes = [[300, 1100, 530], [40, 24, 2305], [1030, 20, 600]];
    for (dtype, [rows, inputs, outputs]) in KERNEL_DTYPES
        .into_iter()
        .flat_map(|dtype| shapes.map(|shape| (dtype, shape)))
    {
        let linear = &records::training::LINEAR;
        let mut case = Case::new(linear, &[rows, inputs], dtype, &Device::Cpu);
        let draw = |dims: &[usize]| random(1, dims, dtype, &Device::Cpu);
        case.arguments[1] = draw(&[outputs, inputs]);
        case.arguments[2] = draw(&[outputs]);
        case.dys[0] = draw(&[rows, outputs]);
        let [one, two, five] = [1, 2, 5].map(|threads| {
            ThreadPoolBuilder::new()
                .num_threads(threads)
                .build()
                .unwrap()
                .install(|| results(&case))
        });
        assert!(one == two && one == five, "{dtype:?}, {rows} rows");
        case.check(&case.everything());
    }
}

#[cfg(target_os = "linux")]
#[test]
fn threads_follow_rayons_setting() {
    rerun(
        &["environment::only_large_inputs_start_them"],
        &[("RAYON_NUM_THREADS", "3")],
    );
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "run by threads_follow_rayons_setting"]
fn only_large_inputs_start_them() {
    let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let before = threads();
    for (rows, started) in [(127, 0), (128, 3)] {
        let ones = |dims: &[usize]| Tensor::ones(dims, DType::F32, &Device::Cpu).unwrap();
        (RMS_NORM.apply)(&[ones(&[rows, 1024]), ones(&[1024])]).unwrap();
        assert_eq!(threads() - before, started, "{rows} rows");
    }
}

#[test]
fn second_order_gradients() {
    rerun(
        &[
            "environment::match_finite_differences",
            "attention::hard_inputs::second_order_gradients",
            "sublayer::second_order_gradients",
        ],
        &[("CANDLE_GRAD_DO_NOT_DETACH", "1")],
    );
}

#[test]
#[ignore = "run by second_order_gradients"]
fn match_finite_differences() {
    const DIMS: [usize; 3] = [2, 2, 5];
    let x = variable(&Tensor::new(3f32, &Device::Cpu).unwrap());
    let cube = candle_fused::checkpoint(&x, |x| x.sqr()? * x).unwrap();
    assert_close(&gradient(&gradient(&cube, &x), &x), &[18.0], 0.0);
    for_each(records::all(), &[DType::F32], |operator, dtype, device| {
        // A squared norm of dx, as in a gradient penalty.
        let penalty = |case: &Case, x: &Tensor| {
            let arguments = [std::slice::from_ref(x), &case.arguments[1..]].concat();
            let y = (&case.apply(&arguments).unwrap()[0] * &case.dys[0]).unwrap();
            // `x` keeps it in the graph where the operator is linear.
            (gradient(&y, x) + x)
                .unwrap()
                .sqr()
                .unwrap()
                .sum_all()
                .unwrap()
        };
        let precise = Case::new(operator, &DIMS, DType::F64, &Device::Cpu);
        let expected = finite_differences(&values(&precise.arguments[0]), |moved| {
            let x = Tensor::from_slice(moved, precise.arguments[0].shape(), &Device::Cpu).unwrap();
            values(&penalty(&precise, &variable(&x)))[0]
        });
        let case = Case::new(operator, &DIMS, dtype, device);
        let x = variable(&case.arguments[0]);
        let largest = expected.iter().fold(0.0, |largest, v| v.abs().max(largest));
        assert_close(
            &gradient(&penalty(&case, &x), &x),
            &expected,
            1e-5 * largest,
        );
    });
}
