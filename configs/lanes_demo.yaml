# Needs no dataset: generates road videos, trains a small PHNet on a CPU, and tests it on other videos.
seed_everything: 3407
then_test: true
model:
  class_path: rehearse.models.lanes.module.PHNet
  init_args:
    height: 64
    width: 192
    priors: 32
    samples: 18
    channels: 32
    bottleneck: 64
    router_blocks: 0
    backbone_stages: 3
    refine_rows: true
    remember_lanes: true
    memory_frames: 2
    shape_weight: 8.0
    head_floor: 0.3
    dropout: 0.0
    threshold: 0.6
    lr: 1.0e-3
    muon_lr: 0.02
    warmup_steps: 50
data:
  class_path: rehearse.datamodules.lanes.generated.GeneratedRoads
  init_args:
    train_videos: 800
    test_videos: 80
    frames: 10
    varied: true
    spray: true
    clip_length: 2
    clip_spacing: 2
    batch_size: 8
trainer:
  max_steps: 1400
  gradient_clip_val: 10.0
  val_check_interval: 350
  check_val_every_n_epoch: null
