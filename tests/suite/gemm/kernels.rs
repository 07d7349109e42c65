//! The CUDA kernels that this GPU would not choose by itself.

use candle_core::DType;
use candle_fused::gemm::{GemmLayout, GroupedGemmOptions, grouped_gemm};

use crate::environment::{rerun, rerun_on_older_kernels};
use crate::support::{assert_error, gpus, random};

#[test]
fn the_kernels_of_older_gpus() {
    let tests = [
        "gemm::every_layout_epilogue_and_destination",
        "gemm::sizes_around_each_tile",
        "gemm::more_work_than_the_gpu_holds_at_once",
        "gemm::large_products_are_exact",
        "gemm::nothing_along_an_axis",
        "gemm::any_strides_and_offset",
        "gemm::a_nan_stays_in_its_group",
        "gemm::accumulation_leaves_an_empty_groups_bits",
        "gemm::errors::bad_ends",
        "optim::momentum::a_gpu_computes_half_of_a_large_symmetric_product",
    ];
    rerun_on_older_kernels(&tests);
    // Without Hopper's product, the loss takes a pass over its bf16 logits.
    rerun(
        &["losses::large_vocabularies"],
        &[("CANDLE_FUSED_GEMM", "fma")],
    );
}

#[test]
fn an_unknown_kernel() {
    rerun(
        &["gemm::kernels::is_refused"],
        &[("CANDLE_FUSED_GEMM", "dp4a")],
    );
}

#[test]
#[ignore = "run by an_unknown_kernel"]
fn is_refused() {
    let x = random(0, (2, 8), DType::F32, gpus().next().unwrap());
    let product = grouped_gemm(
        GemmLayout::WeightGradient,
        &x,
        &x,
        GroupedGemmOptions::new().with_sizes(&[2]),
    );
    assert_error(product, &["CANDLE_FUSED_GEMM", "fma", "dp4a"]);
}
