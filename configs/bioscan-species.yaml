# Species on BIOSCAN-5M: the photo, the place, then the barcode. Pass --data.path. The prices are placeholders.
# It tests on the official `test` split, of species seen in training, and apart on `test_unseen`.
seed_everything: 0
trainer:
  default_root_dir: runs/bioscan-species
data:
  class_path: BioscanDataModule
  init_args:
    path: bioscan5m
    label: species
    ranks: [genus, family, order]
    split: official
    orders: 100
    per_order: 1000000
    workers: 6
    modalities:
      - {name: photo, cost: 1, kind: image, columns: [file]}
      - {name: place, cost: 2, kind: geo, columns: [coord-lat, coord-lon, country, province_state]}
      - {name: barcode, cost: 40, kind: dna, columns: [dna_barcode]}
model:
  estimator: NearestReference
  alpha: 0.02
  novelty: 0.02
