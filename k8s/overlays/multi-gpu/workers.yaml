# One pod takes all of a node's GPUs, since NCCL uses NVLink only between the workers of one pod.
# It needs no volume for /dev/shm: KubeRay mounts one of the memory limit's size.
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: &whole-node
      cpu: "64"
      memory: 512Gi
      nvidia.com/gpu: "8"
      # Use the name that your RDMA device plugin offers. Without InfiniBand, delete the line.
      rdma/rdma_shared_device_a: "1"
    limits: *whole-node
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists}
