# The paper's set-up: ResNet-18 from scratch at 64 by 64; image, then image with place, then DNA alone.
seed_everything: 0
trainer:
  default_root_dir: runs/bioscan-paper
data:
  class_path: BioscanDataModule
  init_args:
    path: bioscan5m
    split: random
    validation: 1000
    calibration: 1000
    test: 4000
    initial_labels: 20000
    workers: 6
    modalities:
      - {name: image, cost: 1, kind: image, columns: [file], backbone: resnet18, training: scratch, size: 64, epochs: 10}
      - {name: place, cost: 2, kind: geo, columns: [coord-lat, coord-lon, country, province_state]}
      - {name: dna, cost: 40, kind: dna, columns: [dna_barcode], k: 3, alone: true}
model:
  alpha: 0.05
  guarantee: stage
