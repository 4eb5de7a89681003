# Adds the tap to every Deployment of the kustomization that lists this component.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - podmonitor.yaml
patches:
  - path: sidecar.yaml
    target: {kind: Deployment}
configMapGenerator:
  - name: tokentap
    files: [tokentap.toml]
    # The tap reloads a changed file. A new name would restart the pods, and load the model again.
    options: {disableNameSuffixHash: true}
