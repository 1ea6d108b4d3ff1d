# The paper's small example: 178 real wines, four modalities, one unit of cost for each variable.
# Labelling is simulated: 30 training labels are shown, and the controller buys more from the hidden rest.
seed_everything: 0
trainer:
  default_root_dir: runs/wine
data:
  class_path: WineDataModule
  init_args:
    initial_labels: 30
    calibration: 39
model:
  alpha: 0.05
  order: listed
  guarantee: cascade
  min_probability: 0
  estimator:
    class_path: DeepEnsemble
    init_args: {hidden: [100, 20]}
controller:
  rounds: 3
  labels_per_round: 12
