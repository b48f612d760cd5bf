site_name: Lanewise
site_description: A Python language for GPU kernels, with a CPU simulator and a library of fast operators
strict: true
use_directory_urls: false  # so that the site can be read from a folder
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: readthedocs

validation:
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/api/extension.py]
            inherited_members: true
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            show_attribute_values: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/index.md
      - tutorials/1-first-kernel.md
      - tutorials/2-finding-a-race.md
      - tutorials/3-layouts.md
      - tutorials/4-tiles-and-softmax.md
      - tutorials/5-tma-and-pipelines.md
      - tutorials/6-wgmma-gemm.md
      - tutorials/7-your-own-instruction.md
      - tutorials/8-into-pytorch.md
      - gallery.md
      - translating.md
  - Writing kernels:
      - language.md
      - numbers.md
      - layouts.md
      - tiles.md
      - hopper.md
      - blackwell.md
      - amd.md
  - Running them:
      - runtime.md
      - simulator.md
      - checker.md
      - tuning.md
      - inspecting.md
      - deploying.md
  - Operators:
      - operators.md
      - matmul.md
      - linear.md
      - decoding.md
      - attention.md
      - accelerate.md
      - generate.md
      - training.md
      - pytorch.md
      - performance.md
  - Reference:
      - lanewise: api/lanewise.md
      - lanewise.layout: api/layout.md
      - lanewise.random: api/random.md
      - lanewise.ops: api/ops.md
      - lanewise.nn: api/nn.md
      - lanewise.nv: instructions.md
      - lanewise.amd: amd-instructions.md
      - architecture.md
