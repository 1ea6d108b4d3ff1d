# The paper's set-up: alpha = 0.5, each stage calibrated alone, mean imputation, results up to discharge.
seed_everything: 0
trainer:
  default_root_dir: runs/mimic-paper
data:
  class_path: MimicDataModule
  init_args:
    path: mimiciv
    hours: null
    encoding: standard
    validation: 3000
    calibration: 10000
    test: 18000
    initial_labels: 100000
model:
  alpha: 0.5
  guarantee: stage
