# Pods of 8 GPUs with InfiniBand, one worker for each GPU, and checkpoints on S3.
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
    # A batch of 512 has a micro-batch for each of 32 workers. Such nodes may take long to come.
    patch: |-
      - op: replace
        path: /spec/entrypoint
        value: >-
          python jobs/digits.py --run.name digits --plan.batch-size 512 --plan.micro-batch-size 16
          --cluster.workers 8 32 --cluster.device cuda --cluster.wait-timeout 14400
  - target: {kind: RayCluster}
    path: workers.yaml
# The job's cluster is a copy of the long-lived one, taken after all patches.
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - {select: {kind: RayJob}, fieldPaths: [spec.rayClusterSpec]}
