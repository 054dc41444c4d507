# Checkpoints on S3 instead of a volume. The Secret `s3` holds AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and
# AWS_DEFAULT_REGION, and for a server other than Amazon's AWS_ENDPOINT_URL. The overlay sets RAYTRAINER_STORAGE.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |-
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: checkpoints}
  - target: {kind: RayCluster}
    patch: |-
      - {op: remove, path: /spec/headGroupSpec/template/spec/volumes/0}
      - {op: remove, path: /spec/headGroupSpec/template/spec/containers/0/volumeMounts/0}
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/envFrom/-, value: {secretRef: {name: s3}}}
      - {op: remove, path: /spec/workerGroupSpecs/0/template/spec/volumes/0}
      - {op: remove, path: /spec/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/0}
      - {op: add, path: /spec/workerGroupSpecs/0/template/spec/containers/0/envFrom/-, value: {secretRef: {name: s3}}}
