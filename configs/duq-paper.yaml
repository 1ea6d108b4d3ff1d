# DUQ as the paper has it. Give it after a job's config: --config wine --config duq-paper
model:
  estimator:
    class_path: DUQ
    init_args: {paper: true, length_scale: 1, gradient_penalty: 0}
