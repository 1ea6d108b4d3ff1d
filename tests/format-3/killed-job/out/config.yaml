seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  logger: false
  callbacks:
    class_path: __main__.Kill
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
  alpha: 0.05
  guarantee: cascade
  estimator:
    class_path: alma_lightning.DeepEnsemble
    init_args:
      members: 3
      hidden:
      - 16
      epochs: 30
      batch_size: 256
      learning_rate: 0.02
      weight_decay: 0.01
      patience: 5
      network: null
  measure: entropy
  delta: 0.05
  max_cost: null
  abstention_cost: null
  economise: true
  reorder: false
  order: listed
  error_costs: null
  mean_cost: null
  novelty: null
  optimizer: null
  lr_scheduler: null
  min_probability: null
  current: null
  within_orders: false
  max_questions: null
  max_requests: null
  joint: false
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
      kind: table
      alone: false
      categorical: []
      encoding: rank
      k: 4
      backbone: resnet18.a1_in1k
      training: null
      weights: null
      size: 224
      epochs: 3
      options: {}
      given: false
      after: []
      fees: {}
      encoder: tests.own_parts.Residual
      empty: []
      plausible: {}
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
      training: null
      weights: null
      size: 224
      epochs: null
      options: {}
      given: false
      after: []
      fees: {}
      encoder: null
      empty: []
      plausible: {}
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
      training: null
      weights: null
      size: 224
      epochs: null
      options: {}
      given: false
      after: []
      fees: {}
      encoder: null
      empty: []
      plausible: {}
    id: specimen
    group: null
    fasta: null
    validation: 0.15
    calibration: 0.2
    test: 0.15
    initial_labels: 40
    cache: cache
    workers: 0
    empty: []
    sheet: null
    charset: null
    split_column: null
    ranks: []
    strata: null
    date: null
    results: null
    taxonomy: null
controller:
  rounds: 1
  labels_per_round: 20
  label_cost: null
  budget: null
  future_cases: 10000
  routing: payoff
  query: diverse
  oracle: null
  warm_start: false
  purpose: ''
import: null
