//! `gradients`, which takes those of variables past candle's engine.

use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor};
use candle_fused::{checkpoint, gradients, ops};
use testkit::records;

use crate::harness::{Case, for_each};
use crate::sampling::by_size;
use crate::support::{ALL_DTYPES, assert_error, devices, gradient, tensor, values, variable};

#[test]
fn every_operator_gives_what_the_engine_gives() {
    for_each(records::all(), &ALL_DTYPES, |operator, dtype, device| {
        let case = Case::new(operator, &[2, 4, 6], dtype, device);
        let variables: Vec<_> = case.arguments.iter().map(variable).collect();
        let loss = (&case.apply(&variables).unwrap()[0] * &case.dys[0]).unwrap();
        let (got, expected) = (gradients(&loss).unwrap(), loss.backward().unwrap());
        for variable in &variables {
            assert_eq!(
                got.get(variable).map(values),
                expected.get(variable).map(values)
            );
            assert!(got.get(variable).is_none_or(Tensor::is_contiguous));
        }
    });
}

#[test]
fn the_terms_of_all_operators_are_added() -> Result<()> {
    for device in devices() {
        let weight = variable(&tensor(&[2.0], (1, 1), DType::F32, device));
        let square = ops::linear(&weight, &weight, None)?;
        let captured = weight.clone();
        let cube = checkpoint(&square, move |x| ops::linear(x, &captured, None))?;
        let loss = (cube + (&weight * 5.0)?)?;
        for _ in 0..2 {
            assert_eq!(values(gradients(&loss)?.get(&weight).unwrap()), [17.0]);
        }
        assert_eq!(values(&gradient(&loss, &weight)), [17.0]);
    }
    Ok(())
}

/// The identity, whose gradient is that of a `backward()` of its own, or an error.
struct Nesting(Option<Tensor>);

impl CustomOp1 for Nesting {
    fn name(&self) -> &'static str {
        "nesting"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((storage.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        let Some(weight) = &self.0 else {
            candle_core::bail!("no gradient here")
        };
        let inner = ops::linear(&(weight.detach() * 10.0)?, weight, None)?;
        Ok(Some(gradient(&inner, weight)))
    }
}

#[test]
fn other_passes_keep_their_gradients() -> Result<()> {
    let weight = variable(&tensor(&[2.0], (1, 1), DType::F32, &Device::Cpu));
    let square = ops::linear(&weight, &weight, None)?;
    let loss = square.apply_op1(Nesting(Some(weight.clone())))?;
    assert_eq!(values(gradients(&loss)?.get(&weight).unwrap()), [80.0]);

    assert_error(
        gradients(&square.apply_op1(Nesting(None))?),
        &["no gradient"],
    );
    assert_eq!(values(&gradient(&square, &weight)), [4.0]);
    Ok(())
}

/// In bf16, 256 + 1 is 256.
#[test]
fn many_uses_of_a_half_precision_weight_are_summed_in_f32() -> Result<()> {
    let run = || {
        for (device, (dtype, uses)) in devices()
            .iter()
            .flat_map(|d| [(d, (DType::BF16, 1000)), (d, (DType::F16, 3000))])
        {
            let uses = by_size([uses, 300, 300]);
            let (weight, x) = (
                variable(&tensor(&[1.0], (1, 1), dtype, device)),
                tensor(&[1.0], (1, 1), dtype, device),
            );
            let plain = |x: &Tensor| ops::linear(x, &weight, None);
            let checkpointed = |x: &Tensor| {
                let weight = weight.clone();
                checkpoint(x, move |x| ops::linear(x, &weight, None))
            };
            for layer in [&plain as &dyn Fn(&Tensor) -> Result<Tensor>, &checkpointed] {
                let chain = (0..uses).try_fold(x.clone(), |x, _| layer(&x))?;
                let side_by_side = Tensor::cat(
                    &(0..uses).map(|_| layer(&x)).collect::<Result<Vec<_>>>()?,
                    0,
                )?;
                for y in [chain, side_by_side] {
                    assert_eq!(values(&gradient(&y, &weight)), [uses as f64]);
                    assert_eq!(values(gradients(&y)?.get(&weight).unwrap()), [uses as f64]);
                    assert_eq!(gradients(&y)?.get(&weight).unwrap().dtype(), dtype);
                }
            }
        }
        Ok(())
    };
    // candle walks and drops a graph recursively.
    let roomy = std::thread::Builder::new().stack_size(256 << 20);
    roomy.spawn(run)?.join().unwrap()
}

#[test]
fn a_pass_that_fails_leaves_nothing_for_the_next() -> Result<()> {
    let weight = variable(&tensor(&[1.0], (1, 1), DType::BF16, &Device::Cpu));
    let times = |x: Tensor, count| (0..count).try_fold(x, |x, _| ops::linear(&x, &weight, None));
    let early = times(weight.ones_like()?, 3)?;
    let failing = times(early.apply_op1(Nesting(None))?, 4)?;
    assert_error(failing.backward(), &["no gradient"]);
    assert_eq!(values(&gradient(&early, &weight)), [3.0]);
    Ok(())
}
