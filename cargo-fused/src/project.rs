//! What Cargo knows of the user's project.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use cargo_metadata::{CargoOpt, Dependency, Metadata, MetadataCommand, Package};

use crate::copies::FOLDER;
use crate::edits::CANDLE_VERSION;

/// Runs Cargo in `folder`, whose configuration then applies.
pub fn cargo(folder: &Path, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    let output = command.current_dir(folder).args(arguments).output();
    let output = output.with_context(|| format!("cannot run cargo in {folder:?}"))?;
    let message = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{}",
        message.trim_end().trim_start_matches("error: ")
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// The folder of the workspace's root manifest.
pub fn root(manifest: Option<&Path>) -> Result<PathBuf> {
    let mut arguments = vec!["locate-project", "--workspace", "--message-format=plain"];
    if let Some(manifest) = manifest {
        arguments.extend([
            "--manifest-path",
            manifest.to_str().context("a path is not UTF-8")?,
        ]);
    }
    let found = PathBuf::from(cargo(Path::new("."), &arguments)?.trim_end());
    Ok(found.parent().context("the manifest has no folder")?.into())
}

pub struct Project {
    root: PathBuf,
    metadata: Metadata,
}

impl Project {
    /// Optional dependencies count, and Cargo may update the lock file.
    pub fn resolve(root: &Path) -> Result<Self> {
        Self::read(root, MetadataCommand::new().features(CargoOpt::AllFeatures))
    }

    /// It works where resolving fails, and knows the members alone.
    pub fn members(root: &Path) -> Result<Self> {
        Self::read(root, MetadataCommand::new().no_deps())
    }

    fn read(root: &Path, command: &mut MetadataCommand) -> Result<Self> {
        let metadata = command.current_dir(root).exec()?;
        Ok(Self {
            root: root.into(),
            metadata,
        })
    }

    pub fn is_copy(&self, package: &Package) -> bool {
        package.manifest_path.starts_with(self.root.join(FOLDER))
    }

    pub fn named(&self, name: &str) -> impl Iterator<Item = &Package> {
        let packages = self.metadata.packages.iter();
        packages.filter(move |package| package.name == name)
    }

    /// The members, and the crates inside the project that they depend on by path.
    pub fn own(&self) -> impl Iterator<Item = &Package> {
        self.metadata.packages.iter().filter(|package| {
            let is_inside =
                package.source.is_none() && package.manifest_path.starts_with(&self.root);
            (is_inside || self.metadata.workspace_members.contains(&package.id))
                && !self.is_copy(package)
                && package.name != "candle-fused"
        })
    }

    /// candle-fused, and how the project asks for it.
    pub fn fused(&self) -> Result<(&Package, &Dependency)> {
        let mut dependencies = self.own().flat_map(|package| &package.dependencies);
        let declared = dependencies.find(|dependency| dependency.name == "candle-fused");
        let found = self.named("candle-fused").next().zip(declared);
        found.context(
            "this project does not depend on candle-fused. Add it, under that name or as candle-nn",
        )
    }

    pub fn candle_core(&self) -> Result<&Package> {
        for core in self.named("candle-core") {
            ensure!(
                core.version.to_string() == CANDLE_VERSION,
                "this project uses candle-core {0}, and `cargo fused` knows {CANDLE_VERSION} alone. \
                 Run `cargo update candle-core@{0} --precise {CANDLE_VERSION}`, or see what asks \
                 for it with `cargo tree --invert candle-core@{0}`",
                core.version
            );
            ensure!(
                is_published(core) || self.is_copy(core),
                "candle-core is already patched, or does not come from crates.io: it is {}",
                core.id
            );
        }
        self.named("candle-core")
            .next()
            .context("candle-core is not a dependency")
    }

    /// Other people's crates that are still on the published candle-nn.
    pub fn users_of_candle_nn(&self) -> Result<Vec<&Package>> {
        let stock = Vec::from_iter(self.named("candle-nn").filter(|nn| !self.is_copy(nn)));
        if let Some(other) = stock.iter().find(|nn| !is_published(nn)) {
            bail!(
                "candle-nn is already patched, or does not come from crates.io: it is {}",
                other.id
            );
        }
        let mut users: Vec<&Package> = Vec::new();
        for node in self.metadata.resolve.iter().flat_map(|graph| &graph.nodes) {
            let package = &self.metadata[&node.id];
            let uses_stock = stock.iter().any(|nn| node.dependencies.contains(&nn.id));
            if !uses_stock
                || package.name == "candle-fused"
                || self.own().any(|own| own.id == node.id)
            {
                continue;
            }
            let name = &package.name;
            ensure!(
                is_published(package),
                "{name} uses candle-nn, and is patched or does not come from crates.io: it is {}. \
                 Use its release, or move its source into this project",
                package.id
            );
            let versions = self.named(name).count();
            ensure!(
                versions == 1,
                "{name} uses candle-nn, and this project has {versions} versions of it. Keep one"
            );
            users.push(package);
        }
        Ok(users)
    }
}

fn is_published(package: &Package) -> bool {
    package
        .source
        .as_ref()
        .is_some_and(|source| source.is_crates_io())
}
