# PushT from keypoints: a small ACT on 206 human demonstrations, tested in closed loop. It needs the `pusht` extra.
seed_everything: 42
then_test: true
ema_decay: 0.999
model:
  class_path: rehearse.models.act.module.ACT
  init_args:
    chunk_size: 16
    n_action_steps: 10
    relative_actions: true
    robust_loss_scale: 0.04
    use_vae: false
    dropout: 0.0
    pre_norm: true
    dim_model: 192
    n_heads: 6
    dim_feedforward: 384
    n_encoder_layers: 3
    optimizer: muon
    lr: 1.0e-3
    weight_decay: 0.05
    warmup_steps: 200
    decay_steps: 13000 # success peaks before the learning rate has fully decayed
    rollout:
      episodes: 300
      validation_episodes: 100
data:
  class_path: rehearse.datamodules.lerobot.module.LeRobotData
  init_args:
    repo_id: lerobot/pusht_keypoints
    val_fraction: 0.01
    batch_size: 64
    val_batch_size: 256
checkpoint:
  keep_every_n_steps: 2000
trainer:
  max_steps: 10000
  gradient_clip_val: 1.0
  val_check_interval: 2000
  check_val_every_n_epoch: null
  log_every_n_steps: 200
