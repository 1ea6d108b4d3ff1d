# The paper's BIOSCAN-5M study. Pass --data.path. It trains 25 backbones, so give it a GPU or a SLURM array.
trainer:
  default_root_dir: runs/bioscan-study
data:
  class_path: BioscanDataModule
  init_args:
    path: bioscan5m
    split: random
    validation: 1000
    calibration: 1000
    test: 4000
    workers: 6
    modalities:
      - {name: image, cost: 1, kind: image, columns: [file], backbone: resnet18, training: scratch, size: 64, epochs: 10}
      - {name: place, cost: 2, kind: geo, columns: [coord-lat, coord-lon, country, province_state]}
      - {name: dna, cost: 40, kind: dna, columns: [dna_barcode], k: 3, alone: true}
study:
  alpha: 0.05
  sizes: [1000, 2000, 5000, 10000, 20000]
  methods:
    - {name: "Ensemble, entropy", estimator: DeepEnsemble, settings: &network {hidden: [200, 50]}}
    - {name: "Ensemble, variance", estimator: DeepEnsemble, settings: *network, measure: variance}
    - {name: "Laplace, entropy", estimator: LaplaceNetwork, settings: &laplace {<<: *network, prior_precision: 1}}
    - {name: "Laplace, variance", estimator: LaplaceNetwork, settings: *laplace, measure: variance}
    - {name: "Forest, entropy", estimator: RandomForest, settings: &forest {trees: 100}}
    - {name: "Forest, variance", estimator: RandomForest, settings: *forest, measure: variance}
    - {name: DUQ, estimator: DUQ, settings: {<<: *network, paper: true, length_scale: 1, gradient_penalty: 0}}
    - {name: Evidential K-NN, estimator: EvidentialKNN, settings: {neighbours: 10}}
