{{- if not .Values.adminToken.secret }}
{{- $former := lookup "v1" "Secret" .Release.Namespace "killcord-admin" }}
apiVersion: v1
kind: Secret
metadata:
  name: killcord-admin
  # The ledger outlasts an uninstall, and so must the token that opens it.
  annotations: {helm.sh/resource-policy: keep}
data:
  token: {{ if $former }}{{ $former.data.token }}{{ else }}{{ printf "kc_%s" (randAlphaNum 64) | b64enc }}{{ end }}
{{- end }}
