site_name: ALMA
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
exclude_docs: "*.py"
nav:
  - index.md
  - Tutorials: [tutorial.md, records.md, barcodes.md, trays.md, text.md, signals.md, deep.md]
  - Tasks:
      - tables.md
      - terms.md
      - verdict.md
      - flowcharts.md
      - serving.md
      - monitoring.md
      - in-use.md
      - safety.md
      - labelling.md
      - species.md
      - bioscan.md
      - mimic.md
      - estimators.md
      - policies.md
      - lightning.md
      - clusters.md
      - study.md
      - upgrading.md
  - Concepts: [guarantees.md, adaptive.md, benchmarks.md, architecture.md]
  - Reference: [reference.md, settings.md]
