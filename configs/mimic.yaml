# Recommended for MIMIC-IV: every diagnosis is covered, however rare. Pass --data.path.
# The diagnoses and variables are in mimic-variables.yaml. The prices are placeholders for your own.
seed_everything: 0
trainer:
  default_root_dir: runs/mimic
data:
  class_path: MimicDataModule
  init_args:
    path: mimiciv
    hours: 72
    costs: [1, 10, 30]
    validation: 0.05
    calibration: 0.15
model:
  alpha: 0.2
