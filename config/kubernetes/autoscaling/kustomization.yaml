# The base, scaled by KEDA on the taps' metrics.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The queries in scaledobject.yaml name it too.
namespace: inference
resources:
  - ../base
  - scaledobject.yaml
