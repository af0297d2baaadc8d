# The recipe for your own recordings: give them as --data.root. The network has LeRobot's size.
seed_everything: 42
ema_decay: 0.999
model:
  class_path: rehearse.models.act.module.ACT
  init_args:
    chunk_size: 100
    n_action_steps: 50
    relative_actions: true
    use_vae: false
    dropout: 0.0
    pre_norm: true # with post-norm, learning rates this high can collapse the policy to a constant
    optimizer: muon
    lr: 2.0e-4
    backbone_lr: 2.0e-5
    weight_decay: 0.05
    warmup_steps: 50
    decay_steps: auto
    augmentation:
      enabled: true
data:
  class_path: rehearse.datamodules.lerobot.module.LeRobotData
  init_args:
    image_size: [240, 320]
    batch_size: 8
checkpoint:
  keep_every_n_steps: 5000
trainer:
  max_epochs: 10 # so that the length follows the dataset's size
  gradient_clip_val: 1.0
