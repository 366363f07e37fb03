{{- if .Values.node.enabled }}
# Before an uninstall, this has each agent let its pods go. They would freeze otherwise.
apiVersion: batch/v1
kind: Job
metadata:
  name: killcord-release
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: killcord-release
      {{- include "killcord.ordinaryPod" . | nindent 6 }}
      containers:
        - name: release
          {{- include "killcord.ordinaryContainer" . | nindent 10 }}
          args: [cluster, release]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: killcord-release}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: killcord-release}
rules: [{apiGroups: [""], resources: [pods], verbs: [list, patch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: killcord-release}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [killcord]
    verbs: [delete]
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
{{- range list "Role" "ClusterRole" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata: {name: killcord-release}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: killcord-release}
subjects: [{kind: ServiceAccount, name: killcord-release, namespace: {{ quote $.Release.Namespace }}}]
{{- end }}
{{- end }}
