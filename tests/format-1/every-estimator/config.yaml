seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  logger: false
  fast_dev_run: false
  max_epochs: -1
  max_steps: -1
  overfit_batches: 0.0
  check_val_every_n_epoch: 1
  accumulate_grad_batches: 1
  inference_mode: true
  use_distributed_sampler: true
  detect_anomaly: false
  barebones: false
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: out
  enable_autolog_hparams: true
model:
  alpha: 0.1
  guarantee: cascade
  estimator:
  - class_path: alma_lightning.DeepEnsemble
    init_args:
      members: 2
      hidden:
      - 6
      epochs: 60
      batch_size: 256
      learning_rate: 0.02
      weight_decay: 0.01
      patience: 5
  - class_path: alma_lightning.LaplaceNetwork
    init_args:
      weights: last_layer
      samples: 8
      prior_precision: null
      hidden:
      - 6
      epochs: 60
      batch_size: 256
      learning_rate: 0.02
      weight_decay: 0.01
      patience: 5
  - class_path: alma_lightning.DUQ
    init_args:
      centroid_size: 3
      gradient_penalty: 0.01
      length_scale: null
      paper: false
      hidden:
      - 6
      epochs: 60
      batch_size: 256
      learning_rate: 0.02
      weight_decay: 0.01
      patience: 5
  - class_path: alma_lightning.RandomForest
    init_args:
      trees: 4
      max_depth: 3
      min_leaf: 3
  - class_path: alma_lightning.EvidentialKNN
    init_args:
      neighbours: 5
      discount: 0.8
  measure: entropy
  delta: 0.05
  max_cost: null
  abstention_cost: null
  economise: true
  reorder: false
data:
  class_path: alma_lightning.TableDataModule
  init_args:
    path: specimens.csv
    label: kind
    modalities:
    - name: look
      cost: 1.0
      columns:
      - length
      - colour
      - seen
      kind: table
      alone: false
      categorical: []
      encoding: rank
      k: 4
      backbone: resnet18.a1_in1k
      training: frozen
      weights: null
      size: 224
      epochs: 10
    - name: place
      cost: 1.0
      columns:
      - lat
      kind: geo
      alone: false
      categorical: []
      encoding: rank
      k: 4
      backbone: resnet18.a1_in1k
      training: frozen
      weights: null
      size: 224
      epochs: 10
    - name: scale
      cost: 3.0
      columns:
      - weight
      kind: table
      alone: false
      categorical: []
      encoding: rank
      k: 4
      backbone: resnet18.a1_in1k
      training: frozen
      weights: null
      size: 224
      epochs: 10
    - name: dna
      cost: 5.0
      columns:
      - read
      kind: dna
      alone: false
      categorical: []
      encoding: rank
      k: 1
      backbone: resnet18.a1_in1k
      training: frozen
      weights: null
      size: 224
      epochs: 10
    - name: lab
      cost: 10.0
      columns:
      - gene_a
      - gene_b
      kind: table
      alone: false
      categorical: []
      encoding: rank
      k: 4
      backbone: resnet18.a1_in1k
      training: frozen
      weights: null
      size: 224
      epochs: 10
    id: specimen
    group: null
    fasta: null
    validation: 0.15
    calibration: 0.2
    test: 0.15
    initial_labels: 50
    cache: cache
    workers: 0
controller:
  rounds: 1
  labels_per_round: 10
  label_cost: null
  budget: null
  future_cases: 10000
  routing: payoff
  query: diverse
  oracle: null
  warm_start: false
import: null
