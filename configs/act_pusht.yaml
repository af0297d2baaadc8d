# PushT from images: a small ACT on 206 human demonstrations, tested in closed loop. It needs the `pusht` extra.
seed_everything: 42
then_test: true
ema_decay: 0.999
model:
  class_path: rehearse.models.act.module.ACT
  init_args:
    chunk_size: 16
    n_action_steps: 10
    relative_actions: true
    robust_loss_scale: 0.1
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
    warmup_steps: 200
    decay_steps: 22000 # success peaks before the learning rate has fully decayed
    augmentation: # the simulator's colors never vary, so only the shift is left on
      enabled: true
      shift: 0.04
      brightness: 0.0
      contrast: 0.0
      saturation: 0.0
      hue: 0.0
      sharpness: 0.0
      state_noise: 0.0
    rollout:
      episodes: 300
      validation_episodes: 100
data:
  class_path: rehearse.datamodules.lerobot.module.LeRobotData
  init_args:
    repo_id: lerobot/pusht
    imagenet_stats: false
    val_fraction: 0.01
    batch_size: 48
    val_batch_size: 64
trainer:
  max_steps: 18000
  gradient_clip_val: 1.0
  val_check_interval: 2000
  check_val_every_n_epoch: null
  log_every_n_steps: 100
