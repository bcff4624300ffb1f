site_name: aiodataset
strict: true
theme: readthedocs
exclude_docs: "*.py"
nav:
  - index.md
  - guide.md
  - operators.md
  - tf-data.md
  - pytorch.md
  - training.md
  - files.md
  - random-access.md
  - elements.md
  - language-models.md
  - state.md
  - checkpoints.md
  - services.md
  - queue-worker.md
  - event-time.md
  - bulk-api.md
  - bottlenecks.md
  - executors.md
  - types.md
  - performance.md
  - api.md
  - formats.md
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
