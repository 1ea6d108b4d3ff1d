trainer:
  default_root_dir: out
  accelerator: cpu
data:
  class_path: TableDataModule
  init_args:
    path: table.csv
    label: kind
    id: specimen
    modalities:
    - name: look
      cost: 1
      columns:
      - length
      - colour
      - seen
    - name: scale
      cost: 3
      columns:
      - weight
    - name: lab
      cost: 10
      columns:
      - gene_a
      - gene_b
model:
  estimator:
    class_path: DeepEnsemble
    init_args:
      members: 3
      hidden:
      - 8
      epochs: 30
      learning_rate: 0.02
controller:
  rounds: 1
  labels_per_round: 20
