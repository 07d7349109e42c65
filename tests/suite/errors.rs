//! An error names the operator, the argument, what was expected and what came.

use candle_core::{D, DType, Device, Tensor};
use candle_fused::{LayerNormOptions, ops};
use testkit::records::{self, Argument, Operator, Saved};

use crate::harness::{Case, for_each};
use crate::support::{assert_error, devices, random};

fn prefix(operator: &Operator, argument: &str) -> String {
    format!("{}: {argument} must", operator.family())
}

/// Wrong versions of an f32 tensor, each with what its error must say.
fn spoiled(good: &Tensor) -> Vec<(Tensor, [String; 2])> {
    let longer = match good.rank() {
        0 => Tensor::stack(&[good, good], 0).unwrap(),
        _ => Tensor::cat(&[good, good], D::Minus1).unwrap(),
    };
    let shapes = [
        format!("shape {:?}", good.dims()),
        format!("got {:?}", longer.dims()),
    ];
    let mut wrong = vec![
        (longer, shapes),
        (
            good.to_dtype(DType::F16).unwrap(),
            ["dtype f32".into(), "got f16".into()],
        ),
    ];
    for other in devices()
        .iter()
        .filter(|other| !other.same_device(good.device()))
    {
        wrong.push((
            good.to_device(other).unwrap(),
            ["Cpu".into(), "Cuda".into()],
        ));
    }
    wrong
}

#[test]
fn arguments_that_do_not_match_the_input() {
    for_each(records::all(), &[DType::F32], |operator, dtype, device| {
        let case = Case::new(operator, &[2, 3, 8], dtype, device);
        for (i, (name, kind)) in operator.arguments.iter().enumerate().skip(1) {
            // A longer kernel is no fault.
            let skipped = usize::from(matches!(kind, Argument::Filter(_)));
            for (wrong, [expected, got]) in spoiled(&case.arguments[i]).into_iter().skip(skipped) {
                let mut arguments = case.arguments.clone();
                arguments[i] = wrong;
                let parts = [&*prefix(operator, name), &expected, &got];
                assert_error(case.apply(&arguments), &parts);
                assert_error(
                    operator.run_forward(&case.with_constants(&arguments)),
                    &parts,
                );
            }
        }
    });
}

#[test]
fn gradients_and_statistics_that_do_not_match() {
    // The gradients of dropout and of a rotation have nothing to match.
    let operators =
        records::all().filter(|op| op.family() != "dropout" && !op.name.starts_with("rope"));
    for_each(operators, &[DType::F32], |operator, dtype, device| {
        let case = Case::new(operator, &[2, 3, 8], dtype, device);
        let (outputs, stats, _) = case.run(&case.everything());
        let good = [&case.dys[..], stats.as_slice()].concat();
        let names = [&["dy", "dsum"][..operator.outputs], &["stats"]].concat();
        for (i, name) in names.into_iter().take(good.len()).enumerate() {
            for (wrong, [expected, got]) in spoiled(&good[i]) {
                let mut given = good.clone();
                given[i] = wrong;
                let (dys, stats) = given.split_at(operator.outputs);
                let saved = Saved {
                    arguments: &case.with_constants(&case.arguments),
                    outputs: &outputs,
                    stats: stats.first(),
                    dys,
                };
                let result = (operator.backward)(saved, &case.everything());
                assert_error(result, &[&prefix(operator, name), &expected, &got]);
            }
        }
    });
}

#[test]
fn inputs_that_have_no_float_rows() {
    for_each(records::all(), &[DType::F32], |operator, dtype, device| {
        let mut case = Case::new(operator, &[2, 3, 8], dtype, device);
        let prefix = prefix(operator, operator.arguments[0].0);
        case.arguments[0] = Tensor::zeros(case.arguments[0].shape(), DType::U32, device).unwrap();
        if ["embedding", "index_select", "pool", "upsample"]
            .iter()
            .any(|part| operator.family().contains(part))
        {
            assert_eq!(case.apply(&case.arguments).unwrap()[0].dtype(), DType::U32);
        } else {
            assert_error(case.apply(&case.arguments), &[&prefix, "float", "got u32"]);
        }
        if operator.axes == 0 {
            return;
        }
        case.arguments[0] = Tensor::new(1f32, device).unwrap();
        assert_error(
            case.apply(&case.arguments),
            &[&prefix, "rank", "got shape []"],
        );
    });
}

#[test]
fn bad_eps_and_axes() {
    let ones = |len: usize| random(0, len, DType::F32, &Device::Cpu);
    let x = ones(4);
    for (eps, got) in [
        (-1.0, "got -1"),
        (f32::NAN, "got NaN"),
        (f32::INFINITY, "got inf"),
    ] {
        assert_error(ops::rms_norm(&x, &x, eps), &["rms_norm: eps must", got]);
        assert_error(
            ops::add_rms_norm(&x, &x, &x, eps),
            &["add_rms_norm: eps must", got],
        );
        assert_error(
            ops::layer_norm(&x, &x, &x, eps),
            &["layer_norm: eps must", got],
        );
        assert_error(
            ops::poly_norm(&x, &ones(3), &ones(1), eps),
            &["poly_norm: eps must", got],
        );
    }
    let over =
        |axes| ops::layer_norm_with(&x, None, None, LayerNormOptions::new(1e-5).with_axes(axes));
    assert_error(over(0), &["layer_norm: axes must be at least 1, got 0"]);
    assert_error(
        over(2),
        &["layer_norm: x must have rank 2 or more, got shape [4]"],
    );
}
