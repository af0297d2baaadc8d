repos:
  - repo: local
    hooks:
      - { id: ruff-check, name: ruff check, entry: uv run --no-sync ruff check --force-exclude, language: system, types: [python] }
      - { id: ruff-format, name: ruff format, entry: uv run --no-sync ruff format --force-exclude, language: system, types: [python] }
      - { id: mypy, name: mypy, entry: uv run --no-sync mypy, language: system, types: [python], pass_filenames: false }
