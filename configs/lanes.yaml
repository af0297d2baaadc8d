# PHNet's published recipe for OpenLane-V. It takes one clip on each of four GPUs: add --config configs/ddp.yaml.
seed_everything: 3407
model:
  class_path: rehearse.models.lanes.module.PHNet
  init_args:
    max_lanes: 4
    threshold: 0.35
    lr: 1.0e-4
    weight_decay: 1.0e-4
data:
  class_path: rehearse.datamodules.lanes.module.LaneData
  init_args:
    root: null # the folder that holds images/ and OpenLane-V/; or mix datasets:
    # datasets: [{root: /data/OpenLane}, {root: /data/VIL100, repeat: 4}]
    clip_length: 16
    clip_spacing: 50
    batch_size: 1
trainer:
  max_epochs: 20
