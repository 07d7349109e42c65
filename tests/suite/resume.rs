//! Saving a run, and resuming it. Loading sets the process's seed, so those tests run alone.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::optim::{
    AdamWOptions, Algorithm, FusedOptimizer, LossScale, LrAdjustment, ParamsMuon, ParamsSGD,
    SaveOptions, StatePrecision,
};
use candle_fused::{
    AdamW, Optimizer, ParamsAdamW, RandomKey, VarMap, forward, loss, ops, set_seed,
};

use crate::environment::rerun;
use crate::optim::var;
use crate::support::{assert_close, assert_error, devices, random, tensor};

const STATES: [StatePrecision; 3] = [
    StatePrecision::F32,
    StatePrecision::BF16,
    StatePrecision::Int8,
];
const FOLDER: &str = "CANDLE_FUSED_TEST_FOLDER";
/// Version 1 of the format, after one step of [`small`] on gradients of 2.
pub const VERSION_1: &[u8] = include_bytes!("../fixtures/adamw-v1.safetensors");

fn named(tensors: impl IntoIterator<Item = (&'static str, Tensor)>) -> VarMap {
    let variables = VarMap::new();
    variables.data().lock().unwrap().extend(
        tensors
            .into_iter()
            .map(|(name, t)| (name.to_string(), var(&t))),
    );
    variables
}

fn get(variables: &VarMap, name: &str) -> Tensor {
    variables.data().lock().unwrap()[name].as_tensor().clone()
}

/// Dropout, clipping, a loss scale that moves, a learning rate that is multiplied, and mixed dtypes.
struct Run<P>(VarMap, FusedOptimizer<P>);

impl<P: Algorithm> Run<P> {
    fn new((params, state): (P, StatePrecision), seed: u64, device: &Device) -> Result<Self> {
        let draw = |dims: &[usize], dtype| (random(seed, dims, dtype, device) * 0.2).unwrap();
        let variables = named([
            ("inner", draw(&[64, 16], DType::F16)),
            ("norm", draw(&[64], DType::F32)),
            ("head", draw(&[200, 64], DType::F16)),
            ("late", draw(&[64], DType::BF16)),
            ("empty", Tensor::zeros(0, DType::F32, device)?),
        ]);
        let scale = LossScale::fixed(2f64.powi(19)).with_growth_interval(3);
        let options = AdamWOptions::new()
            .with_state(state)
            .with_max_grad_norm(0.1)
            .with_loss_scale(scale);
        // A `VarMap` lists them in another order in each process.
        let optimizer = FusedOptimizer::new_with(variables.all_vars(), params, options)?;
        set_seed(seed);
        Ok(Self(variables, optimizer))
    }

    /// Returns how many steps were left out.
    fn train_until(&mut self, end: u64) -> Result<usize> {
        let (Self(variables, optimizer), mut skipped) = (self, 0);
        let [inner, norm, head, late] =
            ["inner", "norm", "head", "late"].map(|name| get(variables, name));
        for step in optimizer.steps()..end {
            let x = random(step, (32, 16), DType::F16, inner.device());
            let bias = late.to_dtype(DType::F32)?;
            let hidden = ops::linear(&x, &inner, (step > 11).then_some(&bias))?;
            let hidden = ops::rms_norm(&ops::dropout(&hidden, 0.3)?, &norm, 1e-5)?;
            optimizer.backward_step(&loss::linear_cross_entropy(
                &hidden,
                &head,
                &Tensor::arange(0u32, 32, x.device())?,
            )?)?;
            optimizer.set_learning_rate(optimizer.learning_rate() * 0.97);
            skipped += usize::from(optimizer.last_step()?.unwrap().skipped);
        }
        Ok(skipped)
    }

    fn save(&self, path: &Path) -> Result<()> {
        self.1
            .save_with(&self.0, path, &SaveOptions::new().with_variables(true))
    }
}

/// Its metadata and the bytes of its tensors.
fn contents(path: &Path) -> (HashMap<String, String>, Vec<u8>) {
    let bytes = std::fs::read(path).unwrap();
    let (header_len, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    (
        header.metadata().clone().unwrap(),
        bytes[8 + header_len..].to_vec(),
    )
}

#[test]
fn a_run_resumed_in_another_process_matches_bit_for_bit() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for test in ["resume::unbroken", "resume::resumed"] {
        rerun(&[test], &[(FOLDER, folder.path().to_str().unwrap())]);
    }
    for i in 0..9 * devices().len() {
        let [middle, unbroken, resumed] = ["middle", "unbroken", "resumed"]
            .map(|name| contents(&folder.path().join(format!("{name}{i}"))));
        assert!(unbroken == resumed && unbroken.1 != middle.1);
    }
    assert_eq!(std::fs::read_dir(&folder)?.count(), 27 * devices().len());
    Ok(())
}

fn in_folder(name: &str, run: usize) -> std::path::PathBuf {
    Path::new(&std::env::var(FOLDER).unwrap()).join(format!("{name}{run}"))
}

/// Calls `$function` on a new run of each optimizer in each precision on each device, with its number.
macro_rules! for_runs {
    ($function:ident, $seed:literal) => {
        devices()
            .iter()
            .flat_map(|device| STATES.map(|state| (device, state)))
            .enumerate()
            .try_for_each(|(i, (device, state))| {
                let adamw = ParamsAdamW {
                    lr: 0.01,
                    ..Default::default()
                };
                $function(Run::new((adamw, state), $seed, device)?, 3 * i)?;
                $function(
                    Run::new((ParamsMuon::new(0.02), state), $seed, device)?,
                    3 * i + 1,
                )?;
                $function(
                    Run::new(
                        (ParamsSGD::new(0.5).with_momentum(0.9), state),
                        $seed,
                        device,
                    )?,
                    3 * i + 2,
                )
            })
    };
}

#[test]
#[ignore = "run by a_run_resumed_in_another_process_matches_bit_for_bit"]
fn unbroken() -> Result<()> {
    fn train(mut run: Run<impl Algorithm>, i: usize) -> Result<()> {
        let skipped = run.train_until(10)?;
        run.save(&in_folder("middle", i))?;
        assert!(
            (1..10).contains(&skipped) && run.train_until(20)? < 8,
            "{skipped}"
        );
        run.save(&in_folder("unbroken", i))
    }
    for_runs!(train, 1)
}

#[test]
#[ignore = "run by a_run_resumed_in_another_process_matches_bit_for_bit"]
fn resumed() -> Result<()> {
    fn train(mut run: Run<impl Algorithm>, i: usize) -> Result<()> {
        run.1.load(&run.0, in_folder("middle", i))?;
        run.train_until(20)?;
        run.save(&in_folder("resumed", i))
    }
    for_runs!(train, 2)
}

/// An f32 and a bf16 variable, both all ones.
pub fn small(device: &Device) -> Result<(VarMap, AdamW)> {
    let variables = named([
        (
            "layer.weight",
            tensor(&[1.0; 2], (1, 2), DType::BF16, device),
        ),
        ("layer.bias", tensor(&[1.0], 1, DType::F32, device)),
    ]);
    let params = ParamsAdamW {
        lr: 0.001,
        beta1: 0.5,
        beta2: 0.75,
        eps: 0.0,
        weight_decay: 0.0,
    };
    let options =
        AdamWOptions::new().with_loss_scale(LossScale::fixed(4.0).with_growth_interval(2));
    Ok((
        variables.clone(),
        AdamW::new_with(variables.all_vars(), params, options)?,
    ))
}

/// On gradients of `value`.
pub fn step(variables: &VarMap, optimizer: &mut AdamW, value: f64) -> Result<()> {
    let all = variables.all_vars();
    let sums = all.iter().map(|v| v.to_dtype(DType::F32)?.sum_all());
    let total = Tensor::stack(&sums.collect::<Result<Vec<_>>>()?, 0)?.sum_all()?;
    optimizer.backward_step(&(total * value)?)
}

#[test]
fn saved_files() {
    rerun(&["resume::version_1_opens_whole"], &[]);
    rerun(&["resume::version_1_of_muon_and_sgd_opens_whole"], &[]);
    rerun(
        &["resume::version_2_opens_whole_and_precisions_convert"],
        &[],
    );
    rerun(&["resume::unusable_files_change_nothing"], &[]);
}

#[test]
#[ignore = "run by saved_files"]
fn version_2_opens_whole_and_precisions_convert() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [old, again] = ["old", "again"].map(|name| folder.path().join(name));
    std::fs::write(&old, include_bytes!("../fixtures/adamw-v2.safetensors"))?;
    for device in devices() {
        let (variables, _) = small(device)?;
        let convert = |from: &Path, state| {
            let scale = LossScale::fixed(1.0).with_growth_interval(2);
            let options = AdamWOptions::new().with_loss_scale(scale).with_state(state);
            let mut optimizer = AdamW::new_with(variables.all_vars(), Default::default(), options)?;
            optimizer.load(&variables, from)?;
            optimizer.save_with(&variables, &again, &SaveOptions::new().with_variables(true))
        };
        convert(&old, STATES[2])?;
        assert_eq!(contents(&old), contents(&again));
        for (state, version) in [(STATES[1], "2"), (STATES[0], "1")] {
            convert(&again, state)?;
            let saved = candle_core::safetensors::load(&again, &Device::Cpu)?;
            assert_close(
                &saved["adamw/layer.weight/first_moment"],
                &[1.5, -0.75],
                0.0,
            );
            assert_close(&saved["adamw/layer.weight/second_moment"], &[4.0, 2.0], 0.0);
            assert_eq!(contents(&again).0["candle_fused_adamw"], version);
        }
        convert(&again, STATES[2])?;
        assert_eq!(contents(&old), contents(&again));
    }
    Ok(())
}

#[test]
#[ignore = "run by saved_files"]
fn version_1_of_muon_and_sgd_opens_whole() -> Result<()> {
    /// The settings in `bytes`, which are saved again as they were.
    fn reopen<P: Algorithm>(bytes: &[u8], params: P, device: &Device) -> Result<P> {
        let folder = tempfile::tempdir()?;
        let [old, again] = ["old", "again"].map(|name| folder.path().join(name));
        std::fs::write(&old, bytes)?;
        let (variables, mut adamw) = small(device)?;
        assert_error(
            adamw.load(&variables, &old),
            &["holds no AdamW state, but that of"],
        );
        let mut optimizer = FusedOptimizer::new(variables.all_vars(), params)?;
        optimizer.load(&variables, &old)?;
        assert_close(&get(&variables, "layer.weight"), &[2.0, 3.0], 0.0);
        assert_eq!(optimizer.steps(), 7);
        optimizer.save_with(&variables, &again, &SaveOptions::new().with_variables(true))?;
        assert_eq!(contents(&old), contents(&again));
        Ok(optimizer.params().clone())
    }
    for device in devices() {
        let sgd = reopen(
            include_bytes!("../fixtures/sgd-v1.safetensors"),
            ParamsSGD::new(1.0).with_nesterov(true),
            device,
        )?;
        assert_eq!(
            sgd,
            ParamsSGD::new(0.25)
                .with_momentum(0.5)
                .with_weight_decay(0.125)
        );
        let mut muon = ParamsMuon::new(0.25)
            .with_momentum(0.5)
            .with_weight_decay(0.125)
            .with_adjust_lr(LrAdjustment::MatchRmsAdamW);
        (muon.nesterov, muon.ns_coefficients, muon.ns_steps, muon.eps) =
            (false, [1.5, -0.5, 0.0], 9, 0.001);
        (muon.adamw_betas, muon.adamw_eps) = ((0.75, 0.875), 0.01);
        assert_eq!(
            reopen(
                include_bytes!("../fixtures/muon-v1.safetensors"),
                ParamsMuon::new(1.0),
                device
            )?,
            muon
        );
    }
    Ok(())
}

#[test]
#[ignore = "run by saved_files"]
fn version_1_opens_whole() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [old, again] = ["old", "again"].map(|name| folder.path().join(name));
    std::fs::write(&old, VERSION_1)?;
    for device in devices() {
        let (mut variables, mut optimizer) = small(device)?;
        optimizer.set_params(ParamsAdamW::default());
        assert_eq!(
            optimizer
                .load(&variables, &old)?
                .into_iter()
                .collect::<Vec<_>>(),
            [("epoch".into(), "3".into())]
        );
        assert_eq!(
            (
                optimizer.steps(),
                optimizer.learning_rate(),
                optimizer.params().beta2
            ),
            (1, 0.001, 0.75)
        );
        assert_close(&get(&variables, "layer.bias"), &[0.999], 1e-7);
        optimizer.save_with(
            &variables,
            &again,
            &SaveOptions::new()
                .with_variables(true)
                .with_note("epoch", 3),
        )?;
        assert!(contents(&old) == contents(&again));
        assert_eq!(
            forward::dropout(&get(&variables, "layer.bias"), 0.5)?.1,
            RandomKey::new(u64::MAX, 0)
        );

        // The moments become 2.5 and 4.75. Only with the master weight's first step does bf16 move.
        step(&variables, &mut optimizer, 4.0)?;
        let moved = 0.001 * (2.5 / 0.75) / (4.75f64 / 0.4375).sqrt();
        assert_close(&get(&variables, "layer.bias"), &[0.999 - moved], 1e-7);
        assert_close(
            &get(&variables, "layer.weight"),
            &[1.0 - 2f64.powi(-8); 2],
            0.0,
        );
        assert_eq!(optimizer.last_step()?.unwrap().loss_scale, 8.0);
        variables.load(&old)?;
        assert_close(&get(&variables, "layer.bias"), &[0.999], 1e-7);
    }
    Ok(())
}

#[test]
#[ignore = "run by saved_files"]
fn unusable_files_change_nothing() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [bad, before, after] = ["bad", "before", "after"].map(|name| folder.path().join(name));
    let edited = |from: &str, to: &str| {
        let at = VERSION_1
            .windows(from.len())
            .position(|window| window == from.as_bytes())
            .unwrap();
        [&VERSION_1[..at], to.as_bytes(), &VERSION_1[at + to.len()..]].concat()
    };
    let of_another_model = |tensors: Vec<(&'static str, Tensor)>| {
        let variables = named(tensors);
        AdamW::new_lr(variables.all_vars(), 0.5)?.save(&variables, &bad)?;
        Ok::<_, candle_core::Error>(std::fs::read(&bad)?)
    };
    let zeros = |dims: &[usize], dtype| Tensor::zeros(dims, dtype, &Device::Cpu).unwrap();
    let (weight, bias) = (
        ("layer.weight", zeros(&[1, 2], DType::BF16)),
        ("layer.bias", zeros(&[1], DType::F32)),
    );
    named([bias.clone()]).save(&bad)?;
    let mut files = vec![
        (std::fs::read(&bad)?, "holds no AdamW state"),
        (
            b"a text file, and long enough".to_vec(),
            "is not a safetensors file",
        ),
        (
            [VERSION_1, b"more"].concat(),
            "goes on after its last tensor",
        ),
        (
            edited(r#""candle_fused_adamw":"1""#, r#""candle_fused_adamw":"3""#),
            "has format version 3, and this release reads up to 2",
        ),
        (
            edited(r#""random_stream":"0""#, r#""random_stream":"x""#),
            "is damaged: its random_stream is `x`",
        ),
        (
            edited(r#""beta1":"0.5""#, r#""beta1":"1.5""#),
            "is damaged: AdamW: beta1 must be at least 0 and below 1, got 1.5",
        ),
        (
            edited(r#""layer.weight":"#, r#""layer.wight2":"#),
            "another model: nothing here takes its layer.wight2",
        ),
        (
            of_another_model(vec![bias.clone()])?,
            "another model: it has no adamw/layer.weight/steps",
        ),
        (
            of_another_model(vec![weight.clone(), bias.clone(), ("more", bias.1.clone())])?,
            "another model: nothing here takes its adamw/more/",
        ),
        (
            of_another_model(vec![(weight.0, zeros(&[2, 1], DType::BF16)), bias.clone()])?,
            "first_moment is f32 [2, 1], not f32 [1, 2]",
        ),
        (
            of_another_model(vec![(weight.0, zeros(&[1, 2], DType::F32)), bias])?,
            "it has no adamw/layer.weight/master",
        ),
    ];
    files.extend((0..VERSION_1.len()).map(|len| (VERSION_1[..len].to_vec(), "is truncated")));
    for device in devices() {
        let (variables, mut optimizer) = small(device)?;
        (0..3).try_for_each(|_| step(&variables, &mut optimizer, -1.0))?;
        let whole = SaveOptions::new().with_variables(true);
        optimizer.save_with(&variables, &before, &whole)?;
        for (bytes, cause) in &files {
            std::fs::write(&bad, bytes)?;
            assert_error(
                optimizer.load(&variables, &bad),
                &[bad.to_str().unwrap(), cause],
            );
        }
        assert_error(
            optimizer.load(&variables, folder.path().join("absent")),
            &["absent cannot be read"],
        );
        optimizer.save_with(&variables, &after, &whole)?;
        assert!(contents(&before) == contents(&after));
    }
    Ok(())
}

#[test]
fn a_failed_save_leaves_the_old_file() -> Result<()> {
    let (folder, (variables, mut optimizer)) = (tempfile::tempdir()?, small(&Device::Cpu)?);
    let path = folder.path().join("run");
    std::fs::write(&path, VERSION_1)?;
    assert_error(
        optimizer.save(&VarMap::new(), &path),
        &["each variable must have a name in the VarMap"],
    );
    assert_error(
        optimizer.save(&variables, path.join("below")),
        &["below cannot be written"],
    );
    // The writer itself refuses a header of this size.
    let huge = SaveOptions::new().with_note("long", "x".repeat(100_000_001));
    assert_error(
        optimizer.save_with(&variables, &path, &huge),
        &["run cannot be written"],
    );
    let bias = &variables.all_vars()[0];
    optimizer.accumulate(&optimizer.scale_loss(&bias.sum_all()?)?.backward()?, 1.0)?;
    assert_error(
        optimizer.save(&variables, &path),
        &["a save must come after a step"],
    );
    assert!(std::fs::read(&path)? == VERSION_1 && std::fs::read_dir(&folder)?.count() == 1);
    Ok(())
}
