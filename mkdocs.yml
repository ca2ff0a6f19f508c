site_name: torchmx
site_description: Fast, exact and reproducible samplers and hash tables for PyTorch
site_dir: build/site
strict: true
# So that the site can also be opened from the disk.
use_directory_urls: false
hooks: [scripts/manual.py]
watch: [README.md, torchmx]

nav:
  - Home: index.md
  - Sampling:
      - sampling.md
      - logits.md
      - distributions.md
      - replacements.md
      - reproducibility.md
  - Tables:
      - tables.md
      - data.md
      - vocabularies.md
      - embeddings.md
  - shapes.md
  - Running:
      - compile.md
      - deployment.md
      - distributed.md
      - cuda.md
      - performance.md
  - Porting:
      - porting.md
      - porting-tables.md
  - examples/index.md
  - api.md
  - Developing:
      - architecture.md
      - error-bounds.md
      - testing.md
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
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # It would import the kernels of SIMD paths that this processor may lack.
            allow_inspection: false
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            extensions: [scripts/docstrings.py]
            filters: ["!^_", "!extra_(repr|state)$", "^__call__$", "^__len__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
