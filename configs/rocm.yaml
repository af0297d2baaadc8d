# An overlay that makes any config require a working ROCm GPU: --config configs/lanes.yaml --config configs/rocm.yaml
require_rocm: true
