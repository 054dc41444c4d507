# CPU workers, with checkpoints on a shared volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - {name: raytrainer, newName: example.com/raytrainer, newTag: cpu}
# The job's cluster is a copy of the long-lived one, taken after all patches.
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - {select: {kind: RayJob}, fieldPaths: [spec.rayClusterSpec]}
