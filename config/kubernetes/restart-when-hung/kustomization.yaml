# Restarts a server that takes requests and produces nothing, which its own /health may not notice.
# This replaces the liveness probe of each pod's first container.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment|StatefulSet, labelSelector: tokentap!=skip}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/livenessProbe
        value:
          httpGet: {path: /healthz/upstream, port: 8401}
          periodSeconds: 10
          timeoutSeconds: 5
          # Two minutes outlast a restart of the tap, which fails this probe too.
          failureThreshold: 12
