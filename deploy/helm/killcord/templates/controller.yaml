{{- $labels := include "killcord.labels" "controller" }}
{{- $etcd := .Values.etcd }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: killcord}
---
# For operators and for library workers. It is not gated on readiness, because `status` and `recover`
# are needed most when no controller is ready.
apiVersion: v1
kind: Service
metadata: {name: killcord, labels: {{ $labels }}}
spec:
  selector: {{ $labels }}
  publishNotReadyAddresses: true
  ports: [{name: https, port: 7117}]
{{- range until (include "killcord.replicas" . | int) }}
---
# An address for each controller, so that a client moves on from a silent one by itself.
apiVersion: v1
kind: Service
metadata: {name: killcord-{{ . }}, labels: {{ $labels }}}
spec:
  selector: {statefulset.kubernetes.io/pod-name: killcord-{{ . }}}
  publishNotReadyAddresses: true
  ports: [{name: https, port: 7117}]
{{- end }}
{{- if $etcd.urls }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: killcord}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {matchLabels: {{ $labels }}}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: killcord, labels: {{ $labels }}}
spec:
  serviceName: killcord
  replicas: {{ include "killcord.replicas" . }}
  podManagementPolicy: Parallel
  # Time for every node to learn a restarted controller's address before the next one goes.
  minReadySeconds: 3
  selector: {matchLabels: {{ $labels }}}
  template:
    metadata: {labels: {{ $labels }}}
    spec:
      serviceAccountName: killcord
      priorityClassName: system-cluster-critical
      {{- include "killcord.ordinaryPod" . | nindent 6 }}
      {{- include "killcord.spread" "controller" | nindent 6 }}
      containers:
        - name: controller
          {{- include "killcord.ordinaryContainer" . | nindent 10 }}
          args:
            - serve
            - --listen=0.0.0.0:7117
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- if $etcd.urls }}
            - {{ printf "--etcd=%s" (join "," $etcd.urls) | quote }}
            - {{ printf "--etcd-prefix=%s" $etcd.prefix | quote }}
            {{- else }}
            - --data=/data/ledger
            {{- end }}
            {{- if $etcd.caSecret }}
            - --etcd-ca=/etcd-ca/ca.crt
            {{- end }}
            {{- if $etcd.clientSecret }}
            - --etcd-cert=/etcd-client/tls.crt
            - --etcd-key=/etcd-client/tls.key
            {{- end }}
            {{- if $etcd.user }}
            - {{ printf "--etcd-user=%s" $etcd.user | quote }}
            - --etcd-password-file=/etcd-password/password
            {{- end }}
            {{- if .Values.controller.notifySecret }}
            - --notify=/notify/notify.toml
            {{- end }}
            {{- range .Values.controller.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: KILLCORD_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: {{ include "killcord.adminSecret" . }}, key: token}}
          ports: [{name: https, containerPort: 7117}]
          # A restart mends nothing that makes a controller unready, so liveness does not ask that.
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{ toJson .Values.controller.resources }}
          {{- $secrets := dict "tls" (include "killcord.tlsSecret" .) "notify" .Values.controller.notifySecret "etcd-ca" $etcd.caSecret "etcd-client" $etcd.clientSecret "etcd-password" $etcd.passwordSecret }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if not $etcd.urls }}
            - {name: data, mountPath: /data}
            {{- end }}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
        # It copies the cluster's public keys to the ledger. Operators can run commands in it too.
        - name: trust
          {{- include "killcord.ordinaryContainer" . | nindent 10 }}
          args: [cluster, trust, {{ quote .Values.cluster }}, killcord-node]
          env:
            - {name: KILLCORD_URL, value: "https://127.0.0.1:7117"}
            - {name: KILLCORD_TLS_NAME, value: killcord.{{ .Release.Namespace }}.svc}
            - {name: KILLCORD_CA_FILE, value: /tls/ca.crt}
            - {name: KILLCORD_TOKEN_FILE, value: /admin/token}
          resources: {requests: {cpu: 10m, memory: 32Mi}}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: admin, mountPath: /admin, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: admin, secret: {secretName: {{ include "killcord.adminSecret" . }}}}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}}}
        {{- end }}
        {{- end }}
  {{- if not $etcd.urls }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.volume.size }}}}
        {{- with .Values.volume.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
