repos:
  - repo: local
    hooks:
      # The same linters as CI's, from .venv, so that the two cannot disagree.
      - id: lint
        name: ruff, mypy and import-linter
        entry: python scripts/dev.py lint
        language: python
        files: \.(py|toml)$
        pass_filenames: false
