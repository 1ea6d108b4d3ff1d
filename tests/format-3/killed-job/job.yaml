controller:
  labels_per_round: 20
  rounds: 1
data:
  class_path: TableDataModule
  init_args:
    cache: cache
    id: specimen
    initial_labels: 40
    label: kind
    modalities:
    - columns:
      - length
      - colour
      cost: 1
      encoder: tests.own_parts.Residual
      epochs: 3
      name: look
    - columns:
      - weight
      cost: 3
      name: scale
    - columns:
      - gene_a
      - gene_b
      cost: 10
      name: lab
    path: specimens.csv
model:
  estimator:
    class_path: DeepEnsemble
    init_args:
      epochs: 30
      hidden:
      - 16
      learning_rate: 0.02
      members: 3
trainer:
  accelerator: cpu
  default_root_dir: out
