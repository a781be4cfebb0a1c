# One whole A100 for each replica, on nodes that NVIDIA's GPU Operator has labelled.

# Never fall back to the CPU.
device: cuda

resources:
  requests:
    cpu: "4"
    memory: 16Gi
  limits:
    memory: 32Gi
    nvidia.com/gpu: 1

affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - key: nvidia.com/gpu.product
              operator: In
              values: [NVIDIA-A100-SXM4-40GB, NVIDIA-A100-SXM4-80GB, NVIDIA-A100-PCIE-40GB, NVIDIA-A100-80GB-PCIe]

tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule

# With no spare GPU, a new pod cannot start until an old one has gone.
strategy:
  rollingUpdate:
    maxSurge: 0
    maxUnavailable: 1
