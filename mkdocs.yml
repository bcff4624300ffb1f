site_name: aiodataset
strict: true
theme: readthedocs
exclude_docs: "*.py"
nav:
  - index.md
  - Getting started:
      - guide.md
      - pytorch.md
      - tf-data.md
  - Guides:
      - files.md
      - random-access.md
      - elements.md
      - training.md
      - language-models.md
      - checkpoints.md
      - state.md
      - services.md
      - queue-worker.md
      - event-time.md
      - bulk-api.md
      - bottlenecks.md
      - executors.md
      - extending.md
      - types.md
  - Reference:
      - operators.md
      - runs.md
      - file-reference.md
      - checkpoint-rules.md
      - actors.md
      - batcher.md
      - connectors.md
      - statistics.md
      - formats.md
      - api.md
      - glossary.md
  - Project:
      - performance.md
      - architecture.md
      - contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            inherited_members: true
            show_bases: false
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_overloads: false
            preload_modules: [ops]
            extensions: [docs/fence_examples.py]
