{{- define "killcord.image" -}}
{{ required "set `image` to the one that the Containerfile builds" .Values.image | trim | quote }}
{{- end }}

{{- define "killcord.labels" -}}
{app.kubernetes.io/name: killcord, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{- define "killcord.replicas" -}}
{{ if .Values.etcd.urls }}3{{ else }}1{{ end }}
{{- end }}

{{- define "killcord.tlsSecret" -}}
{{ .Values.tls.secret | default "killcord-tls" }}
{{- end }}

{{- define "killcord.adminSecret" -}}
{{ .Values.adminToken.secret | default "killcord-admin" }}
{{- end }}

{{- define "killcord.exempt" -}}
{{ list .Release.Namespace "kube-system" "kube-public" "kube-node-lease" | toJson }}
{{- end }}

{{- define "killcord.ordinaryPod" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.controller.nodeSelector | toJson }}
tolerations: {{ toJson .Values.controller.tolerations }}
{{- end }}

{{- define "killcord.ordinaryContainer" -}}
image: {{ include "killcord.image" . }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A preference, so that a cluster with fewer zones or nodes still runs them all. */}}
{{- define "killcord.spread" -}}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      {{- range $key := list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
      - weight: 100
        podAffinityTerm:
          topologyKey: {{ $key }}
          labelSelector: {matchLabels: {{ include "killcord.labels" $ }}}
      {{- end }}
{{- end }}
