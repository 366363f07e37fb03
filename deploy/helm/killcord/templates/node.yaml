{{- if .Values.node.enabled }}
{{- $labels := include "killcord.labels" "node" }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: killcord-node}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: killcord-node}
rules:
  - {apiGroups: [""], resources: [pods, namespaces, nodes], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: killcord-node}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: killcord-node}
subjects: [{kind: ServiceAccount, name: killcord-node, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: killcord-node, labels: {{ $labels }}}
spec:
  selector: {matchLabels: {{ $labels }}}
  # The new agent waits beside the old one, and takes over its pods the moment that it ends.
  updateStrategy: {rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}}
  template:
    metadata: {labels: {{ $labels }}}
    spec:
      serviceAccountName: killcord-node
      priorityClassName: system-node-critical
      hostPID: true
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.node.nodeSelector | toJson }}
      tolerations: [{operator: Exists}]
      containers:
        - name: agent
          image: {{ include "killcord.image" . }}
          args:
            - node
            - --cluster={{ .Values.cluster }}
            - --lease={{ .Values.lease }}
            - --node=$(NODE)
            - --pod=$(POD)
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            # The kubelet fills in the Services' addresses, so no lease depends on the cluster's DNS.
            - name: KILLCORD_URL
              value: {{ range until (include "killcord.replicas" . | int) }}{{ if . }},{{ end }}https://$(KILLCORD_{{ . }}_SERVICE_HOST):7117{{ end }}
            - {name: KILLCORD_TLS_NAME, value: killcord.{{ .Release.Namespace }}.svc}
            - {name: KILLCORD_CA_FILE, value: /login/ca.crt}
            - {name: KILLCORD_TOKEN_FILE, value: /login/token}
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          terminationMessagePolicy: FallbackToLogsOnError
          # It has no liveness probe, since its keeper ends it if it hangs.
          startupProbe:
            tcpSocket: {port: 7119}
            periodSeconds: 1
            failureThreshold: 1000000
          resources: {{ toJson .Values.node.resources }}
          volumeMounts:
            - {name: cgroup, mountPath: /host/cgroup}
            - {name: table, mountPath: /run/killcord}
            - {name: login, mountPath: /login, readOnly: true}
      volumes:
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: table, hostPath: {path: /run/killcord, type: DirectoryOrCreate}}
        - name: login
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: killcord, expirationSeconds: 86400}
              - secret:
                  name: {{ include "killcord.tlsSecret" . }}
                  items: [{key: ca.crt, path: ca.crt}]
{{- end }}
