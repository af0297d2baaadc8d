# A small GPT on the Tang poems, sized for a laptop's CPU.
seed_everything: 42
model:
  class_path: rehearse.models.poetry.module.PoetryGPT
data:
  class_path: rehearse.datamodules.poetry.module.PoetryData
  init_args:
    batch_size: 48
checkpoint:
  keep_initial: true
trainer:
  max_steps: 1500
  gradient_clip_val: 1.0
  val_check_interval: 250
  check_val_every_n_epoch: null
