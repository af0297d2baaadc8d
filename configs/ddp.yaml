# An overlay for several devices: --config configs/act.yaml --config configs/ddp.yaml
trainer:
  strategy: ddp
  devices: auto # every GPU; on the CPU, give a number of processes
