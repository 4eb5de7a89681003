# What kustomization.yaml copies into each workload's pods. It is not applied itself.
apiVersion: v1
kind: PodTemplate
metadata:
  name: tokentap
  annotations:
    config.kubernetes.io/local-config: "true"
template:
  metadata:
    labels:
      tokentap: sidecar
  spec:
    initContainers:
      - name: tokentap
        image: tokentap:latest
        # Makes it a native sidecar: started before the server, and stopped after it.
        restartPolicy: Always
        args: [--config, /etc/tokentap/tokentap.toml]
        env:
          # The workload is read from this. With hostNetwork, the default would be the node's name.
          - {name: TOKENTAP_INSTANCE, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        ports:
          - {name: tap, containerPort: 8400}
          - {name: tap-admin, containerPort: 8401}
        startupProbe:
          httpGet: {path: /readyz, port: 8401}
          periodSeconds: 1
          failureThreshold: 60
        readinessProbe:
          httpGet: {path: /readyz, port: 8401}
          periodSeconds: 5
          timeoutSeconds: 3
        livenessProbe:
          httpGet: {path: /healthz, port: 8401}
          periodSeconds: 10
          timeoutSeconds: 5
        resources:
          requests: {cpu: 250m, memory: 128Mi}
          # No CPU limit: a throttled tap delays tokens and misreads their times.
          # The memory holds a tokenizer, and 4,000 long prompts that all wait.
          limits: {memory: 768Mi}
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          runAsGroup: 65532
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        volumeMounts:
          # The whole folder: a file mounted with subPath never sees a change.
          - {name: tokentap, mountPath: /etc/tokentap, readOnly: true}
    volumes:
      - name: tokentap
        configMap: {name: tokentap}
