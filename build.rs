//! Compiles `cuda/*.cu` to PTX when the `cuda` feature is on.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(hopper)");
    #[cfg(feature = "cuda")]
    if let Err(message) = cuda::compile() {
        println!("cargo::error={message}");
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::error::Error;
    use std::path::{Path, PathBuf};
    use std::process::Command;
    use std::{env, fs};

    type Result<T> = std::result::Result<T, Box<dyn Error>>;

    const OLDEST_CAPABILITY: usize = 75;
    const DTYPES: [(&str, &str); 3] = [
        ("f32", "-DDTYPE_F32"),
        ("f16", "-DDTYPE_F16"),
        ("bf16", "-DDTYPE_BF16"),
    ];

    /// Writes `$OUT_DIR/<dtype>/<kernel file>.ptx`, and `$OUT_DIR/capability`.
    pub fn compile() -> Result<()> {
        println!("cargo::rerun-if-changed=cuda");
        println!("cargo::rerun-if-env-changed=CUDA_COMPUTE_CAP");
        println!("cargo::rerun-if-env-changed=CANDLE_FUSED_COMPUTE_CAP");
        let targets = output_of("nvcc", &["--list-gpu-code"]).ok_or(
            "the `cuda` feature needs nvcc: install the CUDA toolkit and add its bin folder to PATH",
        )?;
        let capability = capability(&targets)?;
        let root = toolkit_root()
            .ok_or("cannot find include/cuda.h: set CUDA_ROOT to the folder of the CUDA toolkit")?;
        let mut kernels = Vec::new();
        for entry in fs::read_dir("cuda")? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "cu") {
                kernels.push(path);
            }
        }

        let out = PathBuf::from(env::var("OUT_DIR")?);
        fs::write(out.join("capability"), capability.to_string())?;
        if capability == 90 {
            println!("cargo::rustc-cfg=hopper");
        }
        // Hopper's own instructions need the suffix, which bindgen_cuda cannot parse.
        let suffix = if capability == 90 { "a" } else { "" };
        let architecture: &str = format!("--gpu-architecture=sm_{capability}{suffix}").leak();
        for (dtype, define) in DTYPES {
            let folder = out.join(dtype);
            // bindgen_cuda keeps PTX that is newer than its .cu file, even if a header or the
            // capability has changed.
            if folder.exists() {
                fs::remove_dir_all(&folder)?;
            }
            fs::create_dir(&folder)?;
            let mut builder = bindgen_cuda::Builder::default()
                .kernel_paths(kernels.clone())
                .out_dir(folder)
                .arg("-std=c++17")
                .arg(define)
                .arg(architecture);
            builder.cuda_root(&root);
            builder
                .build_ptx()
                .map_err(|error| format!("nvcc failed: {error:?}"))?;
        }
        Ok(())
    }

    /// Checks up front what bindgen_cuda would panic on.
    fn capability(targets: &str) -> Result<usize> {
        const ADVICE: &str = "set CUDA_COMPUTE_CAP to the GPU's compute capability in digits, \
                              such as 80 for an A100 or 90 for an H100";
        let detect = || {
            let list = output_of("nvidia-smi", &["--query-gpu=compute_cap", "--format=csv"])?;
            Some(list.lines().nth(1)?.replace('.', ""))
        };
        let text = env::var("CANDLE_FUSED_COMPUTE_CAP")
            .or_else(|_| env::var("CUDA_COMPUTE_CAP"))
            .ok()
            .or_else(detect)
            .ok_or(format!("nvidia-smi found no GPU: {ADVICE}"))?;
        let capability: usize = text
            .parse()
            .map_err(|_| format!("`{text}` is not a compute capability: {ADVICE}"))?;
        if capability < OLDEST_CAPABILITY {
            return Err(format!(
                "the kernels need compute capability {OLDEST_CAPABILITY} or later, got {capability}: {ADVICE}"
            )
            .into());
        }
        let targets: Vec<&str> = targets.split_whitespace().collect();
        if !targets.contains(&format!("sm_{capability}").as_str()) {
            let known = targets.join(", ");
            return Err(format!("nvcc targets {known}, but not sm_{capability}: {ADVICE}").into());
        }
        Ok(capability)
    }

    fn toolkit_root() -> Option<PathBuf> {
        let named = ["CUDA_PATH", "CUDA_ROOT", "CUDA_TOOLKIT_ROOT_DIR"]
            .into_iter()
            .filter_map(|name| env::var_os(name).map(PathBuf::from));
        let path = env::var_os("PATH").unwrap_or_default();
        let beside_nvcc = env::split_paths(&path)
            .filter(|folder| {
                folder
                    .join(format!("nvcc{}", env::consts::EXE_SUFFIX))
                    .is_file()
            })
            .filter_map(|folder| folder.parent().map(Path::to_path_buf));
        let usual = ["/usr/local/cuda", "/opt/cuda", "/usr"].map(PathBuf::from);
        named
            .chain(beside_nvcc)
            .chain(usual)
            .find(|root| root.join("include/cuda.h").is_file())
    }

    fn output_of(program: &str, arguments: &[&str]) -> Option<String> {
        let output = Command::new(program).args(arguments).output().ok()?;
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        output.status.success().then_some(text)
    }
}
