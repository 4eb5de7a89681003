# vLLM with the tap as its sidecar, scraped and alerted on through the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - vllm.yaml
  - podmonitor.yaml
  - rules.yaml
components:
  - ../sidecar
  # To restart a vLLM that hangs, add:
  # - ../restart-when-hung
patches:
  # The tap reads the tokenizer of the model that vLLM names, so it needs the same files and paths.
  - target: {kind: Deployment, name: vllm}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: vllm
      spec:
        template:
          spec:
            initContainers:
              - name: tokentap
                env: [{name: HF_HOME, value: /models}]
                volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
# Build the image from the Dockerfile, push it, and name it in an overlay:
# images:
#   - {name: tokentap, newName: YOUR_REGISTRY/tokentap, newTag: YOUR_TAG}
