- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
    limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists}
    - {key: cloud.google.com/gke-spot, operator: Exists}
    - {key: kubernetes.azure.com/scalesetpriority, operator: Exists}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/affinity
  value:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: # any one of these
          - matchExpressions: [{key: cloud.google.com/gke-spot, operator: In, values: ["true"]}]
          - matchExpressions: [{key: eks.amazonaws.com/capacityType, operator: In, values: [SPOT]}]
          - matchExpressions: [{key: karpenter.sh/capacity-type, operator: In, values: [spot]}]
          - matchExpressions: [{key: kubernetes.azure.com/scalesetpriority, operator: In, values: [spot]}]
