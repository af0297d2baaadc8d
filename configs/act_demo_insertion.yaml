# The demo for peg insertion, which needs more precision and so more training.
seed_everything: 42
then_test: true
ema_decay: 0.999
model:
  class_path: rehearse.models.act.module.ACT
  init_args:
    chunk_size: 20
    n_action_steps: 10
    relative_actions: true
    use_vae: false
    dropout: 0.0
    pre_norm: true
    backbone_width: 16
    dim_model: 128
    n_heads: 4
    dim_feedforward: 512
    n_encoder_layers: 2
    optimizer: muon
    lr: 1.0e-3
    weight_decay: 0.05
    warmup_steps: 50
    decay_steps: auto
    rollout:
      episodes: 100
      validation_episodes: 40
data:
  class_path: rehearse.datamodules.aloha.module.AlohaDemonstrations
  init_args:
    task: insertion
    demonstrations: 300
    imagenet_stats: false
    val_fraction: 0.01
    batch_size: 24
trainer:
  max_steps: 4500
  gradient_clip_val: 1.0
  val_check_interval: 1500
  check_val_every_n_epoch: null
