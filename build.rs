//! Finds out whether `cargo fused` has patched candle-core, and compiles `cuda/*/*.cu` when the
//! `cuda` feature is on.

/// `SEAMS_VERSION` in cargo-fused/src/edits.rs.
const SEAMS_VERSION: &str = "2";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(hopper, patched)");
    match std::env::var("DEP_CANDLE_SEAMS_VERSION").as_deref() {
        Ok(SEAMS_VERSION) => println!("cargo::rustc-cfg=patched"),
        Ok(_) => println!(
            "cargo::error=another version of `cargo fused` patched candle-core: install this \
             release's, then run `cargo fused --undo` and `cargo fused`"
        ),
        Err(_) => {}
    }
    #[cfg(feature = "cuda")]
    if let Err(message) = cuda::compile() {
        println!("cargo::error={message}");
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::collections::BTreeSet;
    use std::error::Error;
    use std::path::{Path, PathBuf};
    use std::process::Command;
    use std::sync::Mutex;
    use std::{env, fs, iter, thread};

    type Result<T> = std::result::Result<T, Box<dyn Error>>;

    const OLDEST_CAPABILITY: usize = 75;
    /// The first release with `sm_90a` and the tensor memory accelerator.
    const RELEASE_FOR_HOPPER: usize = 12;
    const NO_NVCC: &str = "the `cuda` feature needs nvcc: install the CUDA toolkit, and add its bin \
                           folder to PATH or set CUDA_HOME";
    const DTYPES: [(&str, &str); 3] = [
        ("f32", "-DDTYPE_F32"),
        ("f16", "-DDTYPE_F16"),
        ("bf16", "-DDTYPE_BF16"),
    ];

    /// Writes `<dtype>/<kernel file>.ptx` and `.fatbin`, `abi/<kernel file>.rs` and `capability` in `$OUT_DIR`.
    pub fn compile() -> Result<()> {
        println!("cargo::rerun-if-changed=cuda");
        println!("cargo::rerun-if-env-changed=CUDA_COMPUTE_CAP");
        println!("cargo::rerun-if-env-changed=CANDLE_FUSED_COMPUTE_CAP");
        let tools = nvcc_folder().ok_or(NO_NVCC)?;
        let path = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths(iter::once(tools.clone()).chain(env::split_paths(&path)))?;
        // bindgen_cuda runs the nvcc on PATH, and takes the capability from the environment in digits.
        // SAFETY: no other thread has been started.
        unsafe { env::set_var("PATH", path) };
        let capability = capability()?;
        // SAFETY: as above.
        unsafe { env::set_var("CUDA_COMPUTE_CAP", capability.to_string()) };
        // nvcc finds its own headers in any layout, so this only has to be its toolkit.
        let root = tools.parent().unwrap_or(&tools);
        let mut kernels = Vec::new();
        for family in fs::read_dir("cuda")? {
            let family = family?.path();
            if family.is_dir() {
                for entry in fs::read_dir(family)? {
                    kernels.push(entry?.path());
                }
            }
        }
        kernels.retain(|path| path.extension().is_some_and(|extension| extension == "cu"));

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
            builder.cuda_root(root);
            builder
                .build_ptx()
                .map_err(|error| format!("nvcc failed: {error:?}"))?;
        }
        let names = kernels.iter().filter_map(|source| source.file_name());
        let files = names.flat_map(|name| DTYPES.map(|(dtype, _)| out.join(dtype).join(name)));
        assemble(files.collect(), &format!("{capability}{suffix}"))?;
        fs::create_dir_all(out.join("abi"))?;
        kernels
            .iter()
            .try_for_each(|source| write_abi(source, &out))
    }

    /// Packs each file's PTX with its machine code for `target`, which spares such a GPU's driver from compiling it.
    fn assemble(files: Vec<PathBuf>, target: &str) -> Result<()> {
        let codes =
            format!("--generate-code=arch=compute_{target},code=[sm_{target},compute_{target}]");
        let left = Mutex::new(files);
        let work = || {
            while let Some(file) = left.lock().map_or(None, |mut files| files.pop()) {
                let mut nvcc = Command::new("nvcc");
                nvcc.args([
                    "--fatbin",
                    "-Xfatbin=-compress-all",
                    &codes,
                    "--output-file",
                ]);
                nvcc.args(["fatbin", "ptx"].map(|extension| file.with_extension(extension)));
                let output = nvcc.output().map_err(|error| error.to_string())?;
                if !output.status.success() {
                    let complaint = String::from_utf8_lossy(&output.stderr).replace('\n', " ");
                    return Err(format!(
                        "nvcc cannot assemble {}: {complaint}",
                        file.display()
                    ));
                }
            }
            Ok(())
        };
        let jobs = env::var("NUM_JOBS").map_or(Ok(1), |jobs| jobs.parse())?;
        thread::scope(|scope| {
            let workers = Vec::from_iter((0..jobs).map(|_: usize| scope.spawn(work)));
            (workers.into_iter())
                .try_for_each(|worker| Ok(worker.join().map_err(|_| "a job has panicked")??))
        })
    }

    /// Lists the sizes that src/backend/cuda/ptx.rs holds the host's structs to: those of each kernel's
    /// arguments in every dtype, and those that the source states with `MIRRORED`.
    fn write_abi(source: &Path, out: &Path) -> Result<()> {
        let stem = Path::new(source.file_stem().unwrap_or_default());
        let mut signatures = BTreeSet::new();
        for (dtype, _) in DTYPES {
            let ptx = fs::read_to_string(out.join(dtype).join(stem.with_extension("ptx")))?;
            for entry in ptx.split(".entry ").skip(1) {
                let (name, rest) = entry.split_once('(').ok_or("an entry has no arguments")?;
                let arguments = rest.split(')').next().unwrap_or_default().split(',');
                let sizes: Option<Vec<usize>> = arguments.map(argument_size).collect();
                let sizes = sizes.ok_or(format!("cannot read the arguments of {name}"))?;
                signatures.insert((name.to_string(), sizes));
            }
        }
        for line in fs::read_to_string(source)?.lines() {
            let stated = line
                .strip_prefix("MIRRORED(")
                .and_then(|rest| rest.split_once(", "));
            if let Some((name, bytes)) = stated {
                signatures.insert((
                    name.to_string(),
                    vec![bytes.trim_end_matches(')').parse()?, 0],
                ));
            }
        }
        let table = format!("&{:?}", Vec::from_iter(signatures));
        Ok(fs::write(
            out.join("abi").join(stem.with_extension("rs")),
            table,
        )?)
    }

    /// Reads an array such as `.param .align 8 .b8 name[48]`, or a scalar such as `.param .u32 name`.
    fn argument_size(declaration: &str) -> Option<usize> {
        let bits = |word: &str| word.strip_prefix('.')?.get(1..)?.parse::<usize>().ok();
        let count = match declaration.split_once('[') {
            Some((_, rest)) => rest.trim().strip_suffix(']')?.parse().ok()?,
            None => 1,
        };
        Some(declaration.split_whitespace().find_map(bits)? / 8 * count)
    }

    /// Checks up front what bindgen_cuda would panic on.
    fn capability() -> Result<usize> {
        const ADVICE: &str = "set CUDA_COMPUTE_CAP to the GPU's compute capability, such as 80 for \
                              an A100 or 90 for an H100";
        let targets = output_of("nvcc", &["--list-gpu-code"]).ok_or(NO_NVCC)?;
        let detect = || {
            let list = output_of("nvidia-smi", &["--query-gpu=compute_cap", "--format=csv"])?;
            list.lines().nth(1).map(String::from)
        };
        let text = env::var("CANDLE_FUSED_COMPUTE_CAP")
            .or_else(|_| env::var("CUDA_COMPUTE_CAP"))
            .ok()
            .or_else(detect)
            .ok_or(format!("nvidia-smi found no GPU: {ADVICE}"))?;
        let capability = parse_capability(&text)
            .ok_or(format!("`{text}` is not a compute capability: {ADVICE}"))?;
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
        if capability == 90 && release().is_some_and(|major| major < RELEASE_FOR_HOPPER) {
            println!(
                "cargo::warning=the kernels for Hopper need CUDA {RELEASE_FOR_HOPPER}.0, so the \
                 slower ones of capability 89 are built"
            );
            return Ok(89);
        }
        Ok(capability)
    }

    /// Every spelling that candle takes, such as `86`, `sm_86`, `90a` and `9`, and nvidia-smi's `8.6`.
    fn parse_capability(text: &str) -> Option<usize> {
        let text = text.trim().to_lowercase().replace('.', "");
        let digits = text.strip_prefix("sm_").unwrap_or(&text);
        let number: usize = digits
            .strip_suffix(['a', 'f'])
            .unwrap_or(digits)
            .parse()
            .ok()?;
        Some(if number < 20 { 10 * number } else { number })
    }

    /// The toolkit's major version.
    fn release() -> Option<usize> {
        let text = output_of("nvcc", &["--version"])?;
        text.split_once("release ")?
            .1
            .split_once('.')?
            .0
            .parse()
            .ok()
    }

    /// Where candle looks for nvcc, in its order.
    fn nvcc_folder() -> Option<PathBuf> {
        const ROOTS: [&str; 4] = [
            "CUDA_HOME",
            "CUDA_PATH",
            "CUDA_ROOT",
            "CUDA_TOOLKIT_ROOT_DIR",
        ];
        const USUAL: [&str; 4] = ["/usr/local/cuda", "/opt/cuda", "/usr/lib/cuda", "/usr"];
        for name in iter::once("NVCC").chain(ROOTS) {
            println!("cargo::rerun-if-env-changed={name}");
        }
        let named = env::var_os("NVCC").and_then(|nvcc| Some(Path::new(&nvcc).parent()?.into()));
        let path = env::var_os("PATH").unwrap_or_default();
        let roots = ROOTS.into_iter().filter_map(env::var_os).map(PathBuf::from);
        let roots = roots.chain(USUAL.map(PathBuf::from));
        let program = format!("nvcc{}", env::consts::EXE_SUFFIX);
        (named.into_iter().chain(env::split_paths(&path)))
            .chain(roots.map(|root| root.join("bin")))
            .find(|folder| folder.join(&program).is_file())
    }

    fn output_of(program: &str, arguments: &[&str]) -> Option<String> {
        let output = Command::new(program).args(arguments).output().ok()?;
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        output.status.success().then_some(text)
    }
}
