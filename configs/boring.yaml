# The template: a convolution learns a hidden filter from random signals.
seed_everything: 2
model:
  class_path: rehearse.models.boring.BoringModel
  init_args:
    lr: 1.0e-3
data:
  class_path: rehearse.datamodules.boring.BoringData
  init_args:
    batch_size: 2
    val_batch_size: 4
    test_batch_size: 1
trainer:
  max_epochs: 100
  precision: 32-true # so small a network is slower in bf16; leave this out and the hardware decides
  callbacks:
    - class_path: pytorch_lightning.callbacks.EarlyStopping
      init_args:
        monitor: val/loss
        min_delta: 0.01
        patience: 10
        check_on_train_epoch_end: false # only a validation counts, not an epoch cut short
