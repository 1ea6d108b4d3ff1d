# GENERATED beetles with a place, a photo and a barcode. The first fit draws them, and fetches ResNet-18 (47 MB).
# For specimens of your own, change the class to TableDataModule, and `path` to your table.
seed_everything: 0
trainer:
  default_root_dir: runs/demo
data:
  class_path: DemoDataModule
  init_args:
    path: runs/demo/generated-catch.csv
    id: id
    label: species
    ranks: [genus]
    group: trap
    modalities:
      - {name: place, cost: 0, kind: geo, columns: [lat, lon], given: true}
      - {name: photo, cost: 1, kind: image, columns: [photo], size: 64}
      - {name: barcode, cost: 40, kind: dna, columns: [barcode]}
model:
  audit: 0.05
