# The paper's MIMIC-IV study. Pass --data.path.
trainer:
  default_root_dir: runs/mimic-study
data:
  class_path: MimicDataModule
  init_args: {path: mimiciv, hours: null, encoding: standard, validation: 3000, calibration: 10000, test: 18000}
study:
  alpha: 0.5
  sizes: [5000, 10000, 20000, 50000, 100000]
  methods:
    - {name: "Ensemble, entropy", estimator: DeepEnsemble, settings: &network {hidden: [200, 50]}}
    - {name: "Ensemble, variance", estimator: DeepEnsemble, settings: *network, measure: variance}
    - {name: "Laplace, entropy", estimator: LaplaceNetwork, settings: &laplace {<<: *network, prior_precision: 1}}
    - {name: "Laplace, variance", estimator: LaplaceNetwork, settings: *laplace, measure: variance}
    - {name: "Forest, entropy", estimator: RandomForest, settings: &forest {trees: 100}}
    - {name: "Forest, variance", estimator: RandomForest, settings: *forest, measure: variance}
    - {name: DUQ, estimator: DUQ, settings: {<<: *network, paper: true, length_scale: 1, gradient_penalty: 0}}
    - {name: Evidential K-NN, estimator: EvidentialKNN, settings: {neighbours: 10}}
