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
  - Tutorials: [tutorial.md, records.md, barcodes.md, species.md, lightning.md]
  - Fitting: [tables.md, modalities.md, constraints.md, plans.md, verdict.md, labelling.md, estimators.md, clusters.md, paper.md]
  - In use: [serving.md, in-use.md, checkpoints.md, upgrading.md]
  - Reference: [glossary.md, guarantees.md, benchmarks.md, reference.md, settings.md, architecture.md]
