# BIOSCAN-5M, with the backbone and the estimator trained end to end. Pass --data.path. The prices are placeholders for your own.
seed_everything: 0
trainer:
  default_root_dir: runs/bioscan-joint
  precision: bf16-mixed
data:
  class_path: BioscanDataModule
  init_args:
    path: bioscan5m
    split: barcode
    workers: 6
    modalities:
      - name: photo
        cost: 1
        kind: image
        columns: [file]
        backbone: resnet50.a1_in1k
        training: finetune
        epochs: 10
        options: {batch_size: 64}
      - {name: place, cost: 2, kind: geo, columns: [coord-lat, coord-lon, country, province_state]}
      - {name: barcode, cost: 40, kind: dna, columns: [dna_barcode], k: 5}
model:
  alpha: 0.05
  joint: true
