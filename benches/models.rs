//! Times a training step of candle-transformers' unchanged models. Run it with scripts/with-patch, and
//! benches/python/model_peers.py for PyTorch. An argument picks the models whose names have it.

use std::cell::RefCell;

use candle_core::{DType, Device, Module, Result, Shape, Tensor};
use candle_fused::loss::{cross_entropy, linear_cross_entropy};
use candle_fused::var_builder::SimpleBackend;
use candle_fused::{AdamW, Init, Optimizer, VarBuilder, VarMap};
use candle_transformers::models::{bert, convnext, qwen2, resnet, t5, vit, whisper};
use serde_json::{Value, json};
use testkit::models::{Size, parse};
use testkit::timer::{Contender, Pace, Timer};

/// Each with its batch, and its tokens.
const ON_GPU: &[(&str, [usize; 2])] = &[
    ("Qwen2.5-0.5B", [8, 1024]),
    ("BERT-base", [32, 512]),
    ("ViT-B/16", [64, 0]),
    ("ResNet-50", [64, 0]),
    ("ConvNeXt-T", [16, 0]),
    ("ConvNeXt-V2-T", [16, 0]),
];
const ON_CPU: &[(&str, [usize; 2])] = &[
    ("ViT-B/16", [2, 0]),
    ("MiniLM-L6", [8, 128]),
    ("Whisper-tiny", [1, 32]),
    ("T5-small", [4, 64]),
];

type Loss = Box<dyn FnMut() -> Result<Tensor>>;

fn config(size: Size, further: Value) -> Value {
    let mut config = size.config();
    (config.as_object_mut().unwrap()).extend(further.as_object().cloned().unwrap_or_default());
    config
}

fn classify(
    model: impl Fn(&Tensor) -> Result<Tensor> + 'static,
    batch: usize,
    vb: &VarBuilder,
) -> Result<Loss> {
    let images =
        Tensor::randn(0f32, 1.0, (batch, 3, 224, 224), vb.device())?.to_dtype(vb.dtype())?;
    let labels = Tensor::zeros(batch, DType::U32, vb.device())?;
    Ok(Box::new(move || cross_entropy(&model(&images)?, &labels)))
}

/// `BertModel`'s own mask is NaN in half precision, so this gives its encoder one of zeros.
fn encode(size: Size, ids: Tensor, vb: VarBuilder) -> Result<Loss> {
    let config = parse(config(size, json!({"hidden_act": "gelu"})))?;
    let encoder = bert::BertEncoder::load(vb.pp("encoder"), &config)?;
    let table = |rows, name| candle_fused::embedding(rows, size.hidden, vb.pp(name));
    let [words, types, positions] = [
        table(size.vocab_size, "words")?,
        table(2, "types")?,
        table(512, "positions")?,
    ];
    let norm = candle_fused::layer_norm(size.hidden, 1e-12, vb.pp("norm"))?;
    let (batch, tokens) = ids.dims2()?;
    let mask = Tensor::zeros((batch, 1, 1, tokens), vb.dtype(), vb.device())?;
    Ok(Box::new(move || {
        let places = Tensor::arange(0, tokens as u32, ids.device())?;
        let x = (words.forward(&ids)? + types.forward(&ids.zeros_like()?)?)?;
        let x = norm.forward(&x.broadcast_add(&positions.forward(&places)?)?)?;
        encoder.forward(&x, &mask)?.sqr()?.mean_all()
    }))
}

fn build(name: &str, [batch, tokens]: [usize; 2], vb: VarBuilder<'static>) -> Result<Loss> {
    let ids = (0..batch * tokens.max(1)).map(|i| (i * 7919 % 30_000) as u32);
    let targets = Tensor::from_iter(ids, vb.device())?;
    let ids = targets.reshape((batch, ()))?;
    let size = |layers, hidden, inner, heads, vocab_size| Size {
        layers,
        hidden,
        inner,
        heads,
        vocab_size,
    };
    Ok(match name {
        "Qwen2.5-0.5B" => {
            let lengths = json!({"max_position_embeddings": tokens, "sliding_window": tokens});
            let config = config(size(24, 896, 4864, [14, 2, 64], 151_936), lengths);
            let mut model = qwen2::Model::new(&parse(config)?, vb.clone())?;
            let head = vb.get((151_936, 896), "model.embed_tokens.weight")?;
            Box::new(move || {
                model.clear_kv_cache();
                linear_cross_entropy(
                    &model.forward(&ids, 0, None)?.flatten_to(1)?,
                    &head,
                    &targets,
                )
            })
        }
        "BERT-base" => encode(size(12, 768, 3072, [12, 12, 64], 30_522), ids, vb)?,
        "MiniLM-L6" => encode(size(6, 384, 1536, [12, 12, 32], 30_522), ids, vb)?,
        "ViT-B/16" => {
            let model = vit::Model::new(&vit::Config::vit_base_patch16_224(), 1000, vb.clone())?;
            classify(move |x| model.forward(x), batch, &vb)?
        }
        "ResNet-50" => {
            let model = resnet::resnet50(1000, vb.clone())?;
            classify(move |x| model.forward(x), batch, &vb)?
        }
        "ConvNeXt-T" | "ConvNeXt-V2-T" => {
            let model = convnext::convnext(&convnext::Config::tiny(), 1000, vb.clone())?;
            classify(move |x| model.forward(x), batch, &vb)?
        }
        "Whisper-tiny" => {
            let config = json!({
                "num_mel_bins": 80, "max_source_positions": 1500, "max_target_positions": 448,
                "d_model": 384, "encoder_attention_heads": 6, "encoder_layers": 4,
                "decoder_attention_heads": 6, "decoder_layers": 4, "vocab_size": 51_865,
            });
            let mut model = whisper::model::Whisper::load(&vb, parse(config)?)?;
            let mel = Tensor::randn(0f32, 1.0, (batch, 80, 3000), vb.device())?;
            Box::new(move || {
                let audio = model.encoder.forward(&mel, true)?;
                let hidden = model.decoder.forward(&ids, &audio, true)?;
                cross_entropy(
                    &model.decoder.final_linear(&hidden)?.flatten_to(1)?,
                    &targets,
                )
            })
        }
        _ => {
            let config = t5::Config {
                use_cache: false,
                ..t5::Config::default()
            };
            let mut model = t5::T5ForConditionalGeneration::load(vb, &config)?;
            // The model gives the last position's logits alone.
            let labels = ids.narrow(1, 0, 1)?.flatten_all()?;
            Box::new(move || cross_entropy(&model.forward(&ids, &ids)?, &labels))
        }
    })
}

/// candle's ConvNeXt has version 2's response norms wherever it finds their weights.
struct WithoutResponseNorms(VarMap);

impl SimpleBackend for WithoutResponseNorms {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        match name.contains(".grn.") {
            true => self.get_unchecked(name, dtype, device),
            false => self.0.get(shape, name, init, dtype, device),
        }
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        candle_core::bail!("there is no {name}")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_tensor(name)
    }
}

/// With weights as small as a trained model's, no activation overflows or turns subnormal.
fn initialize(variables: &VarMap) -> Result<()> {
    let variables = variables.data().lock().unwrap();
    for (name, variable) in variables
        .iter()
        .filter(|(name, _)| !name.contains("running_"))
    {
        let is_scale = variable.rank() == 1 && name.ends_with("weight") && !name.contains("grn");
        let mean = if name.contains("bn3") { 0.2 } else { 1.0 } * f32::from(is_scale);
        let values = Tensor::randn(mean, 0.02, variable.shape(), variable.device())?;
        variable.set(&values.to_dtype(variable.dtype())?)?;
    }
    Ok(())
}

fn measure(name: &str, shape: [usize; 2], device: &Device, timer: &mut Timer) -> Result<()> {
    let (variables, dtype) = (
        VarMap::new(),
        if device.is_cuda() {
            DType::BF16
        } else {
            DType::F32
        },
    );
    let vb = match name {
        "ConvNeXt-T" => VarBuilder::from_backend(
            Box::new(WithoutResponseNorms(variables.clone())),
            dtype,
            device.clone(),
        ),
        _ => VarBuilder::from_varmap(&variables, dtype, device),
    };
    let loss = build(name, shape, vb)?;
    initialize(&variables)?;
    let state = RefCell::new((loss, AdamW::new_lr(variables.all_vars(), 1e-6)?));
    let step = || {
        let (loss, optimizer) = &mut *state.borrow_mut();
        let loss = loss()?;
        optimizer.backward_step(&loss)?;
        Ok(loss.detach())
    };
    step()?;
    device.synchronize()?;
    candle_fused::reset_peak_memory(device)?;
    let loss = step()?.to_dtype(DType::F32)?.to_scalar::<f32>()?;
    assert!(loss.is_finite(), "{name}'s loss is {loss}");
    let facts = json!({"shape": shape, "peak_bytes": candle_fused::peak_memory(device)?});
    let by = if cfg!(patched) { "cargo fused" } else { "swap" };
    timer.measure(name, facts, &[Contender::new(by, "step", step)])
}

fn main() -> anyhow::Result<()> {
    let mut timer = testkit::timer!(Pace::Sustained);
    let device = timer.device.clone();
    for &(name, shape) in if device.is_cuda() { ON_GPU } else { ON_CPU } {
        if timer.wants(name) {
            measure(name, shape, &device, &mut timer)?;
        }
    }
    Ok(timer.finish()?)
}
