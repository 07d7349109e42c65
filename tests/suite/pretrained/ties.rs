//! Tied weights, beside PEFT and transformers. tests/fixtures/tied/make.py made the files, and checks
//! those that `CANDLE_FUSED_TEST_KEEP` keeps.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Result, Tensor, safetensors};
use candle_fused::{AdamW, LoraConfig, Optimizer, Pretrained, VarMap, loss, no_grad};
use candle_transformers::models::qwen2::ModelForCausalLM;
use serde_json::json;
use tempfile::TempDir;
use testkit::models::Size;

use super::{names, read_config};

use crate::support::{assert_close, assert_error, own_devices, random, values};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const APART: &[&str] = &[
    "must keep lm_head.weight tied to model.embed_tokens.weight",
    "untied()",
];

/// The fixtures, which travel inside the binary.
fn fixtures() -> Result<TempDir> {
    macro_rules! files {
        ($($folder:literal)+; $config:literal $tensors:literal) => {
            [$(files!($folder / $config), files!($folder / $tensors)),+]
        };
        ($folder:literal / $file:literal) => {
            ($folder, $file, &include_bytes!(concat!("../../fixtures/tied/", $folder, "/", $file))[..])
        };
    }
    let base = files!("base"; "config.json" "model.safetensors");
    let adapters = files!(
        "head" "embedding" "both" "lora_head" "tied" "release-0.1.0";
        "adapter_config.json" "adapter_model.safetensors"
    );
    let root = tempfile::tempdir()?;
    for (folder, file, bytes) in base.into_iter().chain(adapters) {
        fs::create_dir_all(root.path().join(folder))?;
        fs::write(root.path().join(folder).join(file), bytes)?;
    }
    Ok(root)
}

/// The unchanged Qwen2 of candle-transformers.
struct Qwen2 {
    model: ModelForCausalLM,
    variables: VarMap,
    device: Device,
}

impl Qwen2 {
    fn new(weights: &Pretrained, device: &Device) -> Result<Self> {
        let size = Size {
            layers: 1,
            hidden: 8,
            inner: 8,
            heads: [1, 1, 8],
            vocab_size: 12,
        };
        let (mut config, variables) = (size.config(), VarMap::new());
        config["rope_theta"] = json!(1e4);
        let vb = weights.var_builder(&variables, DType::F32, device)?;
        let model = ModelForCausalLM::new(&serde_json::from_value(config).unwrap(), vb)?;
        Ok(Self {
            model,
            variables,
            device: device.clone(),
        })
    }

    fn forward(&mut self) -> Result<Tensor> {
        self.model.clear_kv_cache();
        let tokens = Tensor::new(&[[3u32, 1, 4, 1, 5]], &self.device)?;
        self.model.forward(&tokens, 0)?.squeeze(1)
    }

    fn train(&mut self) -> Result<Vec<f64>> {
        let mut optimizer = AdamW::new_lr(self.variables.all_vars(), 0.05)?;
        let target = Tensor::new(&[9u32], &self.device)?;
        for _ in 0..3 {
            optimizer.backward_step(&loss::cross_entropy(&self.forward()?, &target)?)?;
        }
        Ok(values(&no_grad(|| self.forward())?))
    }
}

/// Where a test saves what make.py can check: `name` under the kept folder, or else under `root`.
fn kept(root: &TempDir, name: &str, logits: &[f64]) -> Result<PathBuf> {
    let parent =
        std::env::var_os("CANDLE_FUSED_TEST_KEEP").map_or(root.path().into(), PathBuf::from);
    let folder = parent.join(name);
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("logits.json"), json!(logits).to_string())?;
    Ok(folder)
}

fn base_model() -> &'static str {
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tied/base")
}

fn tensors(file: &Path) -> Result<HashMap<String, Tensor>> {
    safetensors::load(file, &Device::Cpu)
}

/// Saves the model beside its configuration, and opens it again.
fn merge(
    weights: &Pretrained,
    model: &Qwen2,
    root: &TempDir,
    name: &str,
    logits: &[f64],
) -> Result<PathBuf> {
    let folder = kept(root, name, logits)?;
    fs::copy(
        root.path().join("base/config.json"),
        folder.join("config.json"),
    )?;
    weights.save_merged(&model.variables, folder.join("model.safetensors"))?;
    assert_close(
        &Qwen2::new(&Pretrained::open(&folder)?, &model.device)?.forward()?,
        logits,
        1e-4,
    );
    Ok(folder.join("model.safetensors"))
}

#[test]
fn pefts_adapters_give_pefts_logits_or_an_error() -> Result<()> {
    let recorded: BTreeMap<String, Vec<f64>> =
        serde_json::from_str(include_str!("../../fixtures/tied/logits.json")).unwrap();
    let root = fixtures()?;
    for (device, (name, expected)) in own_devices()
        .iter()
        .flat_map(|d| recorded.iter().map(move |r| (d, r)))
    {
        let mut weights =
            Pretrained::open(root.path().join("base"))?.with_adapter(root.path().join(name))?;
        let mut label = format!("{name}-again");
        if name != "tied" {
            assert_error(Qwen2::new(&weights, device), APART);
            (weights, label) = (weights.untied(), label + "-untied");
        }
        let mut model = Qwen2::new(&weights, device)?;
        assert_close(&model.forward()?, expected, 1e-4);
        let trained = model.train()?;
        let folder = kept(&root, &label, &trained)?;
        weights
            .clone()
            .with_base_model(base_model())
            .save_adapter(&model.variables, folder)?;
        merge(
            &weights,
            &model,
            &root,
            &format!("merged-{label}"),
            &trained,
        )?;
    }
    Ok(())
}

/// PEFT loads an adapted layer's own weight into the base model, where it is the embedding too.
#[test]
fn a_saved_weight_under_an_adapter_is_shared_unless_the_other_is_copied() -> Result<()> {
    let (root, device) = (fixtures()?, &Device::Cpu);
    let load = |folder: &Path| {
        Result::Ok(
            Pretrained::open(root.path().join("base"))?
                .with_adapter(folder)?
                .untied(),
        )
    };
    let weights = load(&root.path().join("lora_head"))?;
    let mut model = Qwen2::new(&weights, device)?;
    let (trained, folder) = (model.train()?, root.path().join("apart"));
    weights.save_adapter(&model.variables, &folder)?;
    let mut config = read_config(&folder);
    assert_eq!(config["modules_to_save"], json!(["model.embed_tokens"]));
    assert_eq!(
        values(&Qwen2::new(&load(&folder)?, device)?.forward()?),
        trained
    );

    let file = folder.join("adapter_model.safetensors");
    let mut saved = tensors(&file)?;
    saved.remove(&format!("base_model.model.{EMBEDDING}"));
    safetensors::save(&saved, file)?;
    config["modules_to_save"].take();
    fs::write(folder.join("adapter_config.json"), config.to_string())?;
    let vb = load(&folder)?.var_builder(&VarMap::new(), DType::F32, device)?;
    let head = &saved["base_model.model.lm_head.base_layer.weight"];
    assert_eq!(values(&vb.get((12, 8), EMBEDDING)?), values(head));
    Ok(())
}

#[test]
fn a_trained_embedding_stays_the_output_layer_in_an_adapter() -> Result<()> {
    let root = fixtures()?;
    for device in &own_devices() {
        let base = Pretrained::open(root.path().join("base"))?;
        let weights = (base
            .clone()
            .with_lora(LoraConfig::new(2, ["q_proj"]).with_dropout(0.05))?)
        .with_trainable(|name| name == EMBEDDING)
        .with_base_model(base_model());
        let mut model = Qwen2::new(&weights, device)?;
        let trained = model.train()?;
        let folder = kept(&root, "own", &trained)?;
        weights.save_adapter(&model.variables, &folder)?;

        let [ours, pefts] = [&folder, &root.path().join("tied")]
            .map(|folder| tensors(&folder.join("adapter_model.safetensors")).unwrap());
        assert!(ours.len() == pefts.len() && ours.keys().all(|key| pefts.contains_key(key)));
        let [head, embedding] =
            [HEAD, EMBEDDING].map(|name| values(&ours[&format!("base_model.model.{name}")]));
        assert_eq!(head, embedding);
        let expected = json!({
            "peft_type": "LORA", "r": 2, "lora_alpha": 2.0, "lora_dropout": 0.05,
            "target_modules": ["q_proj"], "modules_to_save": ["lm_head", "model.embed_tokens"],
            "ensure_weight_tying": true, "base_model_name_or_path": base_model(), "task_type": "CAUSAL_LM",
        });
        assert_eq!(read_config(&folder), expected);

        let mut loaded = Qwen2::new(&base.with_adapter(&folder)?, device)?;
        assert_eq!(values(&loaded.forward()?), trained);
        assert_eq!(names(&loaded.variables), names(&model.variables));
        assert!(
            !tensors(&merge(&weights, &model, &root, "merged-own", &trained)?)?.contains_key(HEAD)
        );
    }
    Ok(())
}

/// That release saved the embedding alone, and these were its logits.
#[test]
fn an_adapter_from_the_first_release_stays_tied() -> Result<()> {
    let expected: Vec<f64> = serde_json::from_str(include_str!(
        "../../fixtures/tied/release-0.1.0/logits.json"
    ))
    .unwrap();
    let root = fixtures()?;
    let weights = Pretrained::open(root.path().join("base"))?
        .with_adapter(root.path().join("release-0.1.0"))?;
    assert_close(
        &Qwen2::new(&weights, &Device::Cpu)?.forward()?,
        &expected,
        1e-4,
    );
    Ok(())
}

#[test]
fn a_weight_that_is_stored_twice_is_one_weight() -> Result<()> {
    let root = fixtures()?;
    let (base, device) = (root.path().join("base"), &Device::Cpu);
    let mut twice = tensors(&base.join("model.safetensors"))?;
    twice.insert(HEAD.into(), twice[EMBEDDING].clone());
    safetensors::save(&twice, base.join("model.safetensors"))?;
    safetensors::save(&twice, root.path().join("alone.safetensors"))?;
    for (path, chosen) in [
        (base.clone(), EMBEDDING),
        (root.path().join("alone.safetensors"), HEAD),
    ] {
        let weights = Pretrained::open(path)?.with_trainable(move |name| name == chosen);
        let mut model = Qwen2::new(&weights, device)?;
        assert_eq!(names(&model.variables), [EMBEDDING]);
        let trained = model.train()?;
        let saved = tensors(&merge(&weights, &model, &root, "twice", &trained)?)?;
        assert_eq!(values(&saved[HEAD]), values(&saved[EMBEDDING]));
        assert_ne!(values(&saved[HEAD]), values(&twice[HEAD]));
    }

    let both = |weights: Pretrained| {
        let weights = weights.with_trainable(|name| [HEAD, EMBEDDING].contains(&name));
        Result::Ok(names(&Qwen2::new(&weights, device)?.variables).len() == 2)
    };
    assert!(both(Pretrained::open(&base)?.untied())?);
    let adapted = Pretrained::open(&base)?.with_lora(LoraConfig::new(2, ["lm_head"]))?;
    assert_error(Qwen2::new(&adapted, device), APART);
    fs::write(
        base.join("config.json"),
        r#"{"tie_word_embeddings": false}"#,
    )?;
    assert!(both(Pretrained::open(&base)?)?);
    assert!(!both(Pretrained::open(&base)?.with_tie(HEAD, EMBEDDING)?)?);

    fs::write(base.join("config.json"), r#"{"tie_word_embeddings": true}"#)?;
    twice.insert(HEAD.into(), (&twice[EMBEDDING] * 2.0)?);
    safetensors::save(&twice, base.join("model.safetensors"))?;
    assert!(both(Pretrained::open(&base)?)?);
    assert_error(
        Pretrained::open(&base)?.with_tie(HEAD, EMBEDDING),
        &["to be tied, got other values"],
    );
    Ok(())
}

#[test]
fn other_families_second_names_give_their_weight() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (file, config) = (
        folder.path().join("model.safetensors"),
        folder.path().join("config.json"),
    );
    let bert = "bert.embeddings.word_embeddings.weight";
    let whisper = "model.decoder.embed_tokens.weight";
    for (stored, seconds) in [
        (
            &["shared.weight"][..],
            &[
                "encoder.embed_tokens.weight",
                "decoder.embed_tokens.weight",
                HEAD,
            ][..],
        ),
        (&["transformer.wte.weight"], &[HEAD]),
        (
            &[bert, "cls.predictions.bias"],
            &["cls.predictions.decoder.weight"],
        ),
        (
            &["cls.predictions.bias", bert],
            &["cls.predictions.decoder.bias"],
        ),
        (
            &[whisper, "model.encoder.conv1.weight"],
            &["proj_out.weight"],
        ),
    ] {
        let draw = |(seed, name): (u64, &&str)| {
            (
                name.to_string(),
                random(seed, (3, 2), DType::F32, &Device::Cpu),
            )
        };
        safetensors::save(&(0..).zip(stored).map(draw).collect(), &file)?;
        let builder = || {
            let weights = Pretrained::open(&folder)?.with_trainable(|_| true);
            weights.var_builder(&VarMap::new(), DType::F32, &Device::Cpu)
        };
        // Nothing says that a missing tensor was tied.
        assert_error(builder()?.get((3, 2), seconds[0]), &["cannot find tensor"]);
        fs::write(&config, "{}")?;
        let vb = builder()?;
        for second in seconds {
            assert_eq!(
                vb.get((3, 2), second)?.id(),
                vb.get((3, 2), stored[0])?.id()
            );
        }
        fs::remove_file(&config)?;
    }
    Ok(())
}
