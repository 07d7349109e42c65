//! What other families add to Llama's layer.

use candle_core::{DType, Device, Result};
use candle_fused::{PolyNorm, RmsNorm};

use super::case::{Case, LLAMA, Spec};
use super::{ALL_ADAPTERS, check};
use crate::sampling::thinned;
use crate::support::assert_error;

const QK_NORM: Spec = Spec {
    layers: 1,
    qk_norm: true,
    ..LLAMA
};

/// The kernel takes heads in eights, and a head in whole packs or else pair by pair.
#[test]
fn qk_norm_with_whole_partial_or_no_rope() {
    let cases = [
        ([4, 2, 16], None),
        ([18, 9, 32], Some(16)),
        ([3, 1, 128], None),
        ([2, 1, 256], Some(0)),
        ([2, 2, 24], Some(10)),
        ([1, 1, 6], None),
        ([1, 1, 512], Some(384)),
    ];
    for (heads, rotary_size) in thinned(cases, 2) {
        check(Spec {
            heads,
            rotary_size,
            dims: [3, 45, 48],
            ..QK_NORM
        });
    }
}

#[test]
fn partial_or_no_rope_alone() {
    for (size, rotary_size) in [(32, 16), (16, 6), (16, 0)] {
        check(Spec {
            heads: [4, 2, size],
            rotary_size: Some(rotary_size),
            ..LLAMA
        });
    }
}

#[test]
fn gemmas_norms_scale_and_cap() {
    let gemma = Spec {
        post_norms: true,
        unit_offset: true,
        scores: Some([0.4, 2.0]),
        ..QK_NORM
    };
    check(gemma);
    check(Spec {
        wide: &["norm"],
        dims: [2, 70, 44],
        ..gemma
    });
    for trained in [&["key_norm"][..], &["post_norm"], &["query_norm", "down"]] {
        check(Spec { trained, ..gemma });
    }
}

#[test]
fn fused_projections() {
    let fused = Spec {
        fused: true,
        dims: [2, 70, 48],
        ..LLAMA
    };
    check(fused);
    check(Spec {
        biases: &["qkv", "gate_up"],
        ..fused
    });
    check(Spec {
        adapters: &[("qkv", 8, 2.0), ("gate_up", 8, 0.5)],
        trained: &["lora"],
        ..fused
    });
}

#[test]
fn poly_norm_as_the_gate() {
    let motif = Spec {
        poly_norm: true,
        ..LLAMA
    };
    check(motif);
    check(Spec {
        inner: 37,
        wide: &["poly"],
        ..motif
    });
    check(Spec {
        trained: &["poly", "down"],
        layers: 1,
        ..motif
    });
    check(Spec {
        adapters: ALL_ADAPTERS,
        trained: &["lora"],
        ..motif
    });
}

/// With over 128 rows, Hopper's kernels add the adapters' products before the gate.
#[test]
fn adapters_beside_a_gate_on_many_rows() {
    let many = Spec {
        layers: 1,
        dims: [3, 101, 136],
        inner: 264,
        ..LLAMA
    };
    let cases = [
        ALL_ADAPTERS,
        &[("gate", 4, 1.0), ("up", 4, 3.0), ("down", 4, 1.0)],
        &[("up", 72, 0.5), ("down", 136, 0.5)],
    ];
    for adapters in thinned(cases, 3) {
        check(Spec {
            adapters,
            trained: &["x", "lora"],
            ..many
        });
    }
    check(Spec {
        adapters: ALL_ADAPTERS,
        ..many
    });
}

#[test]
fn settings_that_do_not_fit_are_named() -> Result<()> {
    let case = Case::new(LLAMA, DType::F32, DType::F32, &Device::Cpu);
    let (attention, mlp) = (|| case.sublayers(0).0, || case.sublayers(0).1);
    let norm = || case.norm(0, "first");
    assert_error(
        attention().with_qk_norm(norm(), norm()),
        &["q_norm", "[16]", "[48]"],
    );
    assert_error(
        attention().with_rotary_size(18),
        &["rotary size", "at most 16"],
    );
    assert_error(attention().with_rotary_size(7), &["rotary size", "even"]);
    assert_error(attention().with_scale(f64::NAN), &["scale"]);
    assert_error(attention().with_soft_cap(0.0), &["soft_cap"]);
    let forward =
        |layer: candle_fused::sublayer::SelfAttention| layer.forward(case.x(), &case.sequences());
    assert_error(forward(attention().with_tables(1)), &["tables number 1"]);
    assert_error(
        forward(attention().with_rotary_size(8)?),
        &["cos", "37 or more, 4"],
    );
    let short = norm().weight().narrow(0, 0, 3)?;
    assert_error(
        mlp().with_post_norm(RmsNorm::new(short.clone(), 0.0)),
        &["post norm", "[48]"],
    );
    assert_error(
        mlp().with_poly_norm(PolyNorm::new(short.clone(), short, 0.0)),
        &["bias", "[1]", "[3]"],
    );
    Ok(())
}

/// With f32 tables, attention's kernels turn the gradients of these heads back.
#[test]
fn rope_inside_attentions_backward_pass() {
    let wide_tables = Spec {
        layers: 1,
        wide: &["cos", "sin"],
        ..LLAMA
    };
    for heads in [[4, 2, 64], [3, 3, 128]] {
        check(Spec {
            heads,
            dims: [2, 203, 48],
            ..wide_tables
        });
        check(Spec {
            heads,
            dims: [1, 150, 48],
            offsets: Some(&[0, 3, 77, 140]),
            ..wide_tables
        });
    }
}

/// Long sequences sum dq in f32, and another kernel turns that back.
#[test]
fn rope_inside_the_dq_accumulators_last_kernel() {
    let long = Spec {
        layers: 1,
        heads: [6, 6, 128],
        dims: [1, 4100, 48],
        ..LLAMA
    };
    for device in crate::support::gpus().filter(|_| !crate::sampling::is_small()) {
        let [inside, apart] = [&["cos", "sin"][..], &[]].map(|wide| {
            let case = Case::new(Spec { wide, ..long }, DType::F16, DType::F16, device);
            case.through_the_engine(case.stacked())
        });
        for (name, got) in &inside {
            assert!(
                super::distance(got, &apart[name]) < 4.0 * super::rounding(DType::F16),
                "{name}"
            );
        }
    }
}
