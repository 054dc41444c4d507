# One GPU for each worker, on spot nodes, with checkpoints on S3.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../components/s3]
images:
  - {name: raytrainer, newName: example.com/raytrainer, newTag: gpu}
patches:
  - target: {kind: ConfigMap}
    patch: |-
      - {op: replace, path: /data/RAYTRAINER_STORAGE, value: s3://your-bucket/runs}
  - target: {kind: RayJob}
    # Spot nodes may take hours to come.
    patch: |-
      - op: replace
        path: /spec/entrypoint
        value: >-
          python jobs/digits.py --run.name digits --cluster.workers 1 4
          --cluster.device cuda --cluster.wait-timeout 14400
  - target: {kind: RayCluster}
    path: workers.yaml
# The job's cluster is a copy of the long-lived one, taken after all patches.
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - {select: {kind: RayJob}, fieldPaths: [spec.rayClusterSpec]}
