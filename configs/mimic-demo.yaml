# The open demo of 100 patients. It shows that the job works, and is too small to measure accuracy.
seed_everything: 0
trainer:
  default_root_dir: runs/mimic-demo
data:
  class_path: MimicDataModule
  init_args:
    path: mimic-iv-demo
model:
  alpha: 0.5
