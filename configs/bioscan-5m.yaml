# All of BIOSCAN-5M by order, with a frozen backbone. Pass --data.path. The prices are placeholders for your own.
# The specimens without an order make the pool.
seed_everything: 0
trainer:
  default_root_dir: runs/bioscan-5m
data:
  class_path: BioscanDataModule
  init_args:
    path: bioscan5m
    orders: null
    per_order: null
    validation: 3000
    calibration: 20000
    test: 20000
    workers: 6
    modalities:
      - {name: photo, cost: 1, kind: image, columns: [file]}
      - {name: place, cost: 2, kind: geo, columns: [coord-lat, coord-lon, country, province_state]}
      - {name: barcode, cost: 40, kind: dna, columns: [dna_barcode]}
