# 178 real wines and four modalities, at one unit of cost for each variable. Each wine buys only what it needs.
seed_everything: 0
trainer:
  default_root_dir: runs/wine
data:
  class_path: WineDataModule
