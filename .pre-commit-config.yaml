# The tools come from `pip install -r .ci/requirements.txt`.
repos:
  - repo: local
    hooks:
      - id: rustfmt
        name: rustfmt
        entry: cargo fmt --all --check
        language: system
        types: [rust]
        pass_filenames: false
      - id: rustfmt-apart
        name: rustfmt, outside the workspace
        entry: rustfmt --check --edition 2024
        language: system
        files: ^(cargo-fused/patch|tests/models/src|tests/user)/.*\.rs$
      - id: clang-format
        name: clang-format
        entry: clang-format --dry-run --Werror
        language: system
        files: \.cuh?$
      - id: kernel-macro
        name: kernels are defined by KERNEL
        entry: __global__
        language: pygrep
        files: \.cuh?$
        exclude: ^cuda/common/kernel\.cuh$
      - id: typos
        name: typos
        entry: typos --force-exclude
        language: system
        types: [text]
      - id: rumdl
        name: Markdown
        entry: rumdl check --no-cache
        language: system
        types: [markdown]
      - id: shellcheck
        name: shellcheck
        entry: shellcheck --external-sources
        language: system
        types: [shell]
      - id: ruff-check
        name: ruff check
        entry: ruff check
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --check
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        types: [python]
        exclude: (^|/)tests/
