# The hooks run in the project's locked environment, so they use the same versions as CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: python3 scripts/run.py ruff check --fix --force-exclude
        language: system
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: python3 scripts/run.py ruff format --force-exclude
        language: system
        types_or: [python, markdown]
        require_serial: true
      - id: import-linter
        name: import-linter
        entry: python3 scripts/run.py lint-imports
        language: system
        files: (\.py|pyproject\.toml)$
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: python3 scripts/run.py mypy
        language: system
        files: (\.py|pyproject\.toml)$
        pass_filenames: false
