# A GPT of about 40 M parameters, for a GPU and several hundred thousand poems. Give them as --data.path.
seed_everything: 42
model:
  class_path: rehearse.models.poetry.module.PoetryGPT
  init_args:
    width: 512
    layers: 12
    dropout: 0.1
    lr: 3.0e-3
    muon_lr: 0.01
    warmup_steps: 100
data:
  class_path: rehearse.datamodules.poetry.module.PoetryData
  init_args:
    verse: all
    batch_size: 512
checkpoint:
  keep_initial: true
trainer:
  max_epochs: 10
  gradient_clip_val: 1.0
