# torch's rendezvous, gloo, NCCL and MLflow take anyone who reaches them. So nobody does, except as below.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
# On every port, since Ray and torch choose theirs as they go.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: between-ray-nodes
spec:
  podSelector:
    matchLabels: {ray.io/is-ray-node: "yes"}
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/is-ray-node: "yes"}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: job-api
spec:
  podSelector:
    matchLabels: {ray.io/node-type: head}
  ingress:
    - ports:
        - port: 8265
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: submitter}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlflow
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: mlflow}
  ingress:
    - ports:
        - port: 5000
      from:
        - podSelector:
            matchLabels: {ray.io/node-type: head}
