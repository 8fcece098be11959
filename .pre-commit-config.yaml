repos:
  - repo: local
    hooks:
      - id: check
        name: ruff, mypy, import layers and docs
        entry: python3 dev.py check
        language: system
        pass_filenames: false
