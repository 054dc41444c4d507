apiVersion: v1
kind: Namespace
metadata:
  name: raytrainer
  labels:
    pod-security.kubernetes.io/enforce: restricted
