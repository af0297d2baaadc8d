# The reference ACT recipe, on whatever accelerator is there.
seed_everything: 42
model:
  class_path: rehearse.models.act.module.ACT
  init_args:
    chunk_size: 100
    use_vae: true
    kl_weight: 10.0
    lr: 1.0e-5
    weight_decay: 1.0e-4
data:
  class_path: rehearse.datamodules.lerobot.module.LeRobotData
  init_args:
    repo_id: lerobot/aloha_sim_transfer_cube_human
    revision: v3.0
    batch_size: 8
checkpoint:
  keep_every_n_steps: 20000
trainer:
  max_steps: 100000
  gradient_clip_val: 10.0
  val_check_interval: 2000
  check_val_every_n_epoch: null
