site_name: jax_na
site_description: Fast attention for JAX
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true  # na1d, na2d and na3d are made at import
            docstring_section_style: list
            docstring_options: { warnings: false }
            separate_signature: true
            line_length: 90
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
            heading_level: 3
nav:
  - index.md
  - install.md
  - Recipes:
      - recipes/backbone.md
      - recipes/diffusion.md
      - recipes/weather.md
      - recipes/points.md
      - recipes/language.md
      - recipes/biases.md
      - recipes/pairformer.md
      - recipes/frameworks.md
      - recipes/slow.md
  - Operations: [neighborhood.md, grids.md, indexed.md, maps.md, dense.md, paged.md, functions.md, sparse.md, triangle.md, delta.md]
  - Using them: [routes.md, checking.md, cudnn.md, accuracy.md, transformations.md, sharding.md, natten.md, limits.md]
  - Performance:
      - performance.md
      - benchmarks/standings.md
      - benchmarks/public.md
      - benchmarks/compiling.md
      - benchmarks/neighborhood.md
      - benchmarks/calls.md
      - benchmarks/grids.md
      - benchmarks/irregular.md
      - benchmarks/model.md
      - benchmarks/shapes.md
      - benchmarks/volumes.md
      - benchmarks/features.md
      - benchmarks/sweep.md
      - benchmarks/dense.md
      - benchmarks/language.md
      - benchmarks/biased.md
      - benchmarks/functions.md
      - benchmarks/triangle.md
      - benchmarks/delta.md
      - benchmarks/accuracy.md
      - benchmarks/cpu.md
      - benchmarks/cpu_calls.md
  - Internals: [developing.md, architecture.md, compiling.md, kernels.md, flash.md]
  - api.md
  - changelog.md
