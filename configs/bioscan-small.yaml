# BIOSCAN-5M on two cores: 2,000 specimens and a frozen backbone. Pass --data.path.
seed_everything: 0
trainer:
  default_root_dir: runs/bioscan-small
data:
  class_path: BioscanDataModule
  init_args:
    path: bioscan5m
    per_order: 200
    modalities:
      - {name: photo, cost: 1, kind: image, columns: [file], size: 128}
      - {name: place, cost: 2, kind: geo, columns: [coord-lat, coord-lon, country, province_state]}
      - {name: barcode, cost: 40, kind: dna, columns: [dna_barcode]}
