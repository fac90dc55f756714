site_name: nesterov_optax
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Training: [soap.md, two-points.md, averaging.md, tuning.md, migrating.md, flax.md, sparse-training.md, accelerate.md, step-cost.md]
  - Fitting:
    - solving.md
    - recipes.md
    - operators.md
    - paths.md
    - terms.md
    - data.md
    - minimize.md
    - auto-fista.md
    - convex-benchmarks.md
    - structured-benchmarks.md
  - Learning: [commands.md, diagnostics.md]
  - Reference: [api.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            docstring_section_style: list
