site_name: chunkwise
site_description: Kernels for hybrid language models, on CUDA and on the CPU
site_dir: target/site

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

nav:
  - Start: index.md
  - Guide:
      - guide/install.md
      - guide/transformers.md
      - guide/pytorch.md
      - guide/training.md
      - guide/training-example.md
      - guide/distributed.md
      - guide/serving.md
      - Engines: guide/engines.md
      - guide/rust.md
      - guide/candle.md
      - guide/moving.md
  - Reference:
      - reference/operations.md
      - reference/attention.md
      - reference/mamba.md
      - reference/conv.md
      - reference/norm.md
      - reference/decode-step.md
      - reference/sampling.md
      - reference/projection.md
      - reference/pools.md
      - reference/python.md
      - reference/drop-ins.md
      - reference/cli.md
      - reference/numerics.md
      - reference/environment.md
      - reference/support.md
      - reference/performance.md
      - reference/timings.md
  - Internals:
      - internals/architecture.md
      - internals/kernel-choice.md
      - internals/prefill.md
      - internals/scheduling.md
      - internals/decoding.md
      - internals/backward.md
      - internals/other-kernels.md
      - internals/cpu.md
      - internals/distributed.md
      - internals/emulator.md
      - internals/extending.md

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            # The sources are only parsed, so the build needs neither torch nor the native module.
            allow_inspection: false
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

watch: [python]
