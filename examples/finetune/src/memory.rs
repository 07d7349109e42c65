//! What a run expects to need, what the driver sees, and what helps when the GPU runs out.

use anyhow::{Error, Result};
use candle_core::Device;
use candle_fused::decoder::ExpectedMemory;

use crate::options::{Options, State};

pub fn size(bytes: usize) -> String {
    match bytes {
        ..100_000_000 => format!("{:.1} MB", bytes as f64 / 1e6),
        _ => format!("{:.2} GB", bytes as f64 / 1e9),
    }
}

/// The line before the first step.
pub fn expectation(model: ExpectedMemory, optimizer: usize, device: &Device) -> Result<String> {
    let [all, weights, optimizer, passes] = [
        model.weights + optimizer + model.passes,
        model.weights,
        optimizer,
        model.passes,
    ]
    .map(size);
    let line = format!(
        "expecting to need about {all}: {weights} of weights, {optimizer} for the optimizer and {passes} for the passes"
    );
    Ok(match candle_fused::driver_memory(device)? {
        Some(memory) => format!(
            "{line}; CUDA adds 1 GB or more, and the GPU has {}",
            size(memory.total)
        ),
        None => line,
    })
}

/// If the GPU has run out of memory, names the flags that would help and have not been given.
pub fn with_advice(error: Error, options: &Options) -> Error {
    let text = format!("{error:#}");
    if !["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"]
        .iter()
        .any(|sign| text.contains(sign))
    {
        return error;
    }
    let is_whole = options.lora.is_none() && options.quantize.is_none();
    let advice = [
        (
            !options.checkpointing && !options.offload,
            "--checkpointing",
        ),
        (
            options.batch.is_none_or(|size| size.get() > 1),
            "a smaller --batch with a larger --accumulate",
        ),
        (
            is_whole && options.optimizer_state != State::Int8,
            "--optimizer-state 8bit",
        ),
        (is_whole && !options.random_init, "--lora 16 --quantize nf4"),
        (
            options.lora.is_some() && options.quantize.is_none(),
            "--quantize nf4 for a 16-bit model",
        ),
        (!options.offload, "--offload"),
        (
            !options.no_replay && !options.offload,
            "--no-replay for small batches",
        ),
        (true, "a shorter --sequence"),
    ];
    let advice = Vec::from_iter(
        advice
            .iter()
            .filter(|(helps, _)| *helps)
            .map(|(_, flags)| *flags),
    );
    error.context(format!(
        "the GPU is out of memory; try {}",
        advice.join(", or ")
    ))
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;
    use clap::Parser;

    use super::*;

    #[test]
    fn the_advice_names_only_flags_that_are_left() {
        let advise = |flags: &str, error: &'static str| {
            let options =
                Options::parse_from(format!("finetune --data x {flags}").split_whitespace());
            with_advice(anyhow!(error), &options).to_string()
        };
        let full = "DriverError(CUDA_ERROR_OUT_OF_MEMORY, \"out of memory\")";
        let plain = advise("", full);
        assert!(
            plain.contains("--checkpointing") && plain.contains("--optimizer-state 8bit"),
            "{plain}"
        );
        assert_eq!(
            advise("--lora 8 --quantize nf4 --offload --batch 1", full),
            "the GPU is out of memory; try a shorter --sequence"
        );
        assert_eq!(advise("", "another fault"), "another fault");
    }
}
