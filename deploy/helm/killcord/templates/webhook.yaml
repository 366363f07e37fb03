{{- $labels := include "killcord.labels" "webhook" }}
{{- $namespace := .Release.Namespace }}
{{- $ca := "" }}
{{- if .Values.tls.secret }}
{{- $ca = required "with tls.secret, set tls.ca to the text of its ca.crt" .Values.tls.ca | b64enc }}
{{- else }}
{{- /* The certificate is made here because the webhook's configuration needs the same authority. */}}
{{- $files := (lookup "v1" "Secret" $namespace "killcord-tls").data }}
{{- if not $files }}
{{- $names := list "localhost" }}
{{- range list "killcord" "killcord-0" "killcord-1" "killcord-2" "killcord-webhook" }}
{{- $names = concat $names (list (printf "%s.%s" . $namespace) (printf "%s.%s.svc" . $namespace)) }}
{{- end }}
{{- $authority := genCAWithKey "killcord-ca" 3650 (genPrivateKey "ecdsa") }}
{{- $signed := genSignedCertWithKey "killcord" (list "127.0.0.1") $names 3650 $authority (genPrivateKey "ecdsa") }}
{{- $files = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
{{- end }}
{{- $ca = get $files "ca.crt" }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: killcord-tls
  # Operators and guards have copies of its authority, which should outlast an uninstall.
  annotations: {helm.sh/resource-policy: keep}
data: {{ toJson $files }}
{{- end }}
{{- if .Values.node.enabled }}
---
apiVersion: v1
kind: Service
metadata: {name: killcord-webhook, labels: {{ $labels }}}
spec:
  selector: {{ $labels }}
  ports: [{name: https, port: 443, targetPort: https}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: killcord-webhook}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {{ $labels }}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: killcord-webhook, labels: {{ $labels }}}
spec:
  replicas: 2
  selector: {matchLabels: {{ $labels }}}
  template:
    metadata: {labels: {{ $labels }}}
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-cluster-critical
      {{- include "killcord.ordinaryPod" . | nindent 6 }}
      {{- include "killcord.spread" "webhook" | nindent 6 }}
      containers:
        - name: webhook
          {{- include "killcord.ordinaryContainer" . | nindent 10 }}
          args: [cluster, admit, "0.0.0.0:8443", /tls/tls.crt, /tls/tls.key, {{ include "killcord.image" . }}]
          ports: [{name: https, containerPort: 8443}]
          readinessProbe: {tcpSocket: {port: https}, periodSeconds: 2}
          # It goes on answering until the API server has stopped calling it.
          lifecycle: {preStop: {sleep: {seconds: 3}}}
          resources: {requests: {cpu: 10m, memory: 32Mi}}
          volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
      volumes: [{name: tls, secret: {secretName: {{ include "killcord.tlsSecret" . }}}}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: killcord}
webhooks:
  {{- range $mode, $onFailure := dict "enforce" "Fail" "observe" "Ignore" }}
  - name: {{ $mode }}.guard.killcord
    failurePolicy: {{ $onFailure }}
    # Another webhook may put an init container ahead of the gate.
    reinvocationPolicy: IfNeeded
    sideEffects: None
    admissionReviewVersions: [v1]
    timeoutSeconds: 5
    clientConfig:
      caBundle: {{ $ca }}
      service: {namespace: {{ quote $namespace }}, name: killcord-webhook, path: /{{ $mode }}}
    namespaceSelector:
      matchLabels: {killcord/guard: {{ $mode }}}
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ include "killcord.exempt" $ }}}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE]}
  {{- end }}
  - name: label.guard.killcord
    failurePolicy: Ignore
    sideEffects: None
    admissionReviewVersions: [v1]
    timeoutSeconds: 2
    clientConfig:
      caBundle: {{ $ca }}
      service: {namespace: {{ quote $namespace }}, name: killcord-webhook, path: /label}
    objectSelector: {matchLabels: {killcord/guard: enforce}}
    rules: [{apiGroups: [""], apiVersions: [v1], resources: [namespaces], operations: [UPDATE]}]
{{- end }}
