# The paper's Wine study: eight methods, 100 splits into 85 training, 39 calibration and 54 test rows.
trainer:
  default_root_dir: runs/wine-study
data:
  class_path: WineDataModule
  init_args: {validation: 0, encoding: standard}
study:
  alpha: 0.05
  sizes: [10, 35, 60, 85]
  repeats: 100
  methods:
    - {name: "Ensemble, entropy", estimator: DeepEnsemble, settings: &network {hidden: [100, 20], learning_rate: 0.001}}
    - {name: "Ensemble, variance", estimator: DeepEnsemble, settings: *network, measure: variance}
    - {name: "Laplace, entropy", estimator: LaplaceNetwork, settings: &laplace {<<: *network, prior_precision: 1}}
    - {name: "Laplace, variance", estimator: LaplaceNetwork, settings: *laplace, measure: variance}
    - {name: "Forest, entropy", estimator: RandomForest, settings: &forest {max_depth: 4, min_leaf: 1}}
    - {name: "Forest, variance", estimator: RandomForest, settings: *forest, measure: variance}
    - {name: DUQ, estimator: DUQ, settings: {<<: *network, paper: true, length_scale: 1, gradient_penalty: 0}}
    - {name: Evidential K-NN, estimator: EvidentialKNN, settings: {neighbours: 7}}
