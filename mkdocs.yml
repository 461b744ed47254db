site_name: optplan
site_description: Shards a recommendation model's embedding tables over a cluster, with a proven bound, and runs the plan.
strict: true
use_directory_urls: false  # so that the site reads from a folder, without a server
hooks: [docs/hooks.py]
exclude_docs: |
  /hooks.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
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
          paths: [.]
          options:
            docstring_options:
              warnings: false  # related arguments share one line
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_source: false

nav:
  - Home: index.md
  - Installing: installing.md
  - Tutorials:
      - tutorials/plan-a-job.md
      - tutorials/torchrec-to-serving.md
  - Guides to planning:
      - planning.md
      - seeing.md
      - capacity.md
      - offloading.md
      - sending-less.md
      - store.md
      - trial.md
      - calibration.md
      - torchrec.md
  - Guides to running:
      - porting.md
      - shard.md
      - runtime.md
      - step.md
      - checkpoints.md
      - raw-ids.md
      - serving.md
  - Explanations:
      - concepts.md
      - cost-model.md
      - formulation.md
      - benchmarks.md
      - extending.md
  - Reference:
      - reference/optplan.md
      - reference/torchrec.md
      - reference/runtime.md
      - reference/serving.md
      - reference/tools.md
      - cli.md
      - files.md
      - reference/formats.md
      - reference/costs.md
      - reference/step.md
      - reference/compatibility.md
      - reference/glossary.md
      - changelog.md
