# PHNet on VIL-100, with its published crop, lane limit and threshold. For several GPUs, add configs/ddp.yaml.
seed_everything: 3407
model:
  class_path: rehearse.models.lanes.module.PHNet
  init_args:
    max_lanes: 8
    threshold: 0.6
    lr: 1.0e-4
    weight_decay: 1.0e-4
data:
  class_path: rehearse.datamodules.lanes.module.LaneData
  init_args:
    root: null # the folder that holds JPEGImages/
    clip_length: 16
    clip_spacing: 50
    batch_size: 1
trainer:
  max_epochs: 20
