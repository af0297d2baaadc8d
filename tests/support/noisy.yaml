model:
  class_path: fault_injection.NoisyModel
data:
  class_path: fault_injection.NoisyData
  init_args: { size: 9, length: 32, batch_size: 2 }
trainer:
  max_epochs: 4
  log_every_n_steps: 1
  precision: 32-true
  gradient_clip_val: 1.0
checkpoint:
  keep_best: 2
