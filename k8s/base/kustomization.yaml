apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: raytrainer
resources:
  - namespace.yaml
  - settings.yaml
  - checkpoints.yaml
  - mlflow.yaml
  - raycluster.yaml
  - rayjob.yaml
  - networkpolicy.yaml
# The job's cluster is a copy of the long-lived one, taken after all patches.
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - {select: {kind: RayJob}, fieldPaths: [spec.rayClusterSpec]}
  # The head's rule keeps MLflow and the submitter off spot nodes too.
  - source: {kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.affinity}
    targets:
      - {select: {kind: RayJob}, fieldPaths: [spec.submitterPodTemplate.spec.affinity], options: {create: true}}
      - {select: {kind: Deployment}, fieldPaths: [spec.template.spec.affinity], options: {create: true}}
