site_name: torchmx
site_description: Fast, exact and reproducible samplers and hash tables for PyTorch
site_dir: build/site
strict: true
# So that the site can also be opened from the disk.
use_directory_urls: false
hooks: [scripts/manual.py]
watch: [README.md]

nav:
  - Home: index.md
  - install.md
  - Guides:
      - guides/reproducible-runs.md
      - guides/decoding.md
      - guides/policies.md
      - guides/count-models.md
      - guides/image-noise.md
      - guides/vocabularies.md
      - guides/joins.md
      - guides/recommenders.md
      - guides/several-machines.md
      - guides/deployment.md
      - guides/porting.md
      - examples/index.md
  - Reference:
      - reference/sampling.md
      - reference/shuffling.md
      - reference/logits.md
      - reference/distributions.md
      - reference/replacements.md
      - reference/reproducibility.md
      - reference/tables.md
      - reference/data.md
      - reference/vocabularies.md
      - reference/embeddings.md
      - reference/sharded-embeddings.md
      - reference/deltas.md
      - reference/shapes.md
      - reference/compile.md
      - reference/distributed.md
      - reference/cuda.md
      - reference/performance.md
      - reference/mxnet.md
      - reference/tensorflow.md
      - reference/api.md
      - reference/ops.md
  - Internals:
      - internals/architecture.md
      - internals/streams.md
      - internals/formats.md
      - internals/error-bounds.md
      - internals/cuda-kernels.md
      - internals/testing.md
  - CHANGELOG.md
not_in_nav: |
  examples/*.md
  license.md
exclude_docs: __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc: { permalink: true }
