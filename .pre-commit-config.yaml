# The tools come from the active environment: pip install -e ".[lint]"
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^gradcheck/
        pass_filenames: false
      - id: lint-imports
        name: import rules
        entry: lint-imports
        language: system
        files: ^gradcheck/
        pass_filenames: false
